"""Runs ONNX's node conformance suite through `modelkiln model`, and judges each artifact by the suite's own outputs.

    python -m tools.conformance [--sample N] [--match REGEX] [--target NAME | --library] [--results FILE] [--jobs N]

A case whose shapes come from its inputs is refused, with advice to freeze them. The tool follows that advice, as a
user would, and counts those cases apart. The exit status is 1 if any case is wrong, fails its own check or ends
in a traceback. With --library each case is built by `modelkiln library`, and called from a C program.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import queue
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import modelkiln
from modelkiln.app.variables import open_session
from modelkiln.core.receipt import read_receipt
from modelkiln.core.session import Session
from modelkiln.frontends.cli.main import main as modelkiln_main
from modelkiln.onnx.arrays import NUMPY_TYPES, in_whole_bytes
from modelkiln.toolchain.cpu import this_machine

RIGHT, FROZEN, REFUSED, WRONG, TRACEBACK = "right", "right with constants", "refused", "wrong", "traceback"
# In place of a target.
LIBRARY = "library"
# Compiled wrongly, and stopped by the build's check.
FAILED_CHECK = "failed its own check"
_FAILED_CHECK = re.compile(r'output ".*" (differs from|is not finite)|the library (crashed|failed)|could be linked')
# The suite's rtol is one step of float16 and a fraction of one of bfloat16; these allow four steps.
# Its atol, 1e-7, is less than one step of float32 near 1.
_LEAST_TOLERANCES = {"float16": (4e-3, 1e-3), "bfloat16": (3.2e-2, 8e-3)}
_LEAST_ATOL = 1e-6
_CRASH = re.compile(r"Traceback|MODELKILN_DEBUG|the worker (failed|crashed|was killed)")


def collect() -> list[Any]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def judge(case: Any, session: Session, folder: Path, target: str = "cpu") -> tuple[str, str]:
    """One case's outcome, and what there is to say about it."""
    source, sample, artifact = (folder / f"{case.name}{suffix}" for suffix in (".onnx", ".npz", ".pkl"))
    graph, (given, expected) = case.model.graph, case.data_sets[0]
    inputs = {port.name: _array(value) for port, value in zip(graph.input, given, strict=False)}
    if any(value is None for value in given):
        return REFUSED, "an artifact has no way to leave an optional input out"
    onnx.save(case.model, source)
    np.savez(sample, **{name: _storable(array) for name, array in inputs.items() if array.dtype != object})
    shapes = [f"--shape={name}={'x'.join(map(str, array.shape))}" for name, array in inputs.items()]
    command = ["model", str(source), str(artifact), "--target", target]
    if target == LIBRARY:
        artifact, target = folder / "libnet.a", "cpu"
        command = ["library", str(source), str(artifact)]
    command += ["--sample", str(sample), *shapes]
    frozen: dict[str, str] = {}
    while message := _failure([*command, *frozen.values()], session):
        advised = [
            name for group in re.findall(r"constants=\{(.*?)\}", message) for name in re.findall(r'"(.*?)"', group)
        ]
        if _CRASH.search(message) or frozen.keys() >= set(advised):
            outcome = (
                TRACEBACK if _CRASH.search(message) else FAILED_CHECK if _FAILED_CHECK.search(message) else REFUSED
            )
            return outcome, message.replace(f"{source}: ", "").strip()
        frozen |= {name: f"--constant={name}={json.dumps(inputs[name].tolist())}" for name in advised}
    live = {name: array for name, array in inputs.items() if name not in frozen}
    actual = call_library(artifact, live) if command[0] == LIBRARY else modelkiln.run(artifact, **live)
    # Under FLOAT16=1 a product rounds its operands to float16, whatever their type.
    rtol, atol = (2e-2, 4e-3) if "FLOAT16" in modelkiln.Target(target).all_settings else (case.rtol, case.atol)
    for port, value in zip(graph.output, expected, strict=True):
        if not _agrees(actual[port.name], _array(value), rtol, atol):
            return WRONG, f'output "{port.name}"'
    (check,) = read_receipt(artifact).checks
    return FROZEN if frozen else RIGHT, f"{check.status}: {check.note}"


