"""An ONNX file as a function on tinygrad tensors: what `TinygradModel` captures, and what a user's script can call."""

from collections.abc import Mapping
from typing import Any

from tinygrad import Device, Tensor

from modelkiln.backends.tinygrad.internals import exact
from modelkiln.backends.tinygrad.internals.buffers import allocate
from modelkiln.backends.tinygrad.recipes.admission import admit
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.model.frontend import Frontend, Results
from modelkiln.base.errors import KilnError, about
from modelkiln.compiler import tensors
from modelkiln.onnx.arrays import PACKED
from modelkiln.onnx.shapes import quoted
from modelkiln.oracles.inputs import constant_inputs

# A tensor's shape, numpy type and device.
Spec = tuple[tuple[int, ...], str, str]


class Program:
    """A model as a function from `{input name: Tensor}` to `{output name: Tensor}`."""

    def __init__(self, spec: ModelSpec) -> None:
        exact.install()
        self.path, self.display_name, self.model = spec.source, spec.display_name, spec.scan()
        with about(self.display_name):
            shapes = admit(self.model, spec.shapes, spec.constants, any_operator=spec.frontend != "builtin")
            self.constants = constant_inputs(self.model, spec.constants, spec.shapes)
            self.frontend: Frontend = _frontend_named(spec.frontend)(spec, self.model, shapes, self.constants)
        self.shapes = self.model.passed_shapes(self.frontend.shapes)
        dtypes = {port.name: port.dtype for port in self.model.passed_inputs}
        names = [*(name for name in dtypes if name in shapes), *(name for name in self.shapes if name not in shapes)]
        self.input_specs: dict[str, Spec] = {
            name: (self.shapes[name], PACKED.get(dtypes[name], dtypes[name]), Device.DEFAULT) for name in names
        }
        self.last_call = Results({})
        self._output_specs: dict[str, Spec] | None = None

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with about(self.display_name):
            if inputs.keys() != self.input_specs.keys():
                raise KilnError(f"it takes the inputs {quoted(self.input_specs)}, not {quoted(inputs)}")
            for name, (shape, dtype, _) in self.input_specs.items():
                if (tuple((given := inputs[name]).shape), given.dtype) != (shape, tensors.device_dtype(dtype)):
                    raise KilnError(f'input "{name}" is {dtype} {shape}, but was given {given.dtype} {given.shape}')
            self.last_call = self.frontend.compute({name: tensor.to(Device.DEFAULT) for name, tensor in inputs.items()})
        self._output_specs = _specs_of(self.last_call.outputs)
        return dict(self.last_call.outputs)

    @property
    def counts_of(self) -> dict[str, dict[str, Any]]:
        return self.last_call.counts_of

    @property
    def output_specs(self) -> dict[str, Spec]:
        return self._output_specs or _specs_of(self(placeholders(self.input_specs)))

    @property
    def metadata(self) -> dict[str, Any]:
        """The `metadata` entry of a model pickle."""
        return {
            "metadata": dict(self.model.metadata),
            "input_shapes": {name: spec[0] for name, spec in self.input_specs.items()},
            "output_shapes": {name: spec[0] for name, spec in self.output_specs.items()},
            **({"refusals": list(self.last_call.refusals)} if self.last_call.refusals else {}),
            **self.camera_details,
        }

    @property
    def camera_details(self) -> dict[str, Any]:
        """What the metadata and the receipt say of the inputs that take frames, if any do."""
        described = {name: camera.described() for name, camera in self.model.cameras.items()}
        return {"preprocess": described} if described else {}

    @property
    def successors(self) -> dict[str, str]:
        """For each input that may be state, the output that would hold its next value."""
        pairs = {name: self.model.successor_of(name) for name in self.input_specs}
        return {name: out for name, out in pairs.items() if any(out == port.name for port in self.model.graph.outputs)}

    @property
    def state(self) -> dict[str, str]:
        """The successors that have their input's shape and type. A pair that the user declared must have them."""
        with about(self.display_name):
            for name, output in self.model.state.items():
                (shape, dtype, _), (new_shape, new_dtype, _) = self.input_specs[name], self.output_specs[output]
                if output in self.counts_of:
                    raise KilnError(f'the size of state "{output}" depends on values', "Pad it in the graph.")
                if (shape, dtype) != (new_shape, new_dtype):
                    raise KilnError(
                        f'state "{name}" is {dtype} {shape}, but its output "{output}" is {new_dtype} {new_shape}',
                        "Pair each input with an output of the same shape and type.",
                    )
        return {
            name: out
            for name, out in self.successors.items()
            if self.input_specs[name] == self.output_specs[out] and out not in self.counts_of
        }


def _frontend_named(name: str) -> Any:
    """Only the front end in use is imported, and so goes in the key."""
    if name == "tinygrad":
        from modelkiln.backends.tinygrad.worker.model.runner_frontend import RunnerFrontend

        return RunnerFrontend
    from modelkiln.backends.tinygrad.worker.model.builtin_frontend import BuiltinFrontend

    return BuiltinFrontend


def placeholders(specs: Mapping[str, Spec]) -> dict[str, Tensor]:
    """A tensor with a buffer of its own for each spec."""
    return {name: allocate(*spec) for name, spec in specs.items()}


def _specs_of(named: Mapping[str, Tensor]) -> dict[str, Spec]:
    return {name: (tuple(map(int, t.shape)), tensors.dtype_of(t), Device.DEFAULT) for name, t in named.items()}
