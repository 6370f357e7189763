"""The `run` that `load` returns: the pickle's own, less the traps of tinygrad's calling convention.

A TinyJit takes the tensors of a dict by position, skips one that has no memory yet, refuses one that it gets twice,
assumes aligned addresses, and has one set of scratch buffers for all threads.
"""

from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

from tinygrad import Device, Tensor

from modelkiln.backends.tinygrad.internals.buffers import alias, allocate, numpy_dtype, tinygrad_dtype
from modelkiln.backends.tinygrad.internals.calls import Port, is_misaligned
from modelkiln.backends.tinygrad.loader import buffer_of
from modelkiln.backends.tinygrad.runtime.forking import TINYGRAD, Turns
from modelkiln.backends.tinygrad.runtime.ports import frames_wanted, state_pairs
from modelkiln.backends.tinygrad.runtime.runner import require_names
from modelkiln.base.errors import KilnError

OUTPUTS = "output_buffers"


class Guarded:
    """Stands in for an artifact's `run`, and has its attributes. Calls take turns."""

    def __init__(self, artifact: Mapping[Any, Any], details: Mapping[str, Any], name: str) -> None:
        self.unguarded: Callable[..., Any] = artifact["run"]
        self._inputs, self._outputs = artifact["input_specs"], artifact.get("output_specs")
        self._state, self._name = state_pairs(artifact, details), name
        self._frames_wanted = frames_wanted(details)
        self._turns = Turns(artifact)
        self._has_run = False
        # A loop passes the same tensors each time, so the last call's arrangement is kept.
        self._last: tuple[list[Any], _Arrangement] | None = None

    @property
    def watched_function(self) -> Any:
        """The TinyJit, under the name by which `captures_in` looks through a stand-in."""
        return getattr(self.unguarded, "watched_function", self.unguarded)

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        self._turns.refuse_if_lost()
        with self._turns.lock:
            if self._has_run:
                return self._call(positional, keywords)
            with TINYGRAD, self._turns.allocating():  # the first call allocates the scratch buffers
                result, self._has_run = self._call(positional, keywords), True
            return result

    def _call(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if positional:
            return self.unguarded(*positional, **keywords)
        outputs = keywords.pop(OUTPUTS, None) if self._outputs is not None else None
        outputs = outputs if isinstance(outputs, Mapping) else {}
        if self._last is None or self._last[0] != _identity(keywords, outputs):
            self._last = None
            arrangement = self._arrange(keywords, outputs)
            self._last = _identity(keywords, outputs), arrangement
        return self._last[1].call(self.unguarded)

    def _arrange(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> "_Arrangement":
        self._require("input", self._inputs, inputs)
        self._require("output", self._outputs or {}, outputs)
        arrangement = _Arrangement()
        users: dict[int, list[tuple[str, str]]] = {}

        def place(role: str, name: str, tensor: Any, dtype: str) -> Any:
            if (buffer := buffer_of(tensor)) is None and tensor.numel():
                buffer = buffer_of(tensor.realize())
            if buffer is None:
                return tensor
            earlier = users.setdefault(id(buffer), [])
            for other_role, other in earlier if role == "output" else ():
                if other_role == "output" or self._state.get(other) != name:
                    cause = f'one Tensor is both {other_role} "{other}" and output "{name}"'
                    raise KilnError(cause, "Give each its own; only state shares one with its next value.", self._name)
            earlier.append((role, name))
            if is_misaligned(buffer):
                return arrangement.through_copy(tensor, dtype, role == "output")
            return alias(tensor) if len(earlier) > 1 else tensor

        arrangement.keywords = {
            name: place("input", name, inputs[name], spec[1]) for name, spec in self._inputs.items()
        }
        if self._outputs is not None:
            placed = {name: place("output", name, outputs[name], spec[1]) for name, spec in self._outputs.items()}
            arrangement.keywords[OUTPUTS] = placed
        return arrangement

    def _require(self, role: str, specs: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        require_names(role, specs, given, self._name)
        for name, (shape, dtype, device) in specs.items():
            tensor, wanted = given[name], (tuple(shape), tinygrad_dtype(dtype), Device.canonicalize(device))
            if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype, tensor.device) != wanted:
                is_tensor = isinstance(tensor, Tensor)
                found = f"{tensor.shape} {tensor.dtype} on {tensor.device}" if is_tensor else "no Tensor"
                fix = f"Give a Tensor of {wanted[0]} {wanted[1]} on {device}."
                if is_tensor and tensor.shape != wanted[0] and name in self._frames_wanted:
                    fix += f" {self._frames_wanted[name]}"
                raise KilnError(f'{role} "{name}" is {found}', fix, self._name)

    def __getattr__(self, name: str) -> Any:
        if name == "unguarded":
            raise AttributeError(name)
        return getattr(self.unguarded, name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickled again, it is the plain function, which needs no modelkiln."""
        return self.watched_function.__reduce_ex__(protocol)


def _identity(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> list[Any]:
    """Equal for two calls with the same tensors. Ids come first, so that `==` never reaches a Tensor or a UOp."""
    given = [(name, each, getattr(each, "uop", None)) for name, each in (*inputs.items(), *outputs.items())]
    return [(name, id(tensor), id(uop), tensor, uop) for name, tensor, uop in given]


class _Arrangement:
    """The arguments of a call, and the copies to make around it."""

    def __init__(self) -> None:
        self.keywords: dict[str, Any] = {}
        self._before: list[tuple[Port, Port]] = []
        self._after: list[tuple[Port, Port]] = []

    def through_copy(self, tensor: Any, dtype: str, is_output: bool) -> Any:
        """An aligned tensor to pass in place of `tensor`."""
        theirs, ours = (Port(each, numpy_dtype(dtype)) for each in (tensor, allocate(tensor.shape, dtype, "CPU")))
        if is_output:
            self._after.append((ours, theirs))
        else:
            self._before.append((theirs, ours))
        return ours.tensor

    def call(self, function: Callable[..., Any]) -> Any:
        _copy(self._before)
        result = function(**self.keywords)
        _copy(self._after)
        return result


def _copy(pairs: list[tuple[Port, Port]]) -> None:
    for source, destination in pairs:
        Device["CPU"].synchronize()
        destination.write(source.read())
