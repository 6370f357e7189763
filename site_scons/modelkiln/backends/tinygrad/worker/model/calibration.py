"""The job behind `precision="int8"`: quantize a model, with the ranges that its samples produce."""

import importlib.util
import sys
from dataclasses import replace

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.worker.samples import samples_for
from modelkiln.base.errors import KilnError, about
from modelkiln.base.files import sha256_file
from modelkiln.core.job import Json
from modelkiln.onnx.shapes import bind_shapes
from modelkiln.oracles.camera import preprocessed
from modelkiln.oracles.inputs import constant_inputs
from modelkiln.oracles.samples import Sample
from modelkiln.oracles.to_int8 import quantize


def calibrate(task: jobs.Quantize) -> Json:
    spec, model = task.model, task.model.scan()
    with about(spec.display_name):
        if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime")):
            raise KilnError(
                "quantizing it to int8 needs onnx and onnxruntime",
                f"Install them for {sys.executable}, or give a model that is already quantized",
            )
        samples = [sample for variant in spec.each_variant() for sample in _samples(variant)]
        nodes = quantize(model, spec.source, samples, task.destination)
    return {"quantized": nodes, "quantized_sha256": sha256_file(task.destination)}


def _samples(spec: jobs.ModelSpec) -> list[Sample]:
    model = spec.scan()
    shapes = model.passed_shapes(bind_shapes(model.graph.inputs, spec.shapes, set(spec.constants)))
    constants = constant_inputs(model, spec.constants, spec.shapes)
    found = samples_for(spec, model, shapes)
    return [replace(each, inputs=preprocessed(model.cameras, each.inputs) | constants) for each in found]
