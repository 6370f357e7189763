"""`require=`: refuse an artifact whose checks were weak or not run. It is no part of the key."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import Receipt, weaknesses

VARIABLE = "MODELKILN_REQUIRE"
NAMES = ("verified", "bounded")
BOUNDED_WAIT = "bounded wait"
_NOTHING = ("", "none", "off")


def parse(given: object) -> tuple[str, ...]:
    """The names in a list or in text such as "verified,bounded". "none" requires nothing."""
    text = " ".join(map(str, given)) if isinstance(given, list | tuple | set | frozenset) else str(given)
    words = set(re.split(r"[\s,]+", text.lower())).difference(_NOTHING)
    if unknown := sorted(words.difference(NAMES)):
        raise KilnError(f"{unknown[0]!r:.80} cannot be required", f"Choose from {', '.join(NAMES)}, or none.")
    return tuple(name for name in NAMES if name in words)


def required_by(variables: Mapping[str, str]) -> tuple[str, ...]:
    return parse(variables.get(VARIABLE, ""))


def unmet(required: Collection[str], receipt: Receipt | None, subject: Path | str) -> Iterator[KilnError]:
    """An error for each requirement that the receipt does not meet."""
    if receipt is not None and receipt.kind == "expected":
        return  # an oracle's record, which nothing runs
    for name in required:
        if receipt is None:
            yield KilnError(f"must be {name}, and has no receipt", "Build it with modelkiln.", subject)
        elif fault := _unverified(receipt) if name == "verified" else _unbounded(receipt):
            yield KilnError(f"must be {name}, and {fault[0]}", fault[1], subject)


def enforce(required: Collection[str], receipt: Receipt | None, subject: Path | str) -> None:
    for error in unmet(required, receipt, subject):
        raise error


def _unverified(receipt: Receipt) -> tuple[str, str] | None:
    checks = [check for check in receipt.checks if check.name != BOUNDED_WAIT]
    for check in checks:
        if check.status == "failed":
            return f'its check "{check.name}" failed ({check.note})', "Build it again."
    for check in checks:
        if check.status == "not run":
            fix = "Build it, or run `modelkiln verify` on it, where that check can run."
            return f'its check "{check.name}" was not run ({check.note})', fix
    if weak := weaknesses(checks):
        return f"is weakly verified ({weak})", "Give inputs that exercise those parts with sample= (--sample)."
    return None if checks else ("no check of its outputs is recorded", "Build it with modelkiln.")


def _unbounded(receipt: Receipt) -> tuple[str, str] | None:
    for check in receipt.checks:
        if check.name == BOUNDED_WAIT:
            fault = f"is not ({check.note})", "Build it with a tree that has host loops, or drop the requirement."
            return None if check.status == "passed" else fault
    if receipt.backend != "tinygrad":
        return "only a tinygrad artifact can be", 'Give this one require="verified" or "none".'
    return "was built with no bounded wait", "Set MODELKILN_BOUNDED_WAIT (--bounded-wait)."
