"""A warp as tinygrad kernels.

On a GPU one kernel projects and gathers. On a CPU, one computes each output pixel's source index and another gathers:
apart, the first vectorises and the second is a tight loop; fused, the gather's loads keep the arithmetic scalar.
"""

from typing import Any

from tinygrad import Device, Tensor, dtypes

from modelkiln.backends.tinygrad.internals import launch
from modelkiln.backends.tinygrad.internals.buffers import allocate
from modelkiln.backends.tinygrad.internals.portable import capture, known_settings
from modelkiln.backends.tinygrad.recipes.geometry import Warp
from modelkiln.core.job import Json
from modelkiln.kernels.cpu.warp import warp as warp_kernel

# Adding 1.5 * 2**23 to a small float leaves it, rounded half to even, in the low bits.
ROUNDER, LOW_BITS = 12582912.0, 0x3FFFFF


def make(warp: Warp) -> tuple[Json, Json]:
    artifact = {"metadata": {}, "run": capture_warp(warp), "input_specs": input_specs(warp)}
    return artifact, {"outputs": [{"name": "output", "shape": warp.output_shape, "dtype": "uint8"}]}


def input_specs(warp: Warp) -> Json:
    return {
        "input_frame": ((*warp.batch, warp.frame.size), "|u1", Device.DEFAULT),
        "M_inv": ((*warp.batch, 3, 3), "<f4", warp.transform_device or Device.DEFAULT),
    }


def capture_warp(warp: Warp) -> Any:
    def run(input_frame: Any, M_inv: Any) -> Any:
        return apply_warp(warp, input_frame, M_inv)

    return capture(run, **{name: allocate(*spec) for name, spec in input_specs(warp).items()})


def apply_warp(warp: Warp, input_frame: Any, M_inv: Any) -> Any:
    if launch.machine().runs_c:
        frame = warp.frame
        sizes = {"WIDTH": frame.width, "HEIGHT": frame.height, "STRIDE": frame.stride, "SIZE": frame.size}
        sizes["CHROMA"] = frame.stride * frame.y_height
        kernel = warp_kernel(sizes, warp.frames, warp.size, warp.layout, warp.border_fill, warp.output_shape)
        return launch.launch(kernel, [input_frame, M_inv.to(Device.DEFAULT)]).realize()
    # tinygrad spells a gather as a sum over the frame, and no longer recognises it once that sum is split.
    with known_settings(SPLIT_REDUCEOP=0):
        return _warped(warp, input_frame, M_inv).contiguous().realize()


def _warped(warp: Warp, input_frame: Any, M_inv: Any) -> Any:
    frame, (width, height), count = warp.frame, warp.size, warp.frames
    matrices = M_inv.to(Device.DEFAULT).realize().reshape(count, 3, 3)
    matrix = [[matrices[:, row, column].reshape(count, 1, 1, 1) for column in range(3)] for row in range(3)]
    pixels = input_frame.reshape(-1)
    first = _axis(count, 0).cast(dtypes.int32) * frame.size
    if warp.layout == "luma":
        index = _source_index(warp, matrix, _axis(width, 3), _axis(height, 2), first, 1)
        return _gather(warp, pixels, _stored_on_a_cpu(index)).reshape(warp.output_shape)

    # The planes are luma at (even row, even column), (odd, even), (even, odd) and (odd, odd), then U and V.
    x, y, plane = _axis(width // 2, 3), _axis(height // 2, 2), Tensor.arange(6).reshape(1, 6, 1, 1)
    luma = _source_index(warp, matrix, x * 2 + (plane // 2).float(), y * 2 + (plane % 2).float(), first, 1)
    scales = ((1, 1, 0.5), (1, 1, 0.5), (2, 2, 1))
    halved = [[entry * scale for entry, scale in zip(*rows, strict=True)] for rows in zip(matrix, scales, strict=True)]
    chroma = _source_index(warp, halved, x, y, first + frame.stride * frame.y_height + plane % 2, 2)
    return _gather(warp, pixels, _stored_on_a_cpu((plane < 4).where(luma, chroma))).reshape(warp.output_shape)


def _stored_on_a_cpu(index: Any) -> Any:
    return index.contiguous() if Device.DEFAULT == "CPU" else index


def _axis(length: int, position: int) -> Any:
    return Tensor.arange(length).float().reshape([length if axis == position else 1 for axis in range(4)])


def _source_index(warp: Warp, matrix: list[list[Any]], x: Any, y: Any, first: Any, step: int) -> Any:
    """Where each sample lies in the buffer; negative if it takes the border fill. `step` is 2 for chroma."""
    width, height = warp.frame.width // step, warp.frame.height // step
    across, down, depth = (row[0] * x + row[1] * y + row[2] for row in matrix)
    margin = int(warp.border_fill is not None)
    column = _nearest(across / depth, -margin, width - 1 + margin)
    row = _nearest(down / depth, -margin, height - 1 + margin)
    index = first + row * warp.frame.stride + column * step
    if warp.border_fill is None:
        return index
    return ((column >= 0) & (column < width) & (row >= 0) & (row < height)).where(index, -2)


def _nearest(value: Any, least: int, most: int) -> Any:
    # In this order a NaN, from a degenerate matrix, becomes `least`.
    value = (value > least).where(value, least)
    value = (value < most).where(value, most)
    # A mask, as tinygrad would multiply a subtracted constant by the stride and overflow. The 2 makes room for -1.
    return ((value + (ROUNDER + 2)).bitcast(dtypes.int32) & LOW_BITS) - 2


def _gather(warp: Warp, pixels: Any, index: Any) -> Any:
    sample = pixels[index.clip(0, pixels.shape[0] - 1)]
    return sample if warp.border_fill is None else (index < 0).where(warp.border_fill, sample).cast(dtypes.uint8)
