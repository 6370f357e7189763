"""The options of a script."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelkiln.app.options import BUDGET, CHUNKS, LOADER, chunk_size, function_option
from modelkiln.backends.tinygrad.recipes.script import ScriptRecipe
from modelkiln.core.budget import checked_budget

OPTIONS = (
    function_option(
        "check",
        "FILE:FUNCTION|FILE.onnx",
        "publish only if this function accepts the outputs' paths, or the first output computes this model",
        needs_function=False,
    ),
    LOADER,
    CHUNKS,
    replace(BUDGET, metavar="size=SIZE", help="a limit on the first output's size"),
)


def script_recipe(*, outputs: Sequence[Path], chunks: bool | int, **fields: Any) -> ScriptRecipe:
    fields["budget"] = checked_budget(fields.get("budget"), ["size"])
    return ScriptRecipe(output=outputs[0], more_outputs=tuple(outputs[1:]), chunk_size=chunk_size(chunks), **fields)
