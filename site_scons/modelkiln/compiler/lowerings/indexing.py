"""Gathers. Constant indices are resolved on the host, so that regular ones cost nothing at run time."""

import math
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import own_kernels
from modelkiln.compiler.lowerings.registry import along, lowers, single
from modelkiln.onnx.arrays import Array

_SPLIT_LENGTH = 32768


def take(x: Tensor, indices: Array, axis: int) -> Tensor:
    """`numpy.take` for constant indices."""
    axis, size = axis % x.ndim, x.shape[axis]
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    if not indices.size:
        return tensors.filled(shape, 0, tensors.dtype_of(x))
    if indices.min() < -size or indices.max() >= size:
        raise IndexError(f"an index lies outside an axis of size {size}")
    flat = indices.ravel().astype(np.int64) % size
    first, step = int(flat[0]), int(flat[1] - flat[0]) if flat.size > 1 else 1
    if step and np.array_equal(flat, first + step * np.arange(flat.size)):
        stop = int(flat[-1]) + (1 if step > 0 else -1)
        return x[(slice(None),) * axis + (slice(first, stop if stop >= 0 else None, step),)].reshape(shape)
    if (flat == first).all():
        return x[(slice(None),) * axis + (slice(first, first + 1),)].repeat_interleave(flat.size, axis).reshape(shape)
    if flat.size % size == 0 and np.array_equal(flat, np.arange(size).repeat(flat.size // size)):
        return x.repeat_interleave(flat.size // size, axis).reshape(shape)
    # Signed, because tinygrad's LLVM code sign-extends a narrow unsigned index.
    compact = flat.astype(np.min_scalar_type(-size)).reshape(indices.shape)
    return lookup(x, tensors.buffer(compact).int(), axis)


def lookup(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Gather by a masked sum, which tinygrad turns into one load if it is a kernel of its own."""
    size, after = x.shape[axis], x.ndim - axis - 1
    # tinygrad splits a long sum in two if its length has a small factor, and then loads a value hundreds of times.
    while size >= _SPLIT_LENGTH and any(size % factor == 0 for factor in range(8, 257)):
        size += 1
    x = x.pad([(0, size - x.shape[axis] if a == axis else 0) for a in range(x.ndim)])
    hit = indices.reshape(indices.shape + (1,) * (after + 1)) == Tensor.arange(size).reshape(-1, *[1] * after)
    spread = x.reshape(x.shape[:axis] + (1,) * indices.ndim + x.shape[axis:])
    return hit.where(spread, Tensor(0, dtype=x.dtype)).sum(axis + indices.ndim, dtype=x.dtype).contiguous()


def step_of(x: Tensor, step: int, axis: int = 0) -> Tensor:
    """One step of a sequence. The index is data, so that all steps share one kernel."""
    return lookup(x, tensors.buffer(np.array(step, np.int32)), axis % x.ndim)


def _positions(indices: Tensor, size: int) -> Tensor:
    indices = indices.int()
    return (indices < 0).where(indices + size, indices)


@lowers("Gather", peek=(1,), reduces=True)
def gather(x: Tensor, indices: Any, *, axis: int = 0) -> Tensor:
    if not isinstance(indices, Tensor):
        return take(x, indices, axis)
    positions = _positions(indices, x.shape[axis]).contiguous()
    if not axis % x.ndim and own_kernels.can_copy_rows(x, int(indices.numel())):
        return own_kernels.copy_rows(x, positions)
    return lookup(x, positions, axis % x.ndim)


def element_offsets(shape: tuple[int, ...], indices: Tensor, axis: int) -> Tensor:
    """The flat position in an array of `shape` that each index along `axis` stands for."""
    offsets = _positions(indices, shape[axis]) * math.prod(shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis:
            offsets = offsets + along(Tensor.arange(size), other, indices.ndim) * math.prod(shape[other + 1 :])
    return offsets


@lowers("GatherElements", reduces=True)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return gather(x.flatten(), element_offsets(x.shape, indices, axis % x.ndim))


def row_offsets(shape: tuple[int, ...], indices: Any) -> Any:
    """The flat position among the first dimensions of `shape` of each tuple of indices."""
    offsets: Any = 0
    for axis, size in enumerate(shape[: indices.shape[-1]]):
        index = indices[..., axis]
        offsets = offsets * size + (_positions(index, size) if isinstance(index, Tensor) else index % size)
    return offsets


@lowers("GatherND", reduces=True)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch, indexed = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    offsets = row_offsets(x.shape[batch_dims:], indices)
    if batch_dims:
        first = Tensor.arange(math.prod(batch)) * math.prod(x.shape[batch_dims:indexed])
        offsets = offsets + first.reshape(batch + (1,) * (offsets.ndim - batch_dims))
    return gather(x.reshape(math.prod(x.shape[:indexed]), *x.shape[indexed:]), offsets)


@lowers("TensorScatter", reduces=True)
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    size = cache.shape[axis]
    step = along(Tensor.arange(size), axis, cache.ndim) - (0 if starts is None else along(starts.int(), 0, cache.ndim))
    step = step % size if mode == "circular" else step
    written = (step >= 0) & (step < update.shape[axis])
    moved = update if update.shape[axis] == 1 else _gather_runs(update, written.where(step, 0), axis % cache.ndim)
    return written.where(moved, cache)


def _gather_runs(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`gather_elements` with indices that broadcast. Last axes along which they do not vary move in one piece."""
    end = 1 + max([axis, *(other for other, size in enumerate(indices.shape) if size > 1)])
    shape = (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 : end])
    offsets = element_offsets(x.shape[:end], indices.reshape(indices.shape[:end]).expand(shape), axis)
    return gather(x.reshape(math.prod(x.shape[:end]), *x.shape[end:]), offsets)


@lowers("OneHot")
def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    depth = int(single(depth))
    hit = _positions(indices, depth).unsqueeze(axis) == along(Tensor.arange(depth), axis, indices.ndim + 1)
    return hit.where(values[1], values[0])


@lowers("Compress")
def compress(x: Tensor, condition: list[bool], *, axis: int | None = None) -> Tensor:
    return take(x.flatten() if axis is None else x, np.flatnonzero(condition), axis or 0)


@lowers("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    time, lengths = (
        along(Tensor.arange(x.shape[time_axis]), time_axis, x.ndim),
        along(lengths.int(), batch_axis, x.ndim),
    )
    return _gather_runs(x, (time < lengths).where(lengths - 1 - time, time), time_axis)
