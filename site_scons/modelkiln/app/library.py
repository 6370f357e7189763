"""The options of a C library: those of a model, less the ones about its pickle."""

from pathlib import Path
from typing import Any

from modelkiln.app import model
from modelkiln.app.options import CHUNKS, CONTAINER, PICKLE_OPTIONS
from modelkiln.backends.c.recipes.library import LibraryRecipe, archive_path, cpu_target
from modelkiln.backends.tinygrad.recipes.target import Target

OPTIONS = tuple(option for option in model.OPTIONS if option not in (CHUNKS, CONTAINER, *PICKLE_OPTIONS))


def library_recipe(*, output: Path, target: Target, verify: bool, **fields: Any) -> LibraryRecipe:
    return LibraryRecipe(output=archive_path(output), target=cpu_target(target), checked=verify, **fields)
