"""Move numpy arrays in and out of tinygrad, as users' own callers do."""

import contextlib
import ctypes
import functools
import mmap
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinygrad import Device, Tensor, dtypes

from modelkiln.backends.tinygrad.internals import contract
from modelkiln.backends.tinygrad.loader import buffer_of, buffers_have_dtypes
from modelkiln.backends.tinygrad.loader import copy_in as copy_in
from modelkiln.base.errors import KilnError

Array = NDArray[Any]

_BLOCK = 32 << 20

# numpy has no such types of its own, so their bytes travel under another.
_EXTENDED = {
    "bfloat16": "bfloat16",
    "float8_e4m3fn": "fp8e4m3",
    "float8_e4m3fnuz": "fp8e4m3fnuz",
    "float8_e5m2": "fp8e5m2",
    "float8_e5m2fnuz": "fp8e5m2fnuz",
}


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _EXTENDED:
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extended
    return np.dtype(name)


def tinygrad_dtype(name: str) -> Any:
    if (dtype := getattr(dtypes, _EXTENDED.get(name) or np.dtype(name).name, None)) is None:
        raise KilnError(f"this tinygrad tree has no {name}", "Use another type, or a later tree.")
    return dtype


def dtype_name(dtype: Any) -> str:
    """numpy's name for one of tinygrad's types."""
    return _extended_name(dtype) or np.dtype(dtype.fmt).name


def _extended_name(dtype: Any) -> str | None:
    return next((name for name, ours in _EXTENDED.items() if dtype == getattr(dtypes, ours, None)), None)


def is_direct(device: str | None = None) -> bool:
    """Whether we may fill tinygrad's buffers ourselves. Otherwise all data goes through `Tensor(array)`."""
    if contract.is_probed():
        return contract.uses(contract.STORAGE)
    return direct_buffers_behave(device if device and device != "NPY" else Device.DEFAULT)


@functools.cache
def direct_buffers_behave(device: str) -> bool:
    """Try them on a few bytes, with no kernel. The user's program has no build to ask."""
    try:
        from tinygrad.device import Buffer

        if not buffers_have_dtypes():
            return False  # a Buffer that refuses its arguments prints an error as it is deleted
        tensor, data = _allocated((4,), "uint8", device), bytearray(b"kiln")
        tensor.uop.buffer.copy_from(Buffer("PYTHON", 4, dtypes.uint8, opaque=memoryview(data)))
        stored = Buffer(device, 4, dtypes.uint8, None, None, data, 0)
        return bool(_direct_alias(tensor).uop.buffer.as_memoryview() == stored.as_memoryview() == data)
    except Exception:  # a changed name or signature can raise anything
        return False


def allocate(shape: Sequence[int], dtype: str, device: str | None = None) -> Any:
    """A tensor with a buffer of its own, whose contents are arbitrary."""
    if is_direct(device):
        return _allocated(shape, dtype, device)
    return _copied(np.zeros(shape, numpy_dtype(dtype)), device)


def _copied(array: Array, device: str | None) -> Any:
    """A tensor as scripts make one. Before tinygrad 0.14, a capture can tell it from an allocated one."""
    dtype = tinygrad_dtype(array.dtype.name)
    if not array.size:
        return Tensor.empty(*array.shape, dtype=dtype, device=device)
    # A scalar would become a constant in the kernels.
    data = np.array(array, order="C", ndmin=1)
    if array.dtype.name in _EXTENDED:
        return Tensor(data.tobytes(), dtype=dtype, device=device).realize().reshape(array.shape)
    tensor = Tensor(data, device=device).realize()
    return tensor if array.ndim else tensor.reshape(())


def _allocated(shape: Sequence[int], dtype: str, device: str | None) -> Any:
    tensor = Tensor.empty(*shape, dtype=tinygrad_dtype(dtype), device=device)
    if tensor.numel():
        tensor.uop.buffer.ensure_allocated()
    return tensor


