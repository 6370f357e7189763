"""The jobs that need the device itself. They import neither onnx nor onnxruntime."""

from pathlib import Path

from tinygrad import Device

from modelkiln.backends.tinygrad.constants import MACHINE_CODE
from modelkiln.backends.tinygrad.internals.unpickle import unpickle
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.variants import merged_checks
from modelkiln.backends.tinygrad.worker.checks import stored_calls
from modelkiln.backends.tinygrad.worker.checks.model import Pickled, Subject, outputs_of
from modelkiln.base.errors import CheckFailed
from modelkiln.core.receipt import Check
from modelkiln.oracles.judge import judge


def find_adreno(task: jobs.FindAdreno) -> bool:
    try:
        Device["QCOM"]
    except FileNotFoundError:
        return False
    return True


def check_stored_calls(task: jobs.CheckStoredCalls) -> Check:
    target = "qcom" if task.device == "QCOM" else "cpu"
    loaded, where = unpickle(task.artifact, None), f"on the {task.device} device"
    checks = {
        name: [judge_stored_calls(Pickled(own), task.artifact, where, target, number)]
        for number, (name, own) in enumerate(loaded.get("variants", {"": loaded}).items())
    }
    return merged_checks(checks)[0]


def judge_stored_calls(subject: Subject, artifact: Path, where: str, target: str, variant: int = 0) -> Check:
    stored = stored_calls.read(artifact, variant)
    expected, actual = stored.expected, outputs_of(subject, stored.expected)
    verdict = judge(expected, actual, stored.tolerance, lambda _: stored.rounding, stored.measured)
    if failure := verdict.failure:
        raise CheckFailed(
            f"{where}, output {failure.subject} differs from {expected.oracle}: {failure.detail}",
            f"Do not use this file; build it on the device, with the {target} target.",
        )
    note = f"{where}, against {len(actual)} stored calls of {expected.oracle}; {verdict.note}"
    return Check(MACHINE_CODE, "passed", note, verdict.largest, verdict.weak)
