"""A kernel whose launch is deferred, so that later nodes can be fused into its epilogue."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.graphs import permuted
from modelkiln.backends.tinygrad.internals.launch import has_tensor_cores
from modelkiln.backends.tinygrad.worker.kernels.finish import SUM, Finish, Term
from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.fusion.epilogues import literal
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.arrays import Array

_MOST_TERMS, _MOST_ARRAYS = 48, 12


@dataclass(frozen=True)
class Pending:
    """A deferred kernel. `launch` gives its result with channels last; in `shape` they are axis `axis`.

    Its epilogue is `steps`, or until there are any, a `scale` and a `bias` by channel.
    """

    launch: Callable[[Finish], Tensor]
    shape: tuple[int, ...]
    axis: int
    scale: Array | None = None
    bias: Array | None = None
    steps: Term | None = None
    # For a MatMul, its two inputs.
    operands: tuple[Value, Value] | None = None

    @cached_property
    def term(self) -> Term:
        if self.steps:
            return self.steps
        term = SUM if self.scale is None else Term("{0} * {1}", (SUM, _vector(self.scale)))
        return term if self.bias is None else Term("{0} + {1}", (term, _vector(self.bias)))

    def tensor(self, dtype: str) -> Tensor:
        result = self.launch(Finish(self.term, tensors.device_dtype(dtype) if has_tensor_cores() else dtypes.float32))
        stored = (*self.shape[: self.axis], *self.shape[self.axis + 1 :], self.shape[self.axis])
        return channels_at(result.reshape(stored), self.axis).cast(tensors.device_dtype(dtype))

    def affine(self, scale: Array, bias: Array) -> "Pending | None":
        """This result after a batch norm's `scale` and `bias`, both by channel."""
        if self.steps:
            return self._with_step(Term("{0} * {1} + {2}", (self.steps, _vector(scale), _vector(bias))))
        return replace(
            self,
            scale=scale if self.scale is None else self.scale * scale,
            bias=bias if self.bias is None else self.bias * scale + bias,
        )

    def plus(self, other: Value) -> "Pending | None":
        # A second constant is a step of its own, as adding the two first would round differently.
        if (bias := self.by_channel(other)) is not None and not self.steps and self.bias is None:
            return replace(self, bias=bias)
        return self.then("{0} + {1}", [self, other])

    def then(self, text: str, operands: Sequence["Pending | Value"]) -> "Pending | None":
        """With one more step in the epilogue. An operand that is pending is an earlier step of this kernel."""
        terms = [operand.term if isinstance(operand, Pending) else self._operand(operand) for operand in operands]
        if None in terms:
            return None
        return self._with_step(Term(text, tuple(filter(None, terms))))

    def _with_step(self, step: Term) -> "Pending | None":
        fits = len(step.parts) <= _MOST_TERMS and len(Finish(step).inputs) <= _MOST_ARRAYS
        return replace(self, steps=step) if fits else None

    def transposed(self, order: Sequence[int]) -> "Pending | None":
        """The same memory under other axes, if only the channels move, and to the second or the last place."""
        others = [axis for axis in order if axis != self.axis]
        if sorted(order) != list(range(len(self.shape))) or others != sorted(others):
            return None
        axis, shape = list(order).index(self.axis), tuple(self.shape[axis] for axis in order)
        return replace(self, shape=shape, axis=axis, operands=None) if axis in (1, len(shape) - 1) else None

    def _operand(self, value: Value) -> Term | None:
        if (vector := self.by_channel(value)) is not None:
            if value.size == 1 and not value.is_weight:
                return Term(literal(vector[0]))
            return _vector(vector) if value.size > 1 else Term("{array}[0]", array=_floats(vector[:1]))
        if len(value.shape) > len(self.shape):
            return None
        # In memory order, it must be a whole number of the output's last axes.
        aligned = (1,) * (len(self.shape) - len(value.shape)) + value.shape
        sizes = [(aligned[axis], size) for axis, size in enumerate(self.shape) if axis != self.axis]
        sizes.append((aligned[self.axis], self.shape[self.axis]))
        if any(own != size for own, size in itertools.dropwhile(lambda pair: pair[0] == 1, sizes)):
            return None
        array = channels_last(value.tensor.reshape(aligned), self.axis)
        place = "PLACE" if aligned == self.shape else f"(PLACE) % {value.size}"
        return Term(f"{{array}}[{place}]", array=array if has_tensor_cores() else array.float())

    def by_channel(self, value: Value) -> Array | None:
        """A finite constant that broadcasts along the channels alone, with one number for each."""
        if not value.is_on_host or len(value.shape) > len(self.shape):
            return None
        aligned = (1,) * (len(self.shape) - len(value.shape)) + value.shape
        if value.size != aligned[self.axis] or value.size not in (1, self.shape[self.axis]):
            return None
        vector = np.broadcast_to(value.array.astype(np.float64).ravel(), self.shape[self.axis])
        return vector if np.isfinite(vector).all() else None


def _floats(array: Array) -> Tensor:
    return tensors.buffer(array.astype(np.float32))


def _vector(array: Array) -> Term:
    return Term("{array}[CHANNEL]", array=_floats(array))


def channels_last(x: Tensor, axis: int = 1) -> Tensor:
    order = [other for other in range(x.ndim) if other != axis] + [axis]
    return permuted(x, order)


def channels_at(x: Tensor, axis: int = 1) -> Tensor:
    return x.permute([*range(axis), x.ndim - 1, *range(axis, x.ndim - 1)])


def folded_batch_norm(parameters: Sequence[Value], epsilon: float) -> tuple[Array, Array]:
    """One scale and one bias for each channel."""
    gamma, beta, mean, variance = (value.array.astype(np.float64) for value in parameters)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + epsilon)
        return scale, beta - mean * scale
