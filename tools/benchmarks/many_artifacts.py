"""How the no-change build grows with the number of artifacts, beside plain scripts.

The plain project has one `env.Command` an artifact, each depending on every file of the compiler tree. Its commands
only touch their targets: a build with nothing to do never runs them. Ours are copies of one small warp, for the same
reason: each has its own receipt and is checked on its own. Chunked, each of ours is several files.
"""

import argparse
import importlib.util
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SITE_SCONS = Path(__file__).absolute().parents[2] / "site_scons"
PROJECTS = {
    "modelkiln": """
import modelkiln
DefaultEnvironment(tools=[])
env = Environment(tools=[modelkiln.generate], MODELKILN_COMPILER_TREE=ARGUMENTS["tree"])
for number in range(int(ARGUMENTS["count"])):
    frame, chunks = modelkiln.Nv12.for_camera(64, 48), int(ARGUMENTS["chunks"]) or False
    env.TinygradWarp(f"out/{number}.pkl", frame=frame, size=(32, 16), chunks=chunks)
""",
    "plain": """
from pathlib import Path
DefaultEnvironment(tools=[])
Decider("MD5-timestamp")
env = Environment(tools=[])
files = [File(str(path)) for path in Path(ARGUMENTS["tree"], "tinygrad").rglob("*.py")]
for number in range(int(ARGUMENTS["count"])):
    env.Command(f"out/{number}.pkl", files, Touch("$TARGET"))
""",
}


def cpu_seconds(folder: Path, *arguments: str) -> float:
    environment = {**os.environ, "PYTHONPATH": str(SITE_SCONS), "MODELKILN_CACHE": str(folder.parent / "cache")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each run would compile modelkiln's source
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "SCons", "-s", "-j8", *arguments], cwd=folder, env=environment, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def no_change(top: Path, arguments: list[str], runs: int) -> list[float]:
    """Each project's median. They take turns."""

    def stamps() -> list[int]:
        return [path.stat().st_ctime_ns for path in sorted(top.glob("*/out/*"))]

    for name in PROJECTS:
        cpu_seconds(top / name, *arguments)
    built = stamps()
    turns = [[cpu_seconds(top / name, *arguments) for name in PROJECTS] for _ in range(runs)]
    if stamps() != built:
        sys.exit("a project rebuilt something with nothing changed")
    return [statistics.median(seconds) for seconds in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[5, 50, 500], metavar="N")
    parser.add_argument("--runs", type=int, default=9, help="the median of this many runs counts")
    parser.add_argument("--compiler-tree", type=Path, metavar="DIR", help="by default, the installed tinygrad")
    args = parser.parse_args()
    if (tree := args.compiler_tree) is None:
        if (installed := importlib.util.find_spec("tinygrad")) is None or installed.origin is None:
            parser.error("tinygrad is not installed: give --compiler-tree")
        tree = Path(installed.origin).parents[1]
    print("| artifacts | modelkiln, CPU s | plain scripts, CPU s | ratio |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as top:
        for name, text in PROJECTS.items():
            Path(top, name).mkdir()
            Path(top, name, "SConstruct").write_text(text)
        for count in sorted(set(args.counts)):
            for label, chunk_size in (("", 0), (", chunked", 2048)):
                arguments = [f"count={count}", f"chunks={chunk_size}", f"tree={os.path.abspath(tree)}"]
                ours, plain = no_change(Path(top), arguments, args.runs)
                print(f"| {count}{label} | {ours:.2f} | {plain:.2f} | {ours / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
