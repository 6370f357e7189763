"""Operators in modelkiln's own domain, which only passes put into a graph."""

import functools
from collections.abc import Callable
from typing import Any

from tinygrad import Tensor

from modelkiln.compiler.lowerings.convolution import conv
from modelkiln.compiler.lowerings.reduction import gemm, matmul
from modelkiln.compiler.lowerings.registry import along, lowers


@lowers("modelkiln.ScaleAndShift")
def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """A batch normalization whose four parameters were folded into two."""
    return x * along(scale, 1, x.ndim) + along(shift, 1, x.ndim)


def _in_float16(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A product of float16 operands that does not widen them first, and returns float32."""
    return functools.wraps(product)(lambda *inputs, **attributes: product(*inputs, **attributes).float())


_PRODUCTS: dict[str, Any] = {"Conv": conv, "Gemm": gemm, "MatMul": matmul}
for _kind, _product in _PRODUCTS.items():
    lowers(f"modelkiln.Half{_kind}", reduces=True)(_in_float16(_product))
