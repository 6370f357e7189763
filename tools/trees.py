"""Build and check a small model and a warp on each tinygrad tree in a folder, and print a table.

    python -m tools.trees FOLDER [--target cpu --target qcom-cl] [--commits CLONE REVISION...]

Each folder in FOLDER holds a `tinygrad/`. `--commits` first exports those revisions of a clone into it.
"""

import argparse
import dataclasses
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelkiln.app.variables import open_session
from modelkiln.backends.tinygrad.internals.contract import COSTS
from modelkiln.backends.tinygrad.recipes.geometry import Nv12, Warp
from modelkiln.backends.tinygrad.recipes.host import find_host
from modelkiln.backends.tinygrad.recipes.model import ModelRecipe
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.backends.tinygrad.recipes.warp import WarpRecipe
from modelkiln.base.errors import KilnError
from modelkiln.core.pipeline import build
from modelkiln.core.session import Session


def write_model(path: Path, seed: int = 0) -> None:
    """A convolution with an open batch size, an input to freeze, and state."""
    weight = np.random.default_rng(seed).normal(size=(4, 4, 3, 3)).astype(np.float32) / 6
    shapes: dict[str, list[int | str]] = {"x": ["batch", 4, 4, 4], "gain": [1], "h": ["batch", 4, 2, 2]}
    nodes = [
        helper.make_node("Conv", ["x", "weight"], ["features"]),
        helper.make_node("Relu", ["features"], ["positive"]),
        helper.make_node("Add", ["positive", "h"], ["next_h"]),
        helper.make_node("Mul", ["h", "gain"], ["y"]),
    ]
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shapes["h"]) for name in ("next_h", "y")]
    graph = helper.make_graph(nodes, "small", inputs, outputs, [numpy_helper.from_array(weight, "weight")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def cells(tree: Path, target_name: str, folder: Path, session: Session, rebuild: bool) -> list[str]:
    """For one tree and target: the model, the warp, and the optimizations that are on. Errors go to stderr."""
    target = Target(target_name, compiler_tree=tree)
    write_model(source := folder / "model.onnx")
    model = ModelRecipe(
        output=folder / "model.pkl", source=source, target=target, shapes={"batch": 1}, constants={"gain": [0.5]}
    )
    warp = WarpRecipe(output=folder / "warp.pkl", target=target, warp=Warp(Nv12.for_camera(64, 48), (16, 8)))
    found = []
    for recipe in (model, warp):
        try:
            receipt = build(recipe, session).receipt
            found.append("verified" if all(check.status == "passed" for check in receipt.checks) else "not verified")
            if rebuild:
                again = build(dataclasses.replace(recipe, output=folder / f"second {recipe.kind}.pkl"), session)
                found[-1] += ", exact" if again.receipt.artifact == receipt.artifact else ", other bytes"
        except KilnError as error:
            print(f"{tree.name}, {target_name}: {error}", file=sys.stderr)
            found.append("fails")
    try:
        off = find_host(target, session).off
    except KilnError:
        off = dict.fromkeys(COSTS, "")
    return [*found, (", ".join(name for name in COSTS if name not in off) or "none") if off else "all"]


def export(clone: str, revision: str, folder: Path) -> None:
    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", "-C", clone, *arguments], capture_output=True, check=True).stdout

    name = git("log", "-1", "--format=%cs-%h", "--abbrev=8", revision).decode().strip()
    runner = git("ls-tree", "--name-only", revision, "extra/onnx.py", "extra/onnx_parser.py").decode().split()
    with tarfile.open(fileobj=io.BytesIO(git("archive", revision, "tinygrad", *runner))) as archive:
        archive.extractall(folder / name, filter="data")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", action="append", help="cpu by default; repeat for more")
    parser.add_argument("--commits", nargs="+", metavar=("CLONE", "REVISION"), default=[])
    parser.add_argument("--rebuild", action="store_true", help="build each file twice, and compare the bytes")
    args = parser.parse_args()
    for revision in args.commits[1:]:
        export(args.commits[0], revision, args.folder)
    if not (trees := sorted(path.parent for path in args.folder.absolute().glob("*/tinygrad"))):
        parser.error(f"no folder in {args.folder} holds a tinygrad/")
    targets, failed = args.target or ["cpu"], False
    headings = [
        "tree",
        *(f"{target}: {column}" for target in targets for column in ("model", "warp", "optimizations on")),
    ]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for tree in trees:
        row = [tree.name]
        for target in targets:
            with tempfile.TemporaryDirectory() as folder, open_session(dict(os.environ), jobs=1) as session:
                uncached = dataclasses.replace(session, stores=(), report=lambda line: print(line, file=sys.stderr))
                row += cells(tree, target, Path(folder), uncached, args.rebuild)
        failed |= "fails" in row
        print(f"| {' | '.join(row)} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
