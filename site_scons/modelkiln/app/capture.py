"""The options of a capture script."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.app.options import (
    BUDGET,
    CHUNKS,
    CONTAINER,
    EXPECTED_FILES,
    LOADER,
    REPEATED,
    RETARGETABLE,
    Convert,
    Option,
    chunk_size,
)
from modelkiln.backends.tinygrad.recipes.capture import CaptureRecipe
from modelkiln.base.documents import parse_object
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import absolute


def _read_files(texts: list[str]) -> dict[str, str]:
    files = dict(text.partition("=")[::2] for text in texts)
    if not all(name.isidentifier() and path for name, path in files.items()):
        raise KilnError("--file lacks a keyword or a path", "Write --file policy=policy.onnx.")
    return files


def _each_file(convert: Convert, files: Mapping[str, Any]) -> dict[str, Any]:
    return {name: convert(path) for name, path in files.items()}


def _read_arguments(text: str | None) -> Any:
    return text and parse_object(text.encode(), "--arguments")


OPTIONS = (
    Option("function", "NAME", "the function that describes the file", "build"),
    Option(
        "files", "KEYWORD=FILE", "a file for it", flag="--file", parser=REPEATED, read=_read_files, files=_each_file
    ),
    Option("arguments", "JSON", "its other keywords", read=_read_arguments),
    Option("import_paths", "DIR", "another folder to import from", (), flag="--import-path", parser=REPEATED),
    *(CONTAINER, EXPECTED_FILES, RETARGETABLE, LOADER, CHUNKS, BUDGET),
)


def capture_recipe(
    *, source: Path, files: Any, arguments: Any, import_paths: Sequence[Any], chunks: bool | int, **fields: Any
) -> CaptureRecipe:
    folders = tuple(map(absolute, import_paths))
    fields |= {"chunk_size": chunk_size(chunks), "expected": fields["expected"] or (), "import_paths": folders}
    return CaptureRecipe(script=source, files=files or {}, keywords=dict(arguments or {}), **fields)
