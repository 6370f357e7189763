"""A model's input that is made from a camera's frame: where the picture lies in it, and how colours convert."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.base.errors import KilnError
from modelkiln.cameras.camera_info import Calibration, read_camera_info
from modelkiln.cameras.options import MATRICES, Preprocess

# Positions in the frame and sampled components have this many bits after the point. So has each colour coefficient.
FRACTION_BITS, COEFFICIENT_BITS = 7, 13
_DTYPES = ("float32", "float16", "uint8")
# The kernel keeps a line's offsets and samples on its stack.
_LONGEST_SIDE = 4096


class Span(NamedTuple):
    """Along one axis of the input: where the scaled frame begins, its length, and the pixels that it covers."""

    offset: int
    length: int
    covered: range


@dataclass(frozen=True)
class CameraInput:
    """`shape` and `dtype` are those that the ONNX file takes, and the next four fields are read from that shape."""

    steps: Preprocess
    shape: tuple[int, ...]
    dtype: str
    is_channels_last: bool
    depth: int
    height: int
    width: int
    calibration: Calibration | None

    def spans(self) -> tuple[Span, Span]:
        """Across, and down."""
        frame, sides = self.steps.frame, (self.width, self.height)
        lengths = list(sides)
        if self.steps.fit != "stretch":
            is_wider = frame.width * self.height > frame.height * self.width
            if is_wider == (self.steps.fit == "letterbox"):
                lengths[1] = max(round(frame.height * self.width / frame.width), 1)
            else:
                lengths[0] = max(round(frame.width * self.height / frame.height), 1)
        across, down = (
            Span(offset := int((side - length) / 2), length, range(max(offset, 0), min(offset + length, side)))
            for side, length in zip(sides, lengths, strict=True)
        )
        return across, down

    def by_channel(self, setting: Any) -> tuple[Any, ...]:
        return setting if isinstance(setting, tuple) else (setting,) * self.depth

    def colour_rows(self) -> list[list[int]]:
        """For each channel, three factors for the sampled components and a constant. The sum is a fixed-point pixel."""
        frame, (red, blue) = self.steps.frame, MATRICES[self.steps.frame.matrix]
        green, is_limited = 1 - red - blue, frame.is_yuv and frame.range == "limited"
        luma, chroma = (255 / 219, 255 / 112) if is_limited else (1, 2)
        u, v = chroma * (1 - blue), chroma * (1 - red)
        rows: list[tuple[float, float, float]]
        if frame.format == "mono8" or (frame.is_yuv and self.depth == 1):
            rows = [(luma, 0, 0)] * self.depth
        elif frame.is_yuv:
            rows = [(luma, 0, v), (luma, -u * blue / green, -v * red / green), (luma, u, 0)]
        else:
            rows = [(red, green, blue)] if self.depth == 1 else [(1, 0, 0), (0, 1, 0), (0, 0, 1)]
        zeros = (16 * is_limited, 128, 128) if frame.is_yuv else (0, 0, 0)
        half, found = 1 << COEFFICIENT_BITS - 1, []
        for row in rows[::-1] if self.steps.channels == "bgr" else rows:
            factors = [round(factor * (1 << COEFFICIENT_BITS)) for factor in row]
            found.append(
                [*factors, half - sum(f * zero for f, zero in zip(factors, zeros, strict=True)) << FRACTION_BITS]
            )
        return found

    def described(self) -> dict[str, Any]:
        """Its entry in a pickle's metadata and in a receipt. A point of the input is `point * scale + offset`."""
        frame, (across, down) = self.steps.frame, self.spans()
        described = {
            **self.steps.settings(),
            "size": frame.size,
            "input_shape": list(self.shape),
            "scale": [across.length / frame.width, down.length / frame.height],
            "offset": [across.offset, down.offset],
        }
        if self.calibration:
            numbers = {**asdict(self.calibration), "ray_matrix": self.calibration.ray_matrix()}
            described["camera"] = {name: each if isinstance(each, str) else [*each] for name, each in numbers.items()}
        return described


def camera_input(name: str, steps: Preprocess, shape: tuple[int, ...], dtype: str) -> CameraInput:
    """Bind the steps to the input `name`, or refuse an input that is no picture. This reads the calibration."""
    image = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    if len(image) != 3 or not {image[0], image[2]} & {1, 3} or not 0 < min(image) <= max(image) <= _LONGEST_SIDE:
        raise KilnError(
            f'input "{name}" has the shape {shape}, which preprocess cannot make',
            f"It makes one picture of 1 or 3 channels, as NCHW, NHWC, CHW or HWC, with sides of up to {_LONGEST_SIDE}",
        )
    if dtype not in _DTYPES:
        raise KilnError(f'input "{name}" is {dtype}, which preprocess cannot make', f"It makes {', '.join(_DTYPES)}")
    if dtype == "uint8" and (steps.mean, steps.std) != (0, 1):
        raise KilnError(f'input "{name}" is uint8, and takes the pixels as they are', "Leave out mean and std")
    is_channels_last = image[0] not in (1, 3)
    depth, height, width = (image[2], *image[:2]) if is_channels_last else image
    if depth == 1 and any(isinstance(setting, tuple) for setting in (steps.pad, steps.mean, steps.std)):
        raise KilnError(f'input "{name}" has one channel', "Give one number for each of pad, mean and std")
    frame, file = steps.frame, steps.camera_info
    calibration = read_camera_info(Path(file), frame.width, frame.height) if file else None
    return CameraInput(steps, shape, dtype, is_channels_last, depth, height, width, calibration)
