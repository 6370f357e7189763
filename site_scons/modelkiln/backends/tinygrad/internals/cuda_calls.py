"""Watches what tinygrad asks of NVIDIA's driver. That is the same on every tree, whatever form its captures have."""

import contextlib
import ctypes
import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from modelkiln.backends.tinygrad.constants import uses_hcq2
from modelkiln.native import cuda_driver
from modelkiln.native.cuda_graph import Copy, CopyParameters, KernelParameters, Launch

# These move no data and start no work.
_HARMLESS = (
    "cuCtxSetCurrent", "cuCtxSynchronize", "cuDevice", "cuEvent", "cuFunc", "cuGraphCreate", "cuGraphDestroy",
    "cuGraphExecDestroy", "cuMemAlloc", "cuModule",
)  # fmt: skip


def _bindings() -> dict[str, Any]:
    try:
        return vars(importlib.import_module("tinygrad.runtime.autogen.cuda"))
    except (ImportError, OSError):  # The load itself then says what is missing.
        return {}


def context_handle() -> ctypes.c_void_p | None:
    """That of tinygrad's CUDA device, if the tree has one where we know it."""
    from tinygrad import Device

    context = None if uses_hcq2() else getattr(Device["CUDA"], "context", None)
    return ctypes.cast(context, ctypes.c_void_p) if context else None


@contextlib.contextmanager
def _replacing(functions: Mapping[str, Any]) -> Iterator[None]:
    names = _bindings()
    originals = {name: names[name] for name in functions.keys() & names.keys()}
    names.update({name: functions[name] for name in originals})
    try:
        yield
    finally:
        names.update(originals)


def sharing_the_primary_context() -> contextlib.AbstractContextManager[Any]:
    """Have tinygrad join the context that PyTorch and other libraries use. A GPU is slow to switch between two."""

    def join(context: Any, _flags: int, device: Any) -> int:
        driver = cuda_driver.library()
        return int(driver.cuDevicePrimaryCtxRetain(context, device) or driver.cuCtxSetCurrent(context._obj))

    return _replacing({"cuCtxCreate_v2": join})


class Observer:
    """Notes the work that this thread starts, from a capture's first call. `steps` is None if some of it is unknown."""

    def __init__(self) -> None:
        self.steps: list[Launch | Copy] | None = []
        # By the handle of a graph or of its instance, and then by that of each node. Arguments are copied when the
        # driver copies them, as tinygrad may then free them.
        self._graphs: dict[int, dict[int, Launch | Copy | None]] = {}
        self._thread = threading.get_ident()

    def observing(self) -> contextlib.AbstractContextManager[None]:
        functions = {name: each for name, each in _bindings().items() if name[:2] == "cu" and name[2].isupper()}
        return _replacing({name: functools.partial(self._call, name, each) for name, each in functions.items()})

    def _call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        status = function(*arguments)
        if threading.get_ident() == self._thread and not name.startswith(_HARMLESS):
            started = self._started_by(name, arguments)
            self.steps = None if self.steps is None or None in started else [*self.steps, *filter(None, started)]
        return status

    def _started_by(self, name: str, arguments: tuple[Any, ...]) -> list[Launch | Copy | None]:
        if name == "cuLaunchKernel":
            return [_launch(_address(arguments[0]), arguments[1:8], _address(arguments[10]))]
        if name == "cuGraphLaunch":
            return [*self._graphs.get(_address(arguments[0]), {0: None}).values()]
        read = _kernel_node if "Kernel" in name else _copy_node
        if name in ("cuGraphAddKernelNode", "cuGraphAddMemcpyNode"):
            self._graphs.setdefault(_address(arguments[1]), {})[_address(arguments[0]._obj)] = read(arguments[4]._obj)
        elif name in ("cuGraphExecKernelNodeSetParams", "cuGraphExecMemcpyNodeSetParams"):
            if _address(arguments[1]) not in (nodes := self._graphs.get(_address(arguments[0]), {})):
                return [None]
            nodes[_address(arguments[1])] = read(arguments[2]._obj)
        elif name == "cuGraphInstantiate_v2":
            self._graphs[_address(arguments[0]._obj)] = self._graphs.pop(_address(arguments[1]), {0: None})
        else:
            return [None]
        return []


def _address(handle: Any) -> int:
    return ctypes.cast(handle, ctypes.c_void_p).value or 0


def _launch(function: int, sizes: Any, extra: int) -> Launch | None:
    words = (ctypes.c_size_t * 5).from_address(extra) if extra else [0] * 5
    if words[::2] != [1, 2, 0]:  # the arguments, and then their size
        return None
    return Launch(function, tuple(sizes), ctypes.string_at(words[1], ctypes.c_size_t.from_address(words[3]).value))


def _kernel_node(theirs: Any) -> Launch | None:
    parameters = KernelParameters.from_buffer(theirs)
    return _launch(parameters.function, parameters.sizes, parameters.extra)


def _copy_node(theirs: Any) -> Copy | None:
    return Copy.described_by(CopyParameters.from_buffer(theirs))
