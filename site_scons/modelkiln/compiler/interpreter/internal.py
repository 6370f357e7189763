"""Operators that ONNX lacks. Control flow and sequences are recorded as these, and passes add some too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import sizes, tensors
from modelkiln.compiler.interpreter.dynamic_sizes.padding import extent_of, fitted, live_axes, with_extent
from modelkiln.compiler.lowerings.camera import preprocess
from modelkiln.compiler.lowerings.indexing import step_of
from modelkiln.compiler.lowerings.movement import concat
from modelkiln.compiler.traced import Traced, sources_of


def derived(tensor: Tensor, origins: Sequence[Traced], on_host: Callable[..., Any]) -> Traced:
    """A result that was computed from `origins`. If those are constants, `on_host` computes it from their arrays."""
    if any(origin.extent for origin in origins):
        raise NotImplementedError("it gathers values whose sizes depend on values")
    value = Traced.of_tensor(tensor, sources_of(origins))
    value.is_weight = any(origin.is_weight for origin in origins)
    if not value.sources:
        value.make_array = lambda: np.asarray(on_host(*(origin.array for origin in origins)))
    return value


def _select(condition: Traced, chosen: Traced, otherwise: Traced) -> Traced:
    """One of two whole tensors, which may be padded to different sizes."""
    taken = condition.tensor.reshape(())
    extent = [sizes.either(taken, *pair) for pair in zip(extent_of(chosen), extent_of(otherwise), strict=True)]
    tensor = taken.where(fitted(chosen.tensor, extent), fitted(otherwise.tensor, extent))
    value = Traced.of_tensor(tensor, sources_of([condition, chosen, otherwise]))
    return replace(value, extent=tuple(extent)) if live_axes(extent) else value


def _stack(*items: Traced, axis: int) -> Traced:
    tensor = concat(*(item.tensor.unsqueeze(axis) for item in items), axis=axis)
    return derived(tensor, items, lambda *arrays: np.stack(arrays, axis))


def _join(*items: Traced, axis: int) -> Traced:
    tensor = concat(*(item.tensor for item in items), axis=axis)
    return derived(tensor, items, lambda *arrays: np.concatenate(arrays, axis))


def _part(value: Traced, *, axis: int, index: int | slice) -> Traced:
    where = (slice(None),) * (axis % len(value.shape)) + (index,)
    return derived(value.tensor[where], [value], lambda array: array[where])


def _scan_input(value: Traced, *, axis: int, step: int) -> Traced:
    return derived(step_of(value.tensor, step, axis), [value], lambda array: array.take(step, axis))


def _repad(result: Traced, true_sizes: Traced) -> Traced:
    """A result that was computed on padded operands, with its leading axes as long as those of `true_sizes`."""
    extent = extent_of(true_sizes)
    return with_extent(result, [*extent, *result.shape[len(extent) :]], result.sources | true_sizes.sources)


def _on_tensors(function: Callable[..., Tensor]) -> Callable[..., Traced]:
    def apply(*inputs: Traced, **attributes: Any) -> Traced:
        return Traced.of_tensor(function(*(value.tensor for value in inputs), **attributes), sources_of(inputs))

    return apply


INTERNAL: dict[str, Callable[..., Traced]] = {
    "BothTrue": _on_tensors(lambda a, b: a.reshape(()) & b.reshape(())),
    # A plain cast between float types.
    "Convert": _on_tensors(lambda x, to: x.cast(tensors.device_dtype(to))),
    "IsFalse": _on_tensors(lambda x: x.logical_not()),
    "Join": _join,
    "Part": _part,
    "Preprocess": _on_tensors(preprocess),
    "Repad": _repad,
    "ScanInput": _scan_input,
    "Select": _select,
    "Stack": _stack,
    # Gives a tensor a buffer of its own, so that its readers do not compute it again.
    "Store": _on_tensors(lambda x: x.contiguous()),
}
