"""What a release holds besides artifacts: the plugins of its plans, and the user's other files."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.backends.tensorrt.runtime.deployed import Built
from modelkiln.backends.tensorrt.runtime.plugins import Plugin
from modelkiln.base import chunks
from modelkiln.base.documents import decode_text
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_file
from modelkiln.core.codec import decode
from modelkiln.core.receipt import Receipt, read_receipt
from modelkiln.shipping.release import manifest
from modelkiln.shipping.release.survey import artifact_name

_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)+[\w+/:-]{4}|^PuTTY-User-Key-File")


@dataclass
class Extras:
    """Files and empty folders, by their names below `root`."""

    root: Path
    files: dict[str, Path] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    # What lies in a named folder, and is not shipped with it.
    passed_over: list[Path] = field(default_factory=list)

    def add(self, given: Path, left_out: Collection[Path], named: Collection[Path]) -> None:
        """Add a file, or a whole folder. `named` has all that the user gave."""
        for path in self._walk(given, left_out, ()):
            if path not in named and path.is_file() and _is_private_key(path):
                raise KilnError(
                    "is a private key, and would be published", "Move it out of the folder, or name it too.", path
                )
            if path.is_dir():
                self.folders |= {self._name(path)} if path != self.root else set()
            elif artifact_name(path.name):
                raise KilnError("is named like an artifact", "List it among the artifacts, or move it.", path)
            else:
                self._place(path, path)

    def add_plugins(self, plan: Path, receipt: Receipt) -> Receipt:
        """Add a plan's plugins and the neighbours that they read. Return the receipt with their new places.

        One that lies in the release's folder keeps its place, and any other goes beside the plan.
        """
        recipe = read_receipt(plan).recipe
        stored: list[Plugin] = decode(recipe.get("plugins", []), lambda _: dict, plan.parent)
        built = Built(receipt, plan, chunks.joined_sha256)
        places: list[object] = []
        for number, plugin in enumerate(stored):
            if isinstance(plugin, str):  # an installed module
                places.append(plugin)
                continue
            if (found := built.find(f"plugin {number}", plugin)) is None:
                raise KilnError(f"its plugin {plugin.name} is missing or has changed", "Build it again.", plan)
            place = found if found.is_relative_to(self.root) else plan.with_name(found.name)
            self._place(place, found)
            places.append({"$path": os.path.relpath(place, plan.parent)})
            for name in built.neighbours(plugin, stored):
                if not (found.parent / name).is_file():
                    raise KilnError(f"its plugin {plugin.name} needs {name}", "Restore that file.", plan)
                self._place(place.parent / name, found.parent / name)
        return dataclasses.replace(receipt, recipe={**receipt.recipe, "plugins": places})

    def _place(self, place: Path, source: Path) -> None:
        other = self.files.setdefault(self._name(place), source)
        if other != source and sha256_file(other) != sha256_file(source):
            raise KilnError("two different files would go here", "Rename one of them.", place)

    def _name(self, path: Path) -> str:
        try:
            return manifest.checked_name(path.relative_to(self.root).as_posix())
        except ValueError as error:
            raise KilnError(f"{error}", "Rename it.") from None

    def _walk(self, path: Path, left_out: Collection[Path], above: tuple[Path, ...]) -> Iterator[Path]:
        """The files and the empty folders. Links are followed, as Bazel's inputs are links."""
        if path in left_out or path.name in (manifest.NAME, manifest.SIGNATURE_NAME) or path.name.endswith(".kiln-tmp"):
            return
        if above and (path.name.startswith(".") or path.name == "__pycache__"):
            self.passed_over.append(path)
        elif not path.is_dir():
            if not path.is_file():
                raise KilnError("is missing, or is no plain file", "Check the path.", path)
            yield path
        elif path.resolve() in above:
            raise KilnError("is a link to a folder that holds it", "Remove the link.", path)
        else:
            children = sorted(path.iterdir())
            for child in children:
                yield from self._walk(child, left_out, (*above, path.resolve()))
            if all(child.name.startswith(".") for child in children):  # such as one that .gitkeep holds open
                yield path


def _is_private_key(path: Path) -> bool:
    """Whether a file has a private key in PEM's, OpenSSH's or PuTTY's format near its start."""
    with open(path, "rb") as file:
        return _PRIVATE_KEY.search(decode_text(file.read(64 << 10))) is not None
