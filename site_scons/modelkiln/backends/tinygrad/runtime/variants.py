"""A loaded model with variants. Each call goes to the variant that has its inputs' shapes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.internals.buffers import Array
from modelkiln.backends.tinygrad.internals.calls import Port
from modelkiln.backends.tinygrad.runtime.binding import Binding
from modelkiln.backends.tinygrad.runtime.forking import Turns
from modelkiln.backends.tinygrad.runtime.ports import details_of_variant
from modelkiln.base.errors import KilnError

Shapes = Mapping[str, tuple[int, ...]]


class Variants:
    """Has the methods of a `Binding`. Variants share each state that has the same shape in them."""

    def __init__(
        self, path: Path, artifact: Mapping[Any, Any], details: Mapping[str, Any], carries_state: bool
    ) -> None:
        self._path, self._turns = path, Turns(artifact)
        self.bindings = {
            name: Binding(path, own, details_of_variant(details, name), carries_state, self._turns)
            for name, own in artifact["variants"].items()
        }
        self._last = first = next(iter(self.bindings.values()))
        self._varying = [n for n in first.inputs if len({each.inputs[n].shape for each in self.bindings.values()}) > 1]
        # By a state's name and shape, the variant that holds its newest value.
        self._holders: dict[tuple[str, tuple[int, ...]], Binding] = {}

    @property
    def inputs(self) -> dict[str, Port]:
        return self._last.inputs

    def call(self, arrays: Mapping[str, Any], threads: int | None) -> dict[str, Any]:
        with self._turns.lock:
            chosen = self._choose(arrays)
            keys = [(name, chosen.inputs[name].shape) for name in chosen.state]
            others = {key[0]: holder for key in keys if (holder := self._holders.get(key, chosen)) is not chosen}
            carried = {name: holder.read_state([name])[name] for name, holder in others.items() if name not in arrays}
            outputs = chosen.call({**carried, **arrays}, threads)
            self._holders.update(dict.fromkeys(keys, chosen))
            self._last = chosen
            return outputs

    def read_state(self) -> dict[str, Array]:
        with self._turns.lock:
            return self._last.read_state()

    def reset(self) -> None:
        with self._turns.lock:
            for binding in self.bindings.values():
                binding.reset()

    def _choose(self, arrays: Mapping[str, Any]) -> Binding:
        """The variant that takes these arrays. If several do, as only their state differs, the last call's is kept."""
        bindings = [self._last, *self.bindings.values()]
        taken = [{name: each.inputs[name].shape for name in self._varying} for each in bindings]
        return bindings[_chosen(arrays, taken, self._path)]


def run_variant(path: Path, variants: Mapping[str, Any], /, **tensors: Any) -> Any:
    """The `run` of a loaded model with variants."""
    listed = list(variants.values())
    taken = [{name: tuple(spec[0]) for name, spec in own["input_specs"].items()} for own in listed]
    return listed[_chosen(tensors, taken, path)]["run"](**tensors)


def _chosen(inputs: Mapping[str, Any], taken: Sequence[Shapes], path: Path) -> int:
    """The place in `taken` of the first shapes that the inputs have."""
    given = {name: _shape_of(inputs[name]) for name in taken[0] if name in inputs}
    for place, shapes in enumerate(taken):
        if given.items() <= shapes.items():
            return place
    known = sorted({tuple(shapes[name] for name in given) for shapes in taken})
    listed = "; ".join(_described(dict(zip(given, each, strict=True))) for each in known)
    raise KilnError(f"no variant takes {_described(given)}", f"Its variants take: {listed}.", path)


def _shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape if hasattr(value, "shape") else np.asarray(value, object).shape)


def _described(shapes: Shapes) -> str:
    return " with ".join(f'"{name}" {shape}' for name, shape in shapes.items())
