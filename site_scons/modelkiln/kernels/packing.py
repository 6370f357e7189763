"""The orders in which kernels read their weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelkiln.kernels.kernel import Shape
from modelkiln.kernels.machine import Machine

# A CPU product computes this many output channels at once, or a multiple of it. Their weights are one panel.
PANEL = 16
# A GPU's pipelined product permutes its output channels in groups of this many.
STAGED_CHANNELS = 32


@dataclass(frozen=True)
class Packing:
    """How a weight is rearranged at build time."""

    # The permutation of the weight's axes that comes first.
    order: Shape
    # With a width, the permuted weight is read as (*batch axes, depth, channels), padded with zeros to whole panels,
    # and stored as (*batch axes, panels, depth, panel width).
    panel_width: int = 0
    batch_axes: int = 0
    # Whether a 3x3 filter first becomes the 16 matrices of Winograd's F(2x2, 3x3).
    is_winograd: bool = False
    # With a run, that many neighbours in depth stay together: (*batch axes, panels, runs, panel width, run).
    run: int = 0

    def __str__(self) -> str:
        panels = f" in panels of {self.panel_width}" if self.panel_width else ""
        runs = f" and runs of {self.run}" if self.run else ""
        return f"{'Winograd ' * self.is_winograd}axes {list(self.order)}{panels}{runs}"

    def matrix_shape(self, shape: Shape) -> Shape:
        """The shape of the permuted weight, before padding."""
        permuted = tuple(shape[axis] for axis in self.order)
        if self.is_winograd:
            return 16, *permuted[2:]
        if not self.panel_width:
            return permuted
        return *permuted[: self.batch_axes], math.prod(permuted[self.batch_axes : -1]), permuted[-1]

    def packed_shape(self, shape: Shape) -> Shape:
        if not self.panel_width:
            return self.matrix_shape(shape)
        *batch, depth, channels = self.matrix_shape(shape)
        panel = (-(-depth // self.run), self.panel_width, self.run) if self.run else (depth, self.panel_width)
        return *batch, -(-channels // self.panel_width), *panel

    def pack(self, weights: Any) -> Any:
        """Rearrange a numpy array."""
        matrix = weights.transpose(self.order)
        if self.is_winograd:
            matrix = winograd_filters(matrix)
        matrix = matrix.reshape(self.matrix_shape(weights.shape))
        if not self.panel_width:
            return matrix
        if padding := -matrix.shape[-1] % self.panel_width:
            matrix = np.pad(matrix, [(0, 0)] * (matrix.ndim - 1) + [(0, padding)])
        panels = matrix.reshape(*matrix.shape[:-1], -1, self.panel_width).swapaxes(-2, -3)
        if not self.run:
            return panels
        panels = np.pad(panels, [(0, 0)] * (panels.ndim - 2) + [(0, -panels.shape[-2] % self.run), (0, 0)])
        return panels.reshape(*panels.shape[:-2], -1, self.run, self.panel_width).swapaxes(-1, -2)


@dataclass(frozen=True)
class Staged(Packing):
    """Weights as a GPU's pipelined product holds them in shared memory: (steps, channels, terms of one step).

    Within a group of channels, the order gives each lane eight neighbours. Within a channel, the runs of 16 bytes
    are swizzled as Hopper's matrix instruction expects.
    """

    step: int = 64

    def __str__(self) -> str:
        return f"axes {list(self.order)} in stages of {self.step}"

    def packed_shape(self, shape: Shape) -> Shape:
        channels = shape[self.order[-1]]
        return -(-math.prod(shape) // channels // self.step), channels + -channels % STAGED_CHANNELS, self.step

    def pack(self, weights: Any) -> Any:
        steps, channels, _ = self.packed_shape(weights.shape)
        matrix = weights.transpose(self.order[-1], *self.order[:-1]).reshape(weights.shape[self.order[-1]], -1)
        matrix = np.pad(matrix, [(0, channels - len(matrix)), (0, steps * self.step - matrix.shape[1])])
        lines, runs = np.arange(channels)[:, None], self.step // self.run
        channel, run = lines & ~30 | (lines & 6) << 2 | (lines & 24) >> 2, np.arange(runs) ^ lines // (8 // runs) % runs
        return matrix.reshape(channels, steps, runs, -1).swapaxes(0, 1)[:, channel, run].reshape(steps, channels, -1)


def staged_line(machine: Machine) -> int:
    """The bytes of each row that one stage holds. Before Hopper, a kernel's own shared memory ends at 48 KiB."""
    return 128 if machine.has_warpgroups else 64


def for_product(machine: Machine, shape: Shape, order: Shape, batch_axes: int = 0, panel_width: int = 0) -> Packing:
    """The packing for a convolution or a matrix product. `order` is the batch axes, the summed axes, then channels."""
    if machine.runs_cuda:  # tensor cores read both operands with the summed axis last
        return Packing((*order[:batch_axes], order[-1], *order[batch_axes:-1]))
    # With two vectors in a panel, each input that is loaded serves two multiply-adds.
    is_double = machine.vector_floats == PANEL and -shape[order[-1]] % (2 * PANEL) < PANEL
    return Packing(order, panel_width or (2 * PANEL if is_double else PANEL), batch_axes)


def winograd_filters(filters: Any) -> Any:
    """(3, 3, ...) filters as (4, 4, ...) ones, in float64."""
    by_column = _winograd_transform(*filters.astype(np.float64).swapaxes(0, 1))
    return _winograd_transform(*by_column.swapaxes(0, 1))


def _winograd_transform(a: Any, b: Any, c: Any) -> Any:
    return np.stack([a, (a + b + c) / 2, (a - b + c) / 2, c])
