"""Our CUDA kernels through NVRTC, with no GPU. `test_cuda.py` runs them."""

import pytest

from modelkiln.kernels.machine import Machine
from modelkiln.native import compilers
from tests.compiler.recording import kernels_for
from tests.kernels.graphs import in_halves, kind_of, one_of_each_kind
from tests.kernels.nvrtc import point_tinygrad_at_nvrtc


@pytest.mark.parametrize(("form", "architecture"), [("fp32", "sm_80"), ("tf32", "sm_87"), ("float16", "sm_90")])
def test_every_kind_of_kernel_compiles(tmp_path, form, architecture):
    point_tinygrad_at_nvrtc()
    from tinygrad.runtime.support.compiler_cuda import NVRTCCompiler

    source = one_of_each_kind().save(tmp_path / "m.onnx")
    if form == "float16":
        in_halves(source)
    kernels = {kind_of(kernel.name): kernel for kernel in kernels_for(source, Machine.cuda(allows_tf32=form == "tf32"))}
    kinds = {"attention", "average_pool", "conv", "depthwise", "layer_norm", "matmul", "max_pool", "softmax"}
    assert kernels.keys() == kinds
    for kernel in kernels.values():
        assert f".target {architecture}".encode() in compilers.compiled(kernel.source(), architecture)
        # As machine code, because only the assembler checks the instructions that we write by hand.
        assert NVRTCCompiler(architecture, ptx=False).compile(kernel.source()).startswith(b"\x7fELF")
