"""Activation functions. Each passes NaN on, but for `ThresholdedRelu`, which the standard defines by a comparison."""

import math

from tinygrad import Tensor

from modelkiln.compiler.lowerings.exponentials import (
    erf,
    erfc_of_size,
    exp,
    expm1,
    log1p,
    sigmoid,
    tanh,
)
from modelkiln.compiler.lowerings.floats import absolute, clip, is_double, quotient
from modelkiln.compiler.lowerings.registry import lowers
from modelkiln.compiler.tensors import filled_like


@lowers("Relu")
def relu(x: Tensor) -> Tensor:
    return (x < 0).where(filled_like(x, 0), x)


@lowers("LeakyRelu", "PRelu", widen=True)
def leaky_relu(x: Tensor, alpha: Tensor | float = 0.01) -> Tensor:
    return (x < 0).where(x * alpha, x)


@lowers("ThresholdedRelu", widen=True)
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return (x > alpha).where(x, 0)


@lowers("Elu", widen=True)
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return (x < 0).where(alpha * expm1(x), x)


@lowers("Selu", widen=True)
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * elu(x, alpha)


@lowers("Celu", widen=True)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x < 0).where(alpha * expm1(x / alpha), x)


@lowers("HardSigmoid", widen=True)
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(alpha * x + beta, 0, 1)


@lowers("HardSwish", widen=True)
def hard_swish(x: Tensor) -> Tensor:
    return x * clip((x + 3) * (1 / 6), 0, 1)


@lowers("Softplus", widen=True)
def softplus(x: Tensor) -> Tensor:
    return relu(x) + log1p(exp(-absolute(x)))


@lowers("Softsign", widen=True)
def softsign(x: Tensor) -> Tensor:
    return quotient(x, 1 + absolute(x))


@lowers("Mish", widen=True)
def mish(x: Tensor) -> Tensor:
    return x * tanh(softplus(x))


@lowers("Swish", widen=True)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * sigmoid(x * alpha)


@lowers("Gelu", "com.microsoft.Gelu", widen=True)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()
    if approximate != "none":
        raise ValueError(f'there is no approximation "{approximate}"')
    if is_double(x):
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    tail = 0.5 * erfc_of_size(x * math.sqrt(0.5))
    return x * (x < 0).where(tail, 1 - tail)


@lowers("com.microsoft.BiasGelu", widen=True)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(x + bias)


@lowers("com.microsoft.FastGelu", widen=True)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@lowers("com.microsoft.QuickGelu", widen=True)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)
