"""Operators that make or rearrange values without computing on the device: constants, shapes and sequences."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.interpreter.folding import SMALL
from modelkiln.compiler.interpreter.internal import derived
from modelkiln.compiler.interpreter.scope import Handler, Item, Scope, Stacked, known
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.arrays import is_float, numpy_dtype
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Node, StoredTensor, dtype_name

_LISTED = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def as_cast(node: Node, like: Traced) -> Node:
    """A CastLike node as the Cast that it stands for."""
    to = ELEMENT_NUMBERS[like.dtype]
    return replace(node, op="Cast", inputs=node.inputs[:1], attributes={**node.attributes, "to": to})


def _constant(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    ((name, value),) = node.attributes.items()
    if name in _LISTED:
        return [Traced.of_array(np.array(value, _LISTED[name]), is_weight=name == "value_floats")]
    if name not in ("value", "sparse_value"):
        raise NotImplementedError("strings are not supported")
    # Some exporters store weights as Constant nodes; their scalars and short integer lists are structure.
    structural = isinstance(value, StoredTensor) and (
        value.nbytes <= 64 and not is_float(value.dtype) if value.shape else True
    )
    return [scope.interpreter.stored(value, not structural)]


def _constant_of_shape(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    shape = tuple(np.ravel(known(node, inputs[0])).astype(int).tolist())
    stored = node.attributes.get("value")
    fill = (scope.interpreter.stored(stored, False).array if stored else np.zeros(1, np.float32)).reshape(())
    array = np.broadcast_to(fill, shape)
    return [
        Traced(
            shape, fill.dtype.name, lambda: _spread(fill, shape), lambda: array, is_host_constant=array.size <= SMALL
        )
    ]


def _spread(fill: Any, shape: tuple[int, ...]) -> Tensor:
    return tensors.literal(fill).reshape((1,) * len(shape)).expand(shape)


def _eye_like(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    (rows, columns), k = inputs[0].shape, node.attributes.get("k", 0)
    dtype = dtype_name(node.attributes["dtype"]) if "dtype" in node.attributes else inputs[0].dtype
    tensor = (Tensor.arange(rows)[:, None] + k == Tensor.arange(columns)).cast(tensors.device_dtype(dtype))
    return [derived(tensor, [], lambda: np.eye(rows, columns, k, numpy_dtype(dtype)))]


def _shape(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    return _integers(inputs[0].shape[node.attributes.get("start", 0) : node.attributes.get("end")])


def _integers(numbers: Any) -> list[Any]:
    return [Traced.of_array(np.array(numbers, np.int64))]


def _insert(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    items = list(inputs[0])
    items.insert(known(node, inputs[2]) if inputs[2:] and inputs[2] else len(items), inputs[1])
    return [items]


def _erase(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    items = list(inputs[0])
    del items[known(node, inputs[1]) if inputs[1:] and inputs[1] else -1]
    return [items]


def _split_to_sequence(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    data, split, axis = inputs[0], inputs[1] if inputs[1:] else None, node.attributes.get("axis", 0)
    size = data.shape[axis]
    if not split and not node.attributes.get("keepdims", 1):
        return [[scope.internal("Part", node, data, axis=axis, index=index) for index in range(size)]]
    lengths = known(node, split) if split else 1
    if split and split.shape:
        edges = list(itertools.accumulate(np.ravel(lengths).tolist(), initial=0))
    else:
        edges = [*range(0, size, lengths), size]
    return [[scope.internal("Part", node, data, axis=axis, index=slice(*edge)) for edge in itertools.pairwise(edges)]]


def _concat_from_sequence(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    is_new, axis = node.attributes.get("new_axis", 0), node.attributes["axis"]
    if not isinstance(inputs[0], Stacked):
        return [scope.internal("Stack" if is_new else "Join", node, *inputs[0], axis=axis)]
    rank = len((rows := inputs[0].rows).shape)
    axis %= rank if is_new else rank - 1
    moved = scope.apply("Transpose", node, rows, perm=(*range(1, axis + 1), 0, *range(axis + 1, rank)))
    merged = _integers([*moved.shape[:axis], -1, *moved.shape[axis + 2 :]])
    return [moved if is_new else scope.apply("Reshape", node, moved, *merged)]


def _sequence_at(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    items, position = inputs
    if isinstance(items, Stacked):
        return [scope.apply("Gather", node, items.rows, position)]
    if position.sources and len({item.shape for item in items}) == 1:
        return [scope.apply("Gather", node, scope.internal("Stack", node, *items, axis=0), position)]
    return [items[known(node, position)]]


HANDLERS: dict[str, Handler] = {
    "ConcatFromSequence": _concat_from_sequence,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "EyeLike": _eye_like,
    "Identity": lambda scope, node, inputs: inputs,
    "Optional": lambda scope, node, inputs: inputs or [None],
    "OptionalGetElement": lambda scope, node, inputs: inputs,
    "OptionalHasElement": lambda scope, node, inputs: [Traced.of_array(np.array(any(i is not None for i in inputs)))],
    "SequenceAt": _sequence_at,
    "SequenceConstruct": lambda scope, node, inputs: [inputs],
    "SequenceEmpty": lambda scope, node, inputs: [[]],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda scope, node, inputs: _integers(len(inputs[0])),
    "Shape": _shape,
    "Size": lambda scope, node, inputs: _integers(inputs[0].size),
    "SplitToSequence": _split_to_sequence,
}
