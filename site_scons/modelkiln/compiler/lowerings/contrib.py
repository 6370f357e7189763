"""The com.microsoft operators that onnxruntime's optimizer leaves in published models."""

from collections.abc import Sequence
from typing import Any

from tinygrad import Tensor

from modelkiln.compiler.lowerings.convolution import conv
from modelkiln.compiler.lowerings.normalization import layer_norm, rms_norm
from modelkiln.compiler.lowerings.recurrent import activations_named
from modelkiln.compiler.lowerings.reduction import gemm
from modelkiln.compiler.lowerings.registry import lowers


@lowers("com.microsoft.FusedConv", widen=True, reduces=True)
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str,
    activation_params: Sequence[float] = (),
    **placement: Any,
) -> Tensor:
    (activate,) = activations_named([activation], activation_params[:1], activation_params[1:])
    result = conv(x, w, bias, **placement)
    return activate(result if skip is None else result + skip)


@lowers("com.microsoft.FusedGemm", widen=True, reduces=True)
def fused_gemm(*inputs: Tensor, activation: str, **attributes: Any) -> Tensor:
    given = ([attributes.pop(name)] if name in attributes else [] for name in ("activation_alpha", "activation_beta"))
    (activate,) = activations_named([activation], *given)
    return activate(gemm(*inputs, **attributes))


@lowers("com.microsoft.FusedMatMul", widen=True, reduces=True)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = x.permute(*range(1, x.ndim - 1), 0, x.ndim - 1) if batch else x
        return x.transpose(-1, -2) if matrix and x.ndim > 1 else x

    return arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB) * alpha


@lowers("com.microsoft.SkipLayerNormalization", widen=True, reduces=True)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Any]:
    total = x + skip if bias is None else x + skip + bias
    return [layer_norm(total, scale, shift, epsilon=epsilon)[0], None, None, total]


@lowers("com.microsoft.SkipSimplifiedLayerNormalization", widen=True, reduces=True)
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Any]:
    total = x + skip if bias is None else x + skip + bias
    return [rms_norm(total, scale, epsilon=epsilon), None, None, total]
