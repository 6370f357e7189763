"""A model's launches as one CUDA graph, in which each kernel starts while the one before it still runs."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_void_p
from dataclasses import dataclass

from modelkiln.kernels.kernel import READ_EARLY
from modelkiln.native.cuda_driver import call, library, made

# CUgraphEdgeData for an edge from a kernel's programmatic port, of the programmatic type.
_OVERLAPPING = bytes([1, 0, 1, 0, 0, 0, 0, 0])


class KernelParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1. `sizes` are the grid's three, the block's three, and the dynamic shared memory."""

    _fields_ = (("function", c_void_p), ("sizes", c_uint * 7), ("each", c_void_p), ("extra", c_void_p))


class CopyParameters(ctypes.Structure):
    """CUDA_MEMCPY3D. Each side has its offsets, its kind of memory, its addresses and its pitches."""

    _fields_ = (("source", c_size_t * 11), ("destination", c_size_t * 11), ("extent", c_size_t * 3))


_KIND, _ADDRESS, _DEVICE_MEMORY = 4, 6, 2


@dataclass(frozen=True)
class Launch:
    function: int
    sizes: tuple[int, ...]
    arguments: bytes


@dataclass(frozen=True)
class Copy:
    destination: int
    source: int
    size: int

    @staticmethod
    def described_by(parameters: CopyParameters) -> "Copy | None":
        """None unless it is a plain copy within the device."""
        sides = parameters.destination, parameters.source
        is_plain = all(side[:_KIND] == [0] * _KIND and side[_KIND] == _DEVICE_MEMORY for side in sides)
        size, *others = parameters.extent
        return Copy(sides[0][_ADDRESS], sides[1][_ADDRESS], size) if is_plain and others == [1, 1] else None


class _Node:
    """A node of the graph. `words` are its arguments, among which are all the addresses that it uses."""

    def __init__(self, graph: c_void_p, context: c_void_p, step: Launch | Copy) -> None:
        self._context = context
        # The addresses that it reads before the node ahead of it ends. None if it must not start so early.
        self.read_early: set[int] | None = None
        self._parameters: KernelParameters | CopyParameters
        if isinstance(step, Copy):
            self._parameters = copy = CopyParameters(extent=(step.size, 1, 1))
            for side, address in ((copy.source, step.source), (copy.destination, step.destination)):
                side[_KIND], side[_ADDRESS], side[-2], side[-1] = _DEVICE_MEMORY, address, step.size, 1
            self.words = (c_size_t * 22).from_buffer(copy)
            self.handle = made("cuGraphAddMemcpyNode", graph, None, c_size_t(0), byref(copy), context)
            return
        padded = step.arguments + bytes(-len(step.arguments) % 8)
        self.words, self._size = (c_size_t * (len(padded) // 8)).from_buffer_copy(padded), c_size_t(len(step.arguments))
        self._extra = (c_void_p * 5)(1, ctypes.addressof(self.words), 2, ctypes.addressof(self._size), 0)
        self._parameters = KernelParameters(step.function, step.sizes, None, ctypes.addressof(self._extra))
        self.handle = made("cuGraphAddKernelNode", graph, None, c_size_t(0), byref(self._parameters))
        module = made("cuFuncGetModule", c_void_p(step.function))
        if not library().cuModuleGetGlobal_v2(byref(symbol := c_size_t()), None, module, READ_EARLY.encode()):
            call("cuMemcpyDtoH_v2", byref(bits := ctypes.c_uint64()), symbol, c_size_t(8))
            self.read_early = {word for position, word in enumerate(self.words) if bits.value >> position & 1}

    def may_overlap(self, before: "_Node") -> bool:
        """tinygrad may compute a constant in each call, so the kernel before must not have what this reads early."""
        if self.read_early is None or before.read_early is None:
            return False
        return self.read_early.isdisjoint(set(before.words) - before.read_early)

    def update(self, instance: c_void_p) -> None:
        if isinstance(self._parameters, CopyParameters):
            call("cuGraphExecMemcpyNodeSetParams", instance, self.handle, byref(self._parameters), self._context)
        else:
            call("cuGraphExecKernelNodeSetParams", instance, self.handle, byref(self._parameters))


class Graph:
    """The steps, one after another. The context must be current whenever a method is called."""

    def __init__(self, context: c_void_p, steps: Sequence[Launch | Copy]) -> None:
        graph = made("cuGraphCreate", 0)
        self._nodes = [_Node(graph, context, step) for step in steps]
        for first, second in zip(self._nodes, self._nodes[1:], strict=False):
            ends = byref(first.handle), byref(second.handle)
            if second.may_overlap(first) and hasattr(library(), "cuGraphAddDependencies_v2"):
                call("cuGraphAddDependencies_v2", graph, *ends, _OVERLAPPING, c_size_t(1))
            else:
                call("cuGraphAddDependencies", graph, *ends, c_size_t(1))
        self._instance = made("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
        self._changed: set[_Node] = set()
        weakref.finalize(self, _destroy, self._instance, graph).atexit = False

    def places_in(self, address: int, size: int) -> list[tuple[_Node, int, int]]:
        """Each argument that points into a buffer: its node, its position, and its offset in the buffer."""
        offsets = ((node, at, word - address) for node in self._nodes for at, word in enumerate(node.words))
        return [place for place in offsets if 0 <= place[2] < size]

    def point(self, places: Sequence[tuple[_Node, int, int]], address: int) -> None:
        for node, at, offset in places:
            if node.words[at] != address + offset:
                node.words[at] = address + offset
                self._changed.add(node)

    def launch(self) -> None:
        """Start it on the default stream."""
        while self._changed:
            self._changed.pop().update(self._instance)
        call("cuGraphLaunch", self._instance, None)


def _destroy(instance: c_void_p, graph: c_void_p) -> None:
    library().cuGraphExecDestroy(instance)
    library().cuGraphDestroy(graph)
