"""Accuracy over the samples, against the reference model, the samples' own outputs, or else the oracle."""

import runpy
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import Check
from modelkiln.core.requirements import ACCURACY
from modelkiln.onnx.accuracy import DEFAULT_METRIC, Metrics, Threshold, threshold
from modelkiln.onnx.arrays import Array, is_float
from modelkiln.onnx.shapes import quoted
from modelkiln.oracles.calls import Call, Expected
from modelkiln.oracles.parts import Layout
from modelkiln.workers.process import context

Outputs = Mapping[str, Array]
Pairs = Sequence[tuple[Array, Array]]


def accuracy(expected: Expected, actual: Sequence[Outputs], metrics: Metrics) -> list[Check]:
    """The check of the thresholds, if there are any. Its status is "failed" if one is missed."""
    if not (metrics := metrics or ([DEFAULT_METRIC] if expected.reference else [])):
        return []
    samples = [(got, call) for got, call in zip(actual, expected.calls, strict=True) if call.origin == "sample"]
    if not samples:
        raise KilnError("accuracy is measured on real inputs", "Record the expected outputs with sample= (--sample)")
    if not all(call.baseline or call.outputs for _, call in samples):
        return [Check(ACCURACY, "not run", "no oracle runs this model, and not every sample holds outputs")]
    against = expected.reference or ("their own outputs" if samples[0][1].baseline else expected.oracle)
    figures, missed = list[str](), list[str]()
    for each in map(threshold, metrics):
        for label, value in _measured(each, samples, expected.layouts):
            figure = f"{value:.{_digits(value, each.bound)}g}"
            words = f"{label} is {figure}, where {each.comparison} {each.bound:.10g} is required"
            (figures if each.holds(value) else missed).append(words)
    note = f"on {len(samples)} sample{'s' * (len(samples) > 1)} against {against}, {'; '.join(missed or figures)}"
    return [Check(ACCURACY, "failed" if missed else "passed", note)]


def _digits(value: float, bound: float) -> int:
    """Enough to tell a figure from its bound."""
    return next((digits for digits in range(4, 11) if f"{value:.{digits}g}" != f"{bound:.{digits}g}"), 4)


def measured_outputs(expected: Expected, outputs: Outputs, metrics: Metrics) -> list[str]:
    """The outputs that the user's metrics measure. A build that ends well has held those to a threshold."""
    baselines = [call.baseline or call.outputs for call in expected.calls if call.origin == "sample"]
    names = [name for name in outputs if all(name in each for each in baselines)]
    chosen = {name for each in map(threshold, metrics) for name in _outputs_for(each, names, outputs)}
    return [name for name in names if name in chosen]


def _outputs_for(metric: Threshold, names: list[str], outputs: Outputs) -> list[str]:
    if metric.output or metric.file:
        return [metric.output] if metric.output else names
    return names[:1] if metric.name == "top1" else [n for n in names if is_float(outputs[n].dtype.name)] or names


def _measured(
    metric: Threshold, samples: Sequence[tuple[Outputs, Call]], layouts: Mapping[str, Layout]
) -> Iterator[tuple[str, float]]:
    actual, wanted = [got for got, _ in samples], [call.baseline or call.outputs for _, call in samples]
    names = [name for name in actual[0] if all(name in outputs for outputs in wanted)]
    if not names or (metric.output and metric.output not in names):
        raise KilnError(
            f"metric {metric.name} has no output {quoted([metric.output] if metric.output else actual[0])} to compare",
            f"The outputs with a baseline are: {quoted(names) or 'none'}",
        )
    if metric.file:
        if metric.output:
            yield metric.name, _call(metric, *([each[metric.output] for each in side] for side in (actual, wanted)))
        else:
            yield metric.name, _call(metric, actual, wanted)
        return
    for name in _outputs_for(metric, names, actual[0]):
        pairs = [
            (got[name].astype(np.float64), want[name].astype(np.float64))
            for got, want in zip(actual, wanted, strict=True)
        ]
        try:
            with np.errstate(all="ignore"):
                if metric.name == "top1":
                    value = _top1(pairs, _are_scores(actual[0][name], wanted[0][name], layouts.get(name)))
                else:
                    same = [(got.ravel(), want.reshape(got.size)) for got, want in pairs]
                    value = _cosine(same) if metric.name == "cosine" else _largest_error(same)
        except ValueError:
            raise KilnError(
                f'output "{name}" has the shape {pairs[0][0].shape}, and its baseline {pairs[0][1].shape}',
                f"Give {metric.name} an output that it suits, as in {metric.name}(NAME)",
            ) from None
        yield f'{metric.name} of "{name}"', value


def _are_scores(output: Array, baseline: Array, layout: Layout | None) -> bool:
    """Whether an output holds scores, not labels. Eight bits may be either, so the graph decides where it is known."""
    if is_float(output.dtype.name) or baseline.size < output.size:
        return True
    return layout.integers in ("steps", "sums") if layout else output.dtype.name in ("int8", "uint8")


def _top1(pairs: Pairs, has_scores: bool) -> float:
    """The share of rows that choose the same class. A baseline may hold scores, or one label for each row."""
    agreed = []
    for got, want in pairs:
        if not has_scores:
            agreed.append(got.ravel() == want.reshape(got.size))
            continue
        if (scores := np.squeeze(got)).ndim == 0:
            raise ValueError
        # An image's classes come before its pixels.
        scores, axis = (got, 1) if got.ndim == 4 and got.shape[1] > 1 else (scores, -1)
        chosen = scores.argmax(axis).ravel()
        labels = want.reshape(scores.shape).argmax(axis) if want.size == got.size else want
        agreed.append(chosen == labels.reshape(chosen.size))
    return float(np.concatenate(agreed).mean())


def _cosine(pairs: Pairs) -> float:
    """The mean over the samples."""
    values = [1 if np.array_equal(a, b) else a @ b / (np.linalg.norm(a) * np.linalg.norm(b)) for a, b in pairs]
    return float(np.nan_to_num(values).mean())


def _largest_error(pairs: Pairs) -> float:
    return float(np.max([np.where(got == want, 0, np.abs(got - want)).max(initial=0) for got, want in pairs]))


def _call(metric: Threshold, actual: Sequence[object], wanted: Sequence[object]) -> float:
    assert metric.file is not None
    try:
        with context.noting_installed_imports():
            return float(runpy.run_path(str(metric.file))[metric.name](actual, wanted))
    except (Exception, SystemExit) as error:  # It is the user's code.
        raise KilnError(
            f"metric {metric.file.name}:{metric.name} fails ({type(error).__name__}: {error})",
            f"Define {metric.name}(actual, expected), which takes two lists, of an item a sample, and returns a number",
        ) from None
