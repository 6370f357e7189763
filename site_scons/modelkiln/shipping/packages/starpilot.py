"""What a version 1 manifest says of a checkout: a hash for each source, and a command for each artifact."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from modelkiln.backends.tinygrad.recipes.tree_scripts import ScriptableRecipe
from modelkiln.base import chunks
from modelkiln.base.paths import display_path
from modelkiln.core.key import Key
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.onnx.accuracy import ROLES
from modelkiln.shipping.packages.manifest import Manifest
from modelkiln.shipping.packages.match import Edits, Wanted, how_it_differs, require_none, source_sha256
from modelkiln.shipping.packages.refusal import NeedsVersion2

ROOT = "<ROOT>"
# The compiler tree goes by this name wherever it lies.
TREE = "tinygrad_repo/"
# Where StarPilot keeps the tree of its devices, which its own contract prefers.
DEVICE_TREE = "tinygrad_model_runtime/legacy9d/tinygrad_repo"
GEOMETRY_MODULES = (
    "openpilot/common/transformations/camera.py",
    "openpilot/common/transformations/model.py",
    "openpilot/system/camerad/cameras/nv12_info.py",
)
_TREE_FOLDERS = ("tinygrad", "extra", "examples/openpilot")
_TREE_ENDINGS = (".py", ".c", ".cc", ".cpp", ".h", ".hpp", ".cl", ".metal", ".json")
_PINNED = ["taskset", "-c", "0-7"]
# A model's command says the container and no other option. These others change no kernel.
_MODEL_OPTIONS = {
    f"option {name}"
    for name in ("container", "driver", "bounded_wait", "rtol", "atol", "verify", "loader", "retargetable")
}


def checkout_sources(root: Path, tree: Path, models: Iterable[Path], session: Session) -> dict[str, str]:
    files = [*models, *(root / path for path in GEOMETRY_MODULES if (root / path).is_file())]
    hashes = {_relative(path, root): _source_sha256(path, session) for path in files}
    in_tree = {TREE + path: digest for path, digest in tree_sources(tree, session).items()}
    return {path: digest for path, digest in {**hashes, **in_tree}.items() if digest}


def tree_sources(tree: Path, session: Session) -> dict[str, str]:
    def list_files(watch: Watch) -> list[str]:
        names = []
        for top in _TREE_FOLDERS:
            watch(tree / top)
            for folder, inner, files in os.walk(tree / top):
                watch(folder)
                inner[:] = set(inner) - {"__pycache__"}
                names += [os.path.relpath(f"{folder}/{file}", tree) for file in files if file.endswith(_TREE_ENDINGS)]
        return sorted(names)

    hashes = {name: session.memo.sha256(tree / name) for name in session.remember(f"version 1 {tree}", list_files)}
    return {name: digest for name, digest in hashes.items() if digest}


def tree_edits(manifest: Manifest, tree: Path, session: Session) -> Edits:
    then = {path.removeprefix(TREE): digest for path, digest in manifest.sources.items() if path.startswith(TREE)}
    now = tree_sources(tree, session)
    return {path: [then.get(path), now.get(path)] for path in sorted({*then, *now}) if then.get(path) != now.get(path)}


def source_changes(manifest: Manifest, root: Path, models: Iterable[Path], session: Session) -> list[str]:
    """The changed sources outside the compiler tree. As in StarPilot, each counts for every artifact."""
    listed = {root / path: digest for path, digest in manifest.sources.items() if not path.startswith(TREE)}
    changes = []
    for path in sorted({*listed, *models, *(root / path for path in GEOMETRY_MODULES)}):
        if (now := _source_sha256(path, session)) != listed.get(path):
            changes.append(f"{display_path(path)} {how_it_differs(listed.get(path), now)}")
    return changes


def command_for(wanted: Wanted, root: Path) -> list[str]:
    recipe = wanted.recipe
    options = {fact for fact in wanted.facts if fact.startswith("option ")}
    unsaid = sorted(options - _MODEL_OPTIONS) if recipe.kind == "model" else []
    if getattr(recipe, "tuning", None):
        unsaid.append("a tuning file")
    if recipe.abi != "dict":
        unsaid.append("option abi")
    if not isinstance(recipe, ScriptableRecipe) or unsaid:
        what = unsaid[0] if isinstance(recipe, ScriptableRecipe) else f"a {recipe.kind}"
        raise NeedsVersion2(f"no version 1 command can hold {what}, so {recipe.output.name} needs a version 2 package")
    output, *sources = (f"{ROOT}/{_relative(path, root)}" for path in (recipe.output, *scripted_sources(wanted)))
    script, *arguments = recipe.script_command(output, "".join(sources[:1]))
    settings = [f"{name}={value}" for name, value in recipe.target.all_settings.items()]
    pinned = [] if "luma" in arguments else _PINNED  # as StarPilot's own commands have it
    program = ["python3", f"{ROOT}/{TREE}examples/openpilot/{script}"]
    return [*settings, *pinned, *program, *arguments]


def scripted_sources(wanted: Wanted) -> list[Path]:
    """The sources that version 1 lists. A sample and expected outputs only feed our checks."""
    return [path for role, path in wanted.sources.items() if role.partition(" ")[0] not in (*ROLES, "expected")]


def require_match(name: str, manifest: Manifest, wanted: Wanted, root: Path, attested: Edits, session: Session) -> None:
    theirs, ours = (parse_command(tokens) for tokens in (manifest.commands[name], command_for(wanted, root)))
    changes = Key(theirs).changes_to(Key(ours), {fact: fact for fact in (*theirs, *ours)})
    changes += source_changes(manifest, root, scripted_sources(wanted), session)
    require_none(name, changes, tree_edits(manifest, wanted.tree.folder, session), attested, wanted.tree.folder)


def parse_command(tokens: list[str]) -> Mapping[str, str]:
    """A command as named facts, so that a difference has a name. Pinning to cores changes no byte."""
    facts: dict[str, str] = {}
    words = list(tokens)
    while words and re.match(r"\w+=", words[0]):
        name, _, value = words.pop(0).partition("=")
        facts[f"setting {name}"] = value
    if words[:3] == _PINNED:
        del words[:3]
    facts["the program"], words = " ".join(words[:2]), words[2:]
    position = 0
    while words:
        if not (word := words.pop(0)).startswith("--"):
            facts[f"argument {(position := position + 1)}"] = word
        else:
            facts[f"option {word}"] = words.pop(0) if words and not words[0].startswith("--") else "on"
    return facts


def _relative(path: Path, root: Path) -> str:
    if not path.is_relative_to(root):
        raise NeedsVersion2(f"{display_path(path)} lies outside the checkout {root}, so it needs a version 2 package")
    return path.relative_to(root).as_posix()


def _source_sha256(path: Path, session: Session) -> str | None:
    return source_sha256(path, session) if chunks.exists(path) else None
