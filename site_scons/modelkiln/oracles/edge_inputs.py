"""Inputs on which arithmetic tends to go wrong. Each is drawn from a short list of values that suit its port."""

from collections.abc import Mapping, Sequence

import numpy as np

from modelkiln.onnx.arrays import Array, is_float, numpy_dtype
from modelkiln.onnx.graph import Port
from modelkiln.oracles.draws import Draw
from modelkiln.oracles.roles import Roles

ZEROS, TINY, SATURATED, WHOLE = STYLES = ("zeros", "tiny values", "saturated values", "whole numbers")

_FLOATS = {
    ZEROS: (0.0,),
    # Multiples of float16's smallest step, so that no target rounds them.
    TINY: tuple(sign * steps * 2.0**-24 for steps in (1, 3, 17, 170, 1700, 16000) for sign in (1, -1)),
    SATURATED: tuple(sign * size for size in (20.0, 30.0, 50.0, 80.0) for sign in (1, -1)),
    WHOLE: (-41.0, -3.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 7.0, 8.0, 12.0, 20.0, 41.0, 49.0, 55.0, 61.0),
}
# Beyond this, a float64 cannot hold every integer, and a constant is more likely a fill than an operand.
_LARGEST_CONSTANT = 2**53


class EdgeInputs:
    """`ranges` are those of the samples, and `fixed` names the inputs that keep their ordinary value."""

    def __init__(self, roles: Roles, ranges: Mapping[str, tuple[float, float]], fixed: set[str]) -> None:
        self._roles, self._ranges, self._fixed = roles, ranges, fixed
        self.draws: list[Draw] = []

    def of(self, port: Port, style: str, ordinary: Array) -> Array:
        if port.name in self._fixed or not (among := self._within_range(port, self._values(port, style))):
            return ordinary
        # With one seed, inputs of the same shape and type are equal.
        seed = style if style == SATURATED else f"{style} {port.name}"
        self.draws.append(draw := Draw("choice", seed, ordinary.shape, among=tuple(among)))
        return draw.values().astype(numpy_dtype(port.dtype))

    def _within_range(self, port: Port, values: Sequence[float]) -> Sequence[float]:
        if port.name not in self._ranges:
            return values
        low, high = self._ranges[port.name] if is_float(port.dtype) else map(int, self._ranges[port.name])
        return [min(max(value, low), high) for value in values]

    def _values(self, port: Port, style: str) -> Sequence[float]:
        role = self._roles.of(port)
        if (role and role.mask) or port.dtype == "bool" or np.dtype(numpy_dtype(port.dtype)).kind not in "fiu":
            return ()
        constants = [value for value in self._roles.met_by(port.name) if abs(value) < _LARGEST_CONSTANT]
        if is_float(port.dtype):
            multiples = [value * times for value in constants if 1e-3 <= abs(value) <= 1e3 for times in (1, 2, 5)]
            extra = multiples * -(-len(_FLOATS[WHOLE]) // len(multiples)) if multiples and style == WHOLE else []
            return () if self._roles.is_scale(port.name) else [*_FLOATS[style], *extra]
        limits = np.iinfo(numpy_dtype(port.dtype))
        if role:
            from_the_end = [-1, -1 - role.high] if self._roles.is_free(port) else []
            values = {ZEROS: [role.low], SATURATED: [role.high]}.get(style, [role.low, role.high, *from_the_end])
        elif limits.bits == 8 or self._roles.takes_any_integer(port.name):
            near = [int(value) + step for value in constants for step in (-1, 0, 1)]
            ends = [limits.min, limits.min + 1, limits.max - 1, limits.max]
            values = {ZEROS: [0], TINY: [*range(-3, 4)], SATURATED: ends, WHOLE: [-100, -7, 7, 100, *near]}[style]
        else:
            values = []
        return [value for value in values if limits.min <= value <= limits.max]
