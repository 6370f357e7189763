"""Shape arithmetic on live sizes, done on the host so that bounds are kept and counts can cancel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import sizes, tensors
from modelkiln.compiler.interpreter import folding
from modelkiln.compiler.interpreter.dynamic_sizes.padding import PaddedNode, extent_of, rule_for
from modelkiln.compiler.sizes import LARGEST, Size, high, low
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.graph import dtype_name

_INTEGERS = ("int32", "int64")
# float32 holds every integer up to this one.
_LARGEST_EXACT = 1 << 24
# numpy does these on arrays of objects as it does on numbers.
_GENERIC = {
    "Add", "Concat", "Expand", "Flatten", "Gather", "Mul", "Neg", "Reshape", "Slice", "Squeeze", "Sub", "Transpose",
    "Unsqueeze", "Where",
}  # fmt: skip
# Each gives None where the bounds do not decide it.
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Div": lambda a, b: sizes.quotient(a, b) if low(a) >= 0 and low(b) >= 0 and high(b) else None,
    "Equal": lambda a, b: True if a - b == 0 else False if low(a - b) > 0 or high(a - b) < 0 else None,
    "Greater": lambda a, b: True if low(a - b) > 0 else False if high(a - b) <= 0 else None,
    "GreaterOrEqual": lambda a, b: _BINARY["Greater"](a + 1, b),
    "LessOrEqual": lambda a, b: _BINARY["Less"](a, b + 1),
    "Less": lambda a, b: True if high(a - b) < 0 else False if low(a - b) >= 0 else None,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}


def holding(numbers: Any, dtype: str, sources: frozenset[str]) -> Traced:
    """A value of integers, some of which may be live sizes."""
    array = np.array(numbers, object)
    if not any(isinstance(number, Size) for number in array.flat):
        return Traced.of_array(array.astype(dtype))
    kind = tensors.device_dtype(dtype)

    def stack() -> Tensor:
        each = (n.tensor.cast(kind) if isinstance(n, Size) else Tensor(int(n), dtype=kind) for n in array.flat)
        return Tensor.stack(*each).reshape(array.shape)

    return Traced(array.shape, dtype, stack, sources=sources, sizes=array)


@rule_for("Shape")
def _shape(padded: PaddedNode) -> list[Traced]:
    part = slice(padded.node.attributes.get("start", 0), padded.node.attributes.get("end"))
    return [holding(extent_of(padded.inputs[0])[part], "int64", padded.sources)]


@rule_for("Size")
def _size(padded: PaddedNode) -> list[Traced]:
    return [holding(math.prod(extent_of(padded.inputs[0])), "int64", padded.sources)]


def _is_listed(value: Traced) -> bool:
    return value.sizes is not None or (not value.sources and value.size <= folding.SMALL)


def _either(padded: PaddedNode) -> Traced | None:
    """A Where node that chooses between two sizes at run time, which is how exporters write `min(k, n)`."""
    condition, *branches = padded.inputs
    if condition.size != 1 or not all(_is_listed(value) and value.dtype in _INTEGERS for value in branches):
        return None
    arrays = [v.array.astype(object) if v.sizes is None else v.sizes for v in branches]
    if any(low(n) < -(2**31) or high(n) >= 2**31 for array in arrays for n in array.flat):
        return None
    either = np.frompyfunc(functools.partial(sizes.either, condition.tensor.reshape(())), 2, 1)
    shape = np.broadcast_shapes(*(value.shape for value in padded.inputs))
    return holding(np.array(either(*arrays), object).reshape(shape), branches[0].dtype, padded.sources)


def _converted(padded: PaddedNode) -> Traced | None:
    """Cast and Relu. Sizes stay exact as floats, which is how tf2onnx clips the padding of NMS at zero."""
    x = padded.inputs[0]
    if padded.node.kind == "Relu":
        return holding(np.frompyfunc(sizes.maximum, 2, 1)(x.sizes, 0), x.dtype, padded.sources)
    dtype = dtype_name(padded.node.attributes["to"])
    is_exact = dtype == "float32" and all(max(-low(n), high(n)) <= _LARGEST_EXACT for n in x.sizes.flat)
    return holding(x.sizes, dtype, padded.sources) if is_exact or dtype in _INTEGERS else None


def on_sizes(padded: PaddedNode) -> Traced | None:
    """The node's result if it is integer arithmetic on sizes and constants, and otherwise None."""
    given, node = [value for value in padded.inputs if value], padded.node
    if node.kind == "Where" and given[0].sources:
        return _either(padded)
    if not all(map(_is_listed, given)):
        return None
    if node.kind in ("Cast", "Relu"):
        return _converted(padded)
    arrays = [v and (v.array if v.sizes is None else v.sizes) for v in padded.inputs]
    # Some exporters count in floats.
    if has_floats := any(value.dtype == "float32" for value in given):
        constants = (value.array for value in given if value.sizes is None)
        if node.kind == "Div" or not all(((abs(c) <= _LARGEST_EXACT) & (c % 1 == 0)).all() for c in constants):
            return None
        arrays = [a.astype(np.int64) if a is not None and a.dtype == np.float32 else a for a in arrays]
    if any(value.dtype not in (*_INTEGERS, "bool", "float32") for value in given):
        return None
    dtype = given[node.kind == "Where"].dtype
    result: Any = None
    is_moved = node.kind not in ("Add", "Concat", "Mul", "Sub", "Where")
    if node.kind in _GENERIC and not (is_moved and any(value.sizes is not None for value in given[1:])):
        result = folding.exact_result(node, arrays)
    elif node.kind in _BINARY:
        result = functools.reduce(np.frompyfunc(_BINARY[node.kind], 2, 1), [array.astype(object) for array in arrays])
        dtype = "bool" if node.kind.startswith(("Equal", "Greater", "Less")) else dtype
    elif node.kind in ("ReduceMin", "ReduceMax", "ReduceProd") and arrays[0].ndim == 1 and not arrays[1:]:
        result = functools.reduce(_BINARY.get(node.kind[6:], lambda a, b: a * b), arrays[0])
        result = [result] if node.attributes.get("keepdims", 1) else result
    if result is None or any(number is None for number in np.array(result, object).flat):
        return None
    numbers = [number for number in np.array(result, object).flat if has_floats or isinstance(number, Size)]
    if any(max(-low(number), high(number)) > (_LARGEST_EXACT if has_floats else LARGEST) for number in numbers):
        return None
    return holding(result, dtype, padded.sources)
