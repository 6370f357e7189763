"""Chooses the rule for a node whose sizes depend on values. Importing a module of rules registers them."""

from collections.abc import Sequence
from typing import Any

from modelkiln.compiler import tensors
from modelkiln.compiler.interpreter.dynamic_sizes import arithmetic, choosing, computing, moving  # noqa: F401
from modelkiln.compiler.interpreter.dynamic_sizes.padding import RULES, UNPADDING, PaddedNode
from modelkiln.compiler.interpreter.scope import NodeError
from modelkiln.compiler.sizes import high
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.operators import properties_of
from modelkiln.onnx.unsupported import padded_message


def apply_rule(padded: PaddedNode) -> Sequence[Any] | None:
    """The node's results, or None if the node needs no rule."""
    kind, given = padded.node.kind, [value for value in padded.inputs if isinstance(value, Traced)]
    if kind in ("Identity", "If", "Loop"):
        return None
    if any(value.extent for value in given):
        if kind not in RULES:
            raise NodeError(padded_message(padded.node, padded.sources))
        return RULES[kind](padded)
    if properties_of(kind).has_padded_output:
        deciding = given[1:] if kind == "Compress" else given
        return RULES[kind](padded) if any(value.sources for value in deciding) else None
    if len(given) < len(list(filter(None, padded.inputs))):
        return None
    if result := arithmetic.on_sizes(padded):
        return [result]
    settings = (padded.given(position) for position in properties_of(kind).static_inputs)
    live = [each for each in settings if each and each.sources]
    is_sized = live and all(each.sizes is not None and "int" in each.dtype for each in live)
    return RULES[kind](padded) if kind in RULES and is_sized else None


def unpadded(padded: PaddedNode) -> list[Traced]:
    """A placeholder with the true sizes of the node's result, followed by the node's operands with static shapes."""
    operands, extent = UNPADDING[padded.node.kind](padded)
    shape = tuple(max(high(size), 0) for size in extent)
    true_sizes = Traced(shape, "bool", lambda: tensors.filled(shape, False, "bool"), sources=padded.sources)
    true_sizes.extent = tuple(extent)
    return [true_sizes, *operands]
