"""A recipe's tuning options, and the tuning file's section for this device."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.backends.tinygrad.recipes.tuning_file import Section, read_tuning
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.job import Json

LONGEST_SEARCH = 7 * 24 * 3600
PRECISIONS = ("fp32", "tf32", "fp16", "int8")


def checked_budget(tune: object) -> int | None:
    if tune is None or tune is False or tune == 0:
        return None
    if isinstance(tune, bool) or not isinstance(tune, int | float) or not 0 < tune <= LONGEST_SEARCH:
        raise KilnError(f"tune is {tune!r:.40}", f"Give a number of seconds, at most {LONGEST_SEARCH}.")
    return math.ceil(tune)


def checked_precision(precision: object, target: Target) -> str:
    if (name := str(precision).strip().lower()) not in PRECISIONS:
        raise KilnError(f'there is no precision "{precision!s:.40}"', f"Choose from {', '.join(PRECISIONS)}.")
    if name == "tf32" and target.device not in ("CUDA", "NV"):
        raise KilnError(
            f"tf32 needs NVIDIA's tensor cores, which the {target.name} target lacks", "Choose fp32, fp16 or int8."
        )
    return name


@dataclass(frozen=True)
class Tuning:
    file: Path
    device: str
    section: Section
    # Seconds; None where this build only replays.
    budget: int | None

    @staticmethod
    def find(file: Path, budget: int | None, target: Target, facts: Mapping[str, str]) -> "Tuning":
        device = _device(target, facts)
        sections = {} if budget and not file.exists() else read_tuning(file)
        # These two stand in for a GPU, so their timings would say nothing.
        can_time = not target.is_stand_in and target.name != "cpu-hcq"
        return Tuning(file, device, sections.get(device, Section()), budget if can_time else None)

    @property
    def is_unfinished(self) -> bool:
        return self.budget is not None and self.section.searched < self.budget

    def remarks(self, outcome: Json) -> list[str]:
        """Warnings about choices that are missing or no longer apply."""
        if not self.section.choices:
            return [f"{display_path(self.file)} has no choices for {self.device}. Build there with tune= to add them"]
        remarks = []
        if stale := outcome["stale"]:
            listed = ", ".join(stale[:4]) + (", ..." if len(stale) > 4 else "")
            remarks.append(f"{len(stale)} of the choices in {display_path(self.file)} no longer apply: {listed}")
        if unlisted := outcome["unlisted"]:
            remarks.append(f"{len(unlisted)} of its kernels are not in {display_path(self.file)}. tune= adds them")
        return remarks


def _device(target: Target, facts: Mapping[str, str]) -> str:
    """The tuning file's name for the device, which all machines that run the same code share."""
    if target.device == "QCOM":
        return "qcom"
    hardware = facts.get("hardware CPU") or facts.get("hardware GPU", "")
    if target.device == "CUDA":
        hardware = hardware.rpartition(" ")[2]
    return (
        re.sub(r"[^\w .+-]", "-", re.sub(r"(?<=[0-9a-f]{8})[0-9a-f]{56}", "", f"{target.name} {hardware}"))
        .strip()
        .lower()
    )