def call_library(library: Path, inputs: dict[str, Any]) -> dict[str, Any]:
    from modelkiln.backends.c.interface import Interface
    from modelkiln.backends.c.worker.caller import calling

    interface = Interface.from_json(read_receipt(library).details["interface"])
    with calling(library, library.with_name(f"{interface.name}.h"), interface, this_machine()) as caller:
        return dict(caller.call(inputs))


def _failure(command: list[str], session: Session) -> str | None:
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            return printed.getvalue() if modelkiln_main(command, session) else None
        except Exception as error:
            return f"Traceback: {error!r}"


def _array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.empty(0, object) if value is None or isinstance(value, list) else np.asarray(value)


def _storable(array: Any) -> Any:
    """numpy cannot read back an .npz file of float8_e5m2, but can one of its bytes."""
    return array if array.dtype.name in NUMPY_TYPES else array.view(f"V{array.itemsize}")


def _agrees(actual: Any, expected: Any, rtol: float, atol: float) -> bool:
    expected = in_whole_bytes(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if "float" not in expected.dtype.name:
        return bool(np.array_equal(actual, expected))
    least_rtol, least_atol = _LEAST_TOLERANCES.get(expected.dtype.name, (0, _LEAST_ATOL))
    with np.errstate(invalid="ignore"):
        wide = actual.astype(np.float64), expected.astype(np.float64)
    return bool(np.allclose(*wide, max(rtol, least_rtol), max(atol, least_atol), equal_nan=True))


def judge_all(cases: list[Any], target: str, jobs: int) -> Iterator[tuple[str, str, str]]:
    """Each case's name, outcome and note, as they finish. The jobs are processes, as each captures what it prints."""
    forking = multiprocessing.get_context("fork")
    taken, judged = forking.Value("i", 0), forking.Queue()

    def take() -> int:
        with taken.get_lock():
            taken.value += 1
            return int(taken.value) - 1

    def work(temporary: str) -> None:
        with open_session({"MODELKILN_CACHE": str(Path(temporary, "cache")), **os.environ}, jobs=1) as session:
            while (index := take()) < len(cases):
                with tempfile.TemporaryDirectory(dir=temporary) as folder:
                    try:
                        judged.put((cases[index].name, *judge(cases[index], session, Path(folder), target)))
                    except Exception as error:
                        judged.put((cases[index].name, TRACEBACK, repr(error)))

    with tempfile.TemporaryDirectory() as temporary:
        workers = [forking.Process(target=work, args=(temporary,)) for _ in range(min(jobs, len(cases)))]
        for worker in workers:
            worker.start()
        while any(worker.is_alive() for worker in workers) or not judged.empty():
            with contextlib.suppress(queue.Empty):
                yield judged.get(timeout=0.5)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", type=int, metavar="N", help="this many cases, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--library", dest="target", action="store_const", const=LIBRARY, help="build C libraries")
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases with such a name")
    parser.add_argument("--results", type=Path, metavar="FILE", help="a line a case; those it has are not run again")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="judge this many cases at once")
    args = parser.parse_args()
    cases = [case for case in collect() if re.search(args.match, case.name)]
    cases = random.Random(args.seed).sample(cases, min(args.sample, len(cases))) if args.sample else cases
    lines = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    outcomes = {name: outcome for name, outcome, _ in map(json.loads, lines)}
    for name, outcome, note in judge_all([case for case in cases if case.name not in outcomes], args.target, args.jobs):
        outcomes[name] = outcome
        if outcome not in (RIGHT, FROZEN):
            print(f"{name}: {outcome}: {note}", flush=True)
        if args.results:
            with args.results.open("a") as results:
                print(json.dumps([name, outcome, note]), file=results)
    for name in (case.name for case in cases if case.name not in outcomes):
        outcomes[name] = TRACEBACK
        print(f"{name}: {TRACEBACK}: the process that judged it died")
    counts = Counter(outcomes[case.name] for case in cases)
    for outcome in (RIGHT, FROZEN, REFUSED, FAILED_CHECK, WRONG, TRACEBACK):
        print(f"{outcome:>20} {counts[outcome]:5} {counts[outcome] / max(len(cases), 1):7.1%}")
    return 1 if counts[WRONG] or counts[FAILED_CHECK] or counts[TRACEBACK] else 0


if __name__ == "__main__":
    sys.exit(main())
