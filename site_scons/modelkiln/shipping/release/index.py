"""The index of a catalog: one signed JSON file that lists bundles, and what each needs of a machine."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.base import signing
from modelkiln.base.documents import LARGEST_DOCUMENT, canonical, parse_object, read_small
from modelkiln.base.errors import KilnError
from modelkiln.base.files import SHA256, replacing
from modelkiln.base.paths import display_path, is_inside
from modelkiln.base.quantities import counted, is_on
from modelkiln.core.job import Json
from modelkiln.core.memo import Watch
from modelkiln.core.overwriting import FORCE_VARIABLE, refuse_to_destroy
from modelkiln.core.pipeline import naming
from modelkiln.core.session import Session
from modelkiln.pickles.built_by import FilesRead, files_read
from modelkiln.shipping.release import manifest
from modelkiln.shipping.release.contents import read_bundle
from modelkiln.shipping.release.needs import Needs, compiler_id, is_gpu

VERSION = 1
NAME = "index.json"
PURPOSE = "release index"


@dataclass(frozen=True)
class Listing:
    """One bundle."""

    name: str
    version: str
    # Its path from the index's folder.
    file: str
    sha256: str
    size: int
    # Its `Contents.id`, by which a device knows that it has this release already.
    manifest: str
    needs: tuple[Needs, ...]

    def __str__(self) -> str:
        return f"{f'{self.name} {self.version}'.strip()} for {' and '.join(map(str, self.needs))}"

    def to_json(self) -> Json:
        """The target and the compiler repeat part of `needs`, for other programs that list a catalog."""
        joined = {
            part: " ".join(dict.fromkeys(filter(None, (getattr(each, part) for each in self.needs))))
            for part in ("target", "compiler")
        }
        return {**dataclasses.asdict(self), **joined}


@dataclass(frozen=True)
class Index:
    bundles: Sequence[Listing]
    # By compiler id, the files that a device's tree must match.
    compilers: Mapping[str, FilesRead]

    def to_bytes(self, signing_key: Path | None) -> bytes:
        """The signature is inside, so that an upload cannot leave an index with another's signature."""
        body = {"version": VERSION, "bundles": [each.to_json() for each in self.bundles], "compilers": self.compilers}
        signature = signing_key and signing.sign(canonical(body), signing.load_signing_key(signing_key), PURPOSE)
        return canonical({**body, "signature": signature})

    @classmethod
    def from_bytes(cls, data: bytes, name: str, trusted_keys: Path | None) -> "Index":
        body = parse_object(data, name) if data.lstrip(b"\xef\xbb\xbf \r\n")[:1] != b"<" else {}  # such as a login page
        if not body.keys() >= {"version", "bundles", "compilers"}:
            raise KilnError(
                "is no index of releases", "Check the address, or write one with `modelkiln release index`.", name
            )
        signature = body.pop("signature", None)
        if trusted_keys:
            signing.verify(canonical(body), signature, signing.load_trusted_keys(trusted_keys), PURPOSE, name)
        if body["version"] != VERSION:
            raise KilnError(f"index format {body['version']!r:.20} is not {VERSION}", "Upgrade modelkiln.", name)
        try:
            return cls([*map(_listing, body["bundles"])], {id: _files(f) for id, f in body["compilers"].items()})
        except (AttributeError, KeyError, TypeError, ValueError):
            raise KilnError("the index is damaged", "Write it again with `modelkiln release index`.", name) from None


def _listing(stored: Any) -> Listing:
    needs = tuple(map(_needs, stored["needs"]))
    name, version, file, sha256, id = _texts(
        *(stored[key] for key in ("name", "version", "file", "sha256", "manifest"))
    )
    if not (SHA256.fullmatch(sha256) and type(stored["size"]) is int and stored["size"] > 0):
        raise ValueError
    return Listing(name, version, manifest.checked_name(file), sha256, stored["size"], id, needs)


def _needs(stored: Any) -> Needs:
    target, device, cpu, compiler = _texts(*(stored[key] for key in ("target", "device", "cpu", "compiler")))
    if not all(map(is_gpu, stored["gpus"])):
        raise ValueError
    return Needs(target, device, cpu, tuple(stored["gpus"]), compiler)


