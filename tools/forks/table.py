"""The table of results."""

from collections.abc import Mapping

from tools.forks.trial import STEPS, Outcome

HEADER = ("checkout", "target", *STEPS[1:], "driving pickle", "CPU time", "with checks", "DM warps' size")


def table(outcomes: Mapping[tuple[str, str], Outcome]) -> str:
    """One row for each checkout's name and target."""
    rows = [[f"`{name}`", f"`{target}`", *_cells(outcome)] for (name, target), outcome in outcomes.items()]
    lines = [f"| {' | '.join(row)} |" for row in (HEADER, *rows)]
    return "\n".join([lines[0], "|---" * len(HEADER) + "|", *lines[1:]])


def _cells(outcome: Outcome) -> list[str]:
    steps = [outcome.steps.get(name, "") for name in STEPS[1:]]
    ratios = (outcome.cpu_ratio, outcome.cpu_ratio_with_checks, outcome.warp_size_ratio)
    figures = ["" if ratio is None else f"{ratio:.2f}" for ratio in ratios]
    return [steps[0] or "**the stock build failed**", *steps[1:], outcome.verification, *figures]
