"""Operators that only rearrange elements."""

import itertools
import math
from typing import Any, cast

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings.indexing import take
from modelkiln.compiler.lowerings.registry import Ints, Site, lowers, single
from modelkiln.compiler.shapes import reshaped, slices_of

# A kernel takes a bounded number of buffers (31 on Metal), and tests every one for each element of a concatenation.
_WIDEST_CONCAT = 16


@lowers("Reshape")
def reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    return x.reshape(reshaped(x.shape, np.ravel(shape).astype(int).tolist(), allowzero))


@lowers("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@lowers("Squeeze")
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    dropped = tuple(np.ravel(axes).tolist()) if axes not in (None, [], ()) else None
    return x.reshape(np.squeeze(np.broadcast_to(0, x.shape), dropped).shape)


@lowers("Unsqueeze")
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), tuple(np.ravel(axes).tolist())).shape)


@lowers("Expand")
def expand(x: Tensor, shape: Any) -> Tensor:
    full = np.broadcast_shapes(x.shape, shape)
    return x.reshape((1,) * (len(full) - x.ndim) + x.shape).expand(full)


@lowers("Slice")
def slice_(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    return x[slices_of(x.shape, starts, ends, axes, steps)]


@lowers("Concat")
def concat(*xs: Tensor, axis: int) -> Tensor:
    parts = [x for x in xs if x.numel()] or list(xs)
    while len(parts) > _WIDEST_CONCAT:
        groups = (parts[at : at + _WIDEST_CONCAT] for at in range(0, len(parts), _WIDEST_CONCAT))
        parts = [Tensor.cat(*group, dim=axis).contiguous() for group in groups]
    return Tensor.cat(*parts, dim=axis) if parts[1:] else parts[0]


@lowers("org.tinygrad.Contiguous", reduces=True)
def contiguous(x: Tensor) -> Tensor:
    """comma's marker for a value that gets a buffer of its own."""
    return x.contiguous()


@lowers("Split")
def split_(x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, site: Site) -> list[Tensor]:
    size, count = x.shape[axis], len(site.outputs)
    edges = itertools.accumulate(split or [-(-size // count)] * count, initial=0)
    return [x[(slice(None),) * (axis % x.ndim) + (slice(*edge),)] for edge in itertools.pairwise(edges)]


@lowers("Pad", peek=(2,))
def pad(x: Tensor, pads: Ints, value: Any = 0, axes: Ints | None = None, *, mode: str = "constant") -> Tensor:
    widths = [(0, 0)] * x.ndim
    for index, axis in enumerate(axes or range(x.ndim)):
        widths[axis] = (pads[index], pads[index + len(pads) // 2])
    grown, cropped = ([(pick(before, 0), pick(after, 0)) for before, after in widths] for pick in (max, min))
    if mode == "constant":
        if isinstance(value, Tensor):
            padded = tensors.filled(x.shape, True, "bool").pad(grown).where(x.pad(grown), value.reshape(()))
        else:
            padded = x.pad(grown, value=(np.ravel(0 if value is None else value).tolist() or [0])[0]).cast(x.dtype)
        return padded.pad(cropped)
    x = x.pad(cropped)
    for axis, width in enumerate(grown):
        if any(width):
            origins = np.pad(np.arange(x.shape[axis]), width, cast(Any, mode))
            x = concat(
                take(x, origins[: width[0]], axis), x, take(x, origins[width[0] + x.shape[axis] :], axis), axis=axis
            )
    return x


@lowers("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Ints, *, axes: Ints = ()) -> Tensor:
    widths = [(0, 0)] * x.ndim
    for axis, size in zip(axes or range(x.ndim), shape, strict=True):
        growth = size - x.shape[axis]
        before = int(growth / 2)  # an odd element is added or cut at the end
        widths[axis] = (before, growth - before)
    return pad(x, [width[end] for end in (0, 1) for width in widths])


@lowers("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@lowers("Transpose")
def transpose(x: Tensor, *, perm: Ints = ()) -> Tensor:
    return x.permute(list(perm or range(x.ndim)[::-1]))


@lowers("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, _, height, width = x.shape
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, -1, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, -1, blocksize, blocksize, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, -1, height * blocksize, width * blocksize)


@lowers("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    blocks = x.reshape(n, c, h // blocksize, blocksize, w // blocksize, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.permute(order).reshape(n, -1, h // blocksize, w // blocksize)


@lowers("Trilu", peek=(1,))
def triangle(x: Tensor, k: Any = 0, *, upper: int = 1) -> Tensor:
    rows, columns = x.shape[-2:]
    if not x.numel():
        return x
    k = k.reshape(()) if isinstance(k, Tensor) else max(-rows, min(int(np.ravel(k)[0]), columns))
    diagonal = Tensor.arange(columns) - Tensor.arange(rows)[:, None]
    return (diagonal >= k if upper else diagonal <= k).where(x, tensors.filled_like(x, 0))


@lowers("Range")
def arange(start: Any, limit: Any, delta: Any, *, stash_type: int = 1, site: Site) -> Tensor:
    start, limit, delta = single(start), single(limit), single(delta)
    steps = Tensor.arange(max(math.ceil((limit - start) / delta), 0))
    dtype = tensors.device_dtype(site.dtypes[0] or "")
    wide = dtype if dtype.itemsize >= 4 else type(start).__name__
    return (steps.cast(wide) * delta + start).cast(dtype)
