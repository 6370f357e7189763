"""Tolerances, and the error of each element."""

from dataclasses import dataclass, field, replace

import numpy as np

from modelkiln.onnx.arrays import Array, is_float
from modelkiln.onnx.graph import Model, dtype_name
from modelkiln.oracles.flow import is_quantizer

# Where errors are few and large, one element gets this many times a fixed tolerance, and a channel as a whole gets one.
SPREAD = 8
_STRICT_RTOL = 1e-2


@dataclass(frozen=True)
class Tolerance:
    """A float passes within `atol + rtol * (|expected| + the scale of its part)`."""

    precision: str
    rtol: float
    atol: float
    # The coarsest float type in use, which a quantized model has too.
    arithmetic: str = field(default="float32", compare=False)
    # The user chose `rtol`, so measured rounding does not widen it.
    fixed: bool = False
    # The user chose `atol`.
    keeps_atol: bool = False
    is_spread: bool = False
    # The device may turn a subnormal float16 into zero.
    may_flush: bool = True

    def __str__(self) -> str:
        return f"{self.precision}, rtol {self.rtol:.3g}, atol {self.atol:.3g}"

    def strict(self) -> "Tolerance":
        """The tolerance that is tried first, and to which measured rounding is added."""
        if self.fixed:
            return self
        return replace(self, rtol=min(self.rtol, _STRICT_RTOL), atol=self.atol if self.keeps_atol else 0)


# From the finest to the coarsest. They apply as they stand only where rounding cannot be measured.
TOLERANCES = {
    tolerance.precision: tolerance
    for tolerance in (
        Tolerance("float32", 1e-3, 1e-5),
        Tolerance("float16", 2e-2, 1e-3, "float16"),
        Tolerance("quantized", 3e-2, 1e-3, is_spread=True),
        Tolerance("bfloat16", 8e-2, 8e-3, "bfloat16"),
    )
}


def tolerance_for(
    model: Model, rtol: float | None = None, atol: float | None = None, precision: str = "float32"
) -> Tolerance:
    """The tolerance for the coarsest arithmetic in the model or the target, with the user's overrides."""
    used = {"float32", precision, *(port.dtype for port in (*model.graph.inputs, *model.graph.outputs))}
    used.update(tensor.dtype for tensor in model.tensors)
    for node in model.walk():
        if node.op == "Cast" and isinstance(node.attributes.get("to"), int):
            used.add(dtype_name(node.attributes["to"]))
        elif is_quantizer(node):
            used.add("quantized")
    names = [name for name in TOLERANCES if name in used]
    arithmetic = [name for name in names if name != "quantized"][-1]
    return overridden(replace(TOLERANCES[names[-1]], arithmetic=arithmetic), rtol, atol)


def overridden(tolerance: Tolerance, rtol: float | None, atol: float | None) -> Tolerance:
    if rtol is not None:
        tolerance = replace(tolerance, rtol=rtol, fixed=True)
    return tolerance if atol is None else replace(tolerance, atol=atol, keeps_atol=True)


def mismatch(actual: Array, expected: Array) -> str:
    """Words for a difference in shape or type, if there is one."""
    if actual.shape == expected.shape and actual.dtype == expected.dtype:
        return ""
    return f"it is {actual.dtype} {actual.shape} where {expected.dtype} {expected.shape} is expected"


def errors(actual: Array, expected: Array) -> Array:
    """Each element's absolute error. It is infinite where only one of the two is a number."""
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    same = (actual == expected) | (np.isnan(got) & np.isnan(want))
    # Where the standard masks a score with minus infinity, onnxruntime writes the lowest number.
    if expected.dtype.kind == "f" and expected.dtype.itemsize > 1:
        same |= np.isneginf(got) & (want == np.finfo(expected.dtype).min)
    error = np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf)
    # Distinct 64-bit integers can be one float64.
    return np.where(same, 0, error if is_float(expected.dtype.name) else np.maximum(error, 1))
