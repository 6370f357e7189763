"""Fourier transforms, as products with the basis. The last axis holds a real part and perhaps an imaginary one."""

import math
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import backend, tensors
from modelkiln.compiler.lowerings import own_kernels
from modelkiln.compiler.lowerings.registry import Site, lowers, single
from modelkiln.onnx.arrays import Array

# A longer transform is split into two shorter ones, if its length has factors.
_LONGEST_DIRECT = 512


def _roots(turns: Array, length: int, sign: int) -> tuple[Array, Array]:
    """The cosines and sines of so many `length`-ths of a turn, from a table in which quarter turns are exact."""
    angles = (sign * 2 * math.pi * turn / length for turn in range(length))
    table = np.array([(round(math.cos(angle), 14), round(math.sin(angle), 14)) for angle in angles])
    return table[turns % length, 0], table[turns % length, 1]


def _transform(x: Tensor, length: int, bins: int, sign: int) -> Tensor:
    """`x` is (..., sample, part); the result is (..., bin, 2)."""
    *batch, samples, parts = x.shape
    factor = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
    if length > _LONGEST_DIRECT and factor > 1:
        return _in_two_steps(x.pad((0, 0, 0, length - samples)), factor, length // factor, sign)[..., :bins, :]
    cos, sin = _roots(np.outer(np.arange(samples), np.arange(bins)), length, sign)
    basis = np.stack([np.stack(pair, -1) for pair in ((cos, sin), (-sin, cos))[:parts]], 1)
    matrix = tensors.buffer(basis.reshape(samples * parts, 2 * bins).astype(tensors.dtype_of(x)))
    return own_kernels.matmul(x.reshape(-1, samples * parts), matrix).reshape(*batch, bins, 2)


def _in_two_steps(x: Tensor, rows: int, columns: int, sign: int) -> Tensor:
    """Cooley and Tukey: transform the columns of the samples as a matrix, turn each result, and transform the rows."""
    batch = x.shape[:-2]
    first = _transform(x.reshape(-1, rows, columns, x.shape[-1]).transpose(1, 2), rows, rows, sign).contiguous()
    turns = _roots(np.outer(np.arange(columns), np.arange(rows)), rows * columns, sign)
    (cos, sin), real, imaginary = (
        (tensors.buffer(t.astype(tensors.dtype_of(x))) for t in turns),
        first[..., 0],
        first[..., 1],
    )
    turned = (real * cos - imaginary * sin).stack(real * sin + imaginary * cos, dim=-1).transpose(1, 2).contiguous()
    return _transform(turned, columns, columns, sign).transpose(1, 2).reshape(*batch, rows * columns, 2)


@lowers("DFT", widen=True, reduces=True)
def dft(x: Tensor, length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, site: Site) -> Tensor:
    axis = single(axis) if axis is not None else 1 if site.opset < 20 else -2
    x = x.transpose(axis, -2)
    if inverse and onesided:
        # Half a spectrum: every bin but the first and the Nyquist one also stands for its mirror image.
        length = single(length) or 2 * (x.shape[-2] - 1)
        x = x[..., : length // 2 + 1, :]
        bins = Tensor.arange(x.shape[-2])[:, None]
        doubled = ((bins == 0) | (2 * bins == length)).where(x, 2 * x)
        return (_transform(doubled, length, length, 1)[..., :1] / length).transpose(axis, -2)
    length = single(length) or x.shape[-2]
    result = _transform(x[..., :length, :], length, length // 2 + 1 if onesided else length, 1 if inverse else -1)
    return (result / length if inverse else result).transpose(axis, -2)


@lowers("STFT", widen=True, reduces=True)
def stft(x: Tensor, step: Any, window: Tensor | None = None, length: Any = None, *, onesided: int = 1) -> Tensor:
    length = single(length) if window is None else window.shape[0]
    x = x.unsqueeze(-1) if x.ndim == 2 else x
    frames = backend.current().windows(x.transpose(1, 2), (length,), single(step))
    frames = frames if window is None else frames * window
    return _transform(frames.permute(0, 2, 3, 1), length, length // 2 + 1 if onesided else length, -1)
