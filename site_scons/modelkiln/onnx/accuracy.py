"""The `sample`, `reference` and `metric` options, as both the build and its workers read them."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path

if TYPE_CHECKING:
    from modelkiln.core.session import Session

# A file, a folder of them, or a list of either.
Samples = Path | Sequence[Path] | None
# Each is a threshold's text, or the file of a user's function and the text that follows its colon.
Metrics = Sequence[str | Sequence[Any]]

# The comparison that each built-in metric takes.
BUILT_IN = {"top1": ">=", "cosine": ">=", "max_error": "<="}
DEFAULT_METRIC = "cosine>=0.99"
# The first word of each role that `check_sources` gives.
ROLES = ("sample", "reference", "metric")
# The calls for which a check carries state: that named `next_`, and that of the `state` option.
STATE_STEPS = 5
DECLARED_STATE_STEPS = 32
MOST_SAMPLE_BYTES = 2 << 30

_THRESHOLD = re.compile(r"\s*([\w-]+)\s*(?:\((.+)\))?\s*([<>]=)\s*([-+.\deE]+)\s*(%?)\s*")
_FUNCTION = re.compile(r"\s*(.+\.py)\s*:(.*)", re.IGNORECASE)
_FORMS = 'Write "top1>=0.98", "cosine(logits)>=0.999", "max_error<=0.1" or "score.py:function>=0.9"'


@dataclass(frozen=True)
class Threshold:
    name: str
    # None means every output that the metric suits.
    output: str | None
    comparison: str
    bound: float
    file: Path | None = None

    def holds(self, value: float) -> bool:
        return value >= self.bound if self.comparison == ">=" else value <= self.bound


def threshold(metric: str | Sequence[Any]) -> Threshold:
    file, text = (None, metric) if isinstance(metric, str) else (metric[0], metric[1])
    try:
        name, output, comparison, number, percent = _THRESHOLD.fullmatch(text).groups()  # type: ignore[union-attr]
        bound = float(number) / (100 if percent else 1)
    except (AttributeError, ValueError):
        raise KilnError(f'metric is "{text:.80}"', _FORMS) from None
    if file is None:
        name = name.lower().replace("-", "_").replace("top_1", "top1")
        if BUILT_IN.get(name) != comparison or not math.isfinite(bound) or (name != "max_error" and bound > 1):
            raise KilnError(f'metric is "{text:.80}"', _FORMS)
    return Threshold(name, output and output.strip().strip("\"'"), comparison, bound, Path(file) if file else None)


def with_metric_files(convert: Callable[[Any], Any], given: Any) -> list[Any]:
    """The option as a list of `Metrics`, with `convert` applied to each function's file."""
    found: list[Any] = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str):
            texts = filter(str.strip, re.split(r"(?<=[\d%.])\s*,(?![^(]*\))", item))
            found += [(convert(call[1]), call[2]) if (call := _FUNCTION.fullmatch(text)) else text for text in texts]
        elif isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], str):
            found.append((convert(item[0]), item[1]))
        else:
            raise KilnError(f"metric is {item!r:.80}", _FORMS)
    return found


def with_sample_files(convert: Callable[[Any], Any], given: Any) -> Any:
    """The option with `convert` applied to each file or folder. A list of one is that one."""
    found = [convert(item) for item in (given if isinstance(given, list | tuple) else [given])]
    return tuple(found) if len(found) > 1 else next(iter(found), None)


def checked_metrics(metric: Any, reference: Path | None, has_calls: bool) -> tuple[Any, ...]:
    metrics = tuple(with_metric_files(Path, metric or ()))
    for each in metrics:
        threshold(each)
    if (metrics or reference) and not has_calls:
        raise KilnError("accuracy is measured on real inputs", "Give them with sample= (--sample).")
    return metrics


def metric_fact(metrics: Metrics) -> str | None:
    """The thresholds as text for the key. A function's file is a source."""
    return ", ".join(f"{t.name}({t.output or ''}){t.comparison}{t.bound}" for t in map(threshold, metrics)) or None


def metric_roots(metrics: Metrics) -> dict[str, Path]:
    """The folders of the user's functions, by key tag. What those functions import or read goes in the key."""
    folders = dict.fromkeys(each.file.parent for each in map(threshold, metrics) if each.file)
    return {f"metric{number or ''}": folder for number, folder in enumerate(folders)}


def sample_files(samples: Samples) -> list[Path]:
    """Each sample's file. A folder gives its .npz and .npy files, in the order of their names."""
    files = []
    for path in [samples] if isinstance(samples, Path) else samples or ():
        if not path.is_dir():
            files.append(path)
            continue
        names = sorted(name for name in os.listdir(path) if name.lower().endswith((".npz", ".npy")) and name[0] != ".")
        if not names:
            raise KilnError(f"the sample folder {display_path(path)} has no .npz file", "Write each with numpy.savez")
        files += [path / name for name in names]
    return files


def sample_bytes(samples: Samples) -> int:
    return sum(file.stat().st_size for file in sample_files(samples) if file.exists())


def check_sources(samples: Samples, reference: Path | None, metrics: Metrics, session: "Session") -> dict[str, Path]:
    """The files that only the check reads, by role."""
    sources = {"sample" + f" {n + 1}" * bool(n): file for n, file in enumerate(sample_files(samples))}
    if reference:
        sources["reference"] = reference
        sources |= {f"reference {name}": reference.parent / name for name in _external_files(reference, session)}
    return sources | {f"metric {n + 1}": t.file for n, t in enumerate(map(threshold, metrics)) if t.file}


def _external_files(model: Path, session: "Session") -> list[str]:
    def compute(watch: Callable[[Path], Any]) -> dict[str, Any]:
        from modelkiln.onnx.preflight import scan

        for path in (model, chunks.manifest_path(model), *chunks.parts(model)):
            watch(path)
        return {"names": scan(model, display_path(model)).external_files}

    return list(session.remember(f"external files 1 {model}", compute)["names"])
