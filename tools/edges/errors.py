"""Prints each elementwise operator's worst error, in steps of the result's type, against float64 formulas.

    python -m tools.edges.errors [--target NAME] [--compiler-tree FOLDER]

float16 gets every value. float32 gets every 16,381st bit pattern, and the neighbours of 1, of whole numbers and of
multiples of pi / 2. A second operand is the same values in another order.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from tools.edges import building

_erf, _erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _elu(x: Any, alpha: float = 1) -> Any:
    return np.where(x < 0, alpha * np.expm1(x), x)


def _softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)


UNARY: dict[str, Callable[[Any], Any]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Ceil": np.ceil,
    "Celu": _elu,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Elu": _elu,
    "Erf": _erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Gelu": lambda x: 0.5 * x * _erfc(-x / math.sqrt(2)),
    "HardSigmoid": lambda x: np.clip(float(np.float32(0.2)) * x + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip((x + 3) / 6, 0, 1),
    "LeakyRelu": lambda x: np.where(x < 0, float(np.float32(0.01)) * x, x),
    "Log": np.log,
    "Mish": lambda x: x * np.tanh(_softplus(x)),
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Selu": lambda x: 1.050701 * _elu(x, 1.6732632),
    "Sigmoid": _sigmoid,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
    "ThresholdedRelu": lambda x: np.where(x > 1, x, 0),
}
BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": np.add,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.fmod,
    "Mul": np.multiply,
    "Pow": np.power,
    "Sub": np.subtract,
}
# The standard's own formula cancels near this one's zero, so its steps are those of 1.
_LEAST_SIZES = {"HardSigmoid": 1.0}


def operands(dtype: str) -> tuple[Any, Any]:
    if dtype == "float16":
        x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    else:
        landmarks = np.concatenate([np.arange(1, 129), np.arange(1, 2049) * math.pi / 2]).astype(dtype)
        near = (landmarks.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(dtype).ravel()
        sweep = np.arange(0, 1 << 32, 16381).astype(np.uint32).view(dtype)
        x = np.concatenate([sweep, near, -near, np.array([np.inf, -np.inf, np.finfo(dtype).max], dtype)])
    with np.errstate(invalid="ignore"):
        x = np.where(np.isnan(x), np.nan, x).astype(dtype)  # C's pow treats a signalling NaN apart
    return x, np.random.default_rng(0).permutation(x)


def steps_off(actual: Any, exact: Any, least_size: float = 0) -> float:
    """The worst error. It is infinite where only one side is NaN. An infinity counts as the step past the largest."""
    limits = np.finfo(actual.dtype)
    beyond = 2.0**limits.maxexp
    got, want = (np.clip(each.astype(np.float64), -beyond, beyond) for each in (actual, exact))
    size = np.clip(np.abs(want), max(float(limits.tiny), least_size), float(limits.max))
    error = np.abs(got - want) / 2.0 ** (np.floor(np.log2(size)) - limits.nmant)
    return float(np.where(np.isnan(got) & np.isnan(want), 0, np.nan_to_num(error, nan=np.inf)).max())


def worst_errors(run: building.Runner, dtype: str) -> dict[str, float]:
    x, y = operands(dtype)
    nodes = [onnx.helper.make_node(op, ["x"], [op]) for op in UNARY]
    nodes += [onnx.helper.make_node(op, ["x", "y"], [op], fmod=1 if op == "Mod" else None) for op in BINARY]
    inputs = {"x": x, "y": y}
    actual = run(building.model_of(nodes, inputs, dict.fromkeys([*UNARY, *BINARY], x)), inputs)
    with np.errstate(all="ignore"):
        exact = {op: formula(x.astype(np.float64)) for op, formula in UNARY.items()}
        exact |= {op: formula(x.astype(np.float64), y.astype(np.float64)) for op, formula in BINARY.items()}
        return {op: steps_off(actual[op], exact[op], _LEAST_SIZES.get(op, 0)) for op in sorted(exact)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    building.add_options(parser)
    with building.runner(parser.parse_args()) as run:
        halves, singles = (worst_errors(run, dtype) for dtype in ("float16", "float32"))
    print("| operator | float16 | float32 |\n|---|---|---|")
    for op in halves:
        print(f"| `{op}` | {halves[op]:.3g} | {singles[op]:.3g} |")


if __name__ == "__main__":
    main()
