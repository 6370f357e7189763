"""Stand-ins for the operators in `borrowed.py`, for a tree whose ONNX front end is not in its package."""

from collections.abc import Callable
from typing import Any

from tinygrad import Tensor


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, _, height, width = x.shape
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, -1, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, -1, blocksize, blocksize, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, -1, height * blocksize, width * blocksize)


OPERATORS: dict[str, Callable[..., Any]] = {
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseNot": lambda x: ~x,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "DepthToSpace": _depth_to_space,
    "Equal": lambda a, b: a == b,
    "Greater": lambda a, b: a > b,
    "IsInf": lambda x, detect_negative=1, detect_positive=1: x.isinf(bool(detect_positive), bool(detect_negative)),
    "IsNaN": lambda x: x.isnan(),
    "Less": lambda a, b: a < b,
    "Not": lambda x: x.logical_not(),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, perm=None: x.permute(list(perm or range(x.ndim)[::-1])),
    "Where": lambda condition, a, b: condition.where(a, b),
    "Xor": lambda a, b: a != b,
}
