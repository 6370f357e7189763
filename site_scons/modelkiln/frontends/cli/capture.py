"""`modelkiln capture`."""

import argparse
from pathlib import Path
from typing import Any

from modelkiln.app.model import OPTIONS as MODEL_OPTIONS
from modelkiln.app.options import (
    BUDGET,
    CHUNKS,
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
from modelkiln.core.budget import checked_budget
from modelkiln.frontends.cli import common


def _read_files(texts: list[str]) -> dict[str, str]:
    files = dict(text.partition("=")[::2] for text in texts)
    if not all(name.isidentifier() and path for name, path in files.items()):
        raise KilnError("--file lacks a keyword or a path", "Write --file policy=policy.onnx.")
    return files


def _each_file(convert: Convert, files: dict[str, str]) -> dict[str, Any]:
    return {name: convert(path) for name, path in files.items()}


OPTIONS = (
    Option("function", "NAME", "the function that describes the file", "build"),
    Option(
        "files", "KEYWORD=FILE", "a file for it", flag="--file", parser=REPEATED, read=_read_files, files=_each_file
    ),
    Option(
        "arguments", "JSON", "its other keywords", "{}", read=lambda text: parse_object(text.encode(), "--arguments")
    ),
    Option("import_paths", "DIR", "another folder to import from", flag="--import-path", parser=REPEATED),
    *(option for option in MODEL_OPTIONS if option.name == "container"),
    *(EXPECTED_FILES, RETARGETABLE, LOADER, CHUNKS, BUDGET),
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SCRIPT.py")
    parser.add_argument("output", type=common.absolute, metavar="OUT.pkl")
    common.add_options(parser, OPTIONS)
    common.add_environment_argument(parser)
    common.add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    def make(
        source: Path, arguments: Any, import_paths: list[str], chunks: Any, budget: Any, **rest: Any
    ) -> CaptureRecipe:
        rest |= {"chunk_size": chunk_size(chunks), "budget": checked_budget(budget)}
        folders = tuple(map(common.absolute, import_paths))
        return CaptureRecipe(script=source, keywords=arguments, import_paths=folders, **rest)

    return common.build_and_report(args, OPTIONS, make, target=common.target_from)
