"""Our CUDA kernels through NVRTC, with no GPU. `test_cuda.py` runs them."""

import random

import numpy as np
import pytest

from modelkiln.compiler.staged_weights import in_stages
from modelkiln.kernels.cuda import tiles
from modelkiln.kernels.machine import Machine
from modelkiln.native import compilers
from tests.compiler.recording import kernels_for
from tests.kernels import gpu_graphs
from tests.kernels.graphs import in_halves, kind_of, one_of_each_kind
from tests.kernels.nvrtc import point_tinygrad_at_nvrtc
from tests.onnx_models import save

ORIN, HOPPER = Machine.cuda(16, has_warpgroups=False), Machine.cuda(132, has_warpgroups=True)


def compiled_kinds(source, machine, architecture):
    """As machine code, because only the assembler checks the instructions that we write by hand."""
    point_tinygrad_at_nvrtc()
    from tinygrad.runtime.support.compiler_cuda import NVRTCCompiler

    kernels = {kernel.source(): kernel for kernel in kernels_for(source, machine)}.values()
    for kernel in kernels:
        binary = compilers.compiled(kernel.source(), architecture)
        if not machine.has_warpgroups:
            assert f".target {architecture}".encode() in binary
            (assembling := NVRTCCompiler(architecture, ptx=False)).compile_options.append("-default-device")
            binary = assembling.compile(kernel.source())
        assert binary.startswith(b"\x7fELF")
    return {kind_of(kernel.name) for kernel in kernels}, "".join(kernel.source() for kernel in kernels)


@pytest.mark.parametrize(("form", "architecture"), [("fp32", "sm_80"), ("tf32", "sm_89"), ("float16", "sm_120")])
def test_every_kind_of_kernel_compiles(tmp_path, form, architecture):
    source = one_of_each_kind().save(tmp_path / "m.onnx")
    if form == "float16":
        in_halves(source)
    kinds, _ = compiled_kinds(source, Machine.cuda(108, False, allows_tf32=form == "tf32"), architecture)
    assert kinds == {
        "attention", "average_pool", "concat", "conv", "depthwise", "layer_norm", "matmul", "max_pool", "mean",
        "resample", "softmax",
    }  # fmt: skip


@pytest.mark.parametrize(("machine", "architecture"), [(ORIN, "sm_87"), (HOPPER, "sm_90")], ids=["Orin", "Hopper"])
@pytest.mark.parametrize("make", [gpu_graphs.large_floats, gpu_graphs.large_integers])
def test_pipelined_products_compile(tmp_path, machine, architecture, make):
    source = make().save(tmp_path / "m.onnx")
    if make is gpu_graphs.large_floats:
        in_halves(source)
    kinds, text = compiled_kinds(source, machine, architecture)
    assert "fold" in kinds and "cp.async" in text and ("wgmma" in text) == machine.has_warpgroups


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_masked_attention_is_one_kernel(tmp_path, dtype):
    source = save(tmp_path / "m.onnx", gpu_graphs.masked_attention(dtype)[0])
    assert compiled_kinds(source, ORIN, "sm_87")[0] == {"attention"}


@pytest.mark.parametrize("machine", [ORIN, HOPPER, Machine.cuda(114, has_warpgroups=True)])
def test_every_chosen_tile_has_two_stages_and_fits_its_processor(machine):
    draw = random.Random(0)
    for _ in range(300):
        problem = tiles.Problem(33 + int(2 ** draw.uniform(0, 20)), *(8 * int(2 ** draw.uniform(0, 11)) for _ in "cd"))
        tile = tiles.choose(machine, problem, table := draw.choice([0, 1024]))
        size = tile.stages * (tile.rows + tile.columns) * (128 if machine.has_warpgroups else 64) + table
        assert tile.stages >= 2 and size <= ((227 << 10) // tile.resident if machine.has_warpgroups else 48 << 10)
        assert tile.split == 1 or tile.grid(machine, problem).blocks == tile.count(problem) * tile.split


@pytest.mark.parametrize("machine", [ORIN, HOPPER])
@pytest.mark.parametrize("term_bytes", [1, 2])
def test_staged_weights_hold_each_weight_once_in_its_own_step(machine, term_bytes):
    weights, packing = 1 + np.arange(300 * 40).reshape(300, 40), in_stages(machine, (0, 1), term_bytes)
    packed = packing.pack(weights)
    assert packed.shape == packing.packed_shape(weights.shape)
    for number, step in enumerate(packed):
        np.testing.assert_array_equal(np.sort(step[step > 0]), weights[number * packing.step :][: packing.step].ravel())
