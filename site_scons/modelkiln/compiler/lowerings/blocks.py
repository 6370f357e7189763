"""Weights that are quantized in blocks. They stay packed in the artifact."""

from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings.casts import convert
from modelkiln.compiler.lowerings.floats import unfused
from modelkiln.compiler.lowerings.indexing import gather
from modelkiln.compiler.lowerings.registry import Ints, Site, lowers
from modelkiln.onnx.graph import dtype_name

# GGUF's formats with blocks of 32 numbers, and the bytes in one block.
_BLOCK_BYTES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17}
_LEVELS = {
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "mxfp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
}


@lowers("com.microsoft.GatherBlockQuantized", peek=(1,), widen=True, reduces=True)
def gather_block_quantized(
    data: Tensor,
    indices: Any,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    site: Site,
) -> Tensor:
    """Only the rows that are asked for are unpacked."""
    gather_axis, axis, is_packed = gather_axis % data.ndim, quantize_axis % data.ndim, site.dtypes[0] == "uint8"
    if not block_size or gather_axis == axis:
        raise NotImplementedError("it needs a block size, and to gather along another axis than the quantized one")
    axis += (indices.ndim - 1) * (axis > gather_axis)

    def gathered(x: Tensor, is_packed: bool) -> Tensor:
        rows = gather(x, indices, axis=gather_axis) if x.shape[gather_axis] == data.shape[gather_axis] else x
        return convert(tensors.unpack(rows, bits) if is_packed else rows, "float32")

    codes, factors = gathered(data, is_packed), gathered(scales, False)

    def spread(by_block: Tensor) -> Tensor:
        blocks = by_block.shrink([(0, size) for size in factors.shape]).contiguous().repeat_interleave(block_size, axis)
        return blocks[(slice(None),) * axis + (slice(codes.shape[axis]),)]

    centre = (1 << bits - 1) * is_packed if zeros is None else spread(gathered(zeros, is_packed))
    return (codes - centre) * spread(factors)


@lowers("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, shape: Ints, output_dtype: int = 1) -> Tensor:
    """A block has a scale, in some formats an offset and fifth bits, and then its codes."""
    if not x.numel():
        return tensors.filled(shape, 0, dtype_name(output_dtype))
    if (name := format.removeprefix("gguf:")) not in _BLOCK_BYTES:
        raise NotImplementedError(f"its format is not one of GGUF's {', '.join(_BLOCK_BYTES)}")
    blocks = x.reshape(-1, _BLOCK_BYTES[name])

    def half(at: int) -> Tensor:
        bits = blocks[:, at : at + 2].cast(dtypes.uint16)
        return (bits[:, :1] | bits[:, 1:] << 8).contiguous().bitcast(dtypes.float16).float()

    codes = (blocks[:, -16:] & 15).cat(blocks[:, -16:] >> 4, dim=1).int()
    if name.startswith("q8"):
        codes = (blocks[:, -32:].int() ^ 128) - 128
    elif name.startswith("q5"):
        codes = codes + 16 * tensors.unpack(blocks[:, -20:-16], 1).int()
    if name in _LEVELS:
        codes = gather(tensors.buffer(np.array(_LEVELS[name], np.int32)), codes)
    powers = tensors.buffer(np.ldexp(np.float32(1), np.arange(-128, 128)))
    scale = gather(powers, blocks[:, :1]) if name == "mxfp4" else half(0)
    values = scale * (codes - {"q4_0": 8, "q5_0": 16}.get(name, 0)).float()
    values = unfused(values) + half(2) if name in ("q4_1", "q5_1") else values
    return convert(values.reshape(shape), dtype_name(output_dtype))
