"""Validate and normalize the options that say what a model takes and returns."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes.variants import MOST_VARIANTS, variant_shapes
from modelkiln.base.errors import KilnError
from modelkiln.cameras.camera_info import require_small
from modelkiln.cameras.options import Preprocess, with_camera_files
from modelkiln.onnx.interface import Interface, checked_outputs

Shape = int | tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class InterfaceOptions:
    """The fields that a model's recipe shares with that of its expected outputs."""

    outputs: Sequence[str] = ()
    state: Mapping[str, str] = field(default_factory=dict)
    reshape: bool = False
    random_inputs: bool = False
    preprocess: Mapping[str, Preprocess] = field(default_factory=dict)
    variants: Mapping[str, Sequence[Shape]] = field(default_factory=dict)

    def check_interface(self, shapes: Mapping[str, Shape], constants: Mapping[str, Any]) -> None:
        object.__setattr__(self, "variants", checked_variants(self.variants))
        variant_shapes(shapes, self.variants)
        object.__setattr__(self, "outputs", checked_outputs(self.outputs))
        object.__setattr__(self, "state", checked_state(self.state))
        object.__setattr__(self, "preprocess", with_camera_files(Path, self.preprocess or {}))
        for name in sorted(self.preprocess.keys() & {*self.state, *constants}):
            other = "state" if name in self.state else "a constant"
            raise KilnError(f'input "{name}" is both {other} and a camera\'s frame', "Make it one of the two.")
        for name in ("reshape", "random_inputs"):
            if not isinstance(getattr(self, name), bool):
                raise KilnError(f"{name} is {getattr(self, name)!r:.60}", "Give True or False.")

    def interface(self, shapes: Mapping[str, Shape]) -> Interface:
        return Interface(self.outputs, self.state, shapes if self.reshape else {}, self.random_inputs)

    def each_shapes(self, shapes: Mapping[str, Shape]) -> list[Mapping[str, Shape]]:
        """The shapes of each variant, or with no variants just these."""
        return [*variant_shapes(shapes, self.variants).values()] or [shapes]

    def interface_options(self) -> dict[str, Any]:
        """Those that are set, for the key."""
        options = {name: getattr(self, name) for name in ("outputs", "state", "reshape", "random_inputs")}
        options["preprocess"] = {name: steps.settings() for name, steps in self.preprocess.items()}
        options["variants"] = list(variant_shapes({}, self.variants))
        return {name: value for name, value in options.items() if value}

    def camera_sources(self) -> dict[str, Path]:
        """The calibration files, by role. One that is too large is refused before it is hashed."""
        files = {f"camera_info {name}": Path(s.camera_info) for name, s in self.preprocess.items() if s.camera_info}
        for file in files.values():
            require_small(file)
        return files

    def with_frames(self, survey: Mapping[str, Any]) -> dict[str, Any]:
        """A model's survey, with the frames counted among its inputs."""
        frames = sum(steps.frame.size for steps in self.preprocess.values())
        return {**survey, "input_bytes": survey["input_bytes"] + frames}


def checked_state(state: Any) -> dict[str, str]:
    pairs = dict(_named(state, 'state={"h_in": "h_out"}'))
    for name, output in pairs.items():
        if not isinstance(output, str):
            raise KilnError(f'the state "{name}" is {output!r:.60}', "Give the name of an output.")
        if list(pairs.values()).count(output) > 1:
            raise KilnError(f'state gives the output "{output}" to two inputs', "Give each an output of its own.")
    return pairs


def checked_shapes(shapes: Any) -> dict[str, Shape]:
    """Validate `shapes`, which maps an input's name to a tuple, or a dimension's name to a size."""
    checked: dict[str, Shape] = {}
    for name, shape in _named(shapes, 'shapes={"x": (1, 3, 224, 224)}').items():
        plain = _plain(shape)
        try:
            sizes = [operator.index(size) for size in (plain if isinstance(plain, tuple) else [plain])]
        except TypeError:
            sizes = [-1]
        if any(size < 0 for size in sizes):
            raise KilnError(
                f'the shape of "{name}" is {shape!r}', "Give whole numbers, none negative, such as (1, 128)."
            )
        checked[name] = tuple(sizes) if isinstance(plain, tuple) else sizes[0]
    return checked


def checked_variants(variants: Any) -> dict[str, tuple[Shape, ...]]:
    checked = {}
    for name, given in _named(variants, 'variants={"batch": (1, 2, 4)}').items():
        listed = _plain(list(given) if isinstance(given, range) and len(given) <= MOST_VARIANTS else given)
        values = tuple(checked_shapes({name: each})[name] for each in (listed if isinstance(listed, tuple) else ()))
        if len(set(map(type, values))) != 1:
            fix = f"Give up to {MOST_VARIANTS} sizes, as in (1, 2, 4), or whole shapes, as in [(1, 64), (1, 128)]."
            raise KilnError(f'the variants of "{name}" are {given!r:.60}', fix)
        checked[name] = values
    return checked


def checked_constants(constants: Any) -> dict[str, Any]:
    checked = {name: _plain(value) for name, value in _named(constants, 'constants={"rate": 16000}').items()}
    for name, value in checked.items():
        if not _is_numeric(value):
            raise KilnError(f'the constant "{name}" is {value!r:.60}', "Give a number, or a list of numbers.")
    return checked


def _named(given: Any, example: str) -> Mapping[str, Any]:
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise KilnError(f"{given!r:.60} is not a dict by name", f"Write it as {example}.")
    return given or {}


def _plain(value: Any) -> Any:
    """Lists and numpy arrays as nested tuples."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else isinstance(value, int | float)
