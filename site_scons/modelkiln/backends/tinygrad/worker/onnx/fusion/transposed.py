"""A transposed convolution as an ordinary one, which makes a stride's worth of pixels in its channels."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.fusion import operators
from modelkiln.backends.tinygrad.worker.onnx.fusion.pending import channels_at, channels_last
from modelkiln.backends.tinygrad.worker.onnx.fusion.weights import Weights
from modelkiln.backends.tinygrad.worker.onnx.lowerings.convolution import halves
from modelkiln.backends.tinygrad.worker.onnx.values import Value

# An output pixel's place within a stride, along each axis.
Phase = tuple[int, ...]


def conv_transpose(
    weights: Weights,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Any = (),
    output_padding: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    **others: Any,
) -> Tensor | None:
    rank = len(x.shape) - 2
    if others or group != 1 or set(dilations) - {1} or rank not in (1, 2):
        return None
    if not w.is_on_host or not weights.can_arrange(w) or w.shape[0] != x.shape[1] or len(w.shape) != rank + 2:
        return None
    if bias and not (bias.is_on_host and bias.shape == w.shape[1:2]):
        return None
    strides, pads, extra = tuple(strides or [1] * rank), pads or [0] * 2 * rank, output_padding or [0] * rank
    if auto_pad.startswith("SAME"):
        totals = [size + more - stride for size, more, stride in zip(w.shape[2:], extra, strides, strict=True)]
        pads = [halves(total, auto_pad)[end] for end in (0, 1) for total in totals]
    if min(pads) < 0:
        return None
    ends = [(x.shape[2 + i] - 1) * strides[i] + w.shape[2 + i] + extra[i] - pads[rank + i] for i in range(rank)]
    after = [max(-(-end // stride) - size, 0) for end, stride, size in zip(ends, strides, x.shape[2:], strict=True)]
    if any(end <= start for start, end in zip(pads, ends, strict=False)):
        return None
    # Phases with as many taps share a convolution. Zeros in place of the taps that one lacks would spread an infinity.
    groups: dict[tuple[int, ...], list[Phase]] = {}
    for phase in (every_phase := list(itertools.product(*map(range, strides)))):
        taps = tuple(len(range(*span)) for span in zip(phase, w.shape[2:], strides, strict=True))
        groups.setdefault(taps, []).append(phase)
    by_phase: dict[Phase, Tensor] = {}
    sizes = [size + more for size, more in zip(x.shape[2:], after, strict=True)]
    for taps, members in groups.items():
        if 0 in taps:  # the stride is longer than the window
            blank = (bias.tensor if bias else tensors.filled((1,), 0, x.dtype)).reshape(*[1] * (rank + 1), -1)
            by_phase |= dict.fromkeys(members, blank.expand(x.shape[0], *sizes, w.shape[1]))
            continue
        biases = bias and Value.of_array(np.tile(bias.array, len(members)), is_weight=True)
        filters = _filters(w, members, taps, strides)
        if not (pending := operators.conv(weights, x, filters, biases, pads=[*(n - 1 for n in taps), *after])):
            return None
        phases = channels_last(pending.tensor(x.dtype))
        by_phase |= zip(members, phases.split(w.shape[1], -1), strict=True)
    phases = Tensor.cat(*map(by_phase.get, every_phase), dim=-1) if len(groups) > 1 else phases
    phases = phases.reshape(x.shape[0], *sizes, *strides, w.shape[1])
    spread = phases.permute(0, *(axis for i in range(rank) for axis in (1 + i, 1 + rank + i)), 2 * rank + 1)
    whole = spread.reshape(x.shape[0], *np.multiply(sizes, strides).tolist(), w.shape[1])
    return channels_at(whole[(slice(None), *map(slice, pads[:rank], ends))].contiguous())


def _filters(w: Value, phases: list[Phase], taps: tuple[int, ...], strides: tuple[int, ...]) -> Value:
    """(inputs, outputs, *window) as the weights of a convolution: (phases and outputs, inputs, *taps)."""
    shape = (len(phases) * w.shape[1], w.shape[0], *taps)

    def array() -> Any:
        picks: list[Any] = [(..., *map(slice, phase, itertools.repeat(None), strides)) for phase in phases]
        parts = [w.array[pick] for pick in picks]
        return np.flip(np.concatenate(parts, 1).swapaxes(0, 1), tuple(range(2, len(shape))))

    return Value(shape, w.dtype, lambda: tensors.buffer(array()), array, is_weight=True, is_on_host=True)
