"""Evaluates constant nodes on the host, so that shapes, axes and conditions are known while tracing.

The shape arithmetic that exporters write is done here directly: it is exact on every processor, and most builds
then never import onnx. Any other constant that the trace needs comes from onnx's reference evaluator.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modelkiln.compiler.shapes import reshaped, slices_of
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.arrays import NUMPY_TYPES, Array, is_float
from modelkiln.onnx.graph import Node, byte_size, dtype_name

# Larger constants stay expressions on the device, where a broadcast or a transposed weight takes no space.
SMALL = 4096
_FREE_BYTES = 256


def _divide(a: Array, b: Array) -> Any:
    return a / b if is_float(a.dtype.name) else (a - np.fmod(a, b)) // b


def _cast(x: Array, to: int, **_: Any) -> Any:
    return x.astype(dtype_name(to)) if dtype_name(to) in NUMPY_TYPES else None


def _range(start: Array, limit: Array, delta: Array, **_: Any) -> Any:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    return (start.item() + np.arange(count) * delta.item()).astype(start.dtype) if count <= SMALL else None


def _axes(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.ravel(axes).tolist())


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    return x[slices_of(x.shape, *(_axes(numbers) for numbers in (starts, ends, axes, steps)))]


def _product(x: Array, axes: Any = None, keepdims: int = 1) -> Any:
    return None if is_float(x.dtype.name) else x.prod(_axes(axes) or None, x.dtype, keepdims=bool(keepdims))


def _sum(x: Array, axes: Any = None, keepdims: int = 1) -> Any:
    return None if is_float(x.dtype.name) else x.sum(_axes(axes) or None, x.dtype, keepdims=bool(keepdims))


def _extreme(reduce: Callable[..., Any], x: Array, axes: Any = None, keepdims: int = 1) -> Any:
    return reduce(x, _axes(axes) or None, keepdims=bool(keepdims)) if x.size else None


def _tile(x: Array, repeats: Array) -> Any:
    return np.tile(x, repeats) if x.size * math.prod(repeats.tolist()) <= SMALL else None


def _clip(x: Array, low: Any = None, high: Any = None, **attributes: float) -> Any:
    low, high = attributes.get("min", low), attributes.get("max", high)
    x = x if low is None else np.maximum(x, np.asarray(low, x.dtype).reshape(()))
    return x if high is None else np.minimum(x, np.asarray(high, x.dtype).reshape(()))


_EXACT: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": _cast,
    "Ceil": np.ceil,
    "Clip": _clip,
    "Concat": lambda *xs, axis: np.concatenate([x for x in xs if x.size] or xs, axis),
    "Div": _divide,
    "Equal": np.equal,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.ravel()))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Range": _range,
    "Reciprocal": np.reciprocal,
    "ReduceMax": functools.partial(_extreme, np.max),
    "ReduceMin": functools.partial(_extreme, np.min),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "Reshape": lambda x, shape, allowzero=0: x.reshape(reshaped(x.shape, np.ravel(shape).tolist(), allowzero)),
    "Round": np.rint,
    "Sign": np.sign,
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Squeeze": lambda x, axes=None: np.squeeze(x, _axes(axes) or None),
    "Sub": np.subtract,
    "Tile": _tile,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes) or ()),
    "Where": np.where,
    "Xor": np.logical_xor,
}


def exact_result(node: Node, arrays: Sequence[Array | None]) -> Array | None:
    """The node's one output, or None if this module does not do that operator."""
    if node.kind not in _EXACT or node.attributes.keys() & {"broadcast", "noop_with_empty_axes", "consumed_inputs"}:
        return None
    with np.errstate(all="ignore"):
        result = _EXACT[node.kind](*arrays, **node.attributes)
    return None if result is None else np.asarray(result)


def fold(node: Node, inputs: Sequence[Traced | None]) -> Traced | None:
    """The node's output as a host constant, when that is cheap and makes the artifact no larger."""
    given = [value for value in inputs if value]
    if not all(value.is_host_constant and value.size <= SMALL and value.dtype in NUMPY_TYPES for value in given):
        return None
    result = exact_result(node, [value.array if value else None for value in inputs])
    if result is None or result.size > SMALL:
        return None
    if node.op != "Range" and result.nbytes > max(_FREE_BYTES, sum(byte_size(v.dtype, v.shape) for v in given)):
        return None
    return Traced.of_array(result, any(value.is_weight for value in given))
