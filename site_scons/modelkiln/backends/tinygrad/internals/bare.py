"""Pickles that hold a `TinyJit` and no dict: the generation of `compile3.py`, which `abi="jit"` writes.

Our own code sees one as the usual dict, whose `run` converts each call. Its inputs and outputs are stored as an
attribute of the `TinyJit`, which other loaders never look at.
"""

import functools
from collections.abc import Mapping
from typing import Any

PORTS = "modelkiln_ports_1"


def passed_as(specs: Mapping[str, Any]) -> dict[str, Any]:
    """How that generation passes a model's inputs: float16 as float32, and all but the pictures on NPY."""
    return {
        name: (shape, "float32" if dtype == "float16" else dtype, device if "img" in name else "NPY")
        for name, (shape, dtype, device) in specs.items()
    }


def take_by_position(jit: Any) -> Any:
    """Make a capture take its inputs by position, in the order of their names."""
    jit.captured.expected_names = list(range(len(jit.captured.expected_names)))
    return jit


def as_dict(jit: Any, ports: Mapping[str, Any]) -> dict[Any, Any]:
    """The usual dict. `ports` has its other entries; with no "output_specs" among them, it is a warp's."""
    setattr(jit, PORTS, dict(ports))
    return {"metadata": {}, "run": functools.partial(_call, jit), **ports}


def adapted(loaded: Any) -> Any:
    """What a loader returned, as a dict if it is a bare `TinyJit`."""
    if not hasattr(loaded, "captured"):
        return loaded
    return as_dict(loaded, getattr(loaded, PORTS)) if hasattr(loaded, PORTS) else {"run": loaded}


def is_adapted(artifact: Mapping[Any, Any]) -> bool:
    return getattr(artifact.get("run"), "func", None) is _call


def storable(artifact: Any) -> Any:
    """What to pickle. A `TinyJit` would leave its ports out."""
    jit = artifact["run"].args[0] if isinstance(artifact, dict) and is_adapted(artifact) else artifact
    return _WithPorts(jit) if hasattr(jit, PORTS) else artifact


class _WithPorts:
    def __init__(self, jit: Any) -> None:
        self._jit = jit

    def __reduce__(self) -> tuple[Any, ...]:
        return (*self._jit.__reduce__()[:2], {PORTS: getattr(self._jit, PORTS)})


def _call(jit: Any, /, output_buffers: Mapping[str, Any] | None = None, **inputs: Any) -> Any:
    from modelkiln.backends.tinygrad.internals.buffers import numpy_dtype, to_tensor

    if output_buffers is None:
        return jit(inputs["input_frame"], inputs["M_inv"])
    ports = getattr(jit, PORTS)
    for name, (_, dtype, device) in passed_as(ports["input_specs"]).items():
        if (dtype, device) != tuple(ports["input_specs"][name][1:]):
            inputs[name] = to_tensor(inputs[name].numpy().astype(dtype), device)
    ((name, (_, dtype, device)),) = ports["output_specs"].items()
    output_buffers[name].assign(to_tensor(jit(**inputs).numpy().astype(numpy_dtype(dtype)), device)).realize()
    return None
