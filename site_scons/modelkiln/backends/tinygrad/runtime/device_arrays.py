"""Arrays in a GPU's memory, which pass to and from other libraries by DLPack."""

import collections
import ctypes
import functools
import math
import weakref
from ctypes import c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.internals.buffers import Array
from modelkiln.base.errors import KilnError
from modelkiln.native.cuda_driver import call, current, library, made

_CUDA, _DEFAULT_STREAM = 2, 1
# DLPack's codes, by numpy's kind or name.
_CODES = {"i": 0, "u": 1, "f": 2, "b": 6, "bfloat16": 4}
_CODES |= {"float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
_in_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", c_size_t), ("device_type", c_int32), ("device", c_int32), ("rank", c_int32), ("code", c_uint8),
        ("bits", c_uint8), ("lanes", c_uint16), ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)), ("offset", c_size_t),
    )  # fmt: skip


class _Exchange(ctypes.Structure):
    """DLPackExchangeAPI, with which an array's type answers in C. Its Python methods take far longer."""

    _fields_ = (
        ("version", c_int32 * 2), ("unused", c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(c_int32, ctypes.py_object, ctypes.POINTER(_Tensor))),
    )  # fmt: skip


@functools.cache
def _exchange_of(kind: type) -> _Exchange | None:
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    table = (
        _Exchange.from_address(_in_capsule(capsule, b"dlpack_exchange_api"))
        if type(capsule).__name__ == "PyCapsule"
        else None
    )
    return table if table and table.version[0] == 1 and table.describe else None


def _code_of(dtype: np.dtype[Any]) -> int:
    return _CODES[dtype.kind if dtype.isbuiltin == 1 else dtype.name]


def borrowed(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> "Borrowed | None":
    """None unless the value is an array on a GPU."""
    # PyTorch may hold a negation as a flag on a tensor, and DLPack drops that flag.
    if hasattr(value, "is_neg") and value.is_neg():
        value = value.resolve_neg()
    try:
        if table := _exchange_of(value.__class__):
            table.describe(value, tensor := _Tensor())
            is_on_gpu = tensor.device_type == _CUDA
            return Borrowed(name, tensor, value, shape, dtype) if is_on_gpu else None
        if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] != _CUDA:
            return None
        capsule = value.__dlpack__(stream=_DEFAULT_STREAM)
    except (BufferError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise KilnError(f'input "{name}" cannot be shared ({cause})', "Pass an array that DLPack exports.") from None
    return Borrowed(name, _Tensor.from_address(_in_capsule(capsule, b"dltensor")), capsule, shape, dtype)


class Borrowed:
    """A caller's array, which has an input's shape and type. Another stream may still be writing it."""

    def __init__(self, name: str, tensor: _Tensor, owner: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.address, self._owner, self._shape, self._dtype = tensor.data + tensor.offset, owner, shape, dtype
        given = tensor.shape[: tensor.rank]
        if tensor.device:
            raise KilnError(f'input "{name}" is on GPU {tensor.device}', "Move it to GPU 0, which runs the model.")
        if (tensor.code, tensor.bits, tensor.lanes) != (_code_of(dtype), 8 * dtype.itemsize, 1):
            raise KilnError(f'input "{name}" is on the GPU, and not {dtype.name}', f"Give it as {dtype.name}.")
        if tuple(given) != shape and (dtype != np.uint8 or shape != (math.prod(given),)):
            raise KilnError(f'input "{name}" has shape {tuple(given)}', f"Give it shape {shape}.")
        step = 1
        for size, stride in zip(
            given[::-1], tensor.strides[: tensor.rank][::-1] if tensor.strides else (), strict=False
        ):
            if size > 1 and step and stride != step and 0 not in given:
                raise KilnError(f'input "{name}" is not in row-major order', "Make it contiguous first.")
            step *= size

    def numpy(self) -> Array:
        return _downloaded(self.address, self._shape, self._dtype)


def _downloaded(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if (array := np.empty(shape, dtype)).size:
        call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_size_t(address), c_size_t(array.nbytes))
    return array


class _Block:
    def __init__(self, context: c_void_p, size: int) -> None:
        self.context, self.address = context, made("cuMemAlloc_v2", c_size_t(max(size, 1))).value or 0
        weakref.finalize(self, library().cuMemFree_v2, c_size_t(self.address)).atexit = False


class Pool:
    """Makes arrays of one shape and type. A new one takes the memory of one that its users have dropped."""

    def __init__(self, context: c_void_p, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._context, self._shape, self._dtype = context, shape, dtype
        self._spare: collections.deque[_Block] = collections.deque(maxlen=2)

    def unused(self) -> "DeviceArray":
        size = math.prod(self._shape) * self._dtype.itemsize
        block = self._spare.pop() if self._spare else _Block(self._context, size)
        return DeviceArray(_Lease(block, self._spare), self._shape, self._shape, self._dtype)


class _Lease:
    def __init__(self, block: _Block, spare: collections.deque[_Block]) -> None:
        self.block, self._spare = block, spare

    def __del__(self) -> None:
        self._spare.append(self.block)


class DeviceArray:
    """A finished output on the GPU. DLPack shares its memory, which is the caller's to keep."""

    def __init__(self, lease: _Lease, whole: tuple[int, ...], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._lease, self._whole, self.shape, self.dtype = lease, whole, shape, dtype
        self.address, self.ndim = lease.block.address, len(shape)
        self._described: Any = None

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype.name})"

    def numpy(self) -> Array:
        """A copy in the host's memory."""
        with current(self._lease.block.context):
            return np.asarray(_downloaded(self.address, self._whole, self.dtype)[tuple(map(slice, self.shape))])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a DeviceArray reaches the host only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceArray cannot be copied or pickled; numpy() copies it to the host")

    def first(self, count: int, axis: int) -> "DeviceArray":
        """The first entries along one axis."""
        return DeviceArray(self._lease, self._whole, (*self.shape[:axis], count, *self.shape[axis + 1 :]), self.dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, 0

    def __dlpack__(self, *, dl_device: Any = None, copy: bool | None = None, **_: Any) -> Any:
        if copy or dl_device not in (None, (_CUDA, 0)):
            raise BufferError("a DeviceArray is shared only where it lies; numpy() copies it to the host")
        self.prepare_export()
        capsule = self._described.__dlpack__()
        tensor = _Tensor.from_address(_in_capsule(capsule, b"dltensor"))
        tensor.device_type, tensor.device, tensor.code = _CUDA, 0, _code_of(self.dtype)
        return capsule

    def prepare_export(self) -> None:
        """Make an array at the same address, which nobody may read. This can be done while the GPU still works.

        numpy then makes DLPack's capsules, as a destructor in Python would crash when Python exits.
        """
        if self._described is None:
            size = self.dtype.itemsize
            strides = tuple(size * math.prod(self._whole[axis + 1 :]) for axis in range(self.ndim))
            layout = {"version": 3, "data": (self.address, False), "shape": self.shape, "strides": strides}
            holder = SimpleNamespace(__array_interface__=layout | {"typestr": f"<u{size}"}, lease=self._lease)
            self._described = np.asarray(holder)
