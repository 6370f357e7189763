"""The few calls of the CUDA driver that a check needs. The driver's ABI is stable, so no CUDA toolkit is involved."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from modelkiln.base.errors import KilnError

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class NoGpuError(KilnError):
    pass


def present_gpu() -> tuple[dict[str, Any] | None, str]:
    """The GPU, or why there is none."""
    try:
        return Gpu().describe(), ""
    except NoGpuError as reason:
        return None, str(reason)


class Gpu:
    """The first device that CUDA_VISIBLE_DEVICES leaves, which is the one TensorRT uses."""

    def __init__(self) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise NoGpuError("no NVIDIA driver is installed") from None
        self._device = c_int()
        self.stream = 0
        try:
            self._call("cuInit", 0)
            self._call("cuDeviceGet", byref(self._device), 0)
        except KilnError as error:
            raise NoGpuError(f"no GPU is usable ({error})") from None

    def describe(self) -> dict[str, Any]:
        name, memory = ctypes.create_string_buffer(256), c_size_t()
        major, minor, driver = c_int(), c_int(), c_int()
        self._call("cuDeviceGetName", name, len(name), self._device)
        self._call("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, self._device)
        self._call("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, self._device)
        self._call("cuDeviceTotalMem_v2", byref(memory), self._device)
        self._call("cuDriverGetVersion", byref(driver))
        return {
            "name": name.value.decode(errors="replace"),
            "capability": f"{major.value}.{minor.value}",
            "memory": memory.value,
            "cuda": f"{driver.value // 1000}.{driver.value % 1000 // 10}",
        }

    def start(self) -> None:
        """Joins the primary context, which TensorRT shares, and opens a stream."""
        context, stream = c_void_p(), c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), self._device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuStreamCreate", byref(stream), 0)
        self.stream = stream.value or 0

    @contextlib.contextmanager
    def memory(self, size: int) -> Iterator[int]:
        address = c_uint64()
        # TensorRT wants an address even for an empty tensor, and CUDA allocates none of size 0.
        self._call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        try:
            yield address.value
        finally:
            self._driver.cuMemFree_v2(address)

    def upload(self, device: int, host: int, size: int) -> None:
        self._call("cuMemcpyHtoD_v2", c_uint64(device), c_void_p(host), c_size_t(size))

    def download(self, host: int, device: int, size: int) -> None:
        self._call("cuMemcpyDtoH_v2", c_void_p(host), c_uint64(device), c_size_t(size))

    def wait(self) -> None:
        self._call("cuStreamSynchronize", c_void_p(self.stream))

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            raise KilnError(f"{function} gives {name.value.decode() if name.value else status}")
