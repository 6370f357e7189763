"""Writes a release as one tar file. The same artifacts and key give the same bytes."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from modelkiln.backends.c.recipes.library import LibraryRecipe, archive_path, header_path
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import replacing, sha256_bytes, stamp
from modelkiln.base.paths import display_path
from modelkiln.base.quantities import counted
from modelkiln.core import samples
from modelkiln.core.memo import Watch
from modelkiln.core.overwriting import refuse_to_destroy
from modelkiln.core.pipeline import naming
from modelkiln.core.publish import published_files
from modelkiln.core.receipt import SUFFIX, Blob, Receipt, receipt_path
from modelkiln.core.requirements import required_by, required_to_sign
from modelkiln.core.session import Session
from modelkiln.shipping.archive import Entry, document, file_entry, holds, tar_blocks
from modelkiln.shipping.release import hub_card, integrity, manifest, provenance, required_files, triton
from modelkiln.shipping.release.admit import SessionWith, admit, refuse_mixed_trees, refuse_other_gpus
from modelkiln.shipping.release.extras import Extras
from modelkiln.shipping.release.manifest import Listed, Manifest
from modelkiln.shipping.release.survey import PICKLE_SUFFIXES, PLAN_SUFFIXES
from modelkiln.shipping.release.unpacking import unpack
from modelkiln.shipping.staging import staged


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """A release to write. Paths are absolute, and making one does no I/O."""

    output: Path
    artifacts: tuple[Path, ...]
    # If any, artifacts for other devices are refused.
    targets: tuple[str, ...] = ()
    chunk_size: int | None = None
    signing_key: Path | None = None
    hub_folder: Path | None = None
    # Other files, and whole folders.
    files: tuple[Path, ...] = ()
    # Paths in the bundle, and files that list more of them.
    required_files: tuple[str, ...] = ()
    required_lists: tuple[Path, ...] = ()
    name: str = ""
    version: str = ""
    # NVIDIA's compute capabilities. If any, artifacts for other GPUs are refused.
    gpus: tuple[str, ...] = ()
    # The folder at which names start, in place of the deepest one that holds everything.
    top: Path | None = None

    def __post_init__(self) -> None:
        for label in ("name", "version"):
            object.__setattr__(self, label, manifest.checked_label(label, getattr(self, label)))
        for path in (path for path in (*self.artifacts, *self.files) if self.top and not path.is_relative_to(self.top)):
            raise KilnError("lies outside the bundle's root", "Name a root that holds everything.", path)
        chunks.check_chunk_size(self.output, self.chunk_size)
        if not self.artifacts:
            raise KilnError("has no artifact to hold", "Name at least one.", self.output)
        if self.output in self.artifacts:
            raise KilnError("is one of its own artifacts", "Give the bundle another name.", self.output)
        if self.hub_folder and self.output.is_relative_to(self.hub_folder):
            raise KilnError("lies in the Hub folder, which is replaced", "Put it elsewhere.", self.output)

    def root(self) -> Path:
        """The folder at which names start."""
        folders = [path if path.is_dir() else path.parent for path in self.files]
        deepest = Path(os.path.commonpath([*folders, *(path.parent for path in self.artifacts)]))
        # A lone Triton model keeps its folder, which is its name, unless that folder itself was given.
        is_model = deepest / triton.CONFIG in self.files and deepest not in self.files
        return self.top or (deepest.parent if is_model else deepest)

    def names(self) -> dict[str, Path]:
        """The artifacts by their path below the root."""
        root = self.root()
        try:
            return {manifest.checked_name(path.relative_to(root).as_posix()): path for path in sorted(self.artifacts)}
        except ValueError as error:
            raise KilnError(f"{error}", "Rename the artifact.") from None


def write_bundle(bundle: Bundle, session: Session, session_with: SessionWith | None) -> tuple[Manifest, list[str]]:
    """Write the bundle, and return its manifest and the lines that a front end prints.

    With no `session_with`, the artifacts are assumed to be up to date.
    """
    with naming(bundle.output):
        _refuse_to_replace(bundle, session)
        before = list(map(stamp, published_files(*bundle.artifacts)))
        for artifact in bundle.artifacts:
            with naming(artifact):
                integrity.check_integrity(artifact, integrity.shipped_receipt(artifact))
        receipts, extras = _with_extras(bundle, _admitted(bundle, session, session_with))
        before += map(stamp, extras.files.values())
        release, files = _contents(bundle, receipts, extras)
        bundle.output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(bundle.output) as archive:
            archive.writelines(tar_blocks(files))
            archive.flush()
            if list(map(stamp, [*published_files(*bundle.artifacts), *extras.files.values()])) != before:
                raise KilnError("an artifact changed while it was bundled", "Let the build finish and run again.")
            if bundle.hub_folder:
                is_built = session.was_built(bundle.output)
                with staged(bundle.hub_folder, session, lambda old: hub_card.make_way(old, is_built, session)) as new:
                    new.mkdir()
                    for name, text in hub_card.hub_files(unpack(Path(archive.name), new, None)).items():
                        (new / name).write_text(text, encoding="utf-8")
    count, signed = len(release.artifacts), "signed" if bundle.signing_key else "not signed"
    about = filter(None, [release.label, counted(count, "artifact"), signed])
    summary = f"{display_path(bundle.output)}: {', '.join(about)}"
    hidden = [
        f"{display_path(path)}: left out, as it is hidden or a cache. Name it to ship it."
        for path in extras.passed_over
        if path not in bundle.files
    ]
    return release, [summary, *release.caveats(), *samples.describe_withheld(receipts), *hidden]


def is_current(bundle: Bundle, session: Session, session_with: SessionWith) -> bool:
    """Whether writing would succeed and change nothing. The bytes are compared only after a file was touched."""

    def compare(watch: Watch) -> bool:
        others = extras.files.values()
        hub_files = [bundle.hub_folder, *bundle.hub_folder.rglob("*")] if bundle.hub_folder else []
        for path in filter(
            None, [bundle.output, bundle.signing_key, *hub_files, *published_files(*bundle.artifacts), *others]
        ):
            watch(path)
        release, files = _contents(bundle, receipts, extras)
        cards = [document(name, text.encode()) for name, text in hub_card.hub_files(release).items()]
        copies = {bundle.hub_folder / file.name: file for file in (*files, *cards) if bundle.hub_folder}
        return holds(bundle.output, tar_blocks(files)) and all(holds(p, file.blocks()) for p, file in copies.items())

    try:
        receipts, extras = _with_extras(bundle, _admitted(bundle, session, session_with))
        asked = sha256_bytes(
            ascii((bundle, extras.files, sorted(extras.folders))).encode()
            + b"".join(each.to_bytes() for each in receipts.values())
        )
        return session.remember(f"release {asked}", compare)
    except (KilnError, OSError):
        return False


def _refuse_to_replace(bundle: Bundle, session: Session) -> None:
    output = bundle.output
    # As when the arguments are in the wrong order.
    if output.name.lower().endswith((*PICKLE_SUFFIXES, *PLAN_SUFFIXES, ".onnx")) or receipt_path(output).exists():
        raise KilnError("is named like a model", "Name the bundle first, such as release.tar, and then the artifacts.")
    if output.suffix.lower() in (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip"):
        raise KilnError("a bundle is a plain tar file", "Name it so, such as release.tar.")
    inputs = (bundle.signing_key, *bundle.files, *bundle.required_lists)
    refuse_to_destroy(output, lambda: bool(unpack(output, None, None)), session, inputs=inputs)


def _admitted(bundle: Bundle, session: Session, session_with: SessionWith | None) -> dict[str, Receipt]:
    required = (required_to_sign if bundle.signing_key else required_by)(session.variables)
    receipts = {
        name: samples.as_shipped(admit(path, bundle.targets, session_with, required), session.variables)
        for name, path in bundle.names().items()
    }
    refuse_mixed_trees(receipts)
    refuse_other_gpus(receipts, bundle.gpus)
    for name, path in bundle.names().items():
        if receipts[name].kind == LibraryRecipe.kind:
            for missing in {archive := archive_path(path), header_path(archive)}.difference(bundle.artifacts):
                raise KilnError(f"cannot be used without {missing.name}", "Give the bundle both files.", path)
    return receipts


def _with_extras(bundle: Bundle, receipts: dict[str, Receipt]) -> tuple[dict[str, Receipt], Extras]:
    extras = Extras(bundle.root())
    left_out = {*published_files(*bundle.artifacts), *filter(None, [bundle.output, bundle.hub_folder])}
    for path in bundle.files:
        extras.add(path, left_out, bundle.files)
    for name, path in bundle.names().items():
        if receipts[name].backend == "tensorrt":
            receipts[name] = extras.add_plugins(path, receipts[name])
            if triton.config_of(path) in extras.files.values():
                for fault in triton.config_faults(path, receipts[name]):
                    raise fault
    for name, path in extras.files.items():
        if bundle.signing_key and bundle.signing_key.exists() and path.samefile(bundle.signing_key):
            raise KilnError("is the private key, and would be published", "Keep it elsewhere.", path)
        if bundle.hub_folder and name in hub_card.NAMES:
            raise KilnError("has the name of a file that the Hub folder needs", "Rename it.", path)
    required = required_files.required_names(bundle.required_files, bundle.required_lists)
    companions = [name + suffix for name, receipt in receipts.items() for suffix in (SUFFIX, *receipt.companions)]
    for fault in required_files.not_among(required, [*receipts, *companions, *extras.files]):
        fix = f"Add it, or give its path from {display_path(bundle.root())}, where the bundle's names start."
        raise KilnError(f"would lack the required file {fault.subject}", fix, bundle.output)
    return receipts, extras


def _contents(bundle: Bundle, receipts: dict[str, Receipt], extras: Extras) -> tuple[Manifest, list[Entry]]:
    named = bundle.names().items()
    files = [file for name, path in named for file in _files(name, path, receipts[name], bundle.chunk_size)]
    others = sorted(extras.files.items())
    files += [file_entry(name, path, 0, path.stat().st_size) for name, path in others]
    release = Manifest(
        {name: Listed(receipt.kind, provenance.target_of(receipt)) for name, receipt in receipts.items()},
        {file.name: Blob(file.sha256(), file.size) for file in files},
        manifest.not_run_in(receipts),
        tuple(sorted(extras.folders)),
        tuple(name for name, path in others if path.stat().st_mode & 0o100),
        manifest.weak_in(receipts),
        bundle.name,
        bundle.version,
    )
    head = [document(manifest.NAME, release.to_bytes())]
    if bundle.signing_key:
        head.append(document(manifest.SIGNATURE_NAME, manifest.sign(release.to_bytes(), bundle.signing_key)))
    return release, head + files


def _files(name: str, path: Path, receipt: Receipt, chunk_size: int | None) -> Iterator[Entry]:
    size = receipt.artifact.size
    if chunk_size and size > chunk_size and receipt.kind != LibraryRecipe.kind:  # no linker reads chunks
        if (count := chunks.chunk_count(size, chunk_size)) > chunks.MOST_CHUNKS:
            raise KilnError(f"{name} would need {count} chunks, over {chunks.MOST_CHUNKS}", "Give a larger chunk size.")
        for chunk, start in zip(chunks.chunk_paths(Path(name), count), range(0, size, chunk_size), strict=True):
            yield file_entry(chunk.as_posix(), path, start, min(chunk_size, size - start))
        yield document(chunks.manifest_path(Path(name)).as_posix(), str(count).encode())
    else:
        chunk_size = None
        yield file_entry(name, path, 0, size)
    for suffix, blob in sorted(receipt.companions.items()):
        yield file_entry(name + suffix, path.with_name(path.name + suffix), 0, blob.size)
    yield document(name + SUFFIX, dataclasses.replace(receipt, chunk_size=chunk_size).to_bytes())
