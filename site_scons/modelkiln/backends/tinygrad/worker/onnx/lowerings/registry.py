"""How a lowering is declared and called.

A lowering takes a node's inputs by position and its attributes by keyword. Inputs arrive as tensors, except those
in `STATIC_INPUTS` (Python numbers or lists) and those it `peek`s at (numpy arrays when they are constants).
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.recipes.operators import STATIC_INPUTS
from modelkiln.backends.tinygrad.worker.onnx.lowerings import images
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.graph import Node

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = Sequence[int]

_HALVES = (dtypes.float16, dtypes.bfloat16)


@dataclass(frozen=True)
class Site:
    """Passed to a lowering with a `site` parameter. `readers` are the operators that use its first output."""

    opset: int
    outputs: Sequence[str]
    dtypes: Sequence[str | None]
    readers: Collection[str]


@dataclass(frozen=True)
class Lowering:
    """An operator's tinygrad function. `widen` computes 16-bit floats in float32, as onnxruntime does.

    `reduces` says that the operator ends a kernel.
    """

    function: Callable[..., Any]
    peek: Ints = ()
    widen: bool = False
    reduces: bool = False

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def unknown(self, node: Node) -> list[str]:
        """The node's attributes that this lowering does not know. Ignoring one could give a wrong result."""
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            return []
        return [name for name in node.attributes if name not in self._parameters]

    def accepts(self, node: Node) -> bool:
        return not self.unknown(node)

    def apply(self, node: Node, inputs: Sequence[Value | None], site: Site) -> list[Tensor | None]:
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

    def _argument(self, node: Node, position: int, value: Value | None) -> Any:
        if value is None:
            return None
        if position in STATIC_INPUTS.get(node.kind, ()):
            return value.array.tolist()
        return value.array if position in self.peek and value.is_on_host else value.tensor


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
