"""What the builders of a CPU's kernels and of a GPU's share."""

from dataclasses import replace

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Node, Value
from modelkiln.kernels.epilogue import SUM, Epilogue, averaged
from modelkiln.kernels.kernel import Kernel
from modelkiln.kernels.machine import Machine


class KernelBuilder(Builder):
    """Has a method for each implementation. Each takes the node's inputs and attributes, and returns channels last."""

    def __init__(self, node: Node, machine: Machine) -> None:
        super().__init__(node)
        self._machine = machine
        self._epilogue = Epilogue(node.epilogue or SUM, machine.working_type(node.output.dtype))

    def _with_epilogue(self, kernel: Kernel, *inputs: Value) -> Value:
        return self.kernel(kernel, *inputs, *self._epilogue.expression.arrays)

    def _channels_last(self, x: Value) -> Value:
        return self.convert(self.channels_last(x), self._machine.working_type(x.dtype))

    def _images(self, x: Value) -> Value:
        """The input as (images, height, width, channels). A one-dimensional signal becomes one row."""
        ordered = self.contiguous(self._channels_last(x), self._machine)
        return self.reshape(ordered, (x.shape[0], -1, x.shape[-1], x.shape[1]))

    def _start_epilogue_with_average(self, divisors: Value) -> None:
        self._epilogue = replace(self._epilogue, expression=self._epilogue.expression.applied_to(averaged(divisors)))
