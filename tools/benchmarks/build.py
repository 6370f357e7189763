"""The cost of `scons -j8` with modelkiln beside plain scripts, on four warps and ResNet-18.

    python -m tools.benchmarks.build [--compiler-tree FOLDER] [--target NAME] [--model FILE] [--runs N] [--short]

Plain scripts are one command an artifact, which depends on every file of the compiler tree, with a CacheDir and with
tinygrad's own kernel cache. Its commands use relative paths. Ours includes verification. Both sides go through the same
edits, one after the other, and each row is the run with the median ratio of CPU time. In the row for "its own script",
modelkiln runs the plain script for the model, and checks its pickle.
"""

import argparse
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from modelkiln.core.job import Json
from tools.benchmarks import subjects
from tools.benchmarks.sampling import Sampled, run_sampled

_START = """\
import os, sys
DefaultEnvironment(tools=[])
Decider("MD5-timestamp")
CacheDir(os.environ["XDG_CACHE_HOME"] + "/scons")
"""
_PLAIN = """\
import glob
env = Environment(tools=[], ENV={**os.environ, "PYTHONPATH": Dir("tinygrad_repo").abspath})
tree = [f for f in glob.glob("tinygrad_repo/**", recursive=True) if os.path.isfile(f) and "pycache" not in f]
def compiled(target, script, arguments, sources=()):
    command = [sys.executable, f"scripts/{script}", *arguments, target]
    env.Command(target, [*tree, *Glob("scripts/*.py"), *sources], Action([command], "$TARGET: compiled in a script"))
compiled("model.pkl", "compile_onnx.py", ["--out-of-band", "model.onnx"], ["model.onnx"])
"""
_OURS = """\
import modelkiln
from modelkiln import Nv12
env = Environment(tools=[modelkiln.generate], MODELKILN_COMPILER_TREE=Dir("tinygrad_repo"))
env.TinygradModel("model.pkl", "model.onnx", container="frames")
"""
_OWN_SCRIPT = """\
env.TinygradScript("scripted.pkl", "scripts/compile_onnx.py", args=["--out-of-band", "model.onnx", "$TARGET"])
"""
# Within a run, the build with nothing to do is timed this often, and the median counts.
REPEATS = 5
SHORT = 4


