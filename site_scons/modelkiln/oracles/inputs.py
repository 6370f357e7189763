"""Inputs for checks, generated to suit the model."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from modelkiln.base.errors import KilnError
from modelkiln.onnx.arrays import Array, is_float, numpy_dtype
from modelkiln.onnx.graph import Model, Port
from modelkiln.oracles.draws import Draw, PortableRandom
from modelkiln.oracles.edge_inputs import EdgeInputs
from modelkiln.oracles.roles import Role, Roles

# From the widest to the tamest. The first in which the oracle runs and stays finite is used: a model may take a
# logarithm or a root of its input, or divide by it.
STYLES = ("wide", "unit", "above one", "zero indices")
# For outputs that those leave near zero or unchanged, with the range of floats in each.
EXTRA_STYLES = {"bands": (-2, 4), "pixels": (0, 255), "large": (-30, 30), "small": (-0.1, 0.1)}
_INTEGER_RANGES = {"wide": (0, 9), "unit": (0, 1), "above one": (1, 2), "zero indices": (0, 0)}

Random: TypeAlias = "np.random.Generator | PortableRandom"


class Generator:
    def __init__(self, model: Model, folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._ports = [port for port in model.passed_inputs if port.name in shapes]
        self._shapes, self._noise, self._frames = shapes, model.noise, set(model.cameras)
        self._roles = Roles(model, folder, shapes)
        self._ranges: dict[str, tuple[float, float]] = {}
        self._kept: dict[str, Array] = {}
        self._edge_draws: list[Draw] = []

    def attempts(self, styles: Sequence[str]) -> Iterator[str]:
        """Each style in turn. Where an input holds lengths, each is tried with every axis as the longest length."""
        has_lengths = any(self._roles.is_length(port.name) for port in self._ports)
        axes = sorted({size for shape in self._shapes.values() for size in shape if size}, reverse=True)
        for style, self._roles.longest in itertools.product(styles, axes if has_lengths and axes else [1]):
            yield style

    def resemble(self, samples: Sequence[Mapping[str, Array]]) -> None:
        """Keep to the samples' ranges, since a model may be undefined outside them."""
        for port in self._ports:
            if not (arrays := [sample[port.name] for sample in samples if port.name in sample]) or not arrays[0].size:
                continue
            finite = [a[np.isfinite(a)] if is_float(port.dtype) else a for a in arrays]
            ends = [float(end) for a in finite if a.size for end in (a.min(), a.max())]
            is_data = is_float(port.dtype) or (port.dtype in ("int8", "uint8") and not self._roles.of(port))
            if is_data and arrays[0].size > 1:
                self._ranges |= {port.name: (min(ends), max(ends))} if len(set(ends)) > 1 else {}
            elif port.dtype != "bool" and not self._roles.is_free(port):
                self._kept[port.name] = arrays[0]
        # Where nothing else would vary, the rest is drawn too.
        if len(self._kept) == len(self._ports):
            for port in self._ports:
                array = self._kept[port.name]
                if is_float(port.dtype) or (not self._roles.of(port) and not array.any()):
                    del self._kept[port.name]
                elif not self._roles.of(port) and array.min() < array.max() and float(array.max()) < 2**53:
                    self._ranges[port.name] = float(self._kept.pop(port.name).min()), float(array.max())

    def inputs(self, style: str, turn: int, given: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Generate the inputs that are not given. The same arguments give the same arrays."""
        random, given = self._random(style, turn), {**self._kept, **(given or {})}
        return {
            port.name: given[port.name]
            if port.name in given
            else np.asarray(self._values(port, style, turn, random)).astype(numpy_dtype(port.dtype))
            for port in self._ports
        }

    def edge_inputs(self, style: str, ordinary: Mapping[str, Array], floats_only: bool) -> dict[str, Array]:
        """Inputs in one of the edge styles. Those that it does not suit keep their `ordinary` value."""
        edges = EdgeInputs(self._roles, self._ranges, {*self._kept, *self._noise})
        ports = [port for port in self._ports if is_float(port.dtype) or not floats_only]
        inputs = {**ordinary, **{port.name: edges.of(port, style, ordinary[port.name]) for port in ports}}
        self._edge_draws += edges.draws
        return inputs

    def _random(self, style: str, turn: int) -> Random:
        if style in EXTRA_STYLES:
            return PortableRandom(f"{style} {turn}")
        return np.random.default_rng([STYLES.index(style), turn])

    def _span_for_limit(self, port: Port, style: str, turn: int) -> tuple[float, float] | None:
        """Where to draw a number that is compared with constants. Limits on the same ones lie apart, in order."""
        if not (span := self._roles.span_compared_with(port.name)) or style == STYLES[-1]:
            return None
        low, high = span
        if low == high:  # Calls fall on either side of a threshold that ordinary values would never reach.
            other = low * (1.5 if turn % 2 else 0.5)
            return (min(low, other), max(low, other)) if abs(low) >= 1 else None
        limits = [
            p
            for p in self._ports
            if np.prod(self._shapes[p.name]) == 1 and self._roles.span_compared_with(p.name) == span
        ]
        place, width = (limits[::-1] if style == "unit" else limits).index(port), (high - low) / (3 * len(limits))
        return low + (3 * place + 1) * width, low + (3 * place + 2) * width

    def _values(self, port: Port, style: str, turn: int, random: Random) -> Any:
        shape, role = self._shapes[port.name], self._roles.of(port)
        single = np.prod(shape) == 1
        if port.name in self._frames and style in STYLES:
            style = "wide"  # Whatever the other inputs need, a frame of zeros and ones would show nothing.
        if self._noise.get(port.name) == "uniform":
            return random.uniform(0.001, 0.999, shape)
        if role and role.mask:
            mask = random.random(shape) < (0.8 if turn else 1)
            mask[(..., slice(1)) if shape else ()] = True
            return mask
        if port.dtype == "bool":
            return np.full(shape, turn % 2 == 0) if single else random.random(shape) < 0.5
        if (ends := self._ranges.get(port.name)) and style in ("wide", *EXTRA_STYLES):
            if isinstance(random, PortableRandom) and style != "wide":
                return random.bands(*ends, shape)
            if is_float(port.dtype):
                return random.uniform(*ends, shape)
            return random.integers(int(ends[0]), int(ends[1]), shape, endpoint=True)
        if role and self._roles.is_length(port.name):
            lengths = random.integers(role.low, role.high, shape, endpoint=True)
            size = math.prod(shape)
            return np.where(np.arange(size).reshape(shape) == turn % max(size, 1), role.high, lengths)
        if single and is_float(port.dtype) and (limit := self._span_for_limit(port, style, turn)):
            return random.uniform(*limit, shape)
        if style in EXTRA_STYLES:
            assert isinstance(random, PortableRandom)
            if is_float(port.dtype):
                return (random.uniform if style in ("large", "small") else random.bands)(*EXTRA_STYLES[style], shape)
            if role is None and port.dtype in ("int8", "uint8"):
                return random.bands(np.iinfo(port.dtype).min, np.iinfo(port.dtype).max, shape)
            style = "wide"
        if is_float(port.dtype):
            if style == "wide":
                return random.standard_normal(shape, np.float32)
            return random.uniform(1.1, 1.9, shape) if style == "above one" else random.uniform(0.1, 0.9, shape)
        if single and turn % 2 == 0 and (switches := self._roles.compared_with(port.name)):
            return np.full(shape, switches[turn // 2 % len(switches)])
        if role is None and port.dtype in ("int8", "uint8") and style == "wide":
            role = Role(int(np.iinfo(port.dtype).min), int(np.iinfo(port.dtype).max))
        if role is None or style == "zero indices":
            role = Role(*_INTEGER_RANGES[style])
        if port.dtype == "uint8" and 0 <= role.low <= role.high <= 255 and isinstance(random, np.random.Generator):
            return random.integers(role.low, role.high, shape, np.uint8, endpoint=True)  # in an eighth of the memory
        return random.integers(role.low, max(role.low, role.high), shape, endpoint=True)


class PortableGenerator(Generator):
    """Makes inputs that any machine can make again from their `draws`."""

    def __init__(self, model: Model, folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(model, folder, shapes)
        self._used: dict[str, PortableRandom] = {}

    @property
    def draws(self) -> list[Draw]:
        return [draw for random in self._used.values() for draw in random.draws] + self._edge_draws

    def _random(self, style: str, turn: int) -> PortableRandom:
        seed = f"{style} {turn}"
        self._used[seed] = PortableRandom(seed)
        return self._used[seed]


def converted(value: Any, port: Port, side: str = "input") -> Array:
    """`value` in the port's type, provided that only float rounding is lost."""
    dtype, array = numpy_dtype(port.dtype), np.asarray(value)
    if array.dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize:
        return array.view(dtype)  # An .npz file keeps the bits of bfloat16 and float8, but not the type.
    with np.errstate(all="ignore"):
        result = array.astype(dtype) if array.dtype.kind in "biuf" else None
    if result is None or not (is_float(port.dtype) or np.array_equal(result, array)):
        raise KilnError(f'{side} "{port.name}" is {port.dtype}, which cannot hold the value given for it')
    return result


def constant_inputs(model: Model, constants: Mapping[str, Any], shapes: Mapping[str, Any]) -> dict[str, Array]:
    """Frozen inputs as arrays. One number fills a declared shape, and a flat list is folded into it."""
    arrays = {}
    for port in model.graph.inputs:
        if port.name not in constants:
            continue
        try:
            array = converted(constants[port.name], port)
            if (declared := shapes.get(port.name, port.shape)) is not None:
                array = _fitted(array, [declared] if isinstance(declared, int) else list(declared))
        except ValueError:
            raise KilnError(f'the constant for input "{port.name}" does not fit its shape {port.shape}') from None
        arrays[port.name] = array
    return arrays


def _fitted(array: Array, declared: list[Any]) -> Array:
    if array.ndim == len(declared):
        sizes = [want if isinstance(want, int) else have for want, have in zip(declared, array.shape, strict=True)]
        if array.shape != tuple(sizes):
            raise ValueError
        return array
    if array.size == 1:
        return np.full([size if isinstance(size, int) else 1 for size in declared], array.reshape(()))
    return array.reshape([size if isinstance(size, int) else -1 for size in declared])


def made_up_transform(shape: Sequence[int], dtype: np.dtype[Any], random: Any) -> Array:
    """Matrices for a warp. Two right warps may round a sample halfway between pixels either way; these give none."""
    values: Array = np.round(made_up("M_inv", shape, np.dtype(np.float32), random) * 64) / 64
    values[..., :2, 2] += 1 / 256
    return values.astype(dtype)


def made_up(
    name: str | None, shape: Sequence[int], dtype: np.dtype[Any], random: Any, least: float | None = None
) -> Array:
    """An input for an artifact whose graph is not at hand. Wide integers are 0 or 1, as they may be indices."""
    values: Any
    if name == "M_inv" and (size := int(np.prod(shape))) % 9 == 0:
        # Near the identity: a random matrix would send every sample to the border.
        values = np.eye(3) + random.uniform(-1, 1, (size // 9, 3, 3)) * [[0.1, 0.1, 2], [0.1, 0.1, 2], [0, 0, 0]]
    elif dtype.kind in "biu":
        values = random.integers(0, 256 if dtype == np.uint8 else 2, shape, np.uint8)
    else:
        values = random.standard_normal(shape) if least is None else random.uniform(least, 1, shape)
    return np.asarray(values).astype(dtype).reshape(shape)
