"""The judgement of an artifact's outputs, part by part, and of the check's own power. It needs only numpy."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from modelkiln.onnx.arrays import Array, is_float
from modelkiln.oracles import scales
from modelkiln.oracles.calls import Call, Expected, Measure, Rounding
from modelkiln.oracles.parts import Layout
from modelkiln.oracles.rows import aligned
from modelkiln.oracles.tolerance import SPREAD, Tolerance, errors, mismatch

Outputs = Mapping[str, Array]
Index = tuple[slice, ...]

# An error this large, against its part's scale, could be a fault of 5%: in one element, and over a channel.
_LOUD_ELEMENT = 0.04
_LOUD_CHANNEL = 0.025
# The elements that are judged at once, over all calls. It bounds the memory.
_PIECE = 1 << 19
_MOST_NAMED = 4
# Some devices flush a smaller float16 to zero.
_SMALLEST_NORMAL_HALF = 2**-14
# A subnormal weight is off by up to a step, whatever its size, and activations multiply that.
_SUBNORMAL_ERROR = 32 * 2**-24
# The rounding of a constant, against its median. No run measures it, and a window function's ends hold nothing else.
_CONSTANT_ERROR = 2**-22

_ZEROS = "zeros would pass for {}"
_STALE = "another call's output would pass for {}"
_LOUD = "the tolerance could hide a fault of 5% in {}"
_UNSETTLED = "near ties leave the result open in {}"
_UNCHECKED = "nothing gives the expected values of {}"


@dataclass(frozen=True)
class Failure:
    # The call's place in the list.
    number: int
    # The output, and the part of it.
    subject: str
    detail: str


@dataclass(frozen=True)
class Verdict:
    failure: Failure | None
    largest: float
    # The tolerance, and each way in which it was widened.
    note: str
    weak: str


@dataclass
class _Findings:
    failure: Failure | None = None
    largest: float = 0.0
    # Pairs of a reason and a part.
    weak: list[tuple[str, str]] = field(default_factory=list)
    widest: float = 0.0
    used_ties: bool = False


def judge(
    expected: Expected,
    actual: Sequence[Outputs],
    tolerance: Tolerance,
    measure: Measure,
    held_to_metric: Collection[str] = (),
) -> Verdict:
    """Compare the outputs of each call. `measure` is called only if the strict tolerance is not met.

    An output that is held to a metric is never weak, as the metric answers what the comparison leaves open.
    """
    strict = tolerance.strict()
    # Inputs of an unusual range may overflow a right artifact's 16-bit floats, where the oracle computes in 32.
    numbers = [
        number
        for number, (call, outputs) in enumerate(zip(expected.calls, actual, strict=True))
        if call.origin != "extra" or tolerance.arithmetic == "float32" or all(map(_is_finite, outputs.values()))
    ]
    remarks, weak, largest = [str(strict)], list[tuple[str, str]](), 0.0
    with np.errstate(all="ignore"):
        for name in actual[0]:
            output = _Output(name, expected, actual, [n for n in numbers if name in expected.calls[n].outputs])
            found, rounding = output.judged(strict, None), None
            # More runs only widen what is allowed, so an output that passes after a few would pass after all.
            if found.failure and (rounding := measure(True)):
                found = output.judged(strict, rounding)
            if found.failure:
                rounding = measure(False)
                found = output.judged(strict if rounding else replace(tolerance, fixed=True), rounding)
                if rounding is None and not tolerance.fixed:
                    remarks.append(f'"{name}" at {tolerance}, as its rounding could not be measured')
            if found.widest and rounding:
                remarks.append(f'"{name}" within its measured rounding, of up to {found.widest:.2g}')
            remarks += ["near ties may fall either way"] * found.used_ties
            if found.failure:
                return Verdict(found.failure, math.inf, "; ".join(dict.fromkeys(remarks)), "")
            if found.weak and name in held_to_metric:
                remarks.append(f"the metric covers this: {_sentence(found.weak)}")
                found.weak.clear()
            weak, largest = weak + found.weak, max(largest, found.largest)
    return Verdict(None, largest, "; ".join(dict.fromkeys(remarks)), _sentence(weak))


def judge_arrays(actual: Sequence[Outputs], wanted: Sequence[Outputs], tolerance: Tolerance) -> Verdict:
    """Judge calls that have no graph behind them, and so neither parts nor measured rounding."""
    first = wanted[0].items()
    steps = [
        name for name, array in first if tolerance.precision == "quantized" and array.dtype.name in ("int8", "uint8")
    ]
    calls = [Call({}, dict(outputs)) for outputs in wanted]
    expected = Expected(None, "", calls, layouts=dict.fromkeys(steps, Layout("steps")))
    return judge(
        expected, [{name: outputs[name] for name, _ in first} for outputs in actual], tolerance, lambda _: None
    )


def failure_of(
    name: str, expected: Expected, actual: Sequence[Outputs], tolerance: Tolerance, rounding: Rounding | None
) -> Failure | None:
    """Judge one output at just this tolerance."""
    with np.errstate(all="ignore"):
        return _Output(name, expected, actual, range(len(actual))).judged(tolerance, rounding).failure


def blind_parts(expected: Expected, tolerance: Tolerance) -> set[str]:
    """The parts for which zeros, or another call's output, would pass."""
    outputs, numbers = [call.outputs for call in expected.calls], range(len(expected.calls))
    with np.errstate(all="ignore"):
        found = [_Output(name, expected, outputs, numbers).judged(tolerance, None) for name in outputs[0]]
    return {part for each in found for _, part in each.weak}


