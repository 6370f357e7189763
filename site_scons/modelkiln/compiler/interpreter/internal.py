"""Operators that ONNX lacks. Control flow and sequences are recorded as these, and passes add some too."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import sizes, tensors
from modelkiln.compiler.interpreter.dynamic_sizes.arithmetic import holding
from modelkiln.compiler.interpreter.dynamic_sizes.padding import extent_of, fitted, live_axes, with_extent
from modelkiln.compiler.lowerings.camera import preprocess
from modelkiln.compiler.lowerings.indexing import lookup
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


def _scan_input(value: Traced, step: Traced, *, axis: int, is_reversed: int) -> Traced:
    def place(number: Any) -> Any:
        return value.shape[axis] - 1 - number if is_reversed else number

    tensor = lookup(value.tensor, place(step.tensor.int()), axis % len(value.shape))
    return derived(tensor, [value, step], lambda array, number: array.take(place(number), axis))


def _scan_output(rows: Traced, *, axis: int, is_reversed: int) -> Traced:
    order = list(range(1, len(rows.shape)))
    order.insert(axis % len(rows.shape), 0)
    tensor = (rows.tensor.flip(0) if is_reversed else rows.tensor).permute(order)
    return derived(tensor, [rows], lambda array: (array[::-1] if is_reversed else array).transpose(order))


def _bounded(number: Traced, *, most: int) -> Traced:
    return holding(sizes.counted(number.tensor, 0, most), "int64", number.sources)


def _live_length(number: Traced, *, most: int, label: str) -> Traced:
    """A call with a number out of range is refused, but must still read no memory out of range."""
    size = np.full(number.shape, sizes.counted(number.tensor.clip(0, most), 0, most), object)
    return replace(holding(size, number.dtype, number.sources), slices=frozenset([label]))


def _matches(setting: Tensor, *, spellings: Sequence[Sequence[int]], is_ordered: bool) -> Tensor:
    """Whether each number of a live setting has one of its spellings."""
    widest = max(map(len, spellings))
    table = np.array([[*each, *[each[0]] * (widest - len(each))] for each in spellings], tensors.dtype_of(setting))
    hits = setting.reshape((-1, 1, 1) if is_ordered else (1, 1, -1)) == tensors.buffer(table[..., None])
    return hits.flatten(1).any(1).all()


def _length(steps: Traced) -> sizes.Length:
    length: sizes.Length = (steps.array if steps.sizes is None else steps.sizes).item()
    return length


def _counter(steps: Traced, *, start: int, stride: int, shape: tuple[int, ...], dtype: str) -> Traced:
    return holding(np.full(shape, start + _length(steps) * stride, object), dtype, steps.sources)


def _grown(holder: Traced, steps: Traced, *, start: Sequence[int], growth: Sequence[int]) -> Traced:
    extent = [size + _length(steps) * more for size, more in zip(start, growth, strict=True)]
    return with_extent(holder, extent, holder.sources)


def _all_true(*terms: Tensor) -> Tensor:
    return functools.reduce(Tensor.bitwise_and, (each.reshape(()) for each in terms), tensors.filled((), True, "bool"))


def _repad(result: Traced, true_sizes: Traced) -> Traced:
    """A result that was computed on padded operands, with its leading axes as long as those of `true_sizes`."""
    extent = extent_of(true_sizes)
    return with_extent(result, [*extent, *result.shape[len(extent) :]], result.sources | true_sizes.sources)


def _on_tensors(function: Callable[..., Tensor]) -> Callable[..., Traced]:
    def apply(*inputs: Traced, **attributes: Any) -> Traced:
        return Traced.of_tensor(function(*(value.tensor for value in inputs), **attributes), sources_of(inputs))

    return apply


INTERNAL: dict[str, Callable[..., Traced]] = {
    "AllTrue": lambda *terms: derived(_all_true(*(t.tensor for t in terms)), terms, lambda *all_: all(map(bool, all_))),
    # A live number as a size, from 0 to `most`.
    "Bounded": _bounded,
    # A plain cast between float types.
    "Convert": _on_tensors(lambda x, to: x.cast(tensors.device_dtype(to))),
    # A loop's counter, and a tensor that a loop lets grow, after a number of steps.
    "Counter": _counter,
    "Grown": _grown,
    "HasMoreSteps": lambda *given: derived(given[1].tensor + 1 < given[0].tensor, given, lambda most, n: n + 1 < most),
    "IsFalse": _on_tensors(lambda x: x.logical_not()),
    "IsWithin": _on_tensors(lambda x, most: ((x >= 0) & (x <= most)).reshape(())),
    "Join": _join,
    "Length": _live_length,
    "Matches": _on_tensors(_matches),
    "Part": _part,
    "Preprocess": _on_tensors(preprocess),
    "Repad": _repad,
    "ScanInput": _scan_input,
    "ScanOutput": _scan_output,
    "Select": _select,
    "Stack": _stack,
    # Gives a tensor a buffer of its own, so that its readers do not compute it again.
    "Store": _on_tensors(lambda x: x.contiguous()),
}
