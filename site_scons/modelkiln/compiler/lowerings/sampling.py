"""Operators that read an image at live coordinates."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import own_kernels
from modelkiln.compiler.lowerings.floats import quotient, round_even
from modelkiln.compiler.lowerings.indexing import gather
from modelkiln.compiler.lowerings.registry import Ints, Site, along, lowers
from modelkiln.compiler.resampling import cubic
from modelkiln.compiler.shapes import window_over
from modelkiln.kernels.kernel import LARGE


@lowers("AffineGrid", widen=True, reduces=True)
def affine_grid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Tensor:
    """Each matrix applied to the coordinates (x, y, 1) or (x, y, z, 1) of every pixel, which run from -1 to 1."""
    rank = len(size) - 2
    matrices = theta.reshape(size[0], *[1] * rank, rank, rank + 1)
    grid = matrices[..., rank]
    for axis, count in enumerate(size[2:]):
        positions = np.linspace(-1, 1, count) * (1 if align_corners else (count - 1) / count)
        column = along(tensors.buffer(positions.astype(tensors.dtype_of(theta))), 1 + axis, rank + 2)
        grid = grid + matrices[..., rank - 1 - axis] * column
    return grid


def _reflect(at: Tensor, size: int, corners: int) -> Tensor:
    low, span = (0.0, size - 1) if corners else (-0.5, size)
    if not span:
        return tensors.filled_like(at, 0)
    phase = at - low - ((at - low) / (2 * span)).floor() * (2 * span)
    return low + span - (phase - span).abs()


def _sample(
    x: Tensor,
    coordinates: Sequence[Tensor],
    mode: str,
    padding: str = "zeros",
    corners: int = 0,
    images: Tensor | None = None,
    combine: Any = Tensor.sum,
) -> Tensor:
    """`x` (batch, channel, *sizes) at one (batch, point) coordinate for each axis, as (batch, point, channel).

    `images` says which image each row of coordinates reads, if not the one in its own place.
    """
    sizes, offsets = x.shape[2:], {"nearest": (0, 1), "linear": (0, 2), "cubic": (-1, 3)}[mode]
    rank = len(sizes) + 2
    position, weight = along(Tensor.arange(x.shape[0]) if images is None else images, 0, rank), Tensor(1, dtype=x.dtype)
    for axis, (at, size) in enumerate(zip(coordinates, sizes, strict=True)):
        at = at.reshape(at.shape + (1,) * len(sizes))
        tap = (round_even(at) if mode == "nearest" else at.floor()) + along(Tensor.arange(*offsets), 2 + axis, rank)
        if mode != "nearest":
            distance = (tap - at).abs()
            weight = weight * (1 - distance if mode == "linear" else cubic(distance, -0.75, Tensor.where))
        if padding == "zeros":
            weight = ((tap >= 0) & (tap < size)).where(weight, 0)
        tap = round_even(_reflect(tap, size, corners)) if padding == "reflection" else tap
        position = position * size + tap.clip(0, size - 1).int()
    pixels = x.flatten(2).transpose(1, 2).reshape(-1, x.shape[1]).contiguous()
    return combine(gather(pixels, position) * weight.expand(position.shape).unsqueeze(-1), tuple(range(2, rank)))


@lowers("GridSample", widen=True, reduces=True)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode, coordinates = mode.removeprefix("bi"), []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid[..., -1 - axis].reshape(x.shape[0], -1) + 1
        at = unit * ((size - 1) / 2) if align_corners else (unit * size - 1) / 2
        if padding_mode == "reflection":
            at = _reflect(at, size, align_corners)
        coordinates.append((at.clip(0, size - 1) if padding_mode == "border" and mode != "cubic" else at).contiguous())
    samples = _sample(x, coordinates, mode, padding_mode, align_corners)
    return samples.transpose(1, 2).reshape(*x.shape[:2], *grid.shape[1:-1]).cast(x.dtype)


@lowers("RoiAlign", widen=True, reduces=True)
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    site: Site,
) -> Tensor:
    if mode != "avg" and sampling_ratio < 1:
        raise NotImplementedError('mode "max" needs a sampling_ratio')
    centred = coordinate_transformation_mode == "half_pixel" and site.opset >= 16
    boxes, shape = boxes * spatial_scale - 0.5 * centred, (boxes.shape[0], output_height, output_width)
    if sampling_ratio < 1:
        return _adaptive_average(x, boxes, images, shape[1:], centred)
    grid, coordinates, inside = (shape[0], shape[1] * sampling_ratio, shape[2] * sampling_ratio), [], Tensor(True)
    for axis, size in enumerate(x.shape[2:]):
        start, end = (boxes[:, column - axis, None, None] for column in (1, 3))
        shares = (along(Tensor.arange(grid[axis + 1]), axis + 1, 3) + 0.5) / grid[axis + 1]
        at = (start + shares * (end - start if centred else (end - start).maximum(1))).expand(grid).flatten(1)
        inside = inside & (at >= -1) & (at <= size)
        coordinates.append(at.clip(0, size - 1).contiguous())
    if mode == "avg" and own_kernels.suits(x) and shape[0] and x.shape[1] <= LARGE:
        rows, columns = (inside.where(each, -1).reshape(grid) for each in coordinates)
        return own_kernels.average_bins(x.permute(0, 2, 3, 1), rows, columns, images.int(), sampling_ratio)
    # As in onnxruntime, "max" takes the greatest weighted corner, and not the greatest sample.
    combine = Tensor.sum if mode == "avg" else Tensor.max
    samples = inside.unsqueeze(-1).where(_sample(x, coordinates, "linear", "border", 0, images.int(), combine), 0)
    bins = samples.reshape(*shape[:2], sampling_ratio, shape[2], sampling_ratio, -1)
    return (bins.mean((2, 4)) if mode == "avg" else bins.max((2, 4))).permute(0, 3, 1, 2)


def _adaptive_average(x: Tensor, boxes: Tensor, images: Tensor, bins: Ints, centred: bool) -> Tensor:
    """RoiAlign with as many samples as a bin has pixels. That number is live, so the pixels are weighted instead."""
    batch, channels, height, width = x.shape
    down, across = (_shares(boxes[:, 1 - a], boxes[:, 3 - a], bins[a], x.shape[2 + a], centred) for a in (0, 1))
    own = images.int().reshape(-1, 1, 1, 1) == Tensor.arange(batch)[:, None]
    down = own.where(down[:, :, None], 0).reshape(-1, batch * height)
    rows = own_kernels.matmul(down, x.transpose(1, 2).reshape(batch * height, -1)).contiguous()
    return (
        (rows.reshape(boxes.shape[0], -1, width) @ across.transpose(1, 2))
        .reshape(-1, bins[0], channels, bins[1])
        .transpose(1, 2)
    )


def _shares(start: Tensor, end: Tensor, bins: int, size: int, centred: bool) -> Tensor:
    """Each pixel's weight in each bin along one axis, as (box, bin, pixel)."""
    length = quotient(end - start if centred else (end - start).maximum(1), bins).reshape(-1, 1, 1, 1).contiguous()
    count, pixel = length.ceil().maximum(1).contiguous(), Tensor.arange(size)[:, None]
    first, gap = start.reshape(-1, 1, 1, 1) + Tensor.arange(bins)[:, None, None] * length, length / count
    # Several samples in a bin lie over half a pixel apart, so six cover all that can reach a pixel.
    sample = (count > 1).where(((pixel - 1 - first) / gap - 0.5).floor(), 0).contiguous() + Tensor.arange(6)
    at = (first + (sample + 0.5) * gap).contiguous()
    taken = (sample >= 0) & (sample < count) & (length > 0) & (at >= -1) & (at <= size)
    return taken.where((1 - (at.clip(0, size - 1) - pixel).abs()).relu() / count, 0).contiguous().sum(-1).contiguous()