def to_tensor(array: Array, device: str | None = None) -> Any:
    if (device == "NPY" and array.ndim) or not is_direct(device):
        return _copied(array, device)
    tensor = allocate(array.shape, array.dtype.name, device)
    if array.size:
        copy_in(tensor.uop.buffer, np.array(array, order="C").reshape(-1).view(np.uint8).data)
    return tensor


def has_views(device: str) -> bool:
    """Whether a buffer can be a part of another. On OpenCL it cannot."""
    return device.partition(":")[0] not in ("CL", "GPU")  # its name up to tinygrad 0.11


def alias(tensor: Any) -> Any:
    """Another buffer over the same memory, which is how callers pass state: a JIT refuses one buffer twice."""
    if is_direct(tensor.device):
        return _direct_alias(tensor)
    if (make := _aliasing(tensor.device)) is None:
        raise KilnError(
            f"on {tensor.device}, this tinygrad tree cannot give two tensors the same memory",
            "Pass a separate buffer for the new state, and copy it back after each call.",
        )
    return make(tensor)


def alias_or_copy(tensor: Any) -> Any:
    """An alias where there can be one. The caller must `carry` it back after each call."""
    return alias(tensor) if can_alias(tensor.device) else _copied(to_array(tensor), tensor.device)


def can_alias(device: str) -> bool:
    return is_direct(device) or _aliasing(device) is not None


@functools.cache
def _aliasing(device: str) -> Callable[[Any], Any] | None:
    """The first way to make an alias through which a write shows on this tree."""
    for make in (_swapped_alias, _viewed_alias):
        with contextlib.suppress(Exception):  # as above
            view = make(tensor := _copied(np.zeros(4, np.float32), device))
            view.assign(_copied(np.arange(4, dtype=np.float32), device) + 1).realize()
            if tensor.tolist() == [1, 2, 3, 4]:
                return make
    return None


def carry(written: Any, state: Any) -> None:
    """Make `state` hold what a call wrote to its alias."""
    if not can_alias(state.device):
        state.assign(written).realize()


def _swapped_alias(tensor: Any) -> Any:
    """For trees with no `UOp.from_buffer`: a new tensor, with a view in place of its buffer."""
    other = _copied(to_array(tensor), tensor.device)
    buffer, node = tensor.uop.base.buffer, other.uop.base
    view = buffer.view(buffer.size, buffer.dtype, 0).ensure_allocated()
    view.ref(1)
    sys.modules[type(node).__module__].buffers[node] = view
    return other


def _viewed_alias(tensor: Any) -> Any:
    """For trees after 0.14, whose buffers have no use count, and later no dtype."""
    buffer, from_buffer = tensor.uop.base.buffer, type(tensor.uop).from_buffer
    if hasattr(buffer, "dtype"):
        node = from_buffer(buffer.view(buffer.size, buffer.dtype, 0).ensure_allocated())
    else:
        node = from_buffer(buffer.view(buffer.nbytes, 0).ensure_allocated(), tensor.dtype)
    return Tensor(node).reshape(tensor.shape)


def _direct_alias(tensor: Any) -> Any:
    from tinygrad.device import Buffer, BufferSpec

    buffer = tensor.uop.buffer
    if has_views(buffer.device):
        view = buffer.view(buffer.size, buffer.dtype, 0).ensure_allocated()
    else:
        from tinygrad.runtime.autogen import opencl

        opencl.clRetainMemObject(buffer._buf)  # each of the two buffers releases the handle
        view = Buffer(buffer.device, buffer.size, buffer.dtype, opaque=buffer._buf, options=BufferSpec(nolru=True))
    return Tensor(type(tensor.uop).from_buffer(view)).reshape(tensor.shape)


