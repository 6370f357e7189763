"""Capture an ONNX model in the calling convention of model pickles."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from tinygrad import Device, Tensor, dtypes

from modelkiln.backends.tinygrad.internals.buffers import to_tensor
from modelkiln.backends.tinygrad.internals.contract import CAPTURE, uses
from modelkiln.backends.tinygrad.internals.graphs import reads_any
from modelkiln.backends.tinygrad.internals.launch import write_in_place
from modelkiln.backends.tinygrad.internals.portable import capture, known_settings, runs_twice, wrapped
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.model.blame import naming_the_node
from modelkiln.backends.tinygrad.worker.model.kernel_report import KernelReport
from modelkiln.backends.tinygrad.worker.model.program import Program, placeholders
from modelkiln.core.job import Json

# TinyJit's own `__call__(self, ...)` cannot take an input named "self" by keyword.
_SELF = "self (renamed)"
_RENAME_SELF = f"lambda jit, /, **inputs: jit(**{{{_SELF!r}: inputs.pop('self')}}, **inputs)"
# These run kernels one after another, in the order of the capture.
_IN_ORDER_DEVICES = ("CL", "QCOM")


class _Stage(NamedTuple):
    """Outputs that are written together, and other tensors to store with them.

    Callers pass one buffer as both `X` and `next_X`, which tinygrad takes for two. So we order those writes.
    """

    results: dict[str, Tensor]
    temporaries: list[Tensor]


def make(spec: ModelSpec, layouts: dict[Any, Any] | None = None) -> tuple[Json, Json]:
    """A model's dict and its receipt's details. A model's variants all pass the same `layouts`."""
    program = Program(spec)
    if compiler := getattr(program.frontend, "compiler", None):
        compiler.layouts = layouts
    artifact, details = capture_model(program, spec.arithmetic)
    details |= {"weight_bytes": program.model.weight_bytes, "precision": spec.arithmetic, **program.camera_details}
    ports = {"state": program.state, "counts_of": program.counts_of, "noise": dict(program.model.noise)}
    return artifact, details | {name: value for name, value in ports.items() if value}


def capture_model(program: Program, arithmetic: str = "fp32") -> tuple[Json, Json]:
    """The `{metadata, run, input_specs, output_specs}` of a model pickle, and the receipt's account of its kernels."""
    inputs, report = placeholders(program.input_specs), KernelReport(program)
    trace = _in_queue_order if Device.DEFAULT in _IN_ORDER_DEVICES else _from_copies
    # If `run` is called twice, a tensor that the first call has computed leaves the second nothing to capture.
    with known_settings(**_arithmetic_settings(arithmetic)):
        stages = trace(program, inputs, program.successors) if not runs_twice() else None
    state = program.model.state and program.state
    if not uses(CAPTURE) and (emitted := program.last_call.emitted):
        emitted.values.clear()  # tinygrad does not reuse the memory of a tensor that is still held

    def run(output_buffers: Mapping[str, Tensor], **_: Tensor) -> Tensor | None:
        for results, temporaries in stages or trace(program, inputs, program.successors):
            in_place = _written_in_place(program, results, output_buffers, temporaries)
            written = [
                result if name in in_place else _stored(output_buffers[name], result)
                for name, result in results.items()
                if result.numel()
            ]
            if written or temporaries:
                Tensor.realize(*written, *temporaries)
        if not uses(CAPTURE) and not any(output.numel() for output in output_buffers.values()):
            (to_tensor(np.zeros(1, np.float32)) + 1).realize()  # a TinyJit refuses a function with no kernel
        return program.last_call.refusal_number

    named = {_SELF if name == "self" else name: tensor for name, tensor in inputs.items()}
    with device_settings(arithmetic), naming_the_node(program):
        report.outputs = placeholders(program.output_specs)
        jit = capture(run, report.observe, output_buffers=report.outputs, **named)
    # Other pickles keep the four keys that their readers know. The counts are known only after a trace.
    extras = {"state": state, "counts_of": program.counts_of, "exposed": program.last_call.exposed}
    artifact = {
        "metadata": program.metadata,
        "run": wrapped(_RENAME_SELF, jit) if "self" in inputs else jit,
        "input_specs": program.input_specs,
        "output_specs": program.output_specs,
        **{name: value for name, value in extras.items() if value},
    }
    return artifact, report.details()


def _written_in_place(
    program: Program, results: Mapping[str, Tensor], outputs: Mapping[str, Tensor], temporaries: list[Tensor]
) -> set[str]:
    if not (emitted := program.last_call.emitted) or not uses(CAPTURE) or Device.DEFAULT != "CPU":
        return set()
    values = [traced.tensor for traced in emitted.values.values() if traced.has_tensor]
    return write_in_place(results, outputs, [*temporaries, *values])


def _stored(output: Tensor, result: Tensor) -> Tensor:
    """8-bit floats are stored as bytes, which spares tinygrad's conversion there and back.

    The portable path cannot do that: a TinyJit does not replay a write to a bitcast argument.
    """
    if result.dtype.itemsize == 1 and result.is_floating_point() and uses(CAPTURE):
        output, result = output.bitcast(dtypes.uint8), result.bitcast(dtypes.uint8)
    return output.assign(result)


def device_settings(arithmetic: str = "fp32") -> Any:
    """tinygrad's settings for a model. A CPU emulates bfloat16, as LLVM's needs a runtime library."""
    if Device.DEFAULT == "CPU":
        return known_settings(EMULATED_DTYPES="bfloat16")
    return known_settings(**_arithmetic_settings(arithmetic))


def _arithmetic_settings(arithmetic: str) -> dict[str, Any]:
    return {"ALLOW_TF32": 1} if arithmetic == "tf32" else {}


def _in_queue_order(program: Program, inputs: dict[str, Tensor], state: dict[str, str]) -> list[_Stage]:
    """Write each `next_X` last. One that is computed from state goes through a temporary buffer."""
    results = program(inputs)
    last = {name: results.pop(name) for name in state.values()}
    old = [inputs[name] for name in state]
    staged = {name: result.clone() for name, result in last.items() if result.numel() and reads_any(result, old)}
    return [_Stage(results, [*staged.values(), *_refusal_number(program)]), _Stage(last | staged, [])]


def _from_copies(program: Program, inputs: dict[str, Tensor], state: dict[str, str]) -> list[_Stage]:
    """Let the model read only a copy of each `X`.

    Each `next_X` is made to read that copy as well, through a condition that is true but that the compiler cannot
    see into, so that no queue or graph can start writing it any earlier.
    """
    copies = {name: inputs[name].clone() for name in state}
    results = program({**inputs, **copies})
    for name, copy in copies.items():
        if (result := results[state[name]]).numel() and copy.numel():
            other = copy.flatten()[0].cast(result.dtype)
            results[state[name]] = to_tensor(np.array([True])).reshape(()).where(result, other)
    return [_Stage(results, _refusal_number(program))]


def _refusal_number(program: Program) -> list[Tensor]:
    return [] if (number := program.last_call.refusal_number) is None else [number]