class Side:
    def __init__(self, folder: Path, is_ours: bool, model: Path, args: argparse.Namespace) -> None:
        self.folder, self.checkout, self._is_ours = folder, folder / "first", is_ours
        subjects.copy_compiler_tree(self.checkout, args.compiler_tree)
        shutil.copytree(subjects.PLAIN, self.checkout / "scripts", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(model, self.checkout)
        body = _OURS + subjects.warp_declarations() if is_ours else _PLAIN + _plain_warps()
        (self.checkout / "SConstruct").write_text(_START + body)
        settings = {"MODELKILN_TARGET": args.target}
        settings = settings if is_ours else subjects.plain_settings(args.target, args.compiler_tree)
        self._environment = {**subjects.clean_environment(), **settings, "XDG_CACHE_HOME": str(folder / "cache")}

    def scons(self, *arguments: str) -> Sampled:
        (self.folder / "cache").mkdir(exist_ok=True)
        command = [sys.executable, "-m", "SCons", "-Q", "-j8", *arguments]
        return run_sampled(command, self._environment, self.checkout, 0.1)

    def append(self, name: str, text: str) -> None:
        (path := self.checkout / "tinygrad_repo" / name).parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            file.write(text)

    def scenarios(self) -> Iterator[tuple[str, Sampled]]:
        """Those that differ most between trees come first."""
        yield "cold, all caches empty", self.scons()
        self.append("tinygrad/runtime/ops_amd.py", "UNREAD = 1\n")
        yield "an edit to a file never read", self.scons()
        _scale_weights(self.checkout / "model.onnx")
        yield "new weights, same graph", self.scons()
        yield from self._with_its_own_script()
        yield "nothing changed", _median(self.scons)
        self.append("tinygrad/tensor.py", "# a comment\n")
        yield "a comment in tensor.py", self.scons()
        self.append("docs/index.md", "More.\n")
        self.append("test/test_new.py", "def test(): pass\n")
        yield "docs and tests in the tree", self.scons()
        built = shutil.ignore_patterns("__pycache__", "*.pkl*", ".sconsign*")
        self.checkout = shutil.copytree(self.checkout, self.folder / "second", ignore=built)
        yield "second checkout", self.scons()
        earlier = (tensor := self.checkout / "tinygrad_repo/tinygrad/tensor.py").read_bytes()
        self.append("tinygrad/tensor.py", "BRANCH = 1\n")
        yield "a branch with other compiler code", self.scons()
        tensor.write_bytes(earlier)
        yield "back to the earlier branch", self.scons()

    def _with_its_own_script(self) -> Iterator[tuple[str, Sampled]]:
        before = (sconstruct := self.checkout / "SConstruct").read_text()
        if self._is_ours:
            sconstruct.write_text(before + _OWN_SCRIPT)
            self.scons("scripted.pkl")
        _scale_weights(self.checkout / "model.onnx")
        yield "new weights, its own script", self.scons("scripted.pkl" if self._is_ours else "model.pkl")
        sconstruct.write_text(before)
        self.scons()


def _plain_warps() -> str:
    return "".join(
        f"compiled('{name}.pkl', 'compile_warp.py', {[*subjects.warp_arguments(warp), '--output']!r})\n"
        for name, warp in subjects.warps().items()
    )


def _median(run: Callable[[], Sampled]) -> Sampled:
    return sorted((run() for _ in range(REPEATS)), key=lambda each: each.cpu_seconds)[REPEATS // 2]


def _scale_weights(path: Path) -> None:
    import onnx

    model = onnx.load(path)
    for weight in model.graph.initializer:
        if (array := onnx.numpy_helper.to_array(weight)).dtype.kind == "f" and array.ndim > 1:
            weight.CopyFrom(onnx.numpy_helper.from_array(array * 1.01, weight.name))
    onnx.save(model, path)


def compare(name: str, peer: Sampled, ours: Sampled) -> Json:
    row = {
        side: {"compiles": ran.compiles}
        | {figure: getattr(ran, figure) for figure in ("cpu_seconds", "wall_seconds", "host_bytes")}
        for side, ran in (("peer", peer), ("ours", ours))
    }
    cpu, wall, memory = (row["ours"][figure] / row["peer"][figure] for figure in list(row["ours"])[1:])
    print(
        f"| {name} | {peer.cpu_seconds:.2f} | {ours.cpu_seconds:.2f} | {cpu:.3f} | {wall:.3f} | {memory:.2f} "
        f"| {row['peer']['compiles']}, {row['ours']['compiles']} |",
        flush=True,
    )
    return row


def one_run(args: argparse.Namespace) -> dict[str, tuple[Sampled, Sampled]]:
    """The peer's build and ours, for each scenario."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as name:
        model = Path(name, "model.onnx")
        if args.model:
            shutil.copy(args.model, model)
        else:
            subjects.write_resnet18(model)
        plain, ours = Side(Path(name, "plain"), False, model, args), Side(Path(name, "ours"), True, model, args)
        pairs = zip(plain.scenarios(), ours.scenarios(), strict=True)
        wanted = itertools.islice(pairs, SHORT if args.short else None)
        return {scenario: (peer, own) for (scenario, peer), (_, own) in wanted}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=Path, help="also write the figures here, as JSON")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--compiler-tree", type=Path, help="a folder that holds tinygrad/; 0.14.0 by default")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--model", type=Path, help="an ONNX file of fixed shapes, in place of ResNet-18")
    parser.add_argument("--short", action="store_true", help=f"only the first {SHORT} scenarios")
    args = parser.parse_args()
    runs, rows = [one_run(args) for _ in range(args.runs)], {}
    print("| scenario | plain CPU s | our CPU s | CPU ratio | wall ratio | memory ratio | compiles: plain, ours |")
    print("|---" * 7 + "|")
    for scenario in runs[0]:
        pairs = sorted((run[scenario] for run in runs), key=lambda pair: pair[1].cpu_seconds / pair[0].cpu_seconds)
        rows[scenario] = compare(scenario, *pairs[len(pairs) // 2])
    if args.report:
        report = {"version": 1, "provenance": subjects.provenance(), "scenarios": rows}
        args.report.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
