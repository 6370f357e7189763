"""Stand-ins for the operators in `borrowed.py`, for a tree whose ONNX front end is not in its package."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from tinygrad import Tensor


def _method(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: getattr(x, name)()


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x / math.sqrt(2)).erf())


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, _, height, width = x.shape
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, -1, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, -1, blocksize, blocksize, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, -1, height * blocksize, width * blocksize)


_METHODS = """
    Acos Acosh Asin Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Neg Reciprocal Relu Sigmoid Sin Sinh Sqrt Tan Tanh
"""

OPERATORS: dict[str, Callable[..., Any]] = {
    **{kind: _method(kind.lower()) for kind in _METHODS.split()},
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseNot": lambda x: ~x,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "Clip": _clip,
    "DepthToSpace": _depth_to_space,
    "Elu": lambda x, alpha=1.0: (x < 0).where(alpha * (x.exp() - 1), x),
    "Equal": lambda a, b: a == b,
    "Gelu": _gelu,
    "Greater": lambda a, b: a > b,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clip(0, 1),
    "IsInf": lambda x, detect_negative=1, detect_positive=1: x.isinf(bool(detect_positive), bool(detect_negative)),
    "LeakyRelu": lambda x, alpha=0.01: (x < 0).where(alpha * x, x),
    "Less": lambda a, b: a < b,
    "Mean": lambda *xs: functools.reduce(operator.add, xs) / len(xs),
    "Mul": lambda a, b: a * b,
    "Not": _method("logical_not"),
    "PRelu": lambda x, slope: (x < 0).where(slope * x, x),
    "Softsign": lambda x: x / (1 + x.abs()),
    "Sum": lambda *xs: functools.reduce(operator.add, xs),
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "ThresholdedRelu": lambda x, alpha=1.0: (x > alpha).where(x, 0),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, perm=None: x.permute(list(perm or range(x.ndim)[::-1])),
    "Where": lambda condition, a, b: condition.where(a, b),
    "Xor": lambda a, b: a != b,
    "com.microsoft.BiasGelu": lambda x, bias: _gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias=None: _gelu(x if bias is None else x + bias, "tanh"),
    "com.microsoft.Gelu": _gelu,
}
