"""Runs one `modelkiln` command for Bazel, in a folder that is laid out like the workspace.

The folder holds the declared inputs alone. So no undeclared file can reach an artifact, even with no sandbox;
generated and checked-in files lie side by side; and messages name files as the user does.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.constants import STORED_CALLS
from modelkiln.base.errors import KilnError
from modelkiln.core.publish import published_files
from modelkiln.core.receipt import read_receipt
from modelkiln.core.session import Session
from modelkiln.frontends.bazel import facts
from modelkiln.frontends.bazel.platform import flags_for
from modelkiln.frontends.cli.main import main


@dataclass(frozen=True)
class Action:
    """A request from action.bzl. Each mapping goes from a path in the workspace to Bazel's path."""

    words: list[str]
    # What the command writes, in the workspace.
    product: str
    links: dict[str, str]
    # A package may hold no link.
    copies: dict[str, str]
    outputs: dict[str, str]
    # For an artifact whose files cannot be named in advance: the folder that takes them all.
    output_folder: str | None
    tree: str | None
    tree_files: list[str]
    facts: dict[str, dict[str, str]]
    # What to build for. A test builds nothing, and has none.
    platform: dict[str, Any] | None = None
    # A script and its own arguments, which end the command line.
    last: Sequence[str] = ()
    # An empty file. On the user's own machine, variables.json beside it holds the user's cache settings.
    personal: str | None = None


def run(action: Action, session: Session) -> int:
    facts.require(action.facts, session)
    top = Path.cwd()
    tree = [f"--compiler-tree={top / action.tree}"] if action.tree else []
    words = [*action.words, *tree, *flags_for(action.platform, action.words), *action.last]
    with staged(action) as stage:
        with contextlib.chdir(stage):
            if status := main(words, session):
                return status
        if action.tree:
            _require_declared_tree(action, stage / action.product)
        _collect(action, stage)
    return 0


@contextlib.contextmanager
def staged(action: Action) -> Iterator[Path]:
    stage = Path(f"{action.output_folder or action.outputs[action.product]}.kiln-stage").absolute()
    shutil.rmtree(stage, ignore_errors=True)  # left by a killed worker
    try:
        (stage / action.product).parent.mkdir(parents=True)
        for name, real in (action.links | action.copies).items():
            (place := stage / name).parent.mkdir(parents=True, exist_ok=True)
            if name in action.copies:
                (shutil.copytree if os.path.isdir(real) else shutil.copyfile)(real, place)
            else:
                place.symlink_to(os.path.abspath(real))
        for name in action.links:
            if name.endswith(".files") and (stage / name).is_dir():  # an artifact in its output folder
                for file in (stage / name).iterdir():
                    (stage / name).with_name(file.name).symlink_to(file)
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _require_declared_tree(action: Action, artifact: Path) -> None:
    """Refuse an artifact that read undeclared files of the compiler tree, as it can with no sandbox."""
    declared = {os.path.relpath(file, action.tree) for file in action.tree_files}
    for read, seen in read_receipt(artifact).reads.items():
        tag, _, file = read.partition(" ")
        if seen and tag == "compiler" and file.endswith(".py") and "kiln-stage/" not in file and file not in declared:
            raise KilnError(f"was built from {file}, which compiler_tree lacks", "Add it to the glob.", action.product)


def _collect(action: Action, stage: Path) -> None:
    written = [path for path in published_files(stage / action.product) if path.exists()]
    moves = {stage / name: Path(real) for name, real in action.outputs.items()}
    if action.output_folder:
        os.makedirs(action.output_folder, exist_ok=True)
        moves = {path: real for path, real in moves.items() if real != Path(action.output_folder)}
        moves |= {path: Path(action.output_folder, path.name) for path in written}
    for path in set(written) - moves.keys():
        raise KilnError(f"comes with {path.name}, which is no declared output", "Set in_folder = True.", action.product)
    for path, real in moves.items():
        # A rule declares the calls wherever it may be cross-compiled, and Bazel has no optional output.
        if path.name.endswith(STORED_CALLS) and not path.exists():
            path.touch()
        os.replace(path, real)
