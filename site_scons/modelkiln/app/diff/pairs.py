"""Match the artifacts of two files, folders or releases."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from modelkiln.app.diff.side import Side, open_side
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.pipeline import naming
from modelkiln.core.session import Session
from modelkiln.shipping.release.survey import survey
from modelkiln.shipping.release.unpacking import unpack

_BUNDLE = re.compile(r".*\.tar", re.IGNORECASE)


@dataclass(frozen=True)
class Pair:
    name: str
    a: Side | None
    b: Side | None


def match(
    paths: Sequence[Path], trees: Sequence[Path | None], trusted_keys: Path | None, scratch: Path, session: Session
) -> list[Pair]:
    """Two artifacts make one pair, whatever their names. In folders and releases, paths must be equal."""
    if is_collection(paths[0]) != is_collection(paths[1]):
        single = paths[is_collection(paths[0])]
        open_side(single, session)
        raise KilnError("is one artifact, and the other is a folder or a release", "Give two of a kind.", single)
    a, b = (
        dict(sides_in(path, tree, trusted_keys, scratch / f"release-{n}", session))
        for n, (path, tree) in enumerate(zip(paths, trees, strict=True))
    )
    if not is_collection(paths[0]):
        return _pairs_of(*a.values(), *b.values())
    return [Pair(name, a.get(name), b.get(name)) for name in sorted({*a, *b})]


def _pairs_of(a: Side, b: Side) -> list[Pair]:
    """One pair, or beside an ONNX file, one for each variant."""
    variants = [name for side, other in ((a, b), (b, a)) if other.is_onnx for name in side.details.get("variants", ())]
    pairs = [Pair(f"{b.path.name} at {name}", replace(a, variant=name), replace(b, variant=name)) for name in variants]
    return pairs or [Pair(b.path.name, a, b)]


def is_collection(path: Path) -> bool:
    return path.is_dir() or _BUNDLE.fullmatch(path.name) is not None


def sides_in(
    path: Path, tree: Path | None, trusted_keys: Path | None, scratch: Path, session: Session
) -> Iterator[tuple[str, Side]]:
    """The artifacts at a path, by their names within it. A release is unpacked into `scratch`."""
    if not is_collection(path):
        yield path.name, open_side(path, session, tree=tree)
        return
    folder = path
    if not path.is_dir():
        (folder := scratch).mkdir()
        with naming(path):
            unpack(path, folder, trusted_keys)
    found = survey(folder)
    if not found.artifacts:
        raise KilnError("holds no artifact", "Check the path, and build first.", path)
    for artifact in sorted(found.artifacts):
        name = artifact.relative_to(folder).as_posix()
        side = open_side(
            artifact, session, f"{display_path(path)}/{name}", tree=tree, nearby_trees=found.compiler_trees
        )
        if side.receipt is None or side.receipt.kind not in ("expected", "check"):
            yield name, side
