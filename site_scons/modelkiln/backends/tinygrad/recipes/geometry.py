"""The shape of a camera's frames and of a warp's output."""

from dataclasses import dataclass, replace
from typing import Any

from modelkiln.base.errors import KilnError

LAYOUTS = ("luma", "yuv420")
LONGEST_SIDE = 16384
MOST_FRAMES = 64
# Kernels index with 32 bits.
MOST_BYTES = (1 << 31) - 1
MOST_OUTPUT_PIXELS = 1 << 26


@dataclass(frozen=True)
class Nv12:
    """A frame buffer of `size` bytes: `y_height` rows of luma, then `uv_height` rows of interleaved U and V."""

    width: int
    height: int
    stride: int
    y_height: int
    uv_height: int
    size: int

    @classmethod
    def for_camera(cls, width: int, height: int) -> "Nv12":
        """The buffer that a Qualcomm camera pipeline allocates for a picture, padding and all."""
        _require_whole("the camera's width", width, 1, LONGEST_SIDE)
        _require_whole("the camera's height", height, 1, LONGEST_SIDE)
        stride, y_height, uv_height = _up(width, 128), _up(height, 32), _up(height // 2, 16)
        padded = _up(stride * (y_height + uv_height) + 4096 + max(16384, 8 * stride), 4096)
        return cls(width, height, stride, y_height, uv_height, _up(padded + 512 * _up(width, 512), 4096))

    def planes_only(self) -> "Nv12":
        """The same frame in a buffer that ends with its UV plane."""
        return replace(self, size=self.stride * (self.y_height + self.uv_height))


@dataclass(frozen=True)
class Warp:
    frame: Nv12
    # The output's width and height.
    size: tuple[int, int]
    layout: str = "luma"
    # The value of samples outside the picture, in every plane; with None they take the nearest edge.
    border_fill: int | None = None
    frames: int = 1
    # Where callers keep M_inv; with None, on the target's device.
    transform_device: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.frame, tuple | list) and len(self.frame) == 6:
            object.__setattr__(self, "frame", Nv12(*self.frame))
        if not isinstance(self.frame, Nv12):
            raise KilnError(f"frame is {self.frame!r}", "Give modelkiln.Nv12.for_camera(width, height).")
        if not isinstance(self.size, tuple | list) or len(self.size) != 2:
            raise KilnError(f"size is {self.size!r}", "Give (width, height).")
        object.__setattr__(self, "size", tuple(self.size))
        object.__setattr__(self, "layout", str(self.layout).lower())
        if self.layout not in LAYOUTS:
            raise KilnError(f'there is no layout "{self.layout}"', f"Choose from {', '.join(LAYOUTS)}.")
        if self.transform_device is not None:
            object.__setattr__(self, "transform_device", str(self.transform_device).upper())
        if self.border_fill is not None:
            _require_whole("border_fill", self.border_fill, 0, 255)
        _require_whole("frames", self.frames, 1, MOST_FRAMES)
        self._check_sides()
        self._check_buffer()

    @property
    def batch(self) -> tuple[int, ...]:
        return () if self.frames == 1 else (self.frames,)

    @property
    def output_shape(self) -> tuple[int, ...]:
        width, height = self.size
        return self.batch + ((1, width * height) if self.layout == "luma" else (6, height // 2, width // 2))

    def _check_sides(self) -> None:
        frame = self.frame
        sides = {"frame width": frame.width, "frame height": frame.height}
        sides |= {"output width": self.size[0], "output height": self.size[1]}
        for name, side in sides.items():
            _require_whole(f"the {name}", side, 1, LONGEST_SIDE)
            if self.layout == "yuv420" and side % 2:
                raise KilnError(f"the {name} {side} is odd, and yuv420 halves it", "Make it even.")
        if self.frames * self.size[0] * self.size[1] > MOST_OUTPUT_PIXELS:
            raise KilnError(f"the output has over {MOST_OUTPUT_PIXELS} pixels", "Give a smaller size or fewer frames.")

    def _check_buffer(self) -> None:
        frame = self.frame
        for name in ("stride", "y_height", "uv_height", "size"):
            _require_whole(f"the frame's {name}", getattr(frame, name), 0, MOST_BYTES // self.frames)
        if frame.stride < frame.width:
            raise KilnError(f"the stride {frame.stride} is under the width {frame.width}", "Give the bytes in a row.")
        if frame.y_height < frame.height:
            raise KilnError(f"y_height {frame.y_height} is under the height {frame.height}", "Give the rows of luma.")
        needed = frame.stride * frame.height
        if self.layout == "yuv420":
            if frame.uv_height < frame.height // 2:
                raise KilnError(
                    f"uv_height {frame.uv_height} is under half the height", f"Give {frame.height // 2} or more."
                )
            needed = frame.stride * (frame.y_height + frame.uv_height)
        if frame.size < needed:
            raise KilnError(f"the buffer size {frame.size} is too small for its planes", f"Give {needed} or more.")


def _up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _require_whole(name: str, value: Any, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise KilnError(f"{name} is {value!r}", f"Give a whole number from {least} to {most}.")