class _Output:
    def __init__(self, name: str, expected: Expected, actual: Sequence[Outputs], numbers: Sequence[int]) -> None:
        self._name, self._calls, self._actual, self._numbers = name, expected.calls, actual, numbers
        self._layout = expected.layouts.get(name, Layout())

    def judged(self, tolerance: Tolerance, rounding: Rounding | None) -> _Findings:
        name, found = self._name, _Findings()
        wanted = {number: self._calls[number].outputs[name] for number in self._numbers}
        if not wanted:
            return _Findings(weak=[(_UNCHECKED, f'"{name}"')])
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for number, want in wanted.items():
            if detail := mismatch(self._actual[number][name], want):
                return _Findings(Failure(number, f'"{name}"', detail))
            by_shape.setdefault(want.shape, []).append(number)
        if rounding and name in rounding.ranked:
            wanted = {number: self._in_its_order(number, tolerance, rounding, found) for number in wanted}
        # For each part, the wrong answers that no piece of it has yet refused.
        unseen: dict[str, set[str]] = {}
        for shape, numbers in by_shape.items():
            for subject, is_constant, whole in self._parts(shape):
                for index in _pieces(whole, max(_PIECE // len(numbers), 1024)):
                    doubts = {_ZEROS, _STALE} if len(wanted) > 1 and len(by_shape) == 1 else {_ZEROS}
                    doubts = unseen.setdefault(subject, set() if is_constant else doubts)
                    got = np.stack([self._actual[number][name][index] for number in numbers])
                    want = np.stack([wanted[number][index] for number in numbers])
                    if not doubts and np.array_equal(got, want):
                        continue
                    piece = self._piece(want, numbers, index, tolerance, rounding, is_constant)
                    if worst := piece.examine(got, subject, found):
                        (call, *inside), detail = worst
                        at = [int(span.start + offset) for span, offset in zip(index, inside, strict=True)]
                        found.failure = Failure(numbers[call], subject, detail.format(at))
                        return found
                    for doubt in list(doubts):
                        if piece.refuses(np.zeros_like(want) if doubt == _ZEROS else want[:1].repeat(len(want), 0)):
                            doubts.remove(doubt)
        found.weak += [(_ZEROS if _ZEROS in doubts else _STALE, part) for part, doubts in unseen.items() if doubts]
        return found

    def _parts(self, shape: tuple[int, ...]) -> Iterator[tuple[str, bool, Index]]:
        layout, whole = self._layout, tuple(slice(0, size) for size in shape)
        if not layout.parts or shape[layout.axis : layout.axis + 1] != (layout.parts[-1].stop,):
            yield f'"{self._name}"', layout.constant, whole
            return
        for part in layout.parts:
            subject = f'"{self._name}"[{part.start}:{part.stop}]' + f" ({part.name})" * bool(part.name)
            index = (*whole[: layout.axis], slice(part.start, part.stop), *whole[layout.axis + 1 :])
            # Nothing reads the padding of a sliced output.
            yield subject, part.constant or part.name == "pad", index

    def _in_its_order(self, number: int, tolerance: Tolerance, rounding: Rounding, found: _Findings) -> Array:
        runs = [self._calls[number].outputs, *(run[number] for run in rounding.ties)]
        if any(mismatch(self._actual[number][name], runs[0][name]) for name in rounding.ranked):
            return runs[0][self._name]
        rows, unordered = aligned(self._actual[number], runs, rounding.noise[number], rounding.ranked, tolerance.rtol)
        want = rows.get(self._name, runs[0][self._name])
        found.used_ties |= not np.array_equal(want, runs[0][self._name])
        found.weak += [(_UNSETTLED, f'"{self._name}"')] * (self._name in unordered)
        return want

    def _piece(
        self,
        want: Array,
        numbers: list[int],
        index: Index,
        tolerance: Tolerance,
        rounding: Rounding | None,
        is_constant: bool,
    ) -> "_Piece":
        name, noise, ties = self._name, None, []
        shape, is_ranked = self._calls[numbers[0]].outputs[name].shape, bool(rounding and name in rounding.ranked)

        def stacked(calls: Sequence[Outputs], otherwise: Array) -> Array:
            arrays = [calls[number].get(name) for number in numbers]
            pairs = zip(arrays, otherwise, strict=True)
            return np.stack([a[index] if a is not None and a.shape == shape else other for a, other in pairs])

        if rounding:
            ties = [stacked(run, want) for run in rounding.ties if name in run[0]]
            if not tolerance.fixed:
                noise = stacked(rounding.noise, np.zeros(want.shape)).astype(np.float64)
                if tolerance.arithmetic == "float16" and is_float(want.dtype.name):
                    size = np.abs(want.astype(np.float64))
                    lost = size * tolerance.may_flush + _SUBNORMAL_ERROR
                    noise = np.maximum(noise, np.where(size < _SMALLEST_NORMAL_HALF, lost, 0))
                if is_constant and is_float(want.dtype.name):
                    size = np.abs(want.astype(np.float64))
                    noise = np.maximum(noise, _CONSTANT_ERROR * np.median(np.where(np.isfinite(size), size, 0)))
                if is_ranked:  # A row takes its noise with it.
                    noise = np.broadcast_to(noise.max(rounding.ranked[name] + 1, keepdims=True), want.shape)
        return _Piece(want, self._layout.integers, tolerance, noise, ties, is_ranked)


class _Piece:
    """A block of one part, over all calls, with the error that each element is allowed."""

    def __init__(
        self, want: Array, integers: str, tolerance: Tolerance, noise: Array | None, ties: list[Array], is_ranked: bool
    ) -> None:
        self._want, self._kind = want, "floats" if is_float(want.dtype.name) else integers
        self._ties = [] if is_ranked else ties
        self._is_quantized = tolerance.precision == "quantized"
        self._magnitude = np.nan_to_num(np.abs(want.astype(np.float64)), nan=0, posinf=0)
        fine, self._steady = scales.scales(self._magnitude)
        self._plain: Array = np.full((1,) * want.ndim, float(self._kind == "steps"))
        if self._kind == "floats":
            scale = self._steady if tolerance.fixed else fine
            self._plain = tolerance.atol + tolerance.rtol * (self._magnitude + scale)
        # The allowance of one element, and that of a channel's root mean square.
        self._allowed = self._usual = self._plain
        if noise is not None and self._kind in ("floats", "steps", "sums"):
            pooled = scales.pooled(noise)
            self._usual = self._plain + 2.5 * np.maximum(pooled, noise)
            self._allowed = self._plain + 2 * noise + 3 * pooled
            if self._is_quantized:  # Its errors are few and large, and may fall on any element.
                self._usual = self._usual + scales.rms(noise)
                self._allowed = self._usual + 2 * noise.max()
        elif tolerance.fixed and tolerance.is_spread and self._kind == "floats":
            self._allowed = SPREAD * self._plain
        if self._ties and self._kind == "floats":  # Several ties may bear on one element.
            span = np.nan_to_num(np.ptp(np.stack([want, *ties]).astype(np.float64), axis=0), nan=0, posinf=0)
            self._allowed, self._usual = self._allowed + span, self._usual + span
        # A few runs cannot show every outcome of every tie, so a share of the ties may end in none of them.
        unsettled = np.any([errors(run, want) > self._allowed for run in ties], 0).sum()
        self._spare = int(unsettled * (0.5 if self._is_quantized else 0 if is_ranked else 0.02))

    def examine(self, got: Array, subject: str, found: _Findings) -> tuple[tuple[int, ...], str] | None:
        """Note what passes in `found`. For a failure, return the worst element, and words with a gap for its place."""
        error = self._error(got)
        if self._fails(error):
            at = np.unravel_index(np.nan_to_num(error / np.maximum(self._usual, 1e-300)).argmax(), error.shape)
            values = f"{float(got[at]):.7g} where {float(self._want[at]):.7g} is expected"
            return tuple(map(int, at)), f"the error is {error[at]:.3g} at {{}}: {values}"
        spared = error > self._allowed
        found.weak += [(_UNSETTLED, subject)] * bool(spared.any())
        error = np.where(spared, 0, error)
        found.largest = max(found.largest, float(error.max()))
        found.widest = max(found.widest, float(np.where(error > self._plain, error, 0).max()))
        found.used_ties |= bool(self._ties) and bool((errors(got, self._want) > np.maximum(error, self._plain)).any())
        if error.any():
            share = np.where(error > 0, error / np.maximum(self._magnitude, self._steady), 0)
            elements = np.where(error > 1, share, 0) if self._kind == "steps" else share
            if elements.max() > _LOUD_ELEMENT or _worst_channel(share) > _LOUD_CHANNEL:
                found.weak.append((_LOUD, subject))
        return None

    def refuses(self, wrong: Array) -> bool:
        """Whether a wrong answer fails on the elements that should be numbers."""
        return self._fails(np.where(np.isnan(self._want.astype(np.float64)), 0, self._error(wrong)))

    def _error(self, got: Array) -> Array:
        """The distance to the nearest value that the oracle has given."""
        error = functools.reduce(np.minimum, (errors(got, run) for run in (self._want, *self._ties)))
        if self._ties and self._kind == "levels":
            runs = np.stack([self._want, *self._ties])
            return np.where((runs.min(0) <= got) & (got <= runs.max(0)), 0, error)
        return np.asarray(error)

    def _fails(self, error: Array) -> bool:
        beyond = error > self._allowed
        if beyond.sum() > self._spare or np.isinf(error).any():
            return True
        if self._usual is self._allowed:
            return False
        return _worst_channel(np.where(beyond | (error == 0), 0, error / self._usual)) > 1


def _worst_channel(shares: Array) -> float:
    """The largest root mean square: of the whole, or of a channel that has enough values."""
    axes = [axis for axis in scales.channel_axes(shares) if shares.size >= scales.ENOUGH * shares.shape[axis]]
    return max(float(scales.rms(shares, axis).max()) for axis in (None, *axes))


def _pieces(index: Index, most: int) -> Iterator[Index]:
    """Cut a block into even ones of at most `most` elements, along its first axes."""
    sizes = [span.stop - span.start for span in index]
    if math.prod(sizes) <= most:
        yield from [index] * all(sizes)
        return
    axis = next(axis for axis, size in enumerate(sizes) if size > 1)
    middle = index[axis].start + sizes[axis] // 2
    for half in (slice(index[axis].start, middle), slice(middle, index[axis].stop)):
        yield from _pieces((*index[:axis], half, *index[axis + 1 :]), most)


def _is_finite(array: Array) -> bool:
    return not is_float(array.dtype.name) or bool(np.isfinite(array).all())


def _sentence(weak: Sequence[tuple[str, str]]) -> str:
    parts: dict[str, list[str]] = {}
    for reason, part in dict.fromkeys(weak):
        parts.setdefault(reason, []).append(part)
    return "; ".join(
        reason.format(
            ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        )
        for reason, names in parts.items()
    )
