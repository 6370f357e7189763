"""Chooses the rule for a node that reads or makes live sizes. Importing a module registers its rules."""

from collections.abc import Sequence
from typing import Any

from modelkiln.backends.tinygrad.recipes import operators
from modelkiln.backends.tinygrad.worker.onnx.bounded import arithmetic, choosing, computing, moving  # noqa: F401
from modelkiln.backends.tinygrad.worker.onnx.bounded.step import RULES, Step
from modelkiln.backends.tinygrad.worker.onnx.scope import NodeError
from modelkiln.backends.tinygrad.worker.onnx.values import Value


def trace(step: Step) -> Sequence[Any] | None:
    """The node's results, or None if it needs no rule."""
    kind, given = step.node.kind, [value for value in step.inputs if isinstance(value, Value)]
    if kind in ("Identity", "If", "Loop"):
        return None
    if any(value.extent for value in given):
        if kind not in RULES:
            raise NodeError(operators.padded_message(step.node, step.sources))
        return RULES[kind](step)
    if kind in operators.BOUNDED:
        deciding = given[1:] if kind == "Compress" else given
        return RULES[kind](step) if any(value.sources for value in deciding) else None
    if len(given) < len(list(filter(None, step.inputs))):
        return None
    if result := arithmetic.on_sizes(step):
        return [result]
    settings = (step.given(position) for position in operators.STATIC_INPUTS.get(kind, ()))
    return RULES[kind](step) if kind in RULES and any(v and v.sizes is not None for v in settings) else None
