"""NVIDIA's driver, by ctypes. Its ABI is stable, so no CUDA toolkit is involved."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from modelkiln.base.errors import KilnError

PROCESSORS, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 75, 76


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        library().cuGetErrorName(status, ctypes.byref(name := ctypes.c_char_p()))
        raise KilnError(f"{function} gives {name.value.decode() if name.value else status}")


def made(function: str, *arguments: Any) -> ctypes.c_void_p:
    """The handle or the address that a function returns through its first parameter."""
    call(function, ctypes.byref(handle := ctypes.c_void_p()), *arguments)
    return handle


@contextlib.contextmanager
def current(context: ctypes.c_void_p) -> Iterator[None]:
    """Work in a context, and then return to the caller's, which may be that of another GPU."""
    if is_another := (callers := made("cuCtxGetCurrent")).value != context.value:
        call("cuCtxSetCurrent", context)
    try:
        yield
    finally:
        if is_another and callers.value:
            call("cuCtxSetCurrent", callers)


def attribute(number: int, device: int) -> int:
    call("cuDeviceGetAttribute", ctypes.byref(value := ctypes.c_int()), number, device)
    return value.value
