"""How a lowering is declared and called.

A lowering is a function that computes one operator on tinygrad tensors. It takes the node's inputs by position and
its attributes by keyword. Static inputs, such as a shape, arrive as Python numbers or lists.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from tinygrad import Tensor, dtypes

from modelkiln.compiler.lowerings import images
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.graph import Node
from modelkiln.onnx.operators import properties_of

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = Sequence[int]

_HALVES = (dtypes.float16, dtypes.bfloat16)


@dataclass(frozen=True)
class Site:
    """Facts about the node's place in the graph. A lowering gets them if it has a `site` parameter."""

    opset: int
    outputs: Sequence[str]
    # The declared type of each input.
    dtypes: Sequence[str | None]
    # The operators that read the node's first output.
    read_by: Collection[str]


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    # The positions of the inputs that arrive as numpy arrays when they are constants.
    peek: Ints = ()
    # Whether 16-bit floats are computed in float32, as onnxruntime does.
    widen: bool = False
    # Whether the operator ends a generated kernel, as a reduction does.
    reduces: bool = False

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def unknown_attributes(self, node: Node) -> list[str]:
        """The node's attributes that this lowering does not know. Ignoring one could give a wrong result."""
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            return []
        return [name for name in node.attributes if name not in self._parameters]

    def apply(self, node: Node, inputs: Sequence[Traced | None], site: Site) -> list[Tensor | None]:
        arguments = [self._argument(node, position, value) for position, value in enumerate(inputs)]
        while arguments and arguments[-1] is None:
            arguments.pop()
        floats = [a.dtype for a in arguments if isinstance(a, Tensor) and a.is_floating_point()]
        # Image kernels return float32 and round what they read. A cast between two of them would stop tinygrad from
        # sharing one image, so float16 results stay float32, and tinygrad promotes what they meet.
        stays_wide = images.are_on() and dtypes.bfloat16 not in floats and any(v and v.sources for v in inputs)
        if self.widen:
            arguments = [a.float() if isinstance(a, Tensor) and a.dtype in _HALVES else a for a in arguments]
        extra = {"site": site} if "site" in self._parameters else {}
        with images.off():
            result = self.function(*arguments, **node.attributes, **extra)
        results = list(result) if isinstance(result, tuple | list) else [result]
        if self.widen and floats and floats[0] in _HALVES and not stays_wide:
            return [r.cast(floats[0]) if r is not None and r.dtype == dtypes.float32 else r for r in results]
        return results

    def _argument(self, node: Node, position: int, value: Traced | None) -> Any:
        if value is None:
            return None
        if position in properties_of(node.kind).static_inputs:
            return value.array.tolist()
        return value.array if position in self.peek and value.is_host_constant else value.tensor


LOWERINGS: dict[str, Lowering] = {}


def lowers(*kinds: str, peek: Ints = (), widen: bool = False, reduces: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(kinds, Lowering(function, peek, widen, reduces)))
        return function

    return register


def single(value: Any) -> Any:
    """A static input that exporters write either as a scalar or as a list of one."""
    return value[0] if isinstance(value, list | tuple) else value


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one axis."""
    return vector.reshape([-1 if i == axis % rank else 1 for i in range(rank)])
