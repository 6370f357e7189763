"""Fuses biases, batch norms, activations and residual sums into the epilogue of the kernel that makes their input."""

import functools

from modelkiln.compiler import epilogue_steps
from modelkiln.compiler.builder import Builder
from modelkiln.compiler.epilogue_steps import Dequantized
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.passes.fold_batch_norms import scale_and_shift
from modelkiln.compiler.passes.fuse_attention import attention_before
from modelkiln.compiler.quantization import encoding_of, quantized
from modelkiln.kernels.epilogue import SUM, Expression
from modelkiln.kernels.machine import Machine

# The most nodes in an activation that is written out.
_LONGEST_ACTIVATION = 12


def fuse_epilogues(graph: Graph, machine: Machine) -> Graph:
    fuser = _Fuser(graph, machine)
    graph = graph.rewritten(fuser.rewrite)
    return graph.rewritten(_with_its_quantizer) if fuser.passes_quantizers else graph


class _Fuser:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self._graph, self._machine = graph, machine
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        # A CPU gains nothing by that, while a GPU saves a launch.
        self.passes_quantizers = machine.runs_cuda and not graph.stores_all_bytes
        self._needs_no_buffer = functools.cache(lambda value: value.uses == 1 or self._feeds_one_activation(value))
        self._kernel_of = functools.cache(self._earliest_kernel)

    def rewrite(self, node: Node) -> list[Node] | None:
        operands = [] if node.implementation else [*filter(None, node.inputs[: 3 if node.kind == "Where" else 2])]
        kernels = dict.fromkeys(filter(None, [*map(self._kernel_of, operands), *(v.producer for v in operands)]))
        # Any kernel can read a dequantized value's bytes, so another operand's kernel is the better choice.
        for kernel in sorted(kernels, key=_dequantizes):
            is_free = _dequantizes(kernel) or self._needs_no_buffer(kernel.output)
            # The attention kernel, which will replace its last product, has no epilogue of its own.
            if kernel.epilogue and is_free and not attention_before(kernel, self._graph, self._machine):
                fused = _transposed(kernel, node) if node.kind == "Transpose" else self._fused(kernel, node)
                if fused:
                    node.output.is_channels_last = fused[-1].channel_axis != node.output.rank - 1
                    return fused
        return self._on_its_own(node, operands) if self._machine.runs_cuda else None

    def _earliest_kernel(self, value: Value) -> Node | None:
        """A value's producer. In place of a dequantizer, that may be a copy of the kernel that made the bytes."""
        if not (node := value.producer) or not self.passes_quantizers or not _dequantizes(node):
            return node
        is_free = self._needs_no_buffer(value) and self._needs_no_buffer(node.inputs[0])
        return (_past_quantizer(node) if is_free else None) or node

    def _on_its_own(self, node: Node, operands: list[Value]) -> list[Node] | None:
        """A node that follows one of our kernels, as the epilogue of a copy. Unlike tinygrad's, that starts early."""
        for value in operands if node.output else ():
            source = value.producer
            if source and source.implementation and "float" in value.dtype and value.shape == node.output.shape:
                axis = source.channel_axis % value.rank
                copy = Node("Identity", [value], [value], {"axis": axis}, implementation="elementwise", epilogue=SUM)
                copy.channel_axis = axis
                if not attention_before(source, self._graph, self._machine) and (fused := self._fused(copy, node)):
                    node.output.is_channels_last = axis != value.rank - 1
                    return fused
        return None

    def _fused(self, kernel: Node, node: Node) -> list[Node] | None:
        """A copy of the kernel that also does `node`. The original is dropped once all its readers are fused."""
        assert kernel.epilogue
        builder, given, epilogue = Builder(node), [value for value in node.inputs if value], None
        makes_scores = epilogue_steps.may_make_scores(self._machine, kernel)
        if "int" in kernel.output.dtype:
            is_widened = node.kind == "Cast" and node.output.dtype == "float32" and kernel.epilogue is SUM
            epilogue = SUM if is_widened else None
        elif node.kind == "Cast":
            epilogue = kernel.epilogue if makes_scores and node.output.dtype == "float32" else None
        elif node.kind == "Where" and makes_scores:
            mask = builder.convert(given[0], "float16")
            choices = (kernel.epilogue if value is kernel.output else value for value in given[1:])
            epilogue = epilogue_steps.with_step(builder, self._machine, kernel, "{0} ? {1} : {2}", [mask, *choices])
        elif node.kind == "QuantizeLinear":
            wanted = encoding_of(node) if node.inputs[0] is kernel.output else None
            epilogue = wanted and quantized(kernel.epilogue, wanted)
        elif node.inputs[0] is kernel.output and kernel.channel_axis == 1 and (folded := scale_and_shift(node)):
            epilogue = epilogue_steps.scaled_and_shifted(kernel.epilogue, *folded)
        elif (text := epilogue_steps.formula(node)) and all(value.dtype == kernel.output.dtype for value in given):
            operands = [kernel.epilogue if v is kernel.output else self._step_of(kernel, v) or v for v in given]
            others = [operand for operand in operands if isinstance(operand, Value)]
            if node.kind == "Add" and kernel.output.uses == 1 and others:
                epilogue = epilogue_steps.with_addend(builder, self._machine, kernel, others[0])
            else:
                epilogue = epilogue_steps.with_step(builder, self._machine, kernel, text, operands)
        if not epilogue:
            return None
        steps = filter(None, (self._kernel_of(value) for value in given if self._step_of(kernel, value)))
        return [*builder.nodes, kernel.absorbing(*steps, node, outputs=node.outputs[:1], epilogue=epilogue)]

    def _step_of(self, kernel: Node, value: Value) -> Expression | None:
        """The value as a step of the kernel's epilogue, if another copy of the same kernel makes it."""
        for other in filter(None, (self._kernel_of(value), value.producer)):
            # Copies of a node share one list of inputs.
            if other.inputs is kernel.inputs and (other.channel_axis, value.shape) == (
                kernel.channel_axis,
                kernel.output.shape,
            ):
                return other.epilogue
        return None

    def _feeds_one_activation(self, value: Value) -> bool:
        """Whether a value's readers are all elementwise and lead to one later value, as in a written-out SiLU."""
        inside: set[Value] = set()
        waiting: set[Node] = set()
        while len(inside) < _LONGEST_ACTIVATION and value.readers and not value.is_output:
            inside.add(value)
            waiting.update(value.readers)
            waiting.remove(node := min(waiting, key=self._positions.__getitem__))
            is_step = epilogue_steps.formula(node) or (
                self.passes_quantizers and (encoding_of(node) or _dequantizes(node))
            )
            if not is_step or any(each.is_live and each not in inside for each in node.reads):
                return False
            if not waiting:
                return True
            value = node.output
        return False


