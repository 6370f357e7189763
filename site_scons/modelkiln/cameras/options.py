"""`modelkiln.Frame` and `modelkiln.Preprocess`, and the `preprocess` option that holds them."""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.base.errors import KilnError

# The bytes that a pixel takes in the first plane.
FORMATS = {"yuyv": 2, "uyvy": 2, "nv12": 1, "i420": 1, "rgb8": 3, "bgr8": 3, "mono8": 1}
# The shares of red and blue in luma.
MATRICES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
_SHORTEST_SIDE, _LONGEST_SIDE = 4, 16384
# Kernels index with 32 bits, and look a row past the frame's end.
_MOST_BYTES = 1 << 30


class Component(NamedTuple):
    """Where one of Y, U and V, or of R, G and B, lies in a frame.

    Its byte for pixel (x, y) is at `plane + first + (y >> y_shift) * stride + (x >> x_shift) * step`.
    """

    plane: int
    stride: int
    first: int
    step: int
    x_shift: int = 0
    y_shift: int = 0


@dataclass(frozen=True)
class Frame:
    """A camera's buffer. `stride` is the bytes from one row to the next; by default, rows have no padding."""

    width: int
    height: int
    format: str
    stride: int | None = None
    matrix: str = "bt601"
    range: str = "limited"

    def __post_init__(self) -> None:
        _choose(self, format=FORMATS, matrix=MATRICES, range=("limited", "full"))
        for name in ("width", "height"):
            side = _whole(f"the frame's {name}", getattr(self, name), _SHORTEST_SIDE, _LONGEST_SIDE)
            object.__setattr__(self, name, side)
        row = self.width * FORMATS[self.format]
        stride = row if self.stride is None else self.stride
        object.__setattr__(self, "stride", _whole("the stride in bytes", stride, row, _MOST_BYTES // self.height))
        halved = {"width": self.is_yuv, "height": self.format in ("nv12", "i420"), "stride": self.format == "i420"}
        for name in (name for name, is_halved in halved.items() if is_halved and getattr(self, name) % 2):
            raise KilnError(f"the {name} {getattr(self, name)} is odd, and {self.format} halves it", "Make it even.")

    @property
    def is_yuv(self) -> bool:
        return self.format in ("yuyv", "uyvy", "nv12", "i420")

    @property
    def size(self) -> int:
        """The bytes of one frame. Its last row is padded like the others."""
        last = self.components[-1]
        return last.plane + last.stride * (self.height >> last.y_shift)

    @property
    def components(self) -> list[Component]:
        """Y, U and V, or R, G and B, or the one grey level."""
        assert self.stride
        stride, luma = self.stride, self.stride * self.height
        if self.format in ("yuyv", "uyvy"):
            y, u, v = (0, 1, 3) if self.format == "yuyv" else (1, 0, 2)
            return [Component(0, stride, y, 2), Component(0, stride, u, 4, 1), Component(0, stride, v, 4, 1)]
        if self.format in ("rgb8", "bgr8"):
            return [Component(0, stride, self.format.index(colour), 3) for colour in "rgb"]
        chroma = {
            "nv12": [Component(luma, stride, first, 2, 1, 1) for first in (0, 1)],
            "i420": [Component(plane, stride // 2, 0, 1, 1, 1) for plane in (luma, luma + luma // 4)],
        }
        return [Component(0, stride, 0, 1), *chroma.get(self.format, ())]


@dataclass(frozen=True)
class Preprocess:
    """The steps from a frame to a model's input, which is `(pixel - mean) / std` with pixels from 0 to 255.

    `pad`, `mean` and `std` are one number, or one for each of `channels`. `camera_info` is a ROS calibration file.
    """

    frame: Frame
    fit: str = "stretch"
    pad: int | tuple[int, ...] = 0
    interpolation: str = "linear"
    channels: str = "rgb"
    mean: float | tuple[float, ...] = 0
    std: float | tuple[float, ...] = 1
    camera_info: Path | str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.frame, Frame):
            raise KilnError(f"frame is {self.frame!r:.60}", 'Give one such as modelkiln.Frame(1280, 720, "yuyv").')
        _choose(self, fit=("stretch", "letterbox", "crop"), interpolation=("linear", "nearest"))
        _choose(self, channels=("rgb", "bgr"))
        object.__setattr__(self, "pad", _by_channel("pad", self.pad, lambda value: _whole("pad", value, 0, 255)))
        object.__setattr__(self, "mean", _by_channel("mean", self.mean, lambda value: _real("mean", value, 0)))
        object.__setattr__(self, "std", _by_channel("std", self.std, lambda value: _real("std", value, 1e-30)))

    def settings(self) -> dict[str, Any]:
        """Everything but the calibration's file, as JSON data."""
        own = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}
        return {**vars(self.frame), **{name: own[name] for name in own if name not in ("frame", "camera_info")}}


def with_camera_files(convert: Callable[[Any], Any], given: Any) -> dict[str, Preprocess]:
    """The option with `convert` applied to each calibration file."""
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(steps, Preprocess) for name, steps in given.items()
    ):
        example = 'preprocess={"images": modelkiln.Preprocess(modelkiln.Frame(1280, 720, "yuyv"))}'
        raise KilnError(f"preprocess is {given!r:.60}", f"Write it as {example}.")
    return {
        name: steps if steps.camera_info is None else replace(steps, camera_info=convert(steps.camera_info))
        for name, steps in given.items()
    }


def _choose(owner: object, **choices: Collection[str]) -> None:
    for name, known in choices.items():
        object.__setattr__(owner, name, word := str(getattr(owner, name)).strip().lower())
        if word not in known:
            raise KilnError(f'there is no {name} "{word:.40}"', f"Choose from {', '.join(known)}.")


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        raise KilnError(f"{name} is {value!r:.40}", f"Give a whole number from {least} to {most}.")
    return operator.index(value)


def _real(name: str, value: Any, least_size: float) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__") or not least_size <= abs(value) <= 1e30:
        raise KilnError(f"{name} is {value!r:.40}", f"Give a finite number{' other than 0' * bool(least_size)}.")
    return float(value)


def _by_channel(name: str, given: Any, check: Callable[[Any], Any]) -> Any:
    """One checked number, or a tuple of three that differ."""
    given = given.tolist() if hasattr(given, "tolist") else given
    values = tuple(map(check, given if isinstance(given, list | tuple) else [given]))
    if len(values) not in (1, 3):
        raise KilnError(f"{name} has {len(values)} numbers", "Give one, or one for each of three channels.")
    return values[0] if len(set(values)) == 1 else values
