"""A pickler whose bytes depend on values alone, not on the history of the process."""

import copyreg
import dataclasses
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import IO, Any

import tinygrad

from modelkiln.base.errors import KilnError

LOADABLE = ("tinygrad", "numpy")


class ValuePickler(pickle._Pickler):
    """A deterministic pickler. The standard one shares objects by identity, which a cache hit changes.

    Here equal strings are always shared and other immutable values never are.
    """

    memo: dict[int, Any]

    def __init__(self, file: IO[bytes], out_of_band: Callable[[pickle.PickleBuffer], None] | None = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=out_of_band)
        self._strings: dict[tuple[type, str | bytes], str | bytes] = {}

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        if type(value) in (str, bytes):
            value = self._strings.setdefault((type(value), value), value)
        super().save(value, save_persistent_id)  # type: ignore[misc]

    def memoize(self, value: Any) -> None:
        if type(value) is not tuple and not _is_frozen(value):
            super().memoize(value)  # type: ignore[misc]

    def save_global(self, value: Any, name: str | None = None) -> None:
        _require_loadable(value)
        super().save_global(value, name)  # type: ignore[misc]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            _require_loadable(value)
        return NotImplemented


class CanonicalPickler(ValuePickler):
    """It also leaves out tinygrad's buffer numbers, and what its objects have cached."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is tinygrad.UOp and value.op.name == "BUFFER" and _is_storage(value):
            # Slots count from 0 in every compile and tinygrad shares equal UOps, so two artifacts in one process
            # would share buffers. from_buffer takes its slot from the loaded object.
            return tinygrad.UOp.from_buffer, (value.buffer,)
        if _is_frozen(value) and _pickles_by_state(value):
            state = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]
        return super().reducer_override(value)


def _is_frozen(value: Any) -> bool:
    return getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)


def _pickles_by_state(value: Any) -> bool:
    return hasattr(value, "__dict__") and not any("__reduce__" in vars(cls) for cls in type(value).__mro__[:-1])


def _is_storage(buffer: Any) -> bool:
    """Whether a BUFFER is plain memory on one device, and not a register or a kernel's variable."""
    from tinygrad.uop.ops import buffers

    return isinstance(buffer.device, str) and (buffer in buffers or buffer.addrspace.name == "GLOBAL")


def _require_loadable(value: Any) -> None:
    package = (getattr(value, "__module__", None) or "builtins").partition(".")[0]
    if package not in LOADABLE and package not in sys.stdlib_module_names:
        raise KilnError(
            f"the artifact would need {value.__module__}.{value.__qualname__} to load",
            "Store only tinygrad, numpy and standard library values in it.",
        )


def arena_id(buffer: Any, offset: int) -> tuple[Any, ...]:
    """The persistent id of a buffer that lies at `offset`, as this tree's own loader reads it."""
    return (buffer.size, buffer.dtype, offset) if hasattr(buffer, "dtype") else (buffer.nbytes, offset)