def _files(stored: Any) -> FilesRead:
    if not all(map(is_inside, stored)):
        raise ValueError
    return {file: (seen, digest) for file, hashes in stored.items() for seen, digest in [_texts(*hashes)]}


def _texts(*values: Any) -> list[str]:
    if not all(isinstance(value, str) and value.isprintable() for value in values):
        raise ValueError
    return list(values)


def bundles_in(folder: Path) -> list[Path]:
    """The .tar files in a folder and below it, but for hidden ones."""
    found = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() == ".tar" and path.is_file())
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def index_bytes(output: Path, bundles: Sequence[Path], signing_key: Path | None, session: Session) -> bytes:
    """What `write_index` would write. A bundle is read again only after it has changed."""
    if not bundles:
        raise KilnError("has no bundle to list", "Name the .tar files of `ReleaseBundle` or `release build`.", output)
    listings, compilers = dict[object, Listing](), dict[str, FilesRead]()
    for bundle in sorted(set(bundles)):
        if not bundle.is_relative_to(output.parent):
            raise KilnError(f"lies outside the folder of {display_path(output)}", "Move it there.", bundle)
        with naming(bundle):
            found = _describe(bundle, session)
            if signing_key and not found["signer"]:
                raise KilnError("is not signed, so devices that trust this index would refuse it", "Give it --sign.")
            try:
                listing = _listing({**found["listing"], "file": bundle.relative_to(output.parent).as_posix()})
            except ValueError:
                raise KilnError("has a path or a name that no index can hold", "Rename it.") from None
            twin = listings.setdefault((listing.name.casefold(), listing.version, listing.needs), listing)
            if twin is not listing:
                raise KilnError(f"is {listing}, and so is {twin.file}", "Give one another version, or remove it.")
        compilers = found["compilers"] | compilers
    data = Index([*listings.values()], compilers).to_bytes(signing_key)
    if len(data) > LARGEST_DOCUMENT:
        raise KilnError(f"would be over the limit of {LARGEST_DOCUMENT >> 20} MiB", "List fewer bundles.", output)
    return data


def write_index(output: Path, bundles: Sequence[Path], signing_key: Path | None, session: Session) -> tuple[Index, str]:
    """Write an index of the bundles. Also returns the line that a front end prints."""

    def is_an_index() -> bool:
        return bool(Index.from_bytes(read_small(output), "", None))

    refuse_to_destroy(output, is_an_index, session, inputs=(signing_key, *bundles))
    if not (signing_key or is_on(session.variables, FORCE_VARIABLE)) and _is_signed(output):
        fix = "Give the key with --sign (signing_key=), or --force to drop the signature."
        raise KilnError("is signed, and devices would refuse an unsigned index in its place", fix, output)
    data = index_bytes(output, bundles, signing_key, session)
    with naming(output), replacing(output) as file:
        file.write(data)
    name, signed = display_path(output), "signed" if signing_key else "not signed"
    written = Index.from_bytes(data, name, None)
    own = signing.own_key_as_trusted(signing_key) if signing_key else {}
    if own and (others := {_describe(bundle, session)["signer"] for bundle in bundles} - own.keys()):
        signed += f"; devices must also trust {', '.join(sorted(others))}, which signed bundles in it"
    return written, f"{name}: {counted(len(written.bundles), 'bundle')}, {signed}"


def _is_signed(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0 and bool(parse_object(read_small(path), "").get("signature"))


def _describe(bundle: Path, session: Session) -> Json:
    def read(watch: Watch) -> Json:
        watch(bundle)
        contents = read_bundle(bundle)
        release, needs = contents.release, tuple(sorted(set(contents.needs.values())))
        hashes = session.sha256(bundle), bundle.stat().st_size, contents.id
        listing = Listing(release.name or bundle.stem, release.version, "", *hashes, needs)
        trees = [files_read(receipt) for receipt in contents.receipts.values() if receipt.backend == "tinygrad"]
        compilers = {compiler_id(files): files for files in trees if files}
        return {"listing": listing.to_json(), "compilers": compilers, "signer": contents.signer}

    return session.remember(f"release index {VERSION} {bundle}", read)
