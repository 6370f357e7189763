"""A C library's call beside `Session`'s, and its start beside onnxruntime's. One thread, on x86-64.

    python -m tools.benchmarks.library [--turns 30]

The cost over its kernels is the time of a copy of the library in which each kernel returns at once, with the core's
caches overwritten before each call. Run it on a quiet machine.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import modelkiln
from modelkiln.backends.c.interface import Interface
from modelkiln.core.receipt import read_receipt
from tools.benchmarks import subjects

MODELS = {"policy": subjects.write_policy, "ResNet-18": subjects.write_resnet18, "MiniLM": subjects.write_minilm}
TURN_SECONDS, STARTS, X86_RETURN = 0.1, 9, b"\xc3"
# Its imports are not timed.
ONNXRUNTIME = """
import time, numpy, onnxruntime
inputs, options = dict(numpy.load("inputs.npz")), onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
start = time.perf_counter()
onnxruntime.InferenceSession("net.onnx", options).run(None, inputs)
print(time.perf_counter() - start)
"""


class Timer:
    """A running library_timer.c."""

    def __init__(self, program: Path) -> None:
        start, pipe = time.perf_counter(), subprocess.PIPE
        self._process = subprocess.Popen([program, program.with_name("inputs.bin")], stdin=pipe, stdout=pipe, text=True)
        assert self._process.stdout and self._process.stdout.readline() == "done\n"
        self.seconds_to_first_result = time.perf_counter() - start

    def median(self, calls: int, megabytes_between: int = 0) -> float:
        assert self._process.stdout
        print(calls, megabytes_between, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def close(self) -> "Timer":
        self._process.communicate()
        return self


def build(folder: Path) -> dict[str, np.ndarray]:
    """Build the pickle, the program, and the program with no kernels. Returns the inputs."""

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=folder, env=subjects.clean_environment(), check=True)

    run(sys.executable, "-m", "modelkiln", "-q", "library", "net.onnx", "net")
    run(sys.executable, "-m", "modelkiln", "-q", "model", "net.onnx", "net.pkl")
    interface, random = (
        Interface.from_json(read_receipt(folder / "libnet.a").details["interface"]),
        np.random.default_rng(0),
    )
    inputs = {port.name: random.uniform(0, 2, port.shape).astype(port.dtype) for port in interface.having("input")}
    np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
    (folder / "inputs.bin").write_bytes(b"".join(array.tobytes() for array in inputs.values()))
    sizes = [str(port.size) for port in interface.parameters]
    call = f"net_run(instance, {', '.join(f'arrays[{index}]' for index, _ in enumerate(sizes))})"
    (folder / "ports.h").write_text(
        f"#define INPUTS {len(inputs)}\n#define SIZES {', '.join(sizes)}\n#define RUN {call}\n"
    )

    run("ar", "x", "libnet.a")
    run("objcopy", "--dump-section", ".text.kernels=kernels.bin", "model.o")
    (folder / "kernels.bin").write_bytes(X86_RETURN * (folder / "kernels.bin").stat().st_size)
    run("objcopy", "--update-section", ".text.kernels=kernels.bin", "model.o")
    for program, objects in (("whole", []), ("hollow", ["model.o"])):
        run(
            "cc",
            "-O2",
            "-I.",
            subjects.HERE / "library_timer.c",
            *objects,
            "libnet.a",
            "-lm",
            "-pthread",
            "-o",
            program,
        )
    return inputs


def row(folder: Path, turns: int) -> str:
    inputs = build(folder)
    timer, session = Timer(folder / "whole"), modelkiln.Session(folder / "net.pkl", threads=1)
    calls = max(3, round(TURN_SECONDS / timer.median(3)))

    def session_call() -> float:
        start = time.perf_counter()
        session.run(**inputs)
        return time.perf_counter() - start

    pairs = [(timer.median(calls), statistics.median(session_call() for _ in range(calls))) for _ in range(turns)]
    timer.close()
    overhead = (hollow := Timer(folder / "hollow")).median(1001, megabytes_between=4)
    hollow.close()
    starts = [
        (
            Timer(folder / "whole").close().seconds_to_first_result,
            float(subprocess.check_output([sys.executable, "-c", ONNXRUNTIME], cwd=folder)),
        )
        for _ in range(STARTS)
    ]
    return f"{_compared(pairs)} | {overhead * 1e6:.1f} | {_compared(starts)}"


def _compared(pairs: list[tuple[float, float]]) -> str:
    """Our median in milliseconds, and the median of the ratios."""
    ours, ratio = statistics.median(own for own, _ in pairs), statistics.median(own / peer for own, peer in pairs)
    return f"{ours * 1e3:.3g} | {ratio:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=30, help="how often the library and Session take turns")
    turns = parser.parse_args().turns
    print("| model | a call, ms | of `Session` | over its kernels, µs | first result, ms | of onnxruntime |")
    print("|---" * 6 + "|")
    for name, write in MODELS.items():
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            write(Path(folder, "net.onnx"))
            print(f"| {name} | {row(Path(folder), turns)} |", flush=True)


if __name__ == "__main__":
    main()
