"""LSTM, GRU and RNN: one C kernel, or a loop, or else unrolled with every step running the same kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import backend, tensors
from modelkiln.compiler.lowerings import activations, floats, own_kernels
from modelkiln.compiler.lowerings.exponentials import tanh
from modelkiln.compiler.lowerings.indexing import lookup
from modelkiln.compiler.lowerings.loops import Tensors, TooLong, repeated
from modelkiln.compiler.lowerings.movement import concat
from modelkiln.compiler.lowerings.registry import lowers
from modelkiln.onnx.operators import MAX_STEPS
from modelkiln.onnx.unsupported import ONLY_CPUS_LOOP

Activation = Callable[[Tensor], Tensor]

# Each activation, with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "clip": (floats.clip, (-math.inf, math.inf)),
    "elu": (activations.elu, (1.0,)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "relu": (activations.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * tanh(beta * x), (1.0, 1.0)),
    "sigmoid": (Tensor.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (tanh, ()),
    "thresholdedrelu": (activations.thresholded_relu, (1.0,)),
}


@dataclass(frozen=True)
class Direction:
    """What one direction's steps share. `gates` clip their argument if the node asks; `plain` never do."""

    recurrence: Tensor
    bias: Tensor
    peepholes: Tensor | None
    gates: Sequence[Activation]
    plain: Sequence[Activation]

    def times(self, state: Tensor) -> Tensor:
        """The product with the recurrence, which may come in panels, plus the bias."""
        if self.recurrence.ndim == 2:
            return state @ self.recurrence + self.bias
        return own_kernels.times_panels(state, self.recurrence, self.bias.shape[0]) + self.bias


Cell = Callable[[Direction, Tensor, list[Tensor]], list[Tensor]]


def activations_named(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Activation]:
    supplies = (iter(alphas), iter(betas))
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        yield lambda x, function=function, parameters=parameters: function(x, *parameters)  # type: ignore[misc]


def _clipped(activation: Activation, limit: float | None) -> Activation:
    return activation if limit is None else lambda x: activation(floats.clip(x, -limit, limit))


