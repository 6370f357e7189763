"""The declaration of an option, from which SCons gets a keyword and the command line a flag."""

import operator
from collections import UserList
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from modelkiln.backends.tinygrad.recipes.common import ABIS, CONTAINERS
from modelkiln.base.chunks import CHUNK_SIZE
from modelkiln.base.errors import KilnError
from modelkiln.core.budget import NAMES
from modelkiln.onnx.accuracy import with_metric_files, with_sample_files

Convert = Callable[[Any], Any]


@dataclass(frozen=True)
class Option:
    name: str
    # How `--help` shows the value. None makes it a switch, whose flag gives the opposite of the default.
    metavar: str | None
    help: str
    default: Any = None
    _: KW_ONLY
    # By default the name with hyphens. "" means that the command adds its own flags.
    flag: str | None = None
    # argparse's settings, such as `type`, `choices` and `action`.
    parser: Mapping[str, Any] = field(default_factory=dict)
    # Turns what argparse collected into the keyword's value.
    read: Convert = lambda value: value
    # Applies a function to each file in the value.
    files: Callable[[Convert, Any], Any] | None = None

    def with_files(self, convert: Convert, value: Any) -> Any:
        return value if self.files is None or value is None else self.files(convert, value)


def file_option(name: str, metavar: str, help: str) -> Option:
    return Option(name, metavar, help, files=operator.call)


def function_option(name: str, metavar: str, help: str, needs_function: bool = True) -> Option:
    """An option written "FILE:FUNCTION", or as a pair. The recipe gets the pair."""

    def with_file(convert: Convert, value: Any) -> tuple[Any, str | None]:
        if isinstance(value, tuple) and len(value) == 2:
            file, function = value
        elif isinstance(value, str) and value.rpartition(":")[2].strip().isidentifier() and ":" in value:
            file, function = (part.strip() for part in value.rsplit(":", 1))
        else:
            file, function = value, None
        if callable(file) or not (isinstance(function, str) or (function is None and not needs_function)):
            raise KilnError(f"{name} is {value!r:.80}", "Give a file and a function in it, as helpers.py:load.")
        return convert(file), function

    return Option(name, metavar, help, files=with_file)


def choice_option(name: str, choices: Sequence[str], help: str) -> Option:
    """An option with a fixed set of values, of which the first is the default."""
    return Option(name, "|".join(choices), help, choices[0], parser={"type": str.lower, "choices": choices})


def _flattened(value: Any) -> list[Any]:
    """One file, or the files in lists such as builders return."""
    is_list = isinstance(value, list | tuple | UserList)
    return [file for item in value for file in _flattened(item)] if is_list else [value]


REPEATED: Mapping[str, Any] = {"action": "append", "default": []}
SAMPLE = Option(
    "sample",
    "INPUTS.npz",
    "real inputs for the check: a file or a folder; repeat for each",
    parser=REPEATED,
    files=with_sample_files,
)
REFERENCE = file_option("reference", "FLOAT.onnx", "the original model, against which accuracy is measured")
METRIC = Option(
    "metric",
    "'top1>=0.98'",
    "top1, cosine, max_error or FILE:FUNCTION, on the samples; repeat for each",
    (),
    parser=REPEATED,
    files=with_metric_files,
)
RTOL = Option("rtol", "X", "the relative tolerance; by default, by the model's precision", parser={"type": float})
ATOL = Option("atol", "X", "the absolute tolerance; likewise", parser={"type": float})
LOADER = function_option("loader", "FILE:FUNCTION", "the project's own loader, with which the check loads the file")
VERIFY = Option("verify", None, "publish unchecked, and say so in the receipt", True, flag="--no-verify")
EXPECTED_FILES = Option(
    "expected",
    "FILE",
    "what `modelkiln expect` recorded for an ONNX file that the script runs; repeat for each",
    (),
    parser=REPEATED,
    files=lambda convert, files: tuple(map(convert, _flattened(files))),
)
CONTAINER = choice_option("container", CONTAINERS, "the layout of the file")
RETARGETABLE = Option("retargetable", None, "store CPU programs as source, for the loader to compile", False)
PICKLE_OPTIONS = (choice_option("abi", ABIS, "what the pickle holds: a dict, or a bare TinyJit"), RETARGETABLE, LOADER)
CHUNKS = Option("chunks", "SIZE", "write the file in chunks", False, flag="")


def _read_budget(texts: list[str]) -> dict[str, str]:
    budget: dict[str, str] = {}
    for text in texts:
        name, sign, limit = text.partition("=")
        if not sign or budget.setdefault(name, limit) != limit:
            raise KilnError(f'--budget is "{text:.80}"', "Give each limit once, as in --budget kernels=120.")
    return budget


BUDGET = Option(
    "budget", "NAME=VALUE", f"a limit on {', '.join(NAMES)}; repeat for each", parser=REPEATED, read=_read_budget
)


def chunk_size(chunks: bool | int | None) -> int | None:
    """The `chunks` option: True for the usual size, or a number of bytes."""
    return CHUNK_SIZE if chunks is True else chunks or None
