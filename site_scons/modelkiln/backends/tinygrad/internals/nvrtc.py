"""Keep NVRTC's output the same from one compile to the next.

Where it unrolls the loop that sums a thread group's shared memory, NVRTC 13 joins the loads in one of several ways,
at random: about one compile in eight differs.
"""

import re
from typing import Any

from tinygrad.renderer.cstyle import CStyleLanguage

from modelkiln.backends.tinygrad.internals import patches

_RENDER = "tinygrad.renderer.cstyle:CUDARenderer.render"
_LOOP_AFTER_BARRIER = re.compile(r"(__syncthreads\(\);\n(?:(?! *for ).*\n)*)( *for )")


def kept_rolled(source: str) -> str:
    return _LOOP_AFTER_BARRIER.sub(r"\1#pragma unroll 1\n\2", source)


def make_repeatable(renderer: Any) -> None:
    if type(renderer).__name__ == "CUDARenderer":
        patches.install(_RENDER, lambda self, uops: kept_rolled(CStyleLanguage.render(self, uops)))
