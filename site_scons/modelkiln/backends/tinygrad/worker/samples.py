"""Sorts a model's samples among its variants."""

from collections.abc import Mapping

from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.base.errors import KilnError
from modelkiln.onnx.graph import Model
from modelkiln.onnx.shapes import bind_shapes
from modelkiln.oracles.samples import Sample, fitted, load_samples

Shapes = Mapping[str, tuple[int, ...]]


def samples_for(spec: ModelSpec, model: Model, shapes: Shapes) -> list[Sample]:
    """The samples with this variant's shapes. One that fits no variant is an error."""
    scanned = ((each.scan(), each) for each in spec.each_variant() if spec.sample and each.variant != spec.variant)
    others = [m.passed_shapes(bind_shapes(m.graph.inputs, v.shapes, {*v.constants, *m.noise})) for m, v in scanned]

    def fits(sample: Sample, wanted: Shapes) -> bool:
        return all(array.shape == wanted.get(name, array.shape) for name, array in sample.inputs.items())

    loaded = load_samples(spec.sample, model)
    for sample in loaded if others else ():
        if not any(fits(sample, each) for each in (shapes, *others)):
            given = ", ".join(f'"{name}" {array.shape}' for name, array in sample.inputs.items())
            cause = f"sample {sample.name} has {given}, which no variant takes"
            raise KilnError(cause, f"The variants are: {'; '.join(spec.variants)}")
    return fitted([each for each in loaded if fits(each, shapes) or not others], shapes)
