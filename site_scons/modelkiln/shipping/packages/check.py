"""Checks a package in itself: its signature, its manifest, every artifact and its evidence. No pickle is loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.core.job import Json
from modelkiln.core.session import Session
from modelkiln.shipping.archive import Refused
from modelkiln.shipping.packages.manifest import ARTIFACTS, STARPILOT, Manifest, manifest_from, parse_document
from modelkiln.shipping.packages.opaque import is_opaque
from modelkiln.shipping.packages.refusal import refusing

if TYPE_CHECKING:
    from modelkiln.shipping.archive import Entry

SIGNATURE_SUFFIX = ".sig"
_GPUS = frozenset({"AMD", "CL", "CUDA", "METAL", "NV", "QCOM"})


@dataclass(frozen=True)
class Checked:
    """The result of a package's check, as plain data that a build can cache."""

    manifest: Json
    manifest_sha256: str
    containers: dict[str, str]
    # The runtime edits that its evidence covers.
    edits: dict[str, list[str | None]]
    # The trusted key that signed it; None where no keys are listed.
    signer: str | None

    def part(self, name: str) -> Manifest:
        """The manifest, with no receipt parsed but this artifact's."""
        if name not in self.containers:
            raise Refused(f"it does not hold {name} (it holds {', '.join(self.containers)})")
        if self.manifest["version"] == STARPILOT:
            return manifest_from(self.manifest)
        return manifest_from({**self.manifest, "artifacts": {name: self.manifest["artifacts"][name]}})


def checked_once(package: Path, trusted_keys: Path | None, session: Session) -> Checked:
    name = f"package 1 {package} {trusted_keys}"
    return Checked(**session.remember(name, lambda watch: vars(check_package(package, trusted_keys, watch))))


def check_package(package: Path, trusted_keys: Path | None, watch: Callable[[Path], None] = lambda _: None) -> Checked:
    with refusing(package):
        return check_contents(package, trusted_keys, watch)


def check_contents(package: Path, trusted_keys: Path | None, watch: Callable[[Path], None] = lambda _: None) -> Checked:
    # The archive libraries would slow every build that has nothing to check.
    from modelkiln.base import signing
    from modelkiln.shipping.archive import MANIFEST, open_package
    from modelkiln.shipping.packages import evidence

    if trusted_keys is not None:
        watch(trusted_keys)
    trusted = None if trusted_keys is None else signing.load_trusted_keys(trusted_keys)

    def read_signed(entries: Mapping[str, "Entry"], name: str) -> tuple[bytes, str | None]:
        data, signed = entries[name].read(), entries.get(name + SIGNATURE_SUFFIX)
        if trusted is None:
            return data, None
        signature = signed and parse_document(signed.read(), signed.name)
        try:
            return data, signing.verify(data, signature, trusted, signing_purpose(name), name)
        except KilnError as error:
            raise Refused(f"{error.problem} (record it with --sign KEY, a key in {trusted_keys})") from None

    with open_package(package, watch) as entries:
        data, signer = read_signed(entries, MANIFEST)
        stored, digest = parse_document(data, MANIFEST), sha256_bytes(data)
        manifest = manifest_from(stored)
        containers = {}
        for name in manifest.artifacts:
            for suffix, blob in manifest.files_of(name).items():
                if (entry := entries.get(path := ARTIFACTS + name + suffix)) is None:
                    raise Refused(f"{path} is missing")
                if entry.size != blob.size:
                    raise Refused(f"{path} has {entry.size} bytes, and the manifest says {blob.size}")
                if entry.sha256() != blob.sha256:
                    raise Refused(f"{path} does not have the sha256 that the manifest says")
            with entries[ARTIFACTS + name].open() as stream:
                containers[name] = container_of(stream, manifest, name)
        edits = {}
        if evidence.NAME in entries:
            document = parse_document(read_signed(entries, evidence.NAME)[0], evidence.NAME)
            edits = evidence.accepted_edits(document, manifest, digest)
        elif evidence.STARPILOT_NAME in entries:
            document = parse_document(read_signed(entries, evidence.STARPILOT_NAME)[0], evidence.STARPILOT_NAME)
            edits = evidence.starpilot_edits(document, manifest, digest, entries)
    return Checked(stored, digest, containers, edits, signer)


def signing_purpose(document: str) -> str:
    return f"package {document}"


def device_of(manifest: Manifest, name: str) -> str:
    """A packaged artifact's device: QCOM, or CL for a rehearsal."""
    receipt = manifest.receipts.get(name)
    setting = receipt.key.facts.get("setting DEV", "") if receipt else ""
    return "CL" if setting.partition(":")[0].upper() == "CL" else "QCOM"


def container_of(stream: BinaryIO, manifest: Manifest, name: str) -> str:
    """Check a packaged artifact's bytes, and return its container. For an opaque one the receipt alone vouches."""
    if is_opaque(manifest.receipts.get(name)):
        return "opaque"
    return require_qcom_capture(stream, manifest.artifacts[name].size, name, device_of(manifest, name))


def require_qcom_capture(stream: BinaryIO, size: int, name: str, device: str = "QCOM") -> str:
    """Read the pickle by opcode, and return its container."""
    from modelkiln.pickles.scan import scan

    try:
        found = scan(stream, size, name)
    except KilnError as error:
        raise Refused(error.problem) from None
    if foreign := found.devices & (_GPUS - {device}):
        raise Refused(f"{name} was captured for {' and '.join(sorted(foreign))}, not for {device} alone")
    if device not in found.devices:
        raise Refused(
            f"{name} does not name the {device} device (it names {', '.join(sorted(found.devices)) or 'none'})"
        )
    if not any(used.module == "tinygrad.engine.jit" and used.name.lstrip("_") == "TinyJit" for used in found.globals):
        raise Refused(f"{name} holds no TinyJit")
    return found.layout.container
