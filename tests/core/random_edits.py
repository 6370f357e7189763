"""Edit the toy compiler and its source at random, and compare each incremental build with a clean compile.

python -m tests.core.random_edits --edits 1000 --seed 7
"""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from modelkiln.core.pipeline import build
from tests.core.test_freshness import change
from tests.toy import session_with, toy_recipe

_COMPILE = (
    "import json, sys; sys.path.insert(0, sys.argv[1]); import tinygrad; tinygrad.compile(json.loads(sys.argv[2]))"
)


def clean(recipe, output):
    """What the compiler writes in a new interpreter, with no cache, warm worker or receipt."""
    arguments = {"source": str(recipe.source), "artifact": str(output), "option": recipe.option, "during": ""}
    subprocess.run([sys.executable, "-ISB", "-c", _COMPILE, recipe.tree, json.dumps(arguments)], check=True)
    return output.read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edits", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=7)
    args, counts = parser.parse_args(), collections.Counter()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as folder, session_with(Path(folder, "cache")) as session:
        recipe = toy_recipe(Path(folder))
        try:
            for _ in range(args.edits):
                recipe = change(recipe, rng)
                how = build(recipe, session).how
                counts["STALE" if recipe.output.read_bytes() != clean(recipe, Path(folder, "clean")) else how] += 1
        finally:
            print(f"{counts.total()} edits: {dict(counts)}")
    return int("STALE" in counts)


if __name__ == "__main__":
    sys.exit(main())
