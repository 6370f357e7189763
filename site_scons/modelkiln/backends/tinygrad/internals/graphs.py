"""Tensor operations that tinygrad's public API lacks."""

import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from tinygrad import Device, Tensor

from modelkiln.backends.tinygrad.internals import patches

_OLD_SCHEDULERS = ("engine.schedule", "engine.grouper", "kernelize.grouper", "schedule.grouper")


def windows(x: Tensor, kernel: Sequence[int], strides: Any = 1, dilations: Any = 1) -> Tensor:
    """Sliding windows over the last axes: first the axes of their positions, then those within a window."""
    if _pools():
        return x._pool(kernel, strides, dilations)
    strides, dilations = ([each] * len(kernel) if isinstance(each, int) else each for each in (strides, dilations))
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True), x.ndim - len(kernel)):
        reach = x.shape[axis] - (size - 1) * dilation
        taps = (slice(tap * dilation, tap * dilation + reach, stride) for tap in range(size))
        x = Tensor.stack(*(x[(*[slice(None)] * axis, tap)] for tap in taps), dim=-1)
    return x


@functools.cache
def _pools() -> bool:
    """Whether `_pool` takes its arguments as we give them. Each of them shows in this shape."""
    try:
        return tuple(Tensor.empty(2, 20)._pool((3,), 4, 2).shape) == (2, 4, 3)
    except Exception:  # a changed name or signature can raise anything
        return False


@functools.cache
def _graph_is_readable() -> bool:
    """Whether a tensor's `uop` shows its sources and its casts as this module expects."""
    try:
        x, other = Tensor.empty(4), Tensor.empty(4)
        sources, cast = (x + 1).uop.toposort().keys(), x.half().uop.base
        is_cast = cast.op.name == "CAST" and cast.src[0].dtype == x.dtype
        return bool(is_cast and x.uop.base in sources and other.uop.base not in sources)
    except Exception:  # a changed name or signature can raise anything
        return False


def reads_any(x: Tensor, sources: Sequence[Tensor]) -> bool:
    """Whether `x` may be computed from any of `sources`. It is False only where that is certain."""
    return not _graph_is_readable() or not x.uop.toposort().keys().isdisjoint(source.uop.base for source in sources)


@contextlib.contextmanager
def without_views_of(inputs: Iterable[Any], is_pruned: bool = False) -> Iterator[None]:
    """Have kernels take inputs, given as UOps, and not views of them.

    A GPU's graph would keep a slice's first address. A TinyJit that prunes takes any view for a constant.
    Trees have taken a view of a buffer for a buffer since early 2026, by one of two methods.
    """
    wholes = {node.base for node in inputs if is_pruned or node.device == Device.DEFAULT != "CPU"}
    names = [name for name in ("contiguous_view", "contiguous_view_offset") if any(hasattr(w, name) for w in wholes)]

    def view_of(uop: Any) -> Any:
        base = uop.base
        while base.op.name == "BITCAST":
            base = base.src[0].base
        if base not in wholes:
            return plain(uop)
        is_part = (math.prod(uop.shape), uop.dtype) != (math.prod(base.shape), base.dtype)
        return None if is_part or is_pruned else plain(uop)

    plain: Any = names and getattr(type(next(iter(wholes))), names[0])
    with patches.temporary(f"tinygrad.uop.ops:UOp.{names[0]}", view_of) if names else contextlib.nullcontext():
        yield


@functools.cache
def walks_every_path() -> bool:
    """Whether the scheduler walks every path into a sum that is assigned, for hours if need be, as in 2025."""
    return any(hasattr(sys.modules.get(f"tinygrad.{name}"), "group_realizes") for name in _OLD_SCHEDULERS)


def under_reshapes(uop: Any) -> Any:
    while uop.op.name == "RESHAPE":
        uop = uop.src[0]
    return uop


def is_in_memory(x: Tensor) -> bool:
    """Whether a tensor is a whole buffer. It is True only where that is certain."""
    return _graph_is_readable() and under_reshapes(x.uop).op.name in ("AFTER", "BUFFER")


def is_cast_from(x: Tensor, dtype: Any) -> bool:
    return _graph_is_readable() and bool(x.uop.base.op.name == "CAST" and x.uop.base.src[0].dtype == dtype)


@functools.cache
def onnx_module() -> ModuleType | None:
    """The tree's own ONNX front end, if it is in the package."""
    for name in ("tinygrad.nn.onnx", "tinygrad.frontend.onnx"):
        with contextlib.suppress(ImportError):
            return importlib.import_module(name)
    return None
