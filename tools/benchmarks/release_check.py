"""`modelkiln release check` on a tree of real artifacts, beside hashing them and beside loading them.

    python -m tools.benchmarks.release_check [--repeats 5]

The tree holds all-MiniLM-L6-v2 in chunks, ResNet-18 in each container, four warps and tinygrad. Files are in the page
cache. Each time is that of a whole process.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from modelkiln.app.variables import open_session
from modelkiln.core.receipt import SUFFIX
from modelkiln.frontends.cli.main import main as modelkiln
from tools.benchmarks import subjects
from tools.benchmarks.sampling import run_sampled

_HASH = "import hashlib, sys\nfor name in sys.argv[1:]: hashlib.file_digest(open(name, 'rb'), 'sha256')"
_LOAD = "import modelkiln, sys\nfor name in sys.argv[1:]: modelkiln.load(name)"


def write_tree(tree: Path, scratch: Path) -> list[Path]:
    """Returns the artifacts."""
    subjects.copy_compiler_tree(tree)
    subjects.write_minilm(minilm := scratch / "minilm.onnx")
    subjects.write_resnet18(resnet := scratch / "resnet18.onnx")
    commands = {
        "minilm": ["model", "--chunks", "--container=frames", str(minilm)],
        **{f"resnet18_{name}": ["model", f"--container={name}", str(resnet)] for name in ("plain", "frames", "arena")},
        **{name: ["warp", *subjects.warp_arguments(warp), "--output"] for name, warp in subjects.warps().items()},
    }
    paths = [tree / "models" / f"{name}.pkl" for name in commands]
    variables = {"MODELKILN_CACHE": str(scratch / "cache"), "MODELKILN_COMPILER_TREE": str(tree / "tinygrad_repo")}
    with open_session(subjects.clean_environment() | variables) as session:
        for path, words in zip(paths, commands.values(), strict=True):
            if modelkiln([*words, str(path)], session):
                sys.exit(1)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5, help="the median counts")
    repeats = range(parser.parse_args().repeats)
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as name:
        artifacts = write_tree(tree := Path(name, "tree"), Path(name))
        files = [path for path in (tree / "models").iterdir() if not path.name.endswith(SUFFIX)]
        megabytes = sum(path.stat().st_size for path in files) / 1e6
        environment = subjects.clean_environment() | {"MODELKILN_CACHE": "off", "DEV": "CPU"}

        def seconds(*arguments: str | Path) -> float:
            runs = [run_sampled([sys.executable, *arguments], environment, tree, every=60) for _ in repeats]
            return statistics.median(run.wall_seconds for run in runs)

        check = ("-m", "modelkiln", "release", "check", ".", "--target=cpu")
        rows = {"SHA-256 of the files": seconds("-c", _HASH, *files), "loading each": seconds("-c", _LOAD, *artifacts)}
        rows["`release check`"] = seconds(*check)
        for receipt in tree.glob(f"models/*{SUFFIX}"):
            receipt.unlink()
        rows["`release check`, no receipts"] = seconds(*check)
    hashing, loading, *_ = rows.values()
    print(
        f"\n| {len(artifacts)} artifacts, {megabytes:.0f} MB | seconds | of hashing | of loading |\n" + "|---" * 4 + "|"
    )
    for what, took in rows.items():
        print(f"| {what} | {took:.2f} | {took / hashing:.2f} | {took / loading:.2f} |")


if __name__ == "__main__":
    main()
