"""What a bundle or an installed release holds, read without loading any of it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from modelkiln.base.documents import parse_object, read_small
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.base.paths import display_path
from modelkiln.core.receipt import SUFFIX, Receipt, read_receipt
from modelkiln.shipping.release import integrity, manifest, provenance
from modelkiln.shipping.release.manifest import Manifest
from modelkiln.shipping.release.needs import Needs, needs_of
from modelkiln.shipping.release.unpacking import documents_in, unpack


@dataclass(frozen=True)
class Contents:
    release: Manifest
    # The manifest's SHA-256, which covers every file.
    id: str
    # The fingerprint in its signature, or "" if it has none. It is proven only if trusted keys were given.
    signer: str
    receipts: Mapping[str, Receipt]

    @cached_property
    def needs(self) -> dict[str, Needs]:
        """By artifact. An oracle's record has none, as nothing runs it."""
        return {name: needs_of(receipt) for name, receipt in self.receipts.items() if receipt.kind != "expected"}

    @cached_property
    def as_verified(self) -> Manifest:
        """The manifest, with the gaps that are left after the checks that have run since the build."""
        return replace(self.release, not_run=manifest.not_run_in(self.receipts), weak=manifest.weak_in(self.receipts))

    @property
    def label(self) -> str:
        """What messages call the release."""
        return self.release.label or f"release {self.id:.10}"


def read_bundle(bundle: Path, trusted_keys: Path | None = None, was_installed: bool = False) -> Contents:
    """Raises unless the bundle is whole."""
    release = unpack(bundle, None, trusted_keys, was_installed)
    found = documents_in(bundle, {manifest.NAME, manifest.SIGNATURE_NAME, *(n + SUFFIX for n in release.artifacts)})
    receipts = {
        n: Receipt.from_bytes(found.get(n + SUFFIX, b""), f"{display_path(bundle)}/{n}") for n in release.artifacts
    }
    signer = _signer(found.get(manifest.SIGNATURE_NAME), display_path(bundle))
    return Contents(release, sha256_bytes(found[manifest.NAME]), signer, receipts)


def read_folder(folder: Path, trusted_keys: Path | None = None) -> Contents:
    """The release that is installed in a folder. Its files are not hashed, and damaged receipts are left out."""
    if (release := manifest.installed_in(folder)) is None:
        raise KilnError("holds no release", "Install one with `modelkiln release install`.", folder)
    data, path = read_small(folder / manifest.NAME), folder / manifest.SIGNATURE_NAME
    signature = read_small(path) if path.exists() else None
    if trusted_keys:
        manifest.verify(data, signature, trusted_keys, display_path(folder))
    receipts = {}
    for name in release.artifacts:
        with contextlib.suppress(KilnError):  # `faults_in` reports it
            receipts[name] = read_receipt(folder / name)
    return Contents(release, sha256_bytes(data), _signer(signature, display_path(folder)), receipts)


def faults_in(folder: Path, contents: Contents) -> list[str]:
    """A line for each file of an installed release that is missing or altered, and for each check that failed."""
    faults = []
    for name, blob in contents.release.files.items():
        try:
            integrity.check_listed(folder / name, blob)
        except KilnError as error:
            faults.append(str(error))
    for name, receipt in contents.receipts.items():
        faults += map(str, provenance.failed_checks(display_path(folder / name), receipt.checks))
    return faults


def _signer(signature: bytes | None, name: str) -> str:
    return str(parse_object(signature, f"{name} (signature)").get("key", ""))[:60] if signature else ""