def _layer(
    step: Cell,
    default_activations: list[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: list[Tensor | None],
    variant: str,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    """`variant` is "usual", "resets first" for that GRU, or "other" for what the C kernel does not do."""
    x = x.transpose(0, 1) if layout else x
    (steps, batch, _), (directions, width, hidden), dtype = x.shape, r.shape, tensors.dtype_of(x)
    usual = [name.lower() for name in activations] in ([], default_activations * directions)
    has_kernel = usual and variant != "other" and clip is None
    has_kernel = has_kernel and own_kernels.are_available() and dtype == "float32" and x.numel() > 0
    functions = list(
        activations_named(activations or default_activations * directions, activation_alpha, activation_beta)
    )
    bias = tensors.filled((directions, 2 * width), 0, dtype) if bias is None else bias
    zeros = tensors.filled((directions, batch, hidden), 0, dtype)
    starts = [zeros if state is None else state.transpose(0, 1) if layout else state for state in initial]
    sequences, finals = [], []
    for index in range(directions):
        own = functions[index * len(default_activations) :]
        seen = None if peepholes is None else peepholes[index]
        shared = Direction(r[index].T, bias[index, width:], seen, [_clipped(f, clip) for f in own], own)
        projected = (own_kernels.matmul(x, w[index].T) + bias[index, :width]).contiguous()
        states, backwards = [start[index] for start in starts], bool(index) or direction == "reverse"
        if has_kernel:
            operands = projected, shared.recurrence, shared.bias, Tensor.stack(*states), lengths
            every, cell = own_kernels.recur(*operands, backwards, resets_first=variant == "resets first")
            states = [every[0 if backwards else -1], cell][: len(states)]
        else:
            every, states = _steps(step, shared, projected, states, lengths, backwards)
        sequences.append(every)
        finals.append(states)
    y, last = Tensor.stack(*sequences, dim=1), [Tensor.stack(*states) for states in zip(*finals, strict=True)]
    if lengths is not None:
        y = (Tensor.arange(steps).reshape(-1, 1, 1, 1) < lengths[:, None]).where(y, 0)
        last = [(lengths[:, None] > 0).where(state, 0) for state in last]
    return [y.permute(2, 0, 1, 3), *(state.transpose(0, 1) for state in last)] if layout else [y, *last]


def _steps(
    cell: Cell, shared: Direction, projected: Tensor, states: list[Tensor], lengths: Tensor | None, backwards: bool
) -> tuple[Tensor, list[Tensor]]:
    """The hidden state at each time, and the last states."""
    steps = projected.shape[0]
    is_packed = own_kernels.suits(shared.recurrence) and own_kernels.suits(projected, 1)
    recurrence = own_kernels.in_panels(shared.recurrence) if is_packed else shared.recurrence
    optional = [projected, lengths, recurrence, shared.bias, shared.peepholes]

    def step(number: Tensor, states: Tensors, fixed: Tensors) -> tuple[Tensor, Tensors, Tensors]:
        given = iter(fixed)
        own: list[Any] = [None if each is None else next(given) for each in optional]
        projected, lengths, recurrence, bias, peepholes = own
        time = steps - 1 - number if backwards else number
        direction = Direction(recurrence, bias, peepholes, shared.gates, shared.plain)
        updated = cell(direction, lookup(projected, time, 0), list(states))
        if lengths is not None:
            updated = [(lengths[:, None] > time).where(new, old) for new, old in zip(updated, states, strict=True)]
        updated = [state.contiguous() for state in updated]
        return tensors.filled((), True, "bool"), updated, updated[:1]

    fixed = [each for each in optional if each is not None]
    if backend.current().repeat and steps > 1 and projected.numel():
        result = repeated(step, tensors.filled((), True, "bool"), states, fixed, steps)
        return result.stacks[0].flip(0) if backwards else result.stacks[0], list(result.carried)
    if steps > MAX_STEPS:
        raise TooLong(f"is unrolled because {ONLY_CPUS_LOOP}, and has more than {MAX_STEPS:,} steps, the limit")
    rows = []
    for number in range(steps):
        states = list(step(tensors.buffer(np.array(number, np.int32)), states, fixed)[1])
        rows.append(states[0][None])
    return concat(*(rows[::-1] if backwards else rows), axis=0), states


@lowers("LSTM", widen=True, reduces=True)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    *optional: Any,
    input_forget: int = 0,
    rounded: Activation | None = None,
    **attributes: Any,
) -> list[Tensor]:
    """`rounded` is applied to the hidden state before each step's product."""
    bias, lengths, first_hidden, first_cell, peepholes = [*optional, *[None] * 5][:5]

    def step(shared: Direction, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        hidden, cell = rounded(states[0]) if rounded else states[0], states[1]
        i, o, f, c = (projected + shared.times(hidden)).contiguous().chunk(4, -1)
        if shared.peepholes is not None:
            see_i, see_o, see_f = shared.peepholes.chunk(3)
            i, f = i + see_i * cell, f + see_f * cell
        i = shared.gates[0](i)
        cell = ((1 - i if input_forget else shared.gates[0](f)) * cell + i * shared.gates[1](c)).contiguous()
        return [shared.gates[0](o if peepholes is None else o + see_o * cell) * shared.plain[2](cell), cell]

    variant = "usual" if peepholes is None and not input_forget and not rounded else "other"
    names, initial = ["sigmoid", "tanh", "tanh"], [first_hidden, first_cell]
    return _layer(step, names, x, w, r, bias, lengths, initial, variant, peepholes, **attributes)


@lowers("GRU", widen=True, reduces=True)
def gru(
    x: Tensor, w: Tensor, r: Tensor, *optional: Any, linear_before_reset: int = 0, **attributes: Any
) -> list[Tensor]:
    bias, lengths, first_hidden = [*optional, None, None, None][:3]
    split = 2 * r.shape[-1]

    def step(shared: Direction, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (hidden,), used = states, slice(None if linear_before_reset else split)
        recurrent = shared.times(hidden)[:, used].contiguous()
        update, reset = shared.gates[0](projected[:, :split] + recurrent[:, :split]).chunk(2, -1)
        if linear_before_reset:
            past = reset * recurrent[:, split:]
        else:
            past = shared.times((reset * hidden).contiguous())[:, split:]
        return [(1 - update) * shared.gates[1](projected[:, split:] + past) + update * hidden]

    variant = "usual" if linear_before_reset else "resets first"
    return _layer(step, ["sigmoid", "tanh"], x, w, r, bias, lengths, [first_hidden], variant, **attributes)


@lowers("RNN", widen=True, reduces=True)
def rnn(x: Tensor, w: Tensor, r: Tensor, *optional: Any, **attributes: Any) -> list[Tensor]:
    bias, lengths, first_hidden = [*optional, None, None, None][:3]

    def step(shared: Direction, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [shared.gates[0](projected + shared.times(states[0]))]

    return _layer(step, ["tanh"], x, w, r, bias, lengths, [first_hidden], "usual", **attributes)
