"""Which input samples each output of a Resize takes along each axis, and with what weights."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from modelkiln.compiler.shapes import Ints
from modelkiln.onnx.arrays import Array

Floats = Sequence[float] | None

_NEAREST: dict[str, Any] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
}


def cubic(distance: Any, a: float, where: Any = np.where) -> Any:
    """Keys' kernel, for distances from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


def _coordinates(mode: str, size: int, count: int, scale: float, region: Sequence[float]) -> Array:
    """Where each output lies in the input. In float32, so that ties fall as in onnxruntime."""
    at, ratio = np.arange(count, dtype=np.float32), np.float32(scale)
    centred: Array = (at + 0.5) / ratio - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + np.float32(size / 2 * (1 - count / (scale * size)))
        case "pytorch_half_pixel":
            return centred if count > 1 else at
        case "asymmetric":
            return at / ratio
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / ratio
        case "align_corners":
            return at * (size - 1) / max(count - 1, 1)
        case "tf_crop_and_resize":
            start, end = region
            return start * (size - 1) + (at / (count - 1) if count > 1 else at + 0.5) * (end - start) * (size - 1)
    raise NotImplementedError(f"coordinate_transformation_mode {mode} is not supported")


def _taps(size: int, at: Array, stretch: float, cubic_a: float | None, exclude_outside: int) -> tuple[Array, Array]:
    reach = 1 if cubic_a is None else 2
    taps = int(np.ceil(reach * stretch))
    indices = np.floor(at).astype(np.int64) + np.arange(1 - taps, 1 + taps)[:, None]
    distance = np.minimum(np.abs(indices - at) / stretch, reach)
    weights = 1 - distance if cubic_a is None else cubic(distance, cubic_a)
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < size))
    return indices.clip(0, size - 1), weights / np.where(weights.sum(0) == 0, 1, weights.sum(0))


class Sampling(NamedTuple):
    """The input indices and weights for one axis, both as (taps, outputs). Nearest sampling has no weights."""

    axis: int
    indices: Array
    weights: Array | None
    # For a crop, the outputs that lie outside the input.
    outside: Array | None


def samplings(
    shape: Ints,
    roi: Floats = None,
    scales: Floats = None,
    sizes: Ints | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Iterator[Sampling]:
    if opset < 11:
        scales, roi, coordinate_transformation_mode = scales or roi, None, "asymmetric"
    axes = [axis % len(shape) for axis in axes or range(len(shape))]
    before = [shape[axis] for axis in axes]
    if sizes:
        scales = [new / old for new, old in zip(sizes, before, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [int(scales[0] * old + 0.5) for old in before]
    assert scales, "it has neither scales nor sizes"
    sizes = sizes or [int(np.float32(scale) * old) for scale, old in zip(scales, before, strict=True)]
    cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    for index, (axis, size, count, scale) in enumerate(zip(axes, before, sizes, scales, strict=True)):
        region = roi[index :: len(axes)] if roi and cropping else [0, 1]
        if scale == 1 and list(region) == [0, 1]:
            continue
        at = _coordinates(coordinate_transformation_mode, size, count, scale, region)
        outside = (at < 0) | (at > size - 1) if cropping else None
        if mode == "nearest":
            rounding = nearest_mode if opset >= 11 else "ceil" if scale < 1 else "floor"
            yield Sampling(axis, _NEAREST[rounding](at).clip(0, size - 1).astype(np.int64)[None], None, outside)
        else:
            stretch, cubic_a = max(1 / scale, 1) if antialias else 1, cubic_coeff_a if mode == "cubic" else None
            yield Sampling(axis, *_taps(size, at, stretch, cubic_a, exclude_outside), outside)
