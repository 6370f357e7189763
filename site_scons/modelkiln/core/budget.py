"""Limits on an artifact's figures. A budget is no part of the key, so changing one compiles nothing."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from modelkiln.base.errors import KilnError
from modelkiln.base.quantities import format_size, parse_size
from modelkiln.core.receipt import Receipt

COUNTS = ("kernels", "read_image", "gated_read_image")
# These need the artifact to run. The receipt keeps what was found, under this name in its `cost`.
MEASURED, MEASURED_KEY = ("memory", "latency"), "measured"
NAMES = (*COUNTS, "size", *MEASURED)
LATENCY_ATTEMPTS = 3

_DURATION = re.compile(r"(\d*\.?\d+(?:e[-+]?\d{1,2})?)\s*(us|\u00b5s|\u03bcs|ms|s)")

Figures = dict[str, float]


def checked_budget(given: Any, allowed: Collection[str] = NAMES) -> dict[str, str]:
    """A budget as recipes store it: each limit as text, under its name in lower case."""
    if not isinstance(given, Mapping | None):
        raise KilnError(f"budget is {given!r:.80}", 'Write it as {"kernels": 120, "size": "50M"}.')
    budget: dict[str, str] = {}
    for written, value in (given or {}).items():
        name, text = re.sub(r"[ -]", "_", str(written).strip().lower()), str(value).strip().lower()
        if name not in allowed:
            raise KilnError(f"there is no budget for {written!r:.80} here", f"Choose from {', '.join(allowed)}.")
        if _limit(name, budget.setdefault(name, text)) != _limit(name, text):
            raise KilnError(f"the budget for {name} is given twice", "Give one.")
    return dict(sorted(budget.items()))


def _limit(name: str, text: str) -> float:
    """A limit as a count, in bytes or in milliseconds."""
    if name in COUNTS:
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise KilnError(f"the budget for {name} is {text!r:.80}", "Give a whole number, 0 or more.")
        return int(text)
    if name != "latency":
        return parse_size(text, f"the budget for {name}")
    if not (match := _DURATION.fullmatch(text)) or not 0 < float(match[1]) < math.inf:
        raise KilnError(f"the budget for latency is {text!r:.80}", 'Give a time with its unit, such as "20ms".')
    return float(match[1]) * {"s": 1e3, "ms": 1.0}.get(match[2], 1e-3)


def figures_in(receipt: Receipt) -> Figures:
    """The figures that a receipt holds."""
    found: dict[str, Any] = {"size": receipt.artifact.size}
    for part in (receipt.cost.get(MEASURED_KEY), receipt.details.get("counts")):
        found |= part if isinstance(part, dict) else {}
    return {name: found[name] for name in NAMES if type(found.get(name)) in (int, float)}


def format_figure(name: str, value: float) -> str:
    if name in ("size", "memory"):
        return format_size(value)
    return f"{value:.4g} ms" if name == "latency" else f"{value:.0f}"


def overruns(budget: Mapping[str, str], figures: Figures, previous: Figures | None = None) -> list[str]:
    """One phrase for each figure that is over its limit. `previous` has those of the artifact that it replaces."""
    phrases = []
    for name, text in budget.items():
        if name in figures and figures[name] > (limit := _limit(name, text)):
            figure, allowed = format_figure(name, figures[name]), format_figure(name, limit)
            if figure == allowed and name != "latency":
                figure, allowed = f"{figures[name]:,.0f} bytes", f"{limit:,.0f} bytes"
            phrase = f"{name} {figure}, limit {allowed}"
            if previous is not None:
                phrase += f", previously {format_figure(name, previous[name]) if name in previous else 'not measured'}"
            phrases.append(phrase)
    return phrases


def enforce(
    budget: Mapping[str, str],
    receipt: Receipt,
    previous: Receipt | None,
    measure: Callable[[], Figures],
    warn: Callable[[str], None],
    is_copy: bool = False,
) -> Receipt:
    """Raise if the artifact is over budget. Returns its receipt with any figures that had to be measured.

    `is_copy` marks an artifact that was compiled elsewhere, whose counts may not have come with it.
    """
    figures, before = figures_in(receipt), figures_in(previous) if previous else None
    unsettled = [n for n in budget if n not in figures or (n == "latency" and figures[n] > _limit(n, budget[n]))]
    if unsettled and not overruns({name: budget[name] for name in budget if name not in unsettled}, figures):
        measured = measure()
        # Other programs can only slow a run down, so the best of a few is the artifact's own figure.
        for _ in range(LATENCY_ATTEMPTS - 1):
            if "latency" in budget and overruns({"latency": budget["latency"]}, measured):
                measured["latency"] = min(measured["latency"], measure()["latency"])
        receipt = replace(receipt, cost={**receipt.cost, MEASURED_KEY: measured}) if measured else receipt
        figures = figures_in(receipt)
    if over := overruns(budget, figures, before):
        raise KilnError(
            f"over budget: {'; '.join(over)}", "Nothing was published. Find the cause, or raise the budget."
        )
    if not is_copy and (uncounted := [name for name in budget if name in COUNTS and name not in figures]):
        raise KilnError(f"has a budget for {uncounted[0]}, which this build cannot count", "Remove it from the budget.")
    if skipped := [name for name in budget if name not in figures]:
        warn(f"its budget for {' and '.join(skipped)} was NOT checked, as that cannot be measured on this machine")
    return receipt
