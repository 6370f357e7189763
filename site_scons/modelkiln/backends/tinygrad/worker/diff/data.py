"""The plain data that a pickle holds beside its captures, such as a model's metadata, as text that can be compared."""

import base64
import functools
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.internals.buffers import to_array
from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.base.files import sha256_bytes

_LONGEST_TEXT = 200
_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray, slice, range, np.generic, np.dtype, type)


def flattened(value: Any, path: str = "", inside: tuple[int, ...] = ()) -> Iterator[tuple[str, str | None]]:
    """Each value by the keys that lead to it. It is None for an object that cannot be compared."""
    if isinstance(value, Mapping | list | tuple) and id(value) not in inside and not _is_plain(value):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flattened(
                item, f"{path}.{key}" if path and isinstance(key, str) else _indexed(path, key), (*inside, id(value))
            )
    elif _is_plain(value):
        text = repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
        yield path, text if len(text) <= _LONGEST_TEXT else f"SHA-256 {sha256_bytes(text.encode()):.16}"
    elif type(value).__name__ == "Tensor" or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        array = value if isinstance(value, np.ndarray) else to_array(value)
        yield path, f"{array.dtype.name} {list(array.shape)}, SHA-256 {sha256_bytes(array.tobytes()):.16}"
    # A capture is compared by calling it, but that call does not use the arguments that a partial binds.
    elif not captures_in(value) or isinstance(value, functools.partial):
        yield path, None


def _indexed(path: str, key: Any) -> str:
    return key if isinstance(key, str) else f"{path}[{key!r}]"


def _is_plain(value: Any) -> bool:
    """Whether its `repr` says all about it."""
    if isinstance(value, list | tuple | set | frozenset):
        return all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, _SCALARS) or (isinstance(value, Mapping) and not value)


def slices_property(loaded: Mapping[Any, Any]) -> dict[str, str]:
    """A fused script's `output_slices`, as an ONNX file's property would give them."""
    metadata = loaded.get("metadata")
    slices = metadata.get("output_slices") if isinstance(metadata, dict) else None
    if not isinstance(slices, dict) or not all(type(k) is str and type(v) is slice for k, v in slices.items()):
        return {}
    return {"output_slices": base64.b64encode(pickle.dumps(dict(slices))).decode()}
