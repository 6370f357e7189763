"""Read the recipe in a receipt, so that `why`, `verify` and releases need the artifact alone."""

import contextlib
from pathlib import Path
from typing import Any

from modelkiln.backends.c.recipes.library import LibraryRecipe
from modelkiln.backends.tensorrt.recipes.pins import Pins
from modelkiln.backends.tensorrt.recipes.plan import PlanRecipe
from modelkiln.backends.tensorrt.recipes.preflight import Preflight
from modelkiln.backends.tensorrt.recipes.settings import Settings
from modelkiln.backends.tinygrad.recipes.artifact_check import CheckRecipe
from modelkiln.backends.tinygrad.recipes.capture import CaptureRecipe
from modelkiln.backends.tinygrad.recipes.expected import ExpectedRecipe
from modelkiln.backends.tinygrad.recipes.geometry import Nv12, Warp
from modelkiln.backends.tinygrad.recipes.harden import HardenRecipe
from modelkiln.backends.tinygrad.recipes.model import ModelRecipe
from modelkiln.backends.tinygrad.recipes.script import ScriptRecipe
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.backends.tinygrad.recipes.warp import WarpRecipe
from modelkiln.base.errors import KilnError
from modelkiln.cameras.options import Frame, Preprocess
from modelkiln.core.codec import decode
from modelkiln.core.job import Json
from modelkiln.core.outputs import OtherOutput
from modelkiln.core.recipe import Recipe
from modelkiln.shipping.packages.imported import ImportRecipe

# Receipts name these classes, and lie inside signed packages and bundles. So a class may move, but keeps its name.
_RECIPES = (CaptureRecipe, CheckRecipe, ExpectedRecipe, HardenRecipe, ImportRecipe, ModelRecipe, OtherOutput)
_CAMERAS = (Frame, Preprocess)
STORED_CLASSES = {
    cls.__name__: cls
    for cls in (
        *_RECIPES,
        LibraryRecipe,
        PlanRecipe,
        ScriptRecipe,
        WarpRecipe,
        Nv12,
        Pins,
        Preflight,
        Settings,
        Target,
        Warp,
        *_CAMERAS,
    )
}


def decode_recipe(encoded: Json, artifact: Path) -> Recipe[Any]:
    def class_of(tag: str) -> type:
        return STORED_CLASSES[tag.rpartition(":")[2]]  # older receipts give "module:Class"

    with contextlib.suppress(LookupError, AttributeError, TypeError, ValueError, RecursionError):
        recipe = decode({**encoded, "output": {"$path": artifact.name}}, class_of, artifact.absolute().parent, tuple)
        if isinstance(recipe, Recipe):
            return recipe
    raise KilnError("its receipt holds no recipe that this modelkiln knows", "Build it again.", artifact)
