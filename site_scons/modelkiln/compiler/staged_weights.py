"""Decides which of a GPU's products are pipelined, and gives the weights that those read."""

import math
import operator

import numpy as np

from modelkiln.compiler.ir import Value
from modelkiln.kernels.cuda import pipelined, tiles
from modelkiln.kernels.kernel import Shape
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import Staged, staged_line
from modelkiln.kernels.window import Window
from modelkiln.onnx.arrays import Array

# Folding copies a convolution's input, which pays for a picture's few channels.
_MOST_FOLDED_CHANNELS = 32


def is_pipelined(machine: Machine, images: Shape, channels: int, window: Window, term_bytes: int) -> bool:
    """For a convolution of channels-last `images` in one group. A matrix's rows are images of one pixel."""
    pixels, depth = math.prod(window.output_shape(images, 1)), images[-1]
    problem = tiles.Problem(pixels, channels, depth * math.prod(window.kernel) * term_bytes)
    if not machine.runs_cuda or channels % pipelined.RUN or not tiles.pays(machine, problem):
        return False
    if not is_folded(depth):
        return max(window.kernel) <= pipelined.LARGEST_WINDOW
    is_dense = window.dilations == (1, 1) and all(map(operator.le, window.strides, window.kernel))
    is_picture = depth <= _MOST_FOLDED_CHANNELS and window.kernel != (1, 1)
    return is_dense and is_picture and max(window.folded().kernel) <= pipelined.LARGEST_WINDOW


def is_folded(depth: int) -> bool:
    """Whether a pipelined convolution's input, with this many channels, first goes through `cuda.images.fold`."""
    return depth % pipelined.RUN > 0


def in_stages(machine: Machine, order: Shape, term_bytes: int) -> Staged:
    return Staged(order, run=16 // term_bytes, step=staged_line(machine) // term_bytes)


def folded_filters(w: Value, window: Window) -> Value:
    """The filters for folded images."""
    (height, width), (down, across) = window.folded().kernel, window.strides
    depth = w.shape[1] * down * across

    def load() -> Array:
        filters = w.array.reshape(*w.shape[:2], *window.kernel)
        filters = np.pad(filters, [(0, 0), (0, 0), (0, -filters.shape[2] % down), (0, -filters.shape[3] % across)])
        filters = filters.reshape(*w.shape[:2], height, down, width, across).transpose(0, 1, 3, 5, 2, 4)
        return np.pad(filters.reshape(-1, depth, height, width), [(0, 0), (0, -depth % pipelined.RUN), (0, 0), (0, 0)])

    return Value.constant((w.shape[0], depth + -depth % pipelined.RUN, height, width), w.dtype, load)
