"""Estimate the memory and disk that a model's build takes, and refuse one that cannot fit."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.quantities import format_size, parse_size
from modelkiln.core.job import MEGABYTE, Json
from modelkiln.workers.limits import total_memory

_PROCESS = 300 * MEGABYTE
_WEIGHT_OVERHEAD = 1.2
# A check holds the inputs of several calls, and copies of one on the device and in the oracle.
_INPUT_COPIES = 8


def memory_needed(weight_bytes: int, input_bytes: int, held: int = 0) -> int:
    return int(_PROCESS + _WEIGHT_OVERHEAD * weight_bytes + _INPUT_COPIES * input_bytes + held)


def memory_to_run(artifact_bytes: int) -> int:
    """The expected peak of a job that only loads an artifact and calls it."""
    return 400 * MEGABYTE + 2 * artifact_bytes


def held_bytes(survey: Json, sample_bytes: int) -> int:
    """What a check holds besides: the samples, and with state each step's inputs and the artifact's next state."""
    step = survey["state_bytes"] and survey["state_bytes"] + survey["input_bytes"]
    return int(survey["state_steps"] * step + 2 * sample_bytes)


def memory_ceiling(variables: Mapping[str, str]) -> int:
    """The memory that a job could have with the machine to itself."""
    given = variables.get("MODELKILN_MEMORY")
    return parse_size(given, "MODELKILN_MEMORY") if given else total_memory()


def require_room(weight_bytes: int, input_bytes: int, ceiling: int, folder: Path, copies: int, held: int = 0) -> None:
    """Refuse a model that cannot fit. `copies` is how many times the artifact is on disk at once."""
    # A budget below the size of a process only makes jobs run one at a time.
    if (needed := memory_needed(weight_bytes, input_bytes, held)) > max(ceiling, 2 * _PROCESS):
        raise KilnError(
            f"its {format_size(weight_bytes)} of weights and {format_size(input_bytes)} of inputs need about "
            f"{format_size(needed)} of memory to build, and the limit here is {format_size(ceiling)}",
            "Use smaller shapes or weights, or a larger machine (MODELKILN_MEMORY overrides the limit)",
        )
    if (needed := weight_bytes * copies) > (free := shutil.disk_usage(folder).free):
        raise KilnError(
            f"writing it takes {format_size(needed)} of disk space, and {format_size(free)} is free", "Free some space"
        )
