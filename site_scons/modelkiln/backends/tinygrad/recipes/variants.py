"""The `variants` option: several sets of shapes for one model."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import Check

MOST_VARIANTS = 64


def variant_shapes(shapes: Mapping[str, Any], variants: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Each variant's shapes, by a name such as "batch=2".

    The sizes of different dimensions are combined in every way. Whole shapes go together, in the order given.
    """
    if both := sorted(shapes.keys() & variants.keys()):
        raise KilnError(f'"{both[0]}" is in both shapes and variants', "Give it in one of the two.")
    whole = [name for name, values in variants.items() if isinstance(values[0], tuple)]
    if len({len(variants[name]) for name in whole}) > 1:
        raise KilnError("variants gives its inputs different numbers of shapes", "Give each one for every variant.")
    groups = [[name] for name in variants if name not in whole] + [whole] * bool(whole)
    choices = [[dict(zip(g, row, strict=True)) for row in zip(*(variants[n] for n in g), strict=True)] for g in groups]
    if (count := math.prod(map(len, choices))) > MOST_VARIANTS:
        raise KilnError(f"variants gives {count:,} sets of shapes, and the limit is {MOST_VARIANTS}", "Give fewer.")
    chosen = [{name: size for part in parts for name, size in part.items()} for parts in itertools.product(*choices)]
    return {_name_of(own): {**shapes, **own} for own in chosen if own}


def _name_of(sizes: Mapping[str, Any]) -> str:
    texts = {name: "x".join(map(str, size)) if isinstance(size, tuple) else size for name, size in sizes.items()}
    return " ".join(f"{name}={text}" for name, text in texts.items())


def merged_checks(by_variant: Mapping[str, Sequence[Check]]) -> list[Check]:
    """One check of each name, which has passed only if it has for every variant that got it."""
    by_name: dict[str, dict[str, Check]] = {}
    for variant, checks in by_variant.items():
        for check in checks:
            by_name.setdefault(check.name, {})[variant] = check
    return [*map(_merged, by_name.values())]


def _merged(checks: Mapping[str, Check]) -> Check:
    def joined(texts: Mapping[str, str]) -> str:
        names: dict[str, list[str]] = {}
        for variant, text in texts.items():
            names.setdefault(text, []).append(variant)
        return "; ".join(
            f"for {', '.join(each)}: {text}" if any(each) else text for text, each in names.items() if text
        )

    worst = next((check for check in checks.values() if check.status != "passed"), next(iter(checks.values())))
    errors = [check.largest_error for check in checks.values() if check.largest_error is not None]
    note, weak = (joined({name: getattr(check, field) for name, check in checks.items()}) for field in ("note", "weak"))
    return replace(worst, note=note, weak=weak, largest_error=max(errors, default=None))
