"""Finds the shapes of noise inputs. A `RandomNormalLike` has that of its operand, which only a trace can tell."""

from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.scope import Item, Scope, known
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.graph import Node


class Unsized(Value):
    """A noise input that takes the shape to which the graph reshapes it."""

    def __init__(self, name: str) -> None:
        super().__init__((), "float32", lambda: tensors.buffer(np.zeros(self.shape, "f4")), sources=frozenset([name]))


def take_shape(scope: Scope, node: Node, inputs: list[Any]) -> list[Item] | None:
    if not isinstance(noise := inputs[0], Unsized):
        return None
    sizes = known(node, inputs[1])
    noise.shape = tuple(sizes) if isinstance(sizes, list) else (sizes,)
    return [Value.of_tensor(noise.tensor, noise.sources)]
