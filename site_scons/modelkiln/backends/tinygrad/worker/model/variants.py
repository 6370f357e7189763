"""Capture a model once for each of its variants, on one set of weights."""

from typing import Any

from modelkiln.backends.tinygrad.internals import contract, portable
from modelkiln.backends.tinygrad.internals.shared_weights import SharedWeights
from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.backends.tinygrad.recipes.admission import input_bytes
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.model import compile
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json

# The pickle's own `run`, which needs no module of ours. An expression can raise only through a generator.
_CHOOSE = """lambda variants, /, **given: next(
    (own["run"] for own in variants.values()
     if all(tuple(given[name].shape) == tuple(spec[0]) for name, spec in own["input_specs"].items() if name in given)),
    lambda **_: (_ for _ in ()).throw(ValueError("no variant takes these shapes. Its variants take: " + "; ".join(
        str({name: spec[0] for name, spec in own["input_specs"].items()}) for own in variants.values()))),
)(**given)"""


def make(spec: ModelSpec) -> tuple[Json, Json]:
    """The first variant's dict and details, with those of all under "variants", and a `run` that chooses."""
    if not contract.uses(contract.LINKING):
        fix = "Build one file for each shape, or use a tree of 2026."
        raise KilnError("variants need internals that this tinygrad tree lacks", fix)
    weights, layouts, made = SharedWeights(), dict[Any, Any](), dict[str, tuple[Json, Json]]()
    # The largest variant chooses how each weight is laid out.
    for variant in sorted(spec.each_variant(), key=lambda each: -input_bytes(each.scan(), each.shapes, each.constants)):
        made[variant.variant] = compile.make(variant, layouts)
        for capture in captures_in(made[variant.variant][0]).values():
            if not contract.uses(contract.CAPTURE):
                portable.drop_scratch(capture)
            weights.share(capture)
    if len({repr(artifact["input_specs"]) for artifact, _ in made.values()}) < len(made):
        raise KilnError("two of its variants have inputs of the same shapes", "Vary only the sizes of live inputs.")
    artifact, details = made[spec.variant]
    listed = {
        name: {key: made[name][1][key] for key in ("state", "counts_of") if key in made[name][1]}
        for name in spec.variants
    }
    variants = {name: made[name][0] for name in spec.variants}
    whole = {**artifact, "run": portable.wrapped(_CHOOSE, variants), "variants": variants}
    return whole, {**details, "variants": listed}
