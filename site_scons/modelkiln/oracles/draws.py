"""Random arrays that are the same on every machine and under every numpy, so that a file can hold just their seeds.

numpy does not promise that of its own distributions. These come from SHAKE-128, through exact arithmetic.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelkiln.onnx.arrays import Array

# Twelve uniform values sum to very nearly a normal one, whose standard deviation is their range.
_SUMMED = 12
_BANDS = 23


@dataclass(frozen=True)
class Draw:
    """One array. `kind` is "normal", "uniform", "bands", "integers" (with `high`) or a "choice" `among` values.

    Bands are stretches of nearly one value. A network averages plain noise away, and gives one answer to all of it.
    """

    kind: str
    seed: str
    shape: tuple[int, ...]
    low: float = 0
    high: float = 1
    among: Sequence[float] = ()

    def values(self) -> Array:
        flat: Array
        if self.kind == "normal":
            words = self._words("<u2", _SUMMED).reshape(-1, _SUMMED)
            flat = (words.sum(1, np.int64) - 0xFFFF * _SUMMED // 2) / 0x10000
        elif self.kind == "uniform":
            flat = self.low + self._words("<u4") / 2**32 * (self.high - self.low)
        elif self.kind == "bands":
            noise = self._words("<u2") / 2**16
            levels = Draw("uniform", f"{self.seed} levels", (_BANDS,)).values() ** 2
            band = np.arange(noise.size) * _BANDS // max(noise.size, 1)
            flat = self.low + (0.75 * levels[band] + 0.25 * noise) * (self.high - self.low)
        elif self.kind == "integers":
            count = min(int(self.high) - int(self.low) + 1, 2**63)
            flat = (self._words("<u8") % np.uint64(count)).astype(np.int64) + int(self.low)
        elif self.kind == "choice":
            # numpy would take a list for floats if it held both small integers and ones that need uint64.
            is_large = any(isinstance(value, int) and value >= 2**63 for value in self.among)
            among = np.array(self.among, np.uint64 if is_large else None)
            flat = np.resize(among, 256)[self._words("u1")]
        else:
            raise ValueError(self.kind)
        return flat.reshape(self.shape)

    def _words(self, dtype: str, each: int = 1) -> Array:
        size = math.prod(self.shape) * each * np.dtype(dtype).itemsize
        return np.frombuffer(hashlib.shake_128(self.seed.encode()).digest(size), dtype)


class PortableRandom:
    """The methods of `numpy.random.Generator` that check inputs need. It keeps a list of its draws."""

    def __init__(self, seed: str) -> None:
        self._seed = seed
        self.draws: list[Draw] = []

    def random(self, shape: tuple[int, ...]) -> Array:
        return self._draw("uniform", shape)

    def uniform(self, low: float, high: float, shape: tuple[int, ...]) -> Array:
        return self._draw("uniform", shape, low, high)

    def standard_normal(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self._draw("normal", shape).astype(dtype)

    def integers(self, low: int, high: int, shape: tuple[int, ...], endpoint: bool) -> Array:
        return self._draw("integers", shape, int(low), int(high) - (not endpoint))

    def bands(self, low: float, high: float, shape: tuple[int, ...]) -> Array:
        return self._draw("bands", shape, low, high)

    def _draw(self, kind: str, shape: tuple[int, ...], low: float = 0, high: float = 1) -> Array:
        self.draws.append(Draw(kind, f"{self._seed} {len(self.draws)}", tuple(shape), low, high))
        return self.draws[-1].values()
