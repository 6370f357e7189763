"""Apply tinygrad's optimisations one at a time, within what a device can run."""

import contextlib
import math
from typing import Any

from tinygrad import codegen
from tinygrad.codegen.opt import KernelOptError
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.uop.ops import AxisType

from modelkiln.backends.tinygrad.internals import patches

_MOST_UNROLLED, _MOST_LOCAL = 72, 512


def applied(state: Any, opt: Any) -> Any:
    """The state after one more optimization, or None where it does not fit."""
    if opt is None:
        return None
    try:
        (result := state.copy()).apply_opt(opt)
    except (KernelOptError, IndexError):
        return None
    local = math.prod(
        result.full_shape[a] for a in result.axes_of(AxisType.WARP, AxisType.LOCAL, AxisType.GROUP_REDUCE)
    )
    core = getattr(result, "tensor_core", None)
    unrolled = result.upcast_size() // (math.prod(core.dims) // core.threads if core else 1)
    return result if unrolled <= _MOST_UNROLLED and local <= _MOST_LOCAL else None


class _Reached(Exception):
    pass


def unoptimised(kernel: tuple[Any, Any]) -> Any:
    """The kernel as tinygrad has it just before it chooses optimisations."""
    found = []

    def stop(ast: Any, renderer: Any, **_: Any) -> None:
        found.append(Scheduler(ast, renderer))
        found[0].convert_loop_to_global()
        raise _Reached

    with patches.temporary("tinygrad.codegen:apply_opts", stop), contextlib.suppress(_Reached):
        codegen.full_rewrite_to_sink(*kernel, optimize=kernel[0].tag is None)
    return found[0] if found else None
