"""Convert recipes and jobs to and from JSON."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from modelkiln.base.paths import from_stored_path


def encode(value: Any, tag_of: Callable[[type], str], path_text: Callable[[Path], str] = os.fspath) -> Any:
    """JSON data for nested dataclasses, paths, mappings and sequences."""

    def visit(item: Any) -> Any:
        if item is None or isinstance(item, str | int | float):
            return item
        if dataclasses.is_dataclass(item):
            fields = {field.name: visit(getattr(item, field.name)) for field in dataclasses.fields(item) if field.init}
            return {"$type": tag_of(type(item)), **fields}
        if isinstance(item, Path):
            return {"$path": path_text(item)}
        if isinstance(item, Mapping):
            return {"$pairs": visit(list(item.items()))}
        return list(map(visit, item)) if isinstance(item, tuple | list) else item

    return visit(value)


def decode(
    data: Any, class_of: Callable[[str], Any], folder: Path, sequence: Callable[[Iterable[Any]], Any] = list
) -> Any:
    """The reverse of `encode`. Relative paths start at `folder`."""

    def visit(item: Any) -> Any:
        if not isinstance(item, dict):
            return sequence(map(visit, item)) if isinstance(item, list) else item
        if "$path" in item:
            return from_stored_path(item["$path"], folder)
        if "$pairs" in item:
            return dict(visit(item["$pairs"]))
        return class_of(item["$type"])(**{name: visit(value) for name, value in item.items() if name != "$type"})

    return visit(data)
