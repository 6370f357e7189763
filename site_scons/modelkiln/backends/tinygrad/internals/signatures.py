"""The inputs that a captured `TinyJit` records, so that it can be called with no specs. Works with any tree."""

import gc
import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tinygrad import Tensor, TinyJit

from modelkiln.backends.tinygrad.internals.buffers import Array, dtype_name, to_tensor
from modelkiln.backends.tinygrad.loader import captures_in, hides_a_capture, host_info
from modelkiln.base.errors import KilnError

# What a warp's two inputs are called wherever they have names.
_WARP_INPUTS = ("input_frame", "M_inv")


@dataclass(frozen=True)
class Input:
    name: str
    # A flat input's length is not recorded. This is as much of it as the kernels use.
    shape: tuple[int, ...]
    dtype: str
    device: str
    # For a slice or a transpose: how the capture looks at the buffer, whose own shape is `shape`.
    view: Any = field(default=None, compare=False, repr=False)
    # Whether it is the buffer itself. Until March 2026, a capture tells that from a reshape to the same shape.
    is_bare: bool = field(default=False, compare=False, repr=False)

    def tensor(self, array: Array) -> Any:
        flat = to_tensor(array.reshape(-1), self.device)
        if self.is_bare and flat.uop.op.name == "RESHAPE":
            return Tensor(flat.uop.base, device=self.device)
        if self.view is None:
            return flat.reshape(array.shape)
        return Tensor(self.view.substitute({self.view.base: flat.uop.base}), device=self.device)


class Signature:
    """A capture's inputs, in the order in which tinygrad lists them. It refuses sizes that vary."""

    def __init__(self, capture: Any) -> None:
        self._places = list(capture.expected_names)
        described = getattr(capture, "expected_input_info", None)
        described = capture.expected_st_vars_dtype_device if described is None else described
        if any(variables or not isinstance(device, str) for _, variables, _, device in described):
            raise KilnError("an input has a symbolic size, or lies on several devices")
        sizes = dict[int, int]()
        for slot, size in (_listed_sizes if hasattr(capture, "input_replace") else _sizes)(capture, described):
            sizes[slot] = max(size, sizes.get(slot, 0))
        layouts = [_layout(entry[0], sizes.get(slot, 1)) for slot, entry in enumerate(described)]
        names = [place if isinstance(place, str) else f"argument {place}" for place in self._places]
        names += [f"item {number}" for number in range(len(described) - len(names))]
        if self._places == [0, 1] and len(names) == 2 and layouts[1][0] == (3, 3):
            names = list(_WARP_INPUTS)
        self.inputs = [
            Input(name, shape, dtype_name(dtype), device, view, is_bare=getattr(recorded, "src", None) == ())
            for name, (shape, view), (recorded, _, dtype, device) in zip(names, layouts, described, strict=True)
        ]

    @property
    def specs(self) -> dict[str, tuple[tuple[int, ...], str, str]]:
        return {each.name: (each.shape, each.dtype, each.device) for each in self.inputs}

    def tensors(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        return {each.name: each.tensor(arrays[each.name]) for each in self.inputs}

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of a call. The tensors that came in lists or dicts go in one last list."""
        ordered = [tensors[each.name] for each in self.inputs]
        named = dict(zip(self._places, ordered, strict=False))
        count = max((place + 1 for place in named if isinstance(place, int)), default=0)
        positional = [named.pop(place, None) for place in range(count)]
        return [*positional, ordered[len(self._places) :]], named


class Replay:
    """A capture as a function that takes its inputs by name."""

    def __init__(self, capture: Any) -> None:
        self.captured, self.signature = capture, Signature(capture)
        self._jit = getattr(importlib.import_module(type(capture).__module__), "_TinyJit", TinyJit)(None, capture)

    def __call__(self, /, **tensors: Any) -> Any:
        positional, named = self.signature.arguments(tensors)
        return self._jit(*positional, **named)


def every_capture_in(loaded: Any) -> dict[str, Any]:
    """The captures of the one file that this process has loaded, with those inside objects of the user's classes."""
    found = captures_in(loaded)
    if hides_a_capture(loaded):
        alive = (each for each in gc.get_objects() if type(each).__name__ == "CapturedJit")
        hidden = [each for each in alive if all(each is not capture for capture in found.values())]
        found |= {f"capture {number}": capture for number, capture in enumerate(hidden, 1)}
    return found


def _layout(view: Any, size: int) -> tuple[tuple[int, ...], Any]:
    """The shape of an input's array, and its view if that is more than a reshape."""
    if not hasattr(view, "op"):  # a ShapeTracker, up to tinygrad 0.11
        if not view.contiguous:
            raise KilnError("an input is a strided view")
        return tuple(view.shape), None
    if not view.src:
        return (size,), None
    if view.op.name == "RESHAPE" and not view.src[0].src:
        return tuple(map(int, view.marg)), None
    first = view
    while first.src[0].src:
        first = first.src[0]
    return (math.prod(first.marg) if first.op.name == "RESHAPE" else size,), view


def _sizes(capture: Any, described: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The slot and the element count of each use of an input, in a schedule of UOps."""
    waiting, seen = [capture._linear if hasattr(capture, "_linear") else capture.linear], set()
    parameters, has_host_programs = list[tuple[int, Any]](), False
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        # A host program's own arguments are PARAMs too, with tags.
        if node.op.name == "PARAM" and getattr(node, "tag", None) is None:
            parameters.append((getattr(node.arg, "slot", node.arg), node))
        elif info := host_info(node):  # It lists the inputs that it takes by address.
            has_host_programs, table = True, getattr(info, "inputs", None)
            waiting += [base for base, *_ in table] if type(table) is tuple else []
        # A kernel numbers its own parameters. A graph's are the capture's.
        is_kernel = node.op.name == "CALL" and node.src[0].op.name not in ("CUSTOM_FUNCTION", "LINEAR")
        waiting += node.src[is_kernel:]
    if has_host_programs:
        types = {slot: entry[2] for slot, entry in enumerate(described)}
        parameters = [(slot, node) for slot, node in parameters if types.get(slot) == node.dtype]
        if types.keys() - {slot for slot, _ in parameters}:  # With too small a buffer, a kernel would overrun it.
            raise KilnError("its host programs do not give the size of each input")
    for slot, node in parameters:
        yield slot, node.max_numel() if hasattr(node, "max_numel") else math.prod(node.shape)


def _listed_sizes(capture: Any, described: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The same for a list of launches, as trees had until April 2026."""
    found = list(_sizes_in_launches(capture))
    for slot, offset, _, size, dtype in capture.extra_view_inputs:
        found.append((slot, (offset + size * dtype.itemsize) // described[slot][2].itemsize))
    if set(capture.input_replace.values()) - {slot for slot, _ in found}:
        raise KilnError("the size of an input is not recorded")
    yield from found


def _sizes_in_launches(launches: Any) -> Iterator[tuple[int, int]]:
    for (launch, position), slot in launches.input_replace.items():
        item = launches.jit_cache[launch]
        if hasattr(item.prg, "jit_cache"):  # a graph, which numbers its inputs by their places in its launch
            yield from ((slot, size) for place, size in _sizes_in_launches(item.prg) if place == position)
        elif program := getattr(item.prg, "p", None):
            for node in getattr(item, "ast", program.ast).toposort():
                if node.op.name in ("PARAM", "DEFINE_GLOBAL") and node.arg == position:
                    yield slot, node.dtype.size
        else:  # a copy, whose two ends have one size
            yield from ((slot, buffer.size) for buffer in item.bufs if buffer is not None)
