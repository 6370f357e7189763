"""An ONNX file as a function on tinygrad tensors: what `TinygradModel` captures, and what a user's script can call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from tinygrad import Device, Tensor

from modelkiln.backends.tinygrad.internals import exact
from modelkiln.backends.tinygrad.internals.buffers import allocate
from modelkiln.backends.tinygrad.internals.graphs import walks_every_path
from modelkiln.backends.tinygrad.recipes.admission import admit
from modelkiln.backends.tinygrad.worker.kernels import transpose
from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.bounded.step import Extent, live_axes, masked
from modelkiln.backends.tinygrad.worker.onnx.fusion.interpreter import FastInterpreter
from modelkiln.backends.tinygrad.worker.onnx.noise import Unsized
from modelkiln.backends.tinygrad.worker.onnx.refusals import spoiled
from modelkiln.backends.tinygrad.worker.onnx.scope import Item
from modelkiln.backends.tinygrad.worker.onnx.sizes import tensor_of
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.base.errors import KilnError, about
from modelkiln.onnx.arrays import numpy_dtype
from modelkiln.onnx.graph import Node, Port
from modelkiln.onnx.interface import Interface
from modelkiln.onnx.preflight import scan
from modelkiln.onnx.shapes import Shapes, quoted
from modelkiln.oracles.inputs import constant_inputs

Spec = tuple[tuple[int, ...], str, str]


class OnnxProgram:
    """A model as a function from `{input name: Tensor}` to `{output name: Tensor}`."""

    # For each output that is padded, the output that counts its entries, and the axis. A trace sets it.
    counts_of: Mapping[str, dict[str, Any]] = MappingProxyType({})
    # Why a call may be refused, and a tensor with the number of the last trace's reason. See `refusals.py`.
    refusals: Sequence[str] = ()
    refusal_number: Tensor | None = None

    def __init__(
        self,
        path: Path,
        shapes: Shapes,
        constants: Mapping[str, Any],
        display_name: str,
        memory: int | None = None,
        halved: bool = False,
        interface: Interface | None = None,
    ) -> None:
        exact.install()
        self.path, self.display_name = path, display_name
        self.model = scan(path, display_name, interface)
        with about(display_name):
            self.shapes = admit(self.model, shapes, constants)
            self.constants = constant_inputs(self.model, constants, shapes)
        self.input_specs: dict[str, Spec] = {
            port.name: (self.shapes[port.name], tensors.PACKED.get(port.dtype, port.dtype), Device.DEFAULT)
            for port in self.model.graph.inputs
            if port.name in self.shapes
        }
        self.output_names = [port.name for port in self.model.graph.outputs]
        self._interpreter = FastInterpreter(self.model, path.parent, memory, halved)
        self._output_specs: dict[str, Spec] | None = None
        if unsized := {name: Unsized(name) for name in self.model.noise if name not in {*self.shapes, *constants}}:
            with about(display_name):
                values = {**self._values(placeholders(self.input_specs)), **unsized}
                self._interpreter.live_slices.settled(lambda: self._interpreter.run_model(values, None))
            self.shapes |= {name: value.shape for name, value in unsized.items()}
            self.input_specs |= {name: (value.shape, value.dtype, Device.DEFAULT) for name, value in unsized.items()}

    def __call__(
        self, inputs: Mapping[str, Tensor], watch: Callable[[Node, str, Item], None] | None = None
    ) -> dict[str, Tensor]:
        with about(self.display_name):
            if inputs.keys() != self.input_specs.keys():
                raise KilnError(f"it takes the inputs {quoted(self.input_specs)}, not {quoted(inputs)}")
            outputs = self._interpreter.live_slices.settled(lambda: self._trace(inputs, watch))
        self._output_specs = _specs_of(outputs)
        return outputs

    def _trace(
        self, inputs: Mapping[str, Tensor], watch: Callable[[Node, str, Item], None] | None
    ) -> dict[str, Tensor]:
        results = self._interpreter.run_model(self._values(inputs), watch)
        ports = list(zip(self.model.graph.outputs, results, strict=True))
        outputs = {port.name: _output(port, item) for port, item in ports}
        olds = {self.model.successor_of(name): tensor for name, tensor in inputs.items()}
        self.counts_of = {}
        for port, item in ports:
            if isinstance(item, Value) and item.extent:
                if item.slices and (port.name in olds or live_axes(item.extent)[1:]):
                    self._interpreter.live_slices.blame([item])
                    raise KilnError(f'output "{port.name}" needs a fixed size')
                self._add_count(port.name, item.extent, outputs)
        self.refusals, self.refusal_number = self._interpreter.refusals.messages, self._interpreter.refusals.number()
        if self.refusal_number is not None:
            is_refused = self.refusal_number.reshape(()) != 0
            for name, output in outputs.items():
                # State stays as it was, so that the next call can go on.
                is_state = name in olds and (olds[name].shape, olds[name].dtype) == (output.shape, output.dtype)
                outputs[name] = is_refused.where(olds[name].to(Device.DEFAULT) if is_state else spoiled(output), output)
        return outputs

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
            **({"refusals": list(self.refusals)} if self.refusals else {}),
        }

    @property
    def successors(self) -> dict[str, str]:
        """For each input that may be state, the output that would hold its next value."""
        pairs = {name: self.model.successor_of(name) for name in self.input_specs}
        return {name: output for name, output in pairs.items() if output in self.output_names}

    @property
    def state(self) -> dict[str, str]:
        """The successors that have their input's shape and type, as those that the user declared must."""
        for name, output in self.model.state.items():
            (shape, dtype, _), (new_shape, new_dtype, _) = self.input_specs[name], self.output_specs[output]
            if output in self.counts_of:
                raise KilnError(
                    f'the size of state "{output}" depends on values', "Pad it in the graph.", self.display_name
                )
            if (shape, dtype) != (new_shape, new_dtype):
                raise KilnError(
                    f'state "{name}" is {dtype} {shape}, but its output "{output}" is {new_dtype} {new_shape}',
                    "Pair each input with an output of the same shape and type.",
                    self.display_name,
                )
        return {
            name: out
            for name, out in self.successors.items()
            if self.input_specs[name] == self.output_specs[out] and out not in self.counts_of
        }

    def _add_count(self, name: str, extent: Extent, outputs: dict[str, Tensor]) -> None:
        axis, *others = live_axes(extent)
        if others:
            raise KilnError(
                f'output "{name}" has more than one size that depends on values',
                "Leave it out with outputs= (--output-name), or pad it in the graph",
            )
        count = f"{name}_count"
        while count in outputs or count in self.input_specs:
            count += "_"
        outputs[count] = tensor_of(extent[axis])
        self.counts_of = {**self.counts_of, name: {"count": count, "axis": axis}}

    def _values(self, inputs: Mapping[str, Tensor]) -> dict[str, Item]:
        values: dict[str, Item] = {name: self._input(name, tensor) for name, tensor in inputs.items()}
        return values | {name: Value.of_array(array) for name, array in self.constants.items()}

    def _input(self, name: str, tensor: Tensor) -> Value:
        shape, dtype, device = self.input_specs[name]
        if (tuple(tensor.shape), tensor.dtype) != (shape, tensors.device_dtype(dtype)):
            raise KilnError(f'input "{name}" is {dtype} {shape}, but was given {tensor.dtype} {tensor.shape}')
        # An integer narrower than a byte arrives in a byte, and operators need its true range.
        declared = next(port.dtype for port in self.model.graph.inputs if port.name == name)
        if 0 in shape:
            return Value.of_array(np.empty(shape, numpy_dtype(declared)))
        return replace(Value.of_tensor(tensor.to(device), frozenset([name])), dtype=declared)


def placeholders(specs: Mapping[str, Spec]) -> dict[str, Tensor]:
    """A tensor with a buffer of its own for each spec."""
    return {name: allocate(*spec) for name, spec in specs.items()}


def _specs_of(named: Mapping[str, Tensor]) -> dict[str, Spec]:
    return {name: (tuple(map(int, t.shape)), tensors.dtype_of(t), Device.DEFAULT) for name, t in named.items()}


def _output(port: Port, item: Item) -> Tensor:
    if not isinstance(item, Value):
        raise KilnError(f'output "{port.name}" is not a tensor', "Export the model with tensors as its outputs")
    tensor = transpose.in_order(masked(item, 0))
    tensor = tensor.contiguous() if walks_every_path() else tensor
    return tensor if port.dtype == "unknown" else tensor.cast(tensors.device_dtype(port.dtype))
