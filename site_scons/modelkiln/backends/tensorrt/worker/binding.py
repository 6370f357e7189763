"""Matches optimisation profiles to a network's inputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from modelkiln.backends.tensorrt.recipes.profiles import Profile, Range, Sizes
from modelkiln.base.errors import KilnError


@dataclass(frozen=True)
class NetworkInput:
    """An input as TensorRT's parser sees it. A dynamic dimension is -1."""

    name: str
    shape: Sizes
    is_shape: bool = False
    # The ONNX file's dimensions, among which are the names.
    dimensions: tuple[int | str | None, ...] = ()

    @property
    def needs_range(self) -> bool:
        return self.is_shape or -1 in self.shape


def bind(profiles: Sequence[Profile], inputs: Sequence[NetworkInput]) -> list[Profile]:
    """Each profile with a range for exactly the inputs that need one, in the network's order."""
    bound = []
    for number, profile in enumerate(profiles or [{}]):
        where = f" in profile {number}" if len(profiles) > 1 else ""
        ranges = _expanded(profile, inputs)
        lacking = [_no_range(each, where) for each in inputs if each.needs_range and each.name not in ranges]
        if lacking:
            raise KilnError(".\n".join(lacking))
        for each in inputs:
            if each.name in ranges:
                _check_fit(each, ranges[each.name], where)
        bound.append({each.name: ranges[each.name] for each in inputs if each.needs_range})
    return bound if bound[0] else []


def _expanded(profile: Profile, inputs: Sequence[NetworkInput]) -> Profile:
    """Expand `*` patterns in input names. An exact name wins over a pattern, and both over dimension names."""
    names = [each.name for each in inputs]
    dimensions = sorted({size for each in inputs for size in each.dimensions if isinstance(size, str)} - set(names))
    ranges = {name: span for name, span in profile.items() if name in names}
    for pattern in (name for name in profile if name not in (*names, *dimensions)):
        expression = ".*".join(map(re.escape, pattern.split("*")))
        matches = [each.name for each in inputs if each.needs_range and re.fullmatch(expression, each.name)]
        if not matches:
            valid = ", ".join(f'"{name}"' for name in names)
            valid += f". The dimensions are: {', '.join(dimensions)}" if dimensions else ""
            what = "matches no dynamic input" if "*" in pattern else "is not an input"
            raise KilnError(f'a profile names "{pattern}", which {what}', f"The inputs are: {valid}")
        ranges = dict.fromkeys(matches, profile[pattern]) | ranges
    sizes = {name: _dimension(name, span) for name, span in profile.items() if name in dimensions}
    for each in inputs:
        if each.name not in ranges and not each.is_shape and sizes.keys() & set(each.dimensions):
            axes = [
                (size,) * 3 if size != -1 else sizes.get(str(name))
                for size, name in zip(each.shape, each.dimensions, strict=True)
            ]
            if None in axes:
                axis = axes.index(None)
                raise KilnError(
                    f'input "{each.name}" has no range for dimension {axis} ({each.dimensions[axis] or "unnamed"})',
                    "Give that one too, or the whole input's",
                )
            ranges[each.name] = Range(*zip(*filter(None, axes), strict=True))
    return ranges


def _dimension(name: str, span: Range) -> Sizes:
    """A dimension's min, opt and max. Until its name is known, (1, 4, 8) reads as one fixed shape."""
    sizes = span.opt if len(span.opt) == 3 and span.min == span.max else (*span.min, *span.opt, *span.max)
    if len(sizes) != 3 or list(sizes) != sorted(sizes):
        raise KilnError(f'dimension "{name}" has the range {span}', 'Give min <= opt <= max, as (1, 4, 8) or "1:4:8"')
    return sizes


def _no_range(each: NetworkInput, where: str) -> str:
    if each.is_shape:
        problem, template = "is a shape input and has no range of values", (-1,) * _value_count(each)
    else:
        axes = " and ".join(str(axis) for axis, size in enumerate(each.shape) if size == -1)
        problem, template = f"is dynamic in dimension {axes} and has no range", each.shape
    example = Range(*(tuple(free if size == -1 else size for size in template) for free in (1, 4, 8)))
    return (
        f'input "{each.name}" {problem}{where}. Give min, opt and max: '
        f'profiles=[{{"{each.name}": {tuple(example)}}}] or --profile {each.name}={example}'
    )


def _value_count(each: NetworkInput) -> int:
    return each.shape[0] if each.shape else 1


def _check_fit(each: NetworkInput, span: Range, where: str) -> None:
    if each.is_shape:
        if len(span.opt) != _value_count(each):
            raise KilnError(
                f'input "{each.name}" is a shape input, so its range{where} gives values',
                f"Give {_value_count(each)} at each of min, opt and max, not {len(span.opt)}",
            )
    elif len(span.opt) != len(each.shape) or not all(
        low >= 0 and (size == -1 or low == size == high)
        for size, low, high in zip(each.shape, span.min, span.max, strict=True)
    ):
        declared = ", ".join("?" if size == -1 else str(size) for size in each.shape)
        raise KilnError(
            f'input "{each.name}" is declared as ({declared}), which the range {span}{where} does not fit',
            "Repeat each fixed size, and give each ? a size of 0 or more",
        )
