"""A camera's steps on tinygrad tensors, for machines without our kernel. The arithmetic is that kernel's."""

from tinygrad import Tensor

from modelkiln.cameras.inputs import COEFFICIENT_BITS, FRACTION_BITS, CameraInput
from modelkiln.cameras.options import Component
from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings.indexing import lookup

_ONE = 1 << FRACTION_BITS


def preprocess(frame: Tensor, columns: Tensor, rows: Tensor, *, camera: CameraInput) -> Tensor:
    """`columns` and `rows` are the tables of `compiler/camera.py`."""
    steps, (across, down) = camera.steps, camera.spans()
    columns, rows = (table[:, : min(len(across.covered), table.shape[1])] for table in (columns, rows))
    samples = [_sampled(frame, each, columns.maximum(0), rows, camera) for each in steps.frame.components]
    margins = [(s.covered.start, side - s.covered.stop) for s, side in ((down, camera.height), (across, camera.width))]
    planes = []
    settings = zip(camera.colour_rows(), *map(camera.by_channel, (steps.pad, steps.mean, steps.std)), strict=True)
    for (*factors, constant), pad, mean, std in settings:
        total = sum((sample * factor for sample, factor in zip(samples, factors, strict=False) if factor), constant)
        pixels = (total.maximum(0) >> FRACTION_BITS + COEFFICIENT_BITS).minimum(255)
        pixels = (columns < 0).where(0, pixels - pad).pad(margins) + pad
        planes.append(pixels if camera.dtype == "uint8" else (pixels.float() - mean) * (1 / std))
    picture = Tensor.stack(*planes, dim=2 if camera.is_channels_last else 0)
    return picture.cast(tensors.device_dtype(camera.dtype)).reshape(camera.shape).contiguous()


def _sampled(frame: Tensor, component: Component, x: Tensor, y: Tensor, camera: CameraInput) -> Tensor:
    """One component at each position, in fixed point."""
    total, size = 0, camera.steps.frame
    for row, row_share in _taps(y, size.height, camera):
        for column, column_share in _taps(x, size.width, camera):
            at = (row >> component.y_shift) * component.stride + (column >> component.x_shift) * component.step
            total += lookup(frame, at + component.plane + component.first, 0).int() * row_share * column_share
    return total >> FRACTION_BITS


def _taps(position: Tensor, side: int, camera: CameraInput) -> list[tuple[Tensor, Tensor | int]]:
    """The pixels on either side of each position, with their shares."""
    before, share = position >> FRACTION_BITS, position & _ONE - 1
    if camera.steps.interpolation == "nearest":
        return [(before, _ONE)]
    return [(before, _ONE - share), ((before + 1).minimum(side - 1), share)]
