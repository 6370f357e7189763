"""Finds the shapes of noise inputs. A `RandomNormalLike` has that of its operand, which only a trace can tell."""

from typing import Any

import numpy as np

from modelkiln.compiler import tensors
from modelkiln.compiler.interpreter.scope import Item, Scope, known
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.graph import Node


class Unsized(Traced):
    """A noise input that takes the shape to which the graph reshapes it."""

    def __init__(self, name: str) -> None:
        super().__init__((), "float32", lambda: tensors.buffer(np.zeros(self.shape, "f4")), sources=frozenset([name]))


def take_shape(scope: Scope, node: Node, inputs: list[Any]) -> list[Item] | None:
    if not isinstance(noise := inputs[0], Unsized):
        return None
    sizes = known(node, inputs[1])
    noise.shape = tuple(sizes) if isinstance(sizes, list) else (sizes,)
    return [Traced.of_tensor(noise.tensor, noise.sources)]
