"""Gives every host wait of a loaded artifact a deadline, or changes nothing and says why."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from tinygrad.uop.ops import Ops, UOp

from modelkiln.backends.tinygrad.constants import (
    ALREADY_BOUNDED,
    DEFAULT_SECONDS,
    HOST_DEVICES,
    NO_HOST_LOOP,
    REWRITTEN,
    nanoseconds,
)
from modelkiln.backends.tinygrad.internals.inventory import devices_in, nodes_in, payload_hashes
from modelkiln.backends.tinygrad.loader import HIDDEN_CAPTURE, captures_in, hides_a_capture, host_info
from modelkiln.backends.tinygrad.worker.bounded_wait import schedule_hcq2, schedule_starpilot
from modelkiln.backends.tinygrad.worker.bounded_wait.loops import UnknownShapeError, waits_in, with_deadline
from modelkiln.backends.tinygrad.worker.bounded_wait.uops import is_function, program_name, without_afters
from modelkiln.base.errors import KilnError

_GENERATIONS = (schedule_hcq2, schedule_starpilot)


class _UnknownGenerationError(UnknownShapeError):
    """This tinygrad writes its schedules in a form that the rewrite does not know."""


@dataclass
class _Rewritten:
    """One capture's new schedule, and what went into it."""

    linear: UOp
    waits: Counter[str] = field(default_factory=Counter)
    generations: set[ModuleType] = field(default_factory=set)
    payloads: list[str] = field(default_factory=list)


def harden(
    artifact: object,
    timeout: float = DEFAULT_SECONDS,
    *,
    device: str | None = None,
    captures: int | None = None,
    name: str = "artifact",
) -> dict[str, Any]:
    """Rewrite the captures of `artifact` in place, before their first call, and return a report.

    `device` and `captures` say what the caller expects it to hold; `name` stands for it in errors.
    """
    limit = nanoseconds(timeout, "timeout")
    found = captures_in(artifact)
    where = name
    try:
        _check_expectations(artifact, found, device, captures)
        results, recompiled = {}, dict[UOp, UOp]()
        for key, capture in found.items():
            where = f"{name}, capture {key}"
            if "linear" in vars(capture):
                raise UnknownShapeError("it has already run, so its programs are linked (load it again)")
            try:
                results[key] = _rewrite(capture._linear, limit, recompiled)
            except (AttributeError, LookupError, TypeError) as error:
                raise _UnknownGenerationError(f"its UOps have an unknown form ({error!r})") from None
        where = name
        generations = {generation for result in results.values() for generation in result.generations}
        if schedule_starpilot in generations:
            schedule_starpilot.check_artifact(artifact, len(found))
    except UnknownShapeError as error:
        fix = "Nothing was changed."
        if isinstance(error, _UnknownGenerationError):
            fix += f" Use the watchdog: modelkiln.load(path, deadline={timeout:g})."
        raise KilnError(f"cannot bound its waits: {error}", fix, where) from None

    for key, result in results.items():
        found[key]._linear = result.linear
    changed = sum(old is not new for old, new in recompiled.items())
    return {
        "status": REWRITTEN if changed else ALREADY_BOUNDED if any(r.waits for r in results.values()) else NO_HOST_LOOP,
        "timeout_seconds": timeout,
        "generations": sorted(generation.GENERATION for generation in generations),
        "host_programs_recompiled": changed,
        "captures": {
            key: {"waits": dict(result.waits), "payload_sha256": result.payloads} for key, result in results.items()
        },
    }


def _check_expectations(artifact: object, found: dict[str, Any], device: str | None, captures: int | None) -> None:
    if hides_a_capture(artifact):
        raise UnknownShapeError(HIDDEN_CAPTURE)
    if not found:
        raise UnknownShapeError("it holds no captured TinyJit")
    if not all(hasattr(capture, "_linear") for capture in found.values()):
        raise UnknownShapeError("this tinygrad keeps an unknown kind of schedule")
    if captures is not None and len(found) != captures:
        raise UnknownShapeError(f"it holds {len(found)} captures, not the expected {captures}")
    used = {name.split(":")[0] for capture in found.values() for name in devices_in(capture._linear)}
    expected = {device.upper()} if device else set()
    if isinstance(artifact, Mapping) and not device and "execution_device" in artifact:
        expected = {str(artifact[key]).split(":")[0] for key in ("execution_device", "warp_device") if key in artifact}
    if expected and (not expected <= used or used - HOST_DEVICES - expected):
        raise UnknownShapeError(f"it uses {', '.join(sorted(used))}, not the expected {', '.join(sorted(expected))}")


def _rewrite(linear: UOp, limit: int, recompiled: dict[UOp, UOp]) -> _Rewritten:
    result, entries, before, after = _Rewritten(linear), [], [], []
    for position, entry in enumerate(linear.src):
        for generation in _GENERATIONS:
            if (program := generation.host_program(entry)) is not None:
                result.generations.add(generation)
                result.waits.update(generation.wait_kinds(entry))
                if program not in recompiled:
                    recompiled[program] = with_deadline(program, limit)
                before.append(program)
                after.append(recompiled[program])
                entries.append(generation.with_program(entry, recompiled[program]))
                break
        else:
            if host_info(without_afters(entry)) is not None:
                raise _UnknownGenerationError(
                    f"schedule entry {position} is a host program of an unknown tinygrad generation"
                )
            if not _runs_from_python(entry):
                raise UnknownShapeError(f"schedule entry {position} is of an unknown kind ({_describe(entry)})")
            entries.append(entry)
    result.linear = linear.replace(src=tuple(entries))

    # Both checks read the finished graph, and trust nothing of the pass above.
    for program in {node for node in nodes_in(result.linear) if node.op is Ops.PROGRAM}:
        if any(wait.nanoseconds != limit for wait in waits_in(program)):
            raise UnknownShapeError(f"a loop is left over in program {program_name(program)}")
    result.payloads = payload_hashes(linear, before)
    if payload_hashes(result.linear, after) != result.payloads:
        raise UnknownShapeError("the rewrite would change a GPU payload")
    return result


def _runs_from_python(entry: UOp) -> bool:
    """Whether tinygrad's Python launches this entry, with no host program."""
    if entry.op is not Ops.CALL or host_info(entry) is not None:
        return False
    body = entry.src[0]
    if is_function(body, "graph"):
        return all(_runs_from_python(inner) for inner in body.src[0].src)
    # Later trees spell a copy as a STORE.
    return body.op in (Ops.PROGRAM, Ops.STORE) or body.op.name == "COPY"


def _describe(entry: UOp) -> str:
    body = entry.src[0] if entry.op is Ops.CALL else entry
    return f"{body.op.name} {body.arg}" if body.op.name in ("CUSTOM_FUNCTION", "NATIVE") else str(body.op.name)