def host_memory(buffer: Any) -> memoryview | None:
    """An allocated buffer's own bytes, if this process can address them."""
    memory = None
    if hasattr(buffer, "_host_mv"):  # after 0.14, where the CPU's allocator has no `_as_buffer`
        memory = buffer._host_mv()
    elif hasattr(getattr(buffer, "allocator", None), "_as_buffer"):
        memory = buffer.allocator._as_buffer(buffer._buf)
    return memory


def bytes_in(buffer: Any) -> bytes:
    return bytes(buffer.as_memoryview() if hasattr(buffer, "as_memoryview") else buffer.as_buffer())


def to_array(tensor: Any) -> Array:
    # In March 2026 a float32 tensor may lie in an image of halves, which `numpy` takes for float32.
    if hasattr(tensor, "uop") and type(tensor.uop.base.dtype).__name__ == "ImageDType":
        buffer = tensor.contiguous().realize().uop.base.buffer
        return np.frombuffer(bytes_in(buffer), f"f{buffer.dtype.itemsize}").astype(np.float32).reshape(tensor.shape)
    if not (extended := _extended_name(tensor.dtype)):
        return np.array(tensor.numpy())
    if not tensor.numel():
        return np.empty(tensor.shape, numpy_dtype(extended))
    if (buffer := buffer_of(tensor)) is not None:  # a kernel would need a compiler that knows the type
        return np.frombuffer(bytes_in(buffer), numpy_dtype(extended)).reshape(tensor.shape).copy()
    if not is_direct(tensor.device):
        bits = tensor.bitcast(tinygrad_dtype(f"u{tensor.dtype.itemsize}"))
        return np.array(bits.numpy()).view(numpy_dtype(extended))
    data = tensor.contiguous().realize().uop.buffer.as_memoryview()
    return np.frombuffer(data, numpy_dtype(extended)).reshape(tensor.shape).copy()


def pickled_buffer(*arguments: Any) -> Any:
    """Unpickle a `Buffer` in blocks. tinygrad's constructor holds three copies of the data."""
    from tinygrad.device import Buffer

    device, data = arguments[0], arguments[5] if arguments[5:] else None
    is_large = isinstance(data, bytearray | memoryview | pickle.PickleBuffer) and memoryview(data).nbytes > _BLOCK
    if device != "CPU" or data is None or not is_large or memoryview(data).readonly or not is_direct(device):
        return Buffer(*arguments)
    buffer, source = Buffer(*arguments[:5], None, *arguments[6:]).ensure_allocated(), memoryview(data).cast("B")
    if len(source) != buffer.nbytes:
        raise ValueError(f"a buffer of {buffer.nbytes} bytes is stored with {len(source)}")
    for offset in range(0, len(source), _BLOCK):
        block = source[offset : offset + _BLOCK]
        copy_in(buffer.view(len(block), dtypes.uint8, offset).ensure_allocated(), block)
        _release_pages(block)
    return buffer


def _release_pages(block: memoryview) -> None:
    """Returns the whole pages of `block` to the system, and with them its contents."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    start = address + -address % mmap.PAGESIZE
    if (length := (address + len(block) - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def upload(shape: tuple[int, ...], dtype: Any, pieces: Iterable[bytes | memoryview]) -> Tensor:
    if not is_direct():
        array = np.frombuffer(b"".join(map(bytes, pieces)), numpy_dtype(dtype_name(dtype)))
        return _copied(array, None).reshape(shape)
    tensor = Tensor.empty(int(np.prod(shape)), dtype=dtype)
    storage = tensor.uop.buffer.ensure_allocated()
    if (view := host_memory(storage)) is not None:
        at = 0
        for piece in pieces:
            view[at : at + len(piece)] = piece
            at += len(piece)
    else:
        whole = bytearray()
        for piece in pieces:
            whole += piece
        copy_in(storage, memoryview(whole))
        Device[storage.device].synchronize()  # until then OpenCL keeps `whole`, a second copy of the weight
    return tensor.reshape(shape)
