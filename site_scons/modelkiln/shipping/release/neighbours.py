"""The files that share a folder with a release, such as the ONNX files in `models/`."""

import contextlib
import functools
import os
import shutil
from pathlib import Path

from modelkiln.base.bytecode import source_of
from modelkiln.base.chunks import CHUNK_SUFFIX
from modelkiln.base.errors import KilnError
from modelkiln.base.files import fsync
from modelkiln.core.overwriting import has_hash, refuse_to_destroy
from modelkiln.core.receipt import SUFFIX, read_receipt, receipt_path
from modelkiln.core.session import Session
from modelkiln.shipping.release import manifest


class Neighbours:
    """An install swaps the whole folder in one step, so other files go into the new folder as hard links."""

    def __init__(self) -> None:
        self.replaced = {manifest.NAME, manifest.SIGNATURE_NAME, manifest.PREVIOUS_NAME}
        self._installed = manifest.Manifest({}, {}, ())
        self._artifacts: set[str] = set()
        self._folders: tuple[str, ...] = ()
        self._seen: dict[str, int] = {}

    def survey(self, folder: Path) -> None:
        """Note the files and empty folders of the release that is installed now."""
        try:
            installed = manifest.installed_in(folder)
        except KilnError:  # A damaged manifest must not stand in the way of a repair.
            if not folder.is_dir():
                raise
            installed = None
        if installed:
            self._installed = installed
            self.replaced |= {*installed.files, *(f"{name}/" for name in installed.folders)}
        if Path.cwd().is_relative_to(folder):
            raise KilnError("holds the working directory, and is swapped whole", "Run the command outside it.", folder)

    def give_way_to(self, release: manifest.Manifest, folder: Path, session: Session) -> None:
        """Decide what the new release replaces, and refuse if any of that is the user's.

        Older forms of the new artifacts go too: a stale chunk manifest would hide the new file.
        """
        self.replaced |= release.files.keys()
        self._artifacts = set(release.artifacts)
        self._folders = release.folders
        artifacts = {*self._installed.artifacts, *release.artifacts}
        # Ours are the files of either release, and those that a build left here with a receipt.
        ours = {blob.sha256 for each in (release, self._installed) for blob in each.files.values()}
        for name in artifacts:
            with contextlib.suppress(KilnError):
                ours.update(blob.sha256 for blob in read_receipt(folder / name).files.values())
        for path in (folder / name for name in release.artifacts if name not in self._installed.artifacts):
            refuse_to_destroy(receipt_path(path), functools.partial(_has_receipt, path), session)
        listed = (*self._installed.files, *release.files)
        others = [n for n in listed if CHUNK_SUFFIX.sub("", n).removesuffix(SUFFIX) not in artifacts]
        for name in sorted({*artifacts, *others}):
            if (path := folder / name).is_dir() and name in release.files:
                raise KilnError("is a folder, and the release has a file of that name", "Move it.", path)
            if not path.is_dir():
                is_ours = functools.partial(has_hash, path, ours, session)
                refuse_to_destroy(path, is_ours, session, is_build_output=name in self._installed.artifacts)

    def _is_old_bytecode(self, name: str) -> bool:
        """Python could take it for that of the new release's module, whose size and time may be the same."""
        return Path(name).parent.name == "__pycache__" and source_of(Path(name)).as_posix() in self.replaced

    def carry_over(self, old: Path, new: Path, inside: str = "") -> None:
        for entry in list(os.scandir(old / inside)):
            name = f"{inside}{entry.name}"
            if entry.is_dir(follow_symlinks=False):
                was_ours = any(file.startswith(f"{name}/") for file in self.replaced)
                (new / name).mkdir(exist_ok=True)
                self.carry_over(old, new, f"{name}/")
                if was_ours and name not in self._folders and not os.listdir(new / name):
                    (new / name).rmdir()
            elif self._is_old_bytecode(name):
                continue
            elif name not in self.replaced and CHUNK_SUFFIX.sub("", name) not in self._artifacts:
                if name not in self._seen and os.path.lexists(new / name):
                    raise KilnError("is in the way of a folder of the release", "Move it.", old / name)
                if self._seen.get(name) != entry.inode():
                    (new / name).unlink(missing_ok=True)
                    os.link(entry.path, new / name, follow_symlinks=False)
                    self._seen[name] = entry.inode()
        shutil.copymode(old / inside, new / inside)
        fsync(new / inside)


def _has_receipt(artifact: Path) -> bool:
    return bool(read_receipt(artifact))
