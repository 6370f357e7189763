"""Capture a model or a warp as `compile3.py`'s generation does, for `abi="jit"`."""

import pickle
from pathlib import Path
from typing import Any

from tinygrad import Device, dtypes

from modelkiln.backends.tinygrad.internals import bare
from modelkiln.backends.tinygrad.internals.buffers import allocate, tinygrad_dtype
from modelkiln.backends.tinygrad.internals.portable import capture
from modelkiln.backends.tinygrad.recipes.geometry import Warp
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec, Spec
from modelkiln.base.errors import KilnError, about
from modelkiln.core.job import Json


def make(spec: Spec, metadata_file: Path | None) -> tuple[dict[Any, Any], Json]:
    if isinstance(spec, Warp):
        return _warp(spec)
    assert isinstance(spec, ModelSpec) and metadata_file is not None
    return _model(spec, metadata_file)


def _warp(warp: Warp) -> tuple[dict[Any, Any], Json]:
    from modelkiln.backends.tinygrad.worker.warp.compile import apply_warp, input_specs

    specs = input_specs(warp)
    jit = capture(lambda a, b: apply_warp(warp, a, b), a=allocate(*specs["input_frame"]), b=allocate(*specs["M_inv"]))
    details = {"abi": "jit", "outputs": [{"name": "output", "shape": warp.output_shape, "dtype": "uint8"}]}
    return bare.as_dict(bare.take_by_position(jit), {"input_specs": specs}), details


def _model(spec: ModelSpec, metadata_file: Path) -> tuple[dict[Any, Any], Json]:
    """`spec` keeps the first output alone."""
    from modelkiln.backends.tinygrad.worker.model.compile import device_settings
    from modelkiln.backends.tinygrad.worker.model.kernel_report import KernelReport
    from modelkiln.backends.tinygrad.worker.model.program import Program

    report = KernelReport(program := Program(spec))
    if "self" in program.input_specs:
        raise KilnError('a bare TinyJit cannot take an input named "self"', 'Rename it, or use abi="dict".')

    def run(**inputs: Any) -> Any:
        dtype_of = {name: tinygrad_dtype(port[1]) for name, port in program.input_specs.items()}
        moved = {name: tensor.to(Device.DEFAULT).realize() for name, tensor in inputs.items()}
        (result,) = program({name: tensor.cast(dtype_of[name]) for name, tensor in moved.items()}).values()
        report.outputs = dict.fromkeys(program.output_specs, stored := result.cast(dtypes.float32).clone().realize())
        return stored

    with device_settings(spec.arithmetic):
        inputs = {name: allocate(*port) for name, port in bare.passed_as(program.input_specs).items()}
        jit = capture(run, report.observe, **inputs)
    metadata_file.write_bytes(pickle.dumps(_side_file(spec, program.metadata), protocol=4))
    ports = {"metadata": program.metadata, "input_specs": program.input_specs, "output_specs": program.output_specs}
    details = {"abi": "jit", "weight_bytes": program.model.weight_bytes, "precision": spec.arithmetic}
    return bare.as_dict(jit, ports), details | program.camera_details | report.details()


def _side_file(spec: ModelSpec, metadata: Json) -> Json:
    """What `<name>_metadata.pkl` holds. An output that is not computed has its declared shape, with 0 for no size."""
    from modelkiln.onnx.preflight import scan
    from modelkiln.onnx.slices import decode_output_slices

    properties, outputs = metadata["metadata"], scan(spec.source, spec.display_name).graph.outputs
    declared = {port.name: tuple(size if isinstance(size, int) else 0 for size in port.shape or ()) for port in outputs}
    with about(spec.display_name):
        slices = decode_output_slices(properties["output_slices"]) if "output_slices" in properties else {}
    return {
        "model_checkpoint": properties.get("model_checkpoint"),
        "output_slices": slices,
        "input_shapes": metadata["input_shapes"],
        "output_shapes": declared | metadata["output_shapes"],
    }
