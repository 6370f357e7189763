"""The `output_slices` property: base64 of a pickled `dict[str, slice]`, which users' runtimes unpickle."""

import base64
import io
import pickle
from typing import Any

from modelkiln.base.errors import KilnError


class _SlicesOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "slice" and module in ("builtins", "__builtin__"):
            return slice
        raise KilnError(f"its output_slices property refers to {module}.{name}, but only slice may appear there")


def decode_output_slices(encoded: str) -> dict[str, slice]:
    try:
        slices = _SlicesOnly(io.BytesIO(base64.b64decode(encoded))).load()
    except KilnError:
        raise
    except Exception:  # A damaged pickle can raise nearly anything.
        slices = None
    if not isinstance(slices, dict) or not all(isinstance(k, str) and type(v) is slice for k, v in slices.items()):
        raise KilnError("its output_slices property is not base64 of a pickled dict in which only slice values appear")
    return slices
