"""Integer sums are exact with each of x86's instructions, at the values where a saturating one is not.

Where this CPU lacks an instruction, its kernel is compiled as it is, and then run with plain C in that one's place.
"""

import ctypes
import mmap
import platform
import re

import numpy as np
import pytest

from modelkiln.backends.tinygrad.internals.launch import relocatable
from modelkiln.compiler.ir import Value
from modelkiln.kernels.cpu import dots, gathered, saturation
from modelkiln.kernels.epilogue import SUM, Epilogue
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import Packing
from modelkiln.kernels.window import Window
from modelkiln.native import compilers
from modelkiln.toolchain.cpu import can_run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 instructions")

STAND_IN = """#define PAIRS(a, b) ({ ints both; \\
  for (int i = 0; i < LANES; i++) both[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]; both; })
#define DOT(sums, row, column, step) for (int lane = 0; lane < LANES * RUN; lane++) \\
  sums[lane / RUN] += ((VECTOR(operand, LANES * RUN))(row))[lane] * (column)[lane];
"""


def run(kernel, cpu, *arrays):
    text, level = kernel.source(), cpu.partition("+")[0]
    code = relocatable(compilers.compiled(text, f"x86_64,{level}"))
    if not can_run(cpu):
        text = text.replace("__builtin_ia32_pmaddwd512", "PAIRS").replace('__asm__("" : "+v"(sum));', "")
        text, count = re.subn(r"#define DOT\(.*?[^\\]\n", lambda _: STAND_IN, text, flags=re.DOTALL)
        code = count == 1 and relocatable(compilers.compiled(text, "x86_64,x86-64-v2"))
    memory = mmap.mmap(-1, len(code), prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    memory.write(code)
    arguments = [np.zeros(kernel.shape, kernel.dtype), *map(np.ascontiguousarray, arrays)]
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    ctypes.CFUNCTYPE(None)(start)(*(ctypes.c_void_p(array.ctypes.data) for array in arguments))
    return arguments[0]


@pytest.mark.parametrize(
    ("cpu", "dtype", "may_saturate"),
    [
        ("x86-64-v3", "uint8", True),
        ("x86-64-v3+vnni", "int8", False),
        ("x86-64-v4", "int8", False),
        ("x86-64-v4", "uint8", True),
        ("x86-64-v4+vnni", "uint8", False),
    ],
)
def test_sums_are_exact(cpu, dtype, may_saturate):
    random, machine, limits = np.random.default_rng(0), Machine.cpu(cpu), np.iinfo(dtype)
    x, zero = random.choice([limits.min, limits.max, 77], (1, 1, 13, 203)).astype(dtype), np.array([9], dtype)
    w = random.integers(-40, 40, (203, 70)).astype(np.int8)
    w[:8], w[-3:, :5] = 127, -128
    width = gathered.panel_width(machine, 70, 13)
    dot = (dots.of_saturating_bytes if may_saturate else dots.of_bytes)(machine, width)
    panels, corrections = Packing((0, 1), width, run=dot.run).pack(w)[None], {}
    if dot.may_saturate:
        corrections["large_weights"] = saturation.large_weights(panels)
    if dot.operand != "int16":
        corrections["column_sums"] = w.sum(0, np.int32)
    operands = map(Value.of_array, (x, panels))
    kernel = gathered.integer_product(machine, dot, *operands, 70, Window(), Epilogue(SUM, "int32"), corrections)
    assert kernel.extensions == set(cpu.split("+")[1:])
    np.testing.assert_array_equal(run(kernel, cpu, x, panels, zero, *corrections.values()), (x.astype(int) - 9) @ w)
