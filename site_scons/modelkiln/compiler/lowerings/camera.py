"""A camera's steps on tinygrad tensors, for machines without our kernel. The arithmetic is that kernel's."""

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.cameras.inputs import COEFFICIENT_BITS, FRACTION_BITS, CameraInput
from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings.indexing import lookup

_ONE = 1 << FRACTION_BITS


def preprocess(frame: Tensor, columns: Tensor, rows: Tensor, *, camera: CameraInput) -> Tensor:
    """`columns` and `rows` are the tables of `compiler/camera.py`."""
    steps, (across, down) = camera.steps, camera.spans()
    columns, rows = (table[:, : min(len(across.covered), table.shape[1])] for table in (columns, rows))
    samples = _sampled(frame, columns.maximum(0), rows, camera)
    margins = [(s.covered.start, side - s.covered.stop) for s, side in ((down, camera.height), (across, camera.width))]
    planes = []
    settings = zip(camera.colour_rows(), *map(camera.by_channel, (steps.pad, steps.mean, steps.std)), strict=True)
    for (*factors, constant), pad, mean, std in settings:
        total = sum((samples[k] * factor for k, factor in enumerate(factors) if factor), constant)
        pixels = _shifted(total.maximum(0), FRACTION_BITS + COEFFICIENT_BITS).minimum(255)
        pixels = (columns < 0).where(0, pixels - pad).pad(margins) + pad
        planes.append(pixels if camera.dtype == "uint8" else (pixels.float() - mean) * (1 / std))
    picture = Tensor.stack(*planes, dim=2 if camera.is_channels_last else 0)
    return picture.cast(tensors.device_dtype(camera.dtype)).reshape(camera.shape).contiguous()


def _sampled(frame: Tensor, x: Tensor, y: Tensor, camera: CameraInput) -> Tensor:
    """Each component at each position, in fixed point. One kernel gathers the pixels around all positions."""
    size, taps = camera.steps.frame, range(2 if camera.steps.interpolation == "linear" else 1)
    listed = [[(*component, right, lower) for component in size.components] for lower in taps for right in taps]
    table = tensors.buffer(np.array(listed, np.int32))
    plane, stride, first, step, x_shift, y_shift, right, lower = (table[:, :, i, None, None] for i in range(8))

    def index(position: Tensor, tap: Tensor, side: int, shift: Tensor) -> Tensor:
        whole = (_shifted(position, FRACTION_BITS) + tap).minimum(side - 1)
        return (shift > 0).where(_shifted(whole, 1), whole)

    at = plane + first + index(x, right, size.width, x_shift) * step + index(y, lower, size.height, y_shift) * stride
    pixels = lookup(frame, at, 0).int()
    across, down = ((_ONE - (position & _ONE - 1), position & _ONE - 1) for position in (x, y))
    total: Tensor = sum(pixels[2 * i + j] * down[i] * across[j] for i in taps for j in taps)
    return _shifted(total, FRACTION_BITS).contiguous()


def _shifted(x: Tensor, bits: int) -> Tensor:
    """`x >> bits`, where `x` is not negative. Older trees shift only unsigned integers."""
    return (x.cast(dtypes.uint32) >> bits).cast(dtypes.int32)
