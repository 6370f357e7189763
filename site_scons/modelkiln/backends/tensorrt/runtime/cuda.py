"""The few calls of the CUDA driver that a check needs."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from modelkiln.base.errors import KilnError
from modelkiln.native.cuda_driver import CAPABILITY_MAJOR, CAPABILITY_MINOR, attribute, call, library, made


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
            library()
        except OSError:
            raise NoGpuError("no NVIDIA driver is installed") from None
        self._device = c_int()
        self.stream = 0
        try:
            call("cuInit", 0)
            call("cuDeviceGet", byref(self._device), 0)
        except KilnError as error:
            raise NoGpuError(f"no GPU is usable ({error})") from None

    def describe(self) -> dict[str, Any]:
        name, memory = ctypes.create_string_buffer(256), c_size_t()
        major, minor = (attribute(number, self._device.value) for number in (CAPABILITY_MAJOR, CAPABILITY_MINOR))
        call("cuDeviceGetName", name, len(name), self._device)
        call("cuDeviceTotalMem_v2", byref(memory), self._device)
        call("cuDriverGetVersion", byref(driver := c_int()))
        return {
            "name": name.value.decode(errors="replace"),
            "capability": f"{major}.{minor}",
            "memory": memory.value,
            "cuda": f"{driver.value // 1000}.{driver.value % 1000 // 10}",
        }

    def start(self) -> None:
        """Joins the primary context, which TensorRT shares, and opens a stream."""
        call("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", self._device))
        self.stream = made("cuStreamCreate", 0).value or 0

    @contextlib.contextmanager
    def memory(self, size: int) -> Iterator[int]:
        address = c_uint64()
        # TensorRT wants an address even for an empty tensor, and CUDA allocates none of size 0.
        call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        try:
            yield address.value
        finally:
            library().cuMemFree_v2(address)

    def upload(self, device: int, host: int, size: int) -> None:
        call("cuMemcpyHtoD_v2", c_uint64(device), c_void_p(host), c_size_t(size))

    def download(self, host: int, device: int, size: int) -> None:
        call("cuMemcpyDtoH_v2", c_void_p(host), c_uint64(device), c_size_t(size))

    def wait(self) -> None:
        call("cuStreamSynchronize", c_void_p(self.stream))
