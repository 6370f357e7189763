"""Run one kernel's programs on the same made-up data, to time them and to compare their results."""

import itertools
from typing import Any

import numpy as np
from tinygrad import dtypes
from tinygrad.codegen.opt.postrange import args_from_ast
from tinygrad.engine.realize import time_call
from tinygrad.helpers import ansistrip
from tinygrad.uop.ops import Ops, UOp

from modelkiln.backends.tinygrad.internals.buffers import Array, copy_in
from modelkiln.backends.tinygrad.internals.generation import Pending
from modelkiln.oracles.inputs import made_up


class Trial:
    def __init__(self, kernel: Pending, default: Any, tolerance: float) -> None:
        ast, renderer = kernel
        self.name, self._outputs, self._tolerance = ansistrip(default.arg.name), default.arg.outs, tolerance
        buffers, _ = args_from_ast(ast.src[1].sink() if ast.op is Ops.PROGRAM else ast, renderer.target.device)
        self._buffers = [buffer.allocate() for buffer in buffers]
        self._arguments = [UOp.from_buffer(buffer) for buffer in buffers]
        random = np.random.default_rng(0)
        # Mixed signs expose more mistakes, but some kernels take roots or logarithms.
        for least in (-1.0, 0.1):
            data = [made_up(None, (buffer.size,), _array_type(buffer), random, least) for buffer in buffers]
            for buffer, array in zip(buffers, data, strict=True):
                copy_in(buffer, array.view(np.uint8).data)
            self._before = {slot: data[slot] for slot in self._outputs}
            self._expected = self._results(default)
            if all(np.isfinite(array).all() for array in self._expected):
                break

    def seconds(self, program: Any, runs: int, give_up: float = np.inf) -> float:
        least = np.inf
        for seconds in itertools.islice(time_call(program.call(*self._arguments)), runs):
            if (least := min(least, seconds)) > give_up:
                break
        return float(least)

    def agrees(self, program: Any) -> bool:
        """Whether `program` gives the default program's results, up to the order of its sums."""
        for actual, expected in zip(self._results(program), self._expected, strict=True):
            tolerance = (
                {2: 2e-2, 4: self._tolerance, 8: self._tolerance}[expected.itemsize]
                if expected.dtype.kind == "f"
                else 0
            )
            scale = np.abs(expected[np.isfinite(expected)]).mean(dtype=np.float64) if tolerance else 0
            if not np.allclose(actual, expected, tolerance, tolerance * np.nan_to_num(scale), equal_nan=True):
                return False
        return True

    def _results(self, program: Any) -> list[Array]:
        for slot, array in self._before.items():
            copy_in(self._buffers[slot], array.view(np.uint8).data)
        self.seconds(program, 1)
        return [np.frombuffer(self._buffers[slot].as_memoryview(), a.dtype).copy() for slot, a in self._before.items()]


def _array_type(buffer: Any) -> np.dtype[Any]:
    """The numpy type to fill a buffer with. Types other than floats get integers of their width."""
    is_float = buffer.dtype in (dtypes.float16, dtypes.float32, dtypes.float64)
    return np.dtype(f"{'f' if is_float else 'i'}{buffer.dtype.itemsize}")
