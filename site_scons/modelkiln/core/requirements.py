"""`require=`: refuse an artifact whose checks were weak or not run. It is no part of the key."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import NEEDS_HARDWARE, NO_ORACLE, WAIVED, Check, Receipt, weaknesses

VARIABLE = "MODELKILN_REQUIRE"
NAMES = ("verified", "bounded")
BOUNDED_WAIT, ACCURACY, INT8_QUANTIZATION = "bounded wait", "accuracy", "int8 quantization"
_NOTHING = ("none", "off")
_SIGNABLE = "fit to sign"


def parse(given: object) -> tuple[str, ...]:
    """The names in a list or in text such as "verified,bounded". "none" requires nothing."""
    words = _words(given).difference(_NOTHING)
    if unknown := sorted(words.difference(NAMES)):
        raise KilnError(f"{unknown[0]!r:.80} cannot be required", f"Choose from {', '.join(NAMES)}, or none.")
    return tuple(name for name in NAMES if name in words)


def spelled(given: object) -> str:
    """The variable's text for a `require=` option."""
    return ",".join([*parse(given), *["none"] * _says_none(given)])


def required_to_sign(variables: Mapping[str, str]) -> tuple[str, ...]:
    """`required_by`, for what is about to be signed. Only an outright "none" lets a weak check through."""
    return (*required_by(variables), *[_SIGNABLE] * (not _says_none(variables.get(VARIABLE, ""))))


def _words(given: object) -> set[str]:
    text = " ".join(map(str, given)) if isinstance(given, list | tuple | set | frozenset) else str(given)
    return set(re.findall(r"[^\s,]+", text.lower()))


def _says_none(given: object) -> bool:
    return not _words(given).isdisjoint(_NOTHING)


def required_by(variables: Mapping[str, str]) -> tuple[str, ...]:
    return parse(variables.get(VARIABLE, ""))


def unmet(required: Collection[str], receipt: Receipt | None, subject: Path | str) -> Iterator[KilnError]:
    """An error for each requirement that the receipt does not meet."""
    if receipt is not None and receipt.kind == "expected":
        return  # an oracle's record, which nothing runs
    for name in required:
        if receipt is None:
            yield KilnError(f"must be {name}, and has no receipt", "Build it with modelkiln.", subject)
        elif name == _SIGNABLE:
            if fault := _unverified(receipt, excused=(NEEDS_HARDWARE, WAIVED)):
                fix = f'{fault[1]} To sign it as it is, give the bundle or the package require="none" (--require none).'
                yield KilnError(f"must be verified to be signed, and {fault[0]}", fix, subject)
        elif fault := _unverified(receipt) if name == "verified" else _unbounded(receipt):
            yield KilnError(f"must be {name}, and {fault[0]}", fault[1], subject)


def enforce(required: Collection[str], receipt: Receipt | None, subject: Path | str) -> None:
    for error in unmet(required, receipt, subject):
        raise error


def refuse_without_oracle(checks: Collection[Check]) -> None:
    """Fail a build that nothing could compare with the right answer, unless a metric has measured it."""
    lacking = [check for check in checks if check.gap == NO_ORACLE]
    if lacking and not any(check.name == ACCURACY and check.status == "passed" for check in checks):
        raise KilnError(
            f"cannot be verified: {lacking[0].note}",
            "Nothing was published. Give recorded outputs as expected= (--expected), a sample= (--sample) that holds "
            "the outputs, or for a script a check= (--check). verify=False (--no-verify) publishes it unchecked.",
        )


def _unverified(receipt: Receipt, excused: Collection[str] = ()) -> tuple[str, str] | None:
    checks = [check for check in receipt.checks if check.name != BOUNDED_WAIT]
    for check in checks:
        if check.status == "failed":
            return f'its check "{check.name}" failed ({check.note})', "Build it again."
    for check in checks:
        if check.status == "not run" and check.gap not in excused:
            fix = "Build it, or run `modelkiln verify` on it, where that check can run."
            return f'its check "{check.name}" was not run ({check.note})', fix
    if weak := weaknesses(checks):
        return (
            f"is weakly verified ({weak})",
            "Give inputs that exercise those parts with sample= (--sample), or a metric=.",
        )
    return None if checks else ("no check of its outputs is recorded", "Build it with modelkiln.")


def _unbounded(receipt: Receipt) -> tuple[str, str] | None:
    for check in receipt.checks:
        if check.name == BOUNDED_WAIT:
            fault = f"is not ({check.note})", "Build it with a tree that has host loops, or drop the requirement."
            return None if check.status == "passed" else fault
    if receipt.backend != "tinygrad":
        return "only a tinygrad artifact can be", 'Give this one require="verified" or "none".'
    return "was built with no bounded wait", "Set MODELKILN_BOUNDED_WAIT (--bounded-wait)."
