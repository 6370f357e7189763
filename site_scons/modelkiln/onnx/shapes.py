"""Gives every input a static shape, from sizes given by input name or by dimension name."""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence

from modelkiln.base.errors import KilnError
from modelkiln.onnx.graph import Port

Shapes = Mapping[str, int | Sequence[int]]
_UNKNOWN = "N"


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def check_names(what: str, given: Iterable[str], inputs: Sequence[Port]) -> None:
    """Refuse an unknown input name, and list the valid ones."""
    valid = [port.name for port in inputs]
    for name in given:
        if name not in valid:
            raise KilnError(f'{what} names "{name}", which is not an input', f"The inputs are: {quoted(valid)}")


def bind_shapes(inputs: Sequence[Port], shapes: Shapes, frozen: Collection[str] = ()) -> dict[str, tuple[int, ...]]:
    """The shape of each input that is not frozen. The caller puts the file's name before an error."""
    ports = {port.name: port for port in inputs}
    dimensions = list(dict.fromkeys(size for port in inputs for size in port.shape or () if isinstance(size, str)))
    by_input: dict[str, tuple[int, ...]] = {}
    sizes: dict[str, int] = {}
    for name, value in shapes.items():
        shape = (value,) if isinstance(value, int) else tuple(value)
        if name in dimensions and len(shape) == 1 and (isinstance(value, int) or name not in ports):
            sizes[name] = shape[0]
        elif name in ports:
            by_input[name] = _checked(ports[name], shape)
        elif name in dimensions:
            raise KilnError(f'dimension "{name}" takes one size, not {shape}')
        else:
            named = f"; the named dimensions are: {quoted(dimensions)}" if dimensions else ""
            raise KilnError(
                f'a size is given for "{name}", which is not an input', f"The inputs are: {quoted(ports)}{named}"
            )
    # Exporters reuse a name for dimensions that may differ, so a name passes on a size only when it has just one.
    seen: dict[str, set[int]] = {}
    for name, shape in by_input.items():
        for dimension, size in zip(ports[name].shape or (), shape, strict=False):
            if isinstance(dimension, str):
                if sizes.get(dimension, size) != size:
                    raise KilnError(f'dimension "{dimension}" is {sizes[dimension]}, but {size} in input "{name}"')
                seen.setdefault(dimension, set()).add(size)
    sizes |= {dimension: min(found) for dimension, found in seen.items() if len(found) == 1}
    live = [port for port in inputs if port.name not in frozen]
    _refuse_unbound([port for port in live if port.name not in by_input], sizes)
    return {port.name: by_input[port.name] if port.name in by_input else _filled(port, sizes) for port in live}


def _checked(port: Port, shape: tuple[int, ...]) -> tuple[int, ...]:
    if port.shape is None:
        return shape
    # Some exporters write 0 for a size that they do not know.
    fixed = zip(port.shape, shape, strict=False)
    if len(port.shape) != len(shape) or any(isinstance(was, int) and was not in (0, now) for was, now in fixed):
        declared = ", ".join("?" if size is None else str(size) for size in port.shape)
        fix = "If that is only the size it was exported with, give reshape=True (--reshape)"
        raise KilnError(
            f'input "{port.name}" is declared as ({declared}), which the shape {shape} does not fit',
            fix if len(port.shape) == len(shape) else f"Give {len(port.shape)} sizes",
        )
    return shape


def _filled(port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else sizes[str(size)] for size in port.shape or ())


def _refuse_unbound(ports: Sequence[Port], sizes: Mapping[str, int]) -> None:
    """Name all that lacks a size in one error. It suggests 1 for a batch, and makes no guess at other sizes."""
    problems, examples = dict[str, str](), dict[str, list[int | str]]()
    for port in ports:
        axes = dict(enumerate(port.shape or ()))
        missing = {axis: size for axis, size in axes.items() if not isinstance(size, int) and size not in sizes}
        guesses = {axis: 1 if axis == 0 and len(axes) > 1 else _UNKNOWN for axis in missing}
        if port.shape is None:
            problems[port.name], examples[port.name] = f'input "{port.name}" declares no shape', [1, _UNKNOWN]
        elif not all(missing.values()):
            problems[port.name] = f'input "{port.name}" has no size for dimension {" and ".join(map(str, missing))}'
            examples[port.name] = [guesses.get(axis) or sizes.get(str(size), size or 0) for axis, size in axes.items()]
        else:
            for axis, name in missing.items():
                if name not in examples:
                    examples[str(name)] = [1 if "batch" in str(name).lower() else guesses[axis]]
                    first = f'input "{port.name}" has no size for dimension'
                    start = f"{problems[port.name]} and" if port.name in problems else first
                    problems[port.name] = f'{start} {axis} ("{name}")'
    if problems:
        raise KilnError("; ".join(problems.values()), _how_to_give(examples))


def _how_to_give(examples: Mapping[str, Sequence[int | str]]) -> str:
    """The option and the flags that set these sizes."""
    texts = {name: [*map(str, example)] for name, example in examples.items()}
    values = {name: each[0] if len(each) == 1 else f"({', '.join(each)})" for name, each in texts.items()}
    keyword = ", ".join(f'"{name}": {value}' for name, value in values.items())
    flags = shlex.join(word for name, each in texts.items() for word in ("--shape", f"{name}={'x'.join(each)}"))
    give = "Give them" if len(examples) > 1 or len(*examples.values()) > 1 else "Give one"
    give += f", with your own size for {_UNKNOWN}" * any(_UNKNOWN in each for each in texts.values())
    return f"{give}: shapes={{{keyword}}} or {flags}"
