"""Find a deployed plan's samples, reference and metric functions."""

from dataclasses import replace
from pathlib import Path

from modelkiln.backends.tensorrt.recipes.jobs import PlanSpec
from modelkiln.backends.tensorrt.runtime.deployed import Built
from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import Receipt
from modelkiln.core.session import Session
from modelkiln.onnx.accuracy import ROLES, check_sources, with_metric_files, with_sample_files


def with_files_as_built(spec: PlanSpec, built: Built, receipt: Receipt, folder: Path, session: Session) -> PlanSpec:
    """The spec with those files at their old places, or else beside the plan. It has no sample if any has changed."""
    roles = {fact.removeprefix("source ") for fact in receipt.key.facts if fact.startswith("source ")}
    wanted = {role for role in roles if role.partition(" ")[0] in ROLES}

    def beside(path: Path) -> Path:
        return folder / path.name

    moved = replace(
        spec,
        sample=spec.sample and with_sample_files(beside, spec.sample),
        reference=spec.reference and beside(spec.reference),
        metric=with_metric_files(beside, spec.metric),
    )
    for each in (spec, moved):
        try:
            files = check_sources(each.sample, each.reference, each.metric, session)
        except (KilnError, OSError):
            continue
        if files.keys() == wanted and all(built.find(role, path) == path for role, path in files.items()):
            return each
    return replace(spec, sample=None)
