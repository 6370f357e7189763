"""Let a forked process use the CPU device by itself. tinygrad maps its buffers as shared, and may keep a thread."""

import contextlib
import ctypes
import importlib
import inspect
import mmap
import queue
import threading
import types
from collections.abc import Iterator
from typing import Any

from modelkiln.backends.tinygrad.loader import open_devices

_MAP_FIXED = 0x10
_PRIVATE_MMAP = types.SimpleNamespace(**{**vars(mmap), "MAP_SHARED": mmap.MAP_PRIVATE})

# The threads that run the CPU device's queue, on the trees that have one, as they were at the last fork.
_workers: list[Any] = []


@contextlib.contextmanager
def allocating_privately() -> Iterator[None]:
    """Make new CPU buffers copy-on-write. That is not made permanent, as a GPU may rely on shared pages staying put."""
    try:
        module: Any = importlib.import_module("tinygrad.runtime.ops_cpu")
        plain, module.mmap = module.mmap, _PRIVATE_MMAP
    except (ImportError, AttributeError):  # older trees take their buffers from the heap
        yield
        return
    try:
        _drop_spare_buffers()
        yield
    finally:
        module.mmap = plain


def before_fork() -> None:
    device = _open_cpu()
    _workers[:] = [thread for thread in threading.enumerate() if device and getattr(thread, "dev", None) is device]
    if _workers:
        device.synchronize()
        # The device may have been opened before we loaded anything, with its signals in shared pages.
        for page in getattr(device, "signal_pages", {}).get(getattr(device, "peer_group", None), ()):
            _make_private(page.va_addr, page.size)


def after_fork_in_child() -> None:
    _drop_spare_buffers()
    for worker in _workers:
        worker.dev.tasks = queue.Queue()
        arguments = {"dev": worker.dev, "tasks": worker.dev.tasks, "thread_id": 0}
        type(worker)(*map(arguments.get, inspect.signature(type(worker)).parameters)).start()


def _open_cpu() -> Any:
    from tinygrad import Device

    return Device["CPU"] if "CPU" in open_devices() else None


def _drop_spare_buffers() -> None:
    """tinygrad keeps freed buffers for the next allocation, and those may be shared."""
    with contextlib.suppress(AttributeError):
        _open_cpu().allocator.free_cache()


def _make_private(address: int, size: int) -> None:
    contents, libc = ctypes.string_at(address, size), ctypes.CDLL(None)
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    libc.mmap(ctypes.c_void_p(address), ctypes.c_size_t(size), protection, flags, -1, ctypes.c_long(0))
    ctypes.memmove(address, contents, size)
