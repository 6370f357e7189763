import os

from tinygrad import Tensor, codegen
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import CUDARenderer

from modelkiln.backends.tinygrad.internals.nvrtc import kept_rolled, starting_early
from modelkiln.native import compilers
from tests.kernels.nvrtc import point_tinygrad_at_nvrtc

SUM = "  for (int i = 0; i < 8; i++) {\n    total += shared[i];\n  }\n"
BARRIER = "  __syncthreads();\n  total = 0;\n"


def test_only_the_loop_after_a_barrier_is_kept_rolled():
    assert kept_rolled(SUM + BARRIER + SUM + SUM) == f"{SUM}{BARRIER}#pragma unroll 1\n{SUM}{SUM}"
    assert kept_rolled(SUM + BARRIER) == SUM + BARRIER


def test_the_edits_match_the_text_that_tinygrad_writes_for_a_shared_sum():
    point_tinygrad_at_nvrtc()
    (call,) = Tensor.empty(4, 1024).sum(1).schedule_linear().src
    source = codegen.to_program(call.src[0], CUDARenderer(Target("CUDA", arch="sm_80"))).src[2].arg
    assert "__syncthreads" in source and kept_rolled(source).count("#pragma unroll 1") == 1
    assert b"griddepcontrol.wait" in compilers.compiled(starting_early(source), "sm_100")
    assert b"griddepcontrol" not in compilers.compiled(starting_early(source), "sm_80")


def test_an_adjusted_renderer_compiles_with_pips_nvrtc_in_a_new_process(project):
    """This process has loaded NVRTC's builtins already, which would hide that `adjust` does not."""
    point_tinygrad_at_nvrtc()
    program = """if True:
        from tinygrad.helpers import Target
        from tinygrad.renderer.cstyle import CUDARenderer
        from modelkiln.backends.tinygrad.internals import nvrtc
        nvrtc.adjust(renderer := CUDARenderer(Target("CUDA", arch="sm_80")))
        print(b"idle" in renderer.compiler.compile('extern "C" __global__ void idle() {}'))
    """
    assert project.python("-c", program, env={"NVRTC_PATH": os.environ["NVRTC_PATH"]}).out == "True\n"
