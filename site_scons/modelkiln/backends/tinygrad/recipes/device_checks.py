"""The checks of a `qcom-ir3` or Arm cross build: the host checks the graph, and only a device the machine code."""

import dataclasses
from collections.abc import Sequence

from modelkiln.backends.tinygrad.constants import MACHINE_CODE
from modelkiln.core.receipt import NEEDS_HARDWARE, Check, weaknesses

_NOT_RUN = "qcom-ir3 is experimental, and its machine code has not run. Finish with `modelkiln verify` on the device"


def on_the_host(checks: Sequence[Check]) -> list[Check]:
    replayed = [dataclasses.replace(c, note=f"{c.note}; the kernels' UOps ran on the host") for c in checks]
    return [*replayed, Check(MACHINE_CODE, "not run", _NOT_RUN, gap=NEEDS_HARDWARE)]


def with_host_kernels(checks: Sequence[Check], cpu: str) -> list[Check]:
    twinned = [dataclasses.replace(c, note=f"{c.note}; its kernels were compiled again for the host") for c in checks]
    return [*twinned, arm_code_not_run(cpu)]


def arm_code_not_run(cpu: str) -> Check:
    note = f"the {cpu} code has not run. Finish with `modelkiln verify` on the device"
    return Check(MACHINE_CODE, "not run", note, gap=NEEDS_HARDWARE)


def on_the_device(checks: Sequence[Check], device: str = "QCOM") -> Check:
    """Merge the checks that ran on the device into one check of the machine code."""
    if skipped := [check for check in checks if check.status != "passed"]:
        return Check(MACHINE_CODE, "not run", skipped[0].note)
    notes = "; ".join(check.note for check in checks)
    largest = max((check.largest_error or 0.0 for check in checks), default=None)
    return Check(MACHINE_CODE, "passed", f"on the {device} device: {notes}", largest, weaknesses(checks))
