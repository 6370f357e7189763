"""The size of the values around each element. Arrays here hold one part of an output, with the calls as first axis."""

import numpy as np

from modelkiln.onnx.arrays import Array

# With fewer values than this, a channel may be small by chance.
ENOUGH = 8
# Values this large are fills for masked positions, and say nothing of the others' scale.
_FILL = 1e9
_HALF_FILL = 65504


def channel_axes(array: Array) -> list[int]:
    """The axes that may be channels: an output's second and its last."""
    return [axis for axis in {min(2, array.ndim - 1), array.ndim - 1} if axis and array.shape[axis] > 1]


def rms(array: Array, axis: int | None = None) -> Array:
    """The root mean square at each index of `axis`, or of the whole. It broadcasts against the array."""
    others = tuple(other for other in range(array.ndim) if other != axis)
    return np.asarray(np.sqrt(np.mean(np.square(array), others, keepdims=True)))


def without_fills(magnitude: Array) -> Array:
    return np.where((magnitude < _FILL) & (magnitude != _HALF_FILL), magnitude, 0)


def scales(magnitude: Array) -> tuple[Array, Array]:
    """Each element's fine and steady scale: the least root mean square of its part, its call and its channels.

    In the steady one, a channel with few values counts as no smaller than the median channel.
    """
    ordinary = without_fills(magnitude)
    whole = rms(ordinary)
    found: list[tuple[Array, Array]] = []
    for axis in channel_axes(ordinary):
        own = rms(ordinary, axis)
        # What a Relu leaves of a channel that is mostly zero is no measure of it.
        own = np.where(np.square(rms((ordinary > 0).astype(np.float32), axis)) < 0.5, np.maximum(own, whole), own)
        found.append((own, own if ordinary.size >= ENOUGH * own.size else np.maximum(own, np.median(own))))
    fine, steady = found[0] if found else (whole, whole)
    for own, floored in found[1:]:
        fine, steady = np.minimum(fine, own), np.minimum(steady, floored)
    ceiling = np.minimum(whole, rms(ordinary, 0)) if ordinary[0].size >= ENOUGH else whole
    return np.minimum(fine, ceiling), np.minimum(steady, ceiling)


def pooled(noise: Array) -> Array:
    """The noise of each element's channel, as a few runs say little about one element."""
    found = [rms(noise, axis) for axis in channel_axes(noise)] or [rms(noise)]
    return np.asarray(np.minimum(found[0], found[-1]))