@lowers("DeformConv", widen=True, reduces=True)
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    **placement: Any,
) -> Tensor:
    window = window_over(x.shape[2:], w.shape[2:], **placement)
    batch, outputs, rank = x.shape[0], offset.shape[2:], x.ndim - 2
    if rank == 2 and own_kernels.suits(x, 1) and outputs == tuple(window.output_size(x.shape[2:])):
        shape = (batch, offset.shape[1] // 2, *outputs)
        shares = tensors.filled(shape, 1, "float32") if mask is None else mask.reshape(shape)
        samples = own_kernels.deform(x.permute(0, 2, 3, 1), offset, shares, offset_group, window)
        by_group = samples.reshape(-1, samples.shape[3], group, w.shape[1]).permute(2, 0, 1, 3).flatten(2)
        filters = (
            w.reshape(group, w.shape[0] // group, w.shape[1], -1)
            .permute(0, 3, 2, 1)
            .reshape(group, -1, w.shape[0] // group)
        )
        result = own_kernels.matmul(by_group, filters).transpose(0, 1).reshape(batch, *outputs, -1)
        return (result if bias is None else result + bias).permute(0, 3, 1, 2)
    offset = offset.reshape(batch * offset_group, *window.kernel, rank, *outputs)
    coordinates = []
    for axis in range(rank):
        tap = along(Tensor.arange(window.kernel[axis]), axis, 2 * rank) * window.dilations[axis]
        origin = along(Tensor.arange(outputs[axis]), rank + axis, 2 * rank) * window.strides[axis]
        moved = offset[(slice(None),) * (rank + 1) + (axis,)] + (origin + tap - window.pads[axis][0])
        coordinates.append(moved.flatten(1))
    samples = _sample(x.reshape(batch * offset_group, -1, *x.shape[2:]), coordinates, "linear")
    if mask is not None:
        samples = samples * mask.reshape(batch * offset_group, -1, 1)
    columns = samples.transpose(1, 2).reshape(batch, group, -1, math.prod(outputs))
    result = (w.reshape(group, w.shape[0] // group, -1) @ columns).reshape(batch, -1, *outputs)
    return result if bias is None else result + along(bias, 1, result.ndim)