def _dequantizes(node: Node) -> bool:
    return isinstance(node.epilogue, Dequantized)


def _past_quantizer(dequantizer: Node) -> Node | None:
    """A copy of the kernel that makes a dequantizer's bytes, which rounds as before but does not store them."""
    steps: Value = dequantizer.inputs[0]
    if not (kernel := steps.producer) or not kernel.epilogue or not dequantizer.epilogue:
        return None
    if not kernel.channel_axis % steps.rank == dequantizer.attributes["axis"] == dequantizer.channel_axis:
        return None
    epilogue = dequantizer.epilogue.applied_to(kernel.epilogue)
    return kernel.absorbing(dequantizer, outputs=dequantizer.outputs, epilogue=epilogue)


def _with_its_quantizer(node: Node) -> list[Node] | None:
    """For a dequantizer whose readers could not be fused."""
    merged = _past_quantizer(node) if _dequantizes(node) and node.inputs[0].uses == 1 else None
    return [merged] if merged else None


def _transposed(kernel: Node, node: Node) -> list[Node] | None:
    """Absorb a Transpose that moves only the channels, to the second or the last axis. The memory stays as it is."""
    order, rank = list(node.attributes.get("perm", ())), kernel.output.rank
    others = [axis for axis in order if axis != kernel.channel_axis]
    if sorted(order) != list(range(rank)) or others != sorted(others):
        return None
    axis = order.index(kernel.channel_axis)
    return [kernel.absorbing(node, outputs=node.outputs, channel_axis=axis)] if axis in (1, rank - 1) else None
