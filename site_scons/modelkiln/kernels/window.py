"""The sliding window of a convolution or a pool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from modelkiln.kernels.kernel import Shape

Pads = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    """A window in any number of dimensions. Each field has one entry for each spatial axis."""

    kernel: Shape = (1, 1)
    strides: Shape = (1, 1)
    dilations: Shape = (1, 1)
    # The padding before and after each axis.
    pads: Pads = ((0, 0), (0, 0))
    # The further padding after each axis that a pool's `ceil_mode` adds. An average does not count it.
    overhang: Shape = (0, 0)

    @property
    def axes(self) -> Shape:
        """The last axes of an array, one for each axis of the window."""
        return tuple(range(-len(self.kernel), 0))

    @property
    def is_padded(self) -> bool:
        return any(map(any, self.pads)) or any(self.overhang)

    def taps(self, sizes: Sequence[int]) -> list[list[range]]:
        """For each axis and each position of the window, the input indices that it covers, padding included."""
        spans = zip(sizes, self.kernel, self.strides, self.dilations, self.pads, self.overhang, strict=True)
        return [
            [range(start, start + k * d, d) for start in range(-before, size + after + extra - (k - 1) * d, stride)]
            for size, k, stride, d, (before, after), extra in spans
        ]

    def output_size(self, sizes: Sequence[int]) -> Shape:
        spans = zip(sizes, self.kernel, self.strides, self.dilations, self.pads, self.overhang, strict=True)
        return tuple((size + sum(pads) + extra - (k - 1) * d - 1) // s + 1 for size, k, s, d, pads, extra in spans)

    def in_two_dimensions(self) -> "Window":
        """The window over the last two axes. A one-dimensional window gets a height of 1."""
        kernel, strides, dilations = ((1, *each)[-2:] for each in (self.kernel, self.strides, self.dilations))
        return Window(kernel, strides, dilations, ((0, 0), *self.pads)[-2:], (0, *self.overhang)[-2:])

    def folded(self) -> "Window":
        """The same window over padded images whose pixels are folded into channels, a stride's at a time."""
        return Window(tuple(-(-size // stride) for size, stride in zip(self.kernel, self.strides, strict=True)))

    def output_shape(self, images: Shape, channels: int) -> Shape:
        """The result's shape for input `images`. Both are (images, height, width, channels)."""
        return images[0], *self.output_size(images[1:3]), channels

    @property
    def taps_and_steps(self) -> tuple[Shape, ...]:
        """All of it that cannot depend on the image's size, as padding can."""
        return self.kernel, self.strides, self.dilations

    def constants(self, images: int, height: int, width: int) -> dict[str, int]:
        """The macros that describe a two-dimensional window to a kernel."""
        size = self.output_size((height, width))
        pairs = {
            "IN": (height, width),
            "OUT": size,
            "KERNEL": self.kernel,
            "STRIDE": self.strides,
            "DILATION": self.dilations,
            "PAD": (self.pads[0][0], self.pads[1][0]),
        }
        by_axis = {f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("HW")}
        return {**by_axis, "PIXELS": images * math.prod(size)}

    def suffix(self, *depth: int) -> str:
        """The end of a kernel's name, such as "k3x3x64"."""
        return "k" + "x".join(map(str, (*self.kernel, *depth)))
