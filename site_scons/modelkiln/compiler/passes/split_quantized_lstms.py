"""Splits a DynamicQuantizeLSTM into an integer product of all its inputs, and one kernel for each direction's steps."""

import numpy as np

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.declining import choose_kernels, require, require_attributes
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.passes.choose_integer_kernels import Weights
from modelkiln.compiler.passes.expand_quantized_operators import quantize_dynamically, scaled_product
from modelkiln.kernels.cpu import dots, gathered, recurrent, saturation
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import Packing
from modelkiln.onnx.arrays import Array


def split_quantized_lstms(graph: Graph, machine: Machine) -> Graph:
    choosers = {"com.microsoft.DynamicQuantizeLSTM": lambda node: _split(node, machine)}
    return choose_kernels(graph, machine, choosers, has_more_outputs=True) if machine.runs_c else graph


def _split(node: Node, machine: Machine) -> list[Node]:
    x, w, r, bias, lengths, first_hidden, first_cell, peepholes, *parameters = node.inputs
    (steps, batch, _), (directions, hidden, width), builder = x.shape, r.shape, Builder(node)
    require_attributes(node, ("activations", "direction", "hidden_size", "input_forget"))
    names = [name.lower() for name in node.attributes.get("activations", ())]
    is_usual = names in ([], ["sigmoid", "tanh", "tanh"] * directions) and not node.attributes.get("input_forget")
    require(is_usual and not lengths and not peepholes, "it has lengths, peepholes or unusual gates")
    require(all(each.is_host_constant for each in (w, r, bias, *parameters) if each), "its weights are not stored")
    require(hidden <= gathered.DEEPEST // 8, "its state is too large for the stack")
    zeros = Value.of_array(np.zeros((directions, batch, hidden), np.float32))
    rounded, results = quantize_dynamically(builder, x), list[list[Value]]()
    for index in range(directions):
        own_w, own_r, w_scale, w_zero, r_scale, r_zero = (_part(each, index) for each in (w, r, *parameters))
        biases = Value.of_array(bias.array[index].reshape(2, width).sum(0)) if bias else None
        projected = scaled_product(builder, (steps, batch, width), *rounded, own_w, w_scale, w_zero, biases)
        dot, recurrence = _recurrence(machine, Weights(own_r, (1, 0), r_zero), r_scale)
        starts = [builder.slice(each or zeros, 0, range(index, index + 1)) for each in (first_hidden, first_cell)]
        backwards = bool(index) or node.attributes.get("direction") == "reverse"
        kernel = recurrent.quantized_lstm(machine, dot, projected.shape, backwards)
        found = builder.kernel(kernel, projected, *recurrence, builder.concat(starts, 0))
        last = 0 if backwards else steps - 1
        every = builder.reshape(builder.slice(found, 0, range(steps)), (steps, 1, batch, hidden))
        results.append([every, *(builder.slice(found, 0, range(at, at + 1)) for at in (last, steps))])
    for position, output in enumerate(node.outputs):
        if output:
            builder.write(builder.concat([each[position] for each in results], int(position == 0)), output)
    return builder.nodes


def _recurrence(machine: Machine, weights: Weights, scale: Value) -> tuple[dots.Dot, list[Value]]:
    """The instruction for the product of each step, and the kernel's inputs for those weights."""

    def panels(dot: dots.Dot) -> Array:
        return np.asarray(Packing((1, 0), recurrent.COLUMNS, run=dot.run).pack(weights.signed()))

    dot = dots.of_bytes(machine)
    vectors = [weights.by_channel(scale, "scale").astype(np.float32), weights.zeros(), weights.centred_sums()]
    if faster := dots.of_saturating_bytes(machine, recurrent.COLUMNS):
        large = saturation.large_weights(panels(faster), faster.run)
        dot, vectors = (faster, [*vectors, large]) if large.mean() <= saturation.MOST_LARGE_WEIGHTS else (dot, vectors)
    return dot, [*map(Value.of_array, (panels(dot), *vectors))]


def _part(value: Value, index: int) -> Value:
    return Value.constant(value.shape[1:], value.dtype, lambda: np.asarray(value.array[index]))
