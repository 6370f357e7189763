"""Resize and Upsample, one axis at a time."""

from typing import Any

from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings.indexing import take
from modelkiln.compiler.lowerings.registry import Ints, Site, along, lowers
from modelkiln.compiler.resampling import Floats, samplings


@lowers("Resize", "Upsample", widen=True, reduces=True)
def resize(
    x: Tensor,
    roi: Floats = None,
    scales: Floats = None,
    sizes: Ints | None = None,
    *,
    extrapolation_value: float = 0.0,
    site: Site,
    **attributes: Any,
) -> Tensor:
    result = x if attributes.get("mode", "nearest") == "nearest" or x.is_floating_point() else x.float()
    found = list(samplings(x.shape, roi, scales, sizes, opset=site.opset, **attributes))
    for axis, indices, weights, _ in found:
        if weights is None:
            result = take(result, indices[0], axis)
        else:
            shares = tensors.buffer(weights.astype(tensors.dtype_of(result)))
            samples = take(result.contiguous(), indices, axis)
            result = (samples * shares.reshape(weights.shape + (1,) * (x.ndim - axis - 1))).sum(axis)
    for axis, _, _, outside in found:
        if outside is not None:
            result = along(tensors.buffer(outside), axis, x.ndim).where(extrapolation_value, result)
    return result.cast(x.dtype)
