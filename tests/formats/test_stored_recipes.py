"""Recipes as the first release wrote them, with classes named by module path."""

import json
import os
from pathlib import Path

import pytest

from modelkiln import KilnError
from modelkiln.backends.tinygrad.recipes.arguments import with_hashed_arguments
from modelkiln.core.codec import encode
from modelkiln.core.recipe import encode_recipe
from modelkiln.shipping.packages.stored_recipes import STORED_CLASSES, decode_recipe

STORED = json.loads((Path(__file__).parent / "stored" / "recipes-1.json").read_text())
ARTIFACT = Path("/project/models/out")


def holds(new, old):
    """Later releases add fields and shorten tags, and change nothing else."""
    if isinstance(old, dict):
        old = {name: value.rpartition(":")[2] if name == "$type" else value for name, value in old.items()}
        return all(holds(new[name], value) for name, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("kind", STORED)
def test_every_released_recipe_decodes_whole(kind):
    recipe = decode_recipe(STORED[kind], ARTIFACT)
    whole = encode(recipe, lambda cls: cls.__name__, lambda path: os.path.relpath(path, ARTIFACT.parent))
    assert holds(whole, STORED[kind])
    assert decode_recipe(encode_recipe(recipe), ARTIFACT) == recipe.as_stored()


def test_arguments_that_a_released_key_holds_in_the_clear_still_match():
    recipe = decode_recipe(STORED["capture"], ARTIFACT)
    then = {f"option argument {name}": json.dumps([value], sort_keys=True) for name, value in recipe.keywords.items()}
    assert then and with_hashed_arguments(then).items() <= recipe.as_stored().portable_facts().items()


def test_a_receipt_can_name_no_other_class():
    assert "Check" not in STORED_CLASSES
    with pytest.raises(KilnError, match="holds no recipe"):
        decode_recipe({"$type": "modelkiln.core.receipt:Check", "name": "x", "status": "passed"}, ARTIFACT)
