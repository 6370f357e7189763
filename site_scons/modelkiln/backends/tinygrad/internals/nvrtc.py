"""Adjust the CUDA kernels that tinygrad writes."""

import re
from typing import Any

from tinygrad import Device
from tinygrad.renderer.cstyle import CStyleLanguage

from modelkiln.backends.tinygrad.constants import uses_hcq2
from modelkiln.backends.tinygrad.internals import patches
from modelkiln.kernels.kernel import WAIT_FOR_INPUTS, early_start
from modelkiln.native.compilers import load_nvrtc_builtins

_RENDER = "tinygrad.renderer.cstyle:CUDARenderer.render"
_HEAD = re.compile(r"__global__ [^{]*\{")
_LOOP_AFTER_BARRIER = re.compile(r"(__syncthreads\(\);\n(?:(?! *for ).*\n)*)( *for )")


def kept_rolled(source: str) -> str:
    """Keep NVRTC's output the same from one compile to the next.

    Where it unrolls the loop that sums a thread group's shared memory, NVRTC 13 joins the loads in one of several ways,
    at random: about one compile in eight differs.
    """
    return _LOOP_AFTER_BARRIER.sub(r"\1#pragma unroll 1\n\2", source)


def starting_early(source: str) -> str:
    """Let a kernel start while the one before it runs, as ours do."""
    waiting, count = _HEAD.subn(rf"\g<0>\n  {WAIT_FOR_INPUTS}", source)
    return early_start(()) + waiting if count == 1 else source


def adjust(renderer: Any) -> None:
    def render(self: Any, uops: Any) -> str:
        source = kept_rolled(CStyleLanguage.render(self, uops))
        return starting_early(source) if Device.DEFAULT == "CUDA" and not uses_hcq2() else source

    if type(renderer).__name__ == "CUDARenderer":
        load_nvrtc_builtins()
        patches.install(_RENDER, render)
