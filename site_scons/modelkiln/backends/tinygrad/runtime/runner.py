"""Call a loaded model or warp with numpy arrays."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.internals.buffers import (
    Array,
    alias_or_copy,
    allocate,
    carry,
    numpy_dtype,
    to_array,
    to_tensor,
)
from modelkiln.backends.tinygrad.runtime.ports import refusals_of, refuse_if_invalid, trimmed
from modelkiln.base.errors import KilnError


def call(artifact: Mapping[Any, Any], arrays: Mapping[str, Any]) -> dict[str, Array]:
    """Call a model or a warp once. A warp's one output is named "output"."""
    if "run" not in artifact or "input_specs" not in artifact:
        raise KilnError("this is neither a model nor a warp", "Use modelkiln.load, and call its captures yourself.")
    inputs = input_tensors(artifact["input_specs"], arrays)
    if "output_specs" not in artifact:
        return {"output": to_array(artifact["run"](**inputs))}
    outputs = {name: allocate(*spec) for name, spec in artifact["output_specs"].items()}
    number = artifact["run"](output_buffers=outputs, **inputs)
    if refusals := refusals_of(artifact):
        refuse_if_invalid(refusals, to_array(number))
    return trimmed({name: to_array(tensor) for name, tensor in outputs.items()}, artifact.get("counts_of", {}))


def call_in_sequence(
    artifact: Mapping[Any, Any], calls: Sequence[Mapping[str, Any]], state: Collection[str]
) -> list[dict[str, Array]]:
    """Call a model as a device loop does: each input in `state` shares its memory with its `next_` output.

    Only the first call's state is used. The other outputs start as NaN, or all ones, so that an unwritten one shows.
    """
    results: list[dict[str, Array]] = []
    carried: dict[str, Any] = {}
    for arrays in calls:
        inputs = input_tensors(artifact["input_specs"], arrays)
        carried = carried or {name: inputs[name] for name in state if inputs[name].numel()}
        outputs = {name: _filled_with_ones(*spec) for name, spec in artifact["output_specs"].items()}
        outputs |= {
            artifact.get("state", {}).get(name, f"next_{name}"): alias_or_copy(tensor)
            for name, tensor in carried.items()
        }
        artifact["run"](output_buffers=outputs, **{**inputs, **carried})
        for name, tensor in carried.items():
            carry(outputs[artifact.get("state", {}).get(name, f"next_{name}")], tensor)
        returned = {name: to_array(tensor) for name, tensor in outputs.items()}
        results.append(trimmed(returned, artifact.get("counts_of", {})))
    return results


def _filled_with_ones(shape: tuple[int, ...], dtype_name: str, device: str) -> Any:
    dtype = numpy_dtype(dtype_name)
    return to_tensor(np.full(math.prod(shape) * dtype.itemsize, 0xFF, np.uint8).view(dtype).reshape(shape), device)


def input_tensors(specs: Mapping[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    require_names("input", specs, arrays)
    return {name: to_tensor(conform(name, arrays[name], *spec[:2]), spec[2]) for name, spec in specs.items()}


def require_names(role: str, specs: Collection[str], given: Collection[str], subject: str | None = None) -> None:
    """Refuse a missing or unknown name. `role` is "input" or "output"."""
    for name in (*given, *specs):
        if (name in given) != (name in specs):
            fault = f'{role} "{name}" is missing' if name in specs else f'there is no {role} "{name}"'
            raise KilnError(fault, f"The {role}s are: {', '.join(specs)}.", subject)


def conform(name: str, value: Any, shape: tuple[int, ...], dtype_name: str, wanted: str = "") -> Array:
    """`value` in an input's shape and type. For an input that takes frames, `wanted` tells the user which."""
    dtype = numpy_dtype(dtype_name)
    try:
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise KilnError(f'input "{name}" is not an array ({cause})', f"Give one of shape {tuple(shape)}.") from None
    array = array.view(np.uint8) if array.dtype == "S1" and dtype == np.uint8 else array  # ctypes' chars
    # A flat run of bytes, such as a frame, may come in any shape.
    if array.dtype == dtype == np.uint8 and tuple(shape) == (array.size,):
        return array.ravel()
    if array.shape != tuple(shape) and wanted:
        given = f"has {array.size:,} bytes" if array.dtype == np.uint8 else f"is {array.dtype} {array.shape}"
        raise KilnError(f'input "{name}" {given}', wanted)
    if array.shape != tuple(shape):
        raise KilnError(f'input "{name}" has shape {array.shape}', f"Give it shape {tuple(shape)}.")
    if array.dtype.kind not in "biufV":
        raise KilnError(f'input "{name}" holds {array.dtype}', f"Give it as {dtype.name}.")
    with np.errstate(all="ignore"):
        converted: Array = array.astype(dtype, copy=False)
    if dtype.kind in "biu" and array.dtype != dtype and not np.array_equal(converted, array):
        raise KilnError(f'input "{name}" holds values that {dtype.name} cannot', f"Give it as {dtype.name}.")
    return converted
