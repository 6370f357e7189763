"""Whether a packaged artifact is the one that a recipe would make from this checkout.

The match covers what the user chose and what the compiler is. It leaves out all that belongs to a machine:
toolchain, interpreter, libraries, hardware, paths and modelkiln's own version.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from modelkiln.backends.tinygrad.recipes.arguments import ARGUMENT_ORDER, with_hashed_arguments
from modelkiln.backends.tinygrad.recipes.common import TinygradRecipe
from modelkiln.backends.tinygrad.recipes.model import ModelRecipe
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base.paths import display_path, from_stored_path, is_inside
from modelkiln.core import probes
from modelkiln.core.code_digest import code_digest
from modelkiln.core.hidden import VARIABLE, variable_sha256
from modelkiln.core.key import ABSENT, UNREAD, Key
from modelkiln.core.memo import Watch
from modelkiln.core.receipt import Receipt
from modelkiln.core.session import Session
from modelkiln.onnx.accuracy import check_sources
from modelkiln.shipping.archive import Refused
from modelkiln.shipping.packages import settings
from modelkiln.toolchain.compiler_tree import TAG, CompilerTree, find_tree
from modelkiln.toolchain.interpreter import find_interpreter

PORTABLE_TAGS = ("recipe", "target", "option", "source")
BOUNDED_WAIT = "option bounded_wait"
_INSTALLED = re.compile(r"(^|/)(site-packages|dist-packages)(/|$)|^(\.\.|~)/(.*/)?lib(64)?/python3\.\d+t?/")
# Variables in which any two machines may differ. "*" is the whole environment, which a script's child could read.
_OF_THE_MACHINE = re.compile(
    r"\*|(XDG|LC|LD|OCL|CUDA|CONDA)_.*|PYTHON.*|(LLVM|OPENCL)_PATH|CC|CXX|USER|LOGNAME|HOSTNAME|LANG|TZ|VIRTUAL_ENV"
)
_NATIVE = re.compile(r"\.(so(\.\d+)*|dylib)$")
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\r?\noid sha256:([0-9a-f]{64})\r?\nsize \d+\s*")

# Path in the compiler tree -> [its digest in the package, its digest now]; None for no such file.
Edits = dict[str, list[str | None]]


@dataclass(frozen=True)
class Wanted:
    """The facts, sources and tree of a recipe, as far as a laptop can know them."""

    recipe: TinygradRecipe
    facts: Mapping[str, str]
    sources: Mapping[str, Path]
    tree: CompilerTree

    @property
    def roots(self) -> dict[str, Path]:
        return {**self.recipe.import_roots(), TAG: self.tree.folder}

    def locate(self, tag: str, path: str) -> Path:
        return from_stored_path(path, self.roots[tag])

    def is_the_devices(self, tag: str, path: str) -> bool:
        """Whether a file that a script read is its machine's library or git's own, and no part of the checkout."""
        if _INSTALLED.search(path) or ".git" in path.split("/"):
            return True
        if not path.startswith(("../", "~/")) or not _NATIVE.search(path):
            return False
        return not any(map(self.locate(tag, path).is_relative_to, self.roots.values()))


def wanted_by(recipe: TinygradRecipe, session: Session) -> Wanted:
    if isinstance(recipe, ModelRecipe) and _pointed_to(recipe.source):
        named = {"onnx": recipe.source, "expected": recipe.expected, "tuning": recipe.tuning}
        named |= recipe.camera_sources()
        sources: Mapping[str, Path] = {role: path for role, path in named.items() if path} | check_sources(
            recipe.sample, recipe.reference, recipe.metric, session
        )
    else:
        sources = recipe.sources(session)
    tree = tree_of(recipe.target, session)
    facts = {"recipe kind": recipe.kind, "target name": recipe.target.name, **recipe.portable_facts()}
    return Wanted(recipe, facts | settings.wanted(recipe.target, tree, session), sources, tree)


def source_sha256(path: Path, session: Session) -> str:
    """A source's hash, from its Git LFS pointer if the file was not pulled."""
    return _pointed_to(path) or session.sha256(path)


def _pointed_to(path: Path) -> str | None:
    pointer = path.is_file() and path.stat().st_size < 200 and _LFS_POINTER.fullmatch(path.read_bytes())
    return pointer[1].decode() if pointer else None


def tree_of(target: Target, session: Session) -> CompilerTree:
    if target.compiler_tree:  # the target's interpreter may exist only on the device
        return find_tree(Path(target.compiler_tree), cast(Any, None), session)
    return find_tree(None, find_interpreter(target.python, session), session)


def require_match(name: str, receipt: Receipt, wanted: Wanted, attested: Edits, session: Session) -> None:
    theirs = {fact: value for fact, value in receipt.key.facts.items() if fact.partition(" ")[0] in PORTABLE_TAGS}
    theirs = with_hashed_arguments(theirs) | settings.packaged(receipt, wanted.recipe.target)
    sources = {**_weights_behind_pointer(wanted, receipt), **wanted.sources}
    ours = {**wanted.facts, **{f"source {role}": source_sha256(path, session) for role, path in sources.items()}}
    if (order := f"option {ARGUMENT_ORDER}") in ours:
        theirs.setdefault(order, ours[order])  # the first release did not record it
    if BOUNDED_WAIT in ours:
        theirs[BOUNDED_WAIT] = ours[BOUNDED_WAIT]  # ignore this option here: the import adds the wait afterwards
    if (built_for := theirs.get("target name")) != ours["target name"]:
        raise Refused(
            f"{name} was built for the {built_for} target, and this build is for {ours['target name']} "
            f"(MODELKILN_TARGET={built_for} would take it)"
        )
    labels = {f"source {role}": display_path(path) for role, path in sources.items()}
    labels |= {fact: fact for fact in (*theirs, *ours) if fact.startswith(("option ", "setting "))}
    for tag, root in wanted.recipe.import_roots().items():
        for path, value in receipt.key.tagged(tag).items():
            if not wanted.is_the_devices(tag, path):
                theirs[fact := f"{tag} {path}"], labels[fact] = value, display_path(wanted.locate(tag, path))
                ours[fact] = digest_of(wanted.locate(tag, path), session) or ABSENT
        # What lies outside the script's folders, or behind a link, is the device's own affair.
        for probe in (probes.EXISTS, probes.GLOB):
            for path, value in receipt.key.tagged(f"{probe} {tag}").items():
                if not path.startswith(("..", "~/")) and not wanted.is_the_devices(tag, path):
                    theirs[fact := f"{probe} {tag} {path}"], labels[fact] = value, display_path(root / path)
                    ours[fact] = probes.observe(probe, str(root), path) or ABSENT
    for variable, value in receipt.key.tagged(VARIABLE).items():
        if not _OF_THE_MACHINE.fullmatch(variable):
            fact = f"{VARIABLE} {variable}"
            theirs[fact], labels[fact] = value, fact
            ours[fact] = variable_sha256(variable, session.environment) or ABSENT
    changes = Key(theirs).changes_to(Key(ours), labels)
    require_none(name, changes, tree_edits(receipt, wanted.tree, session), attested, wanted.tree.folder)


def _weights_behind_pointer(wanted: Wanted, receipt: Receipt) -> dict[str, Path]:
    """The external weights of a model that is only a pointer, taken from its receipt."""
    model = wanted.sources.get("onnx")
    if model is None or not _pointed_to(model):
        return {}
    roles = [role for role in receipt.key.tagged("source") if role.startswith("external ")]
    for role in roles:
        require_inside(role.removeprefix("external "))
    return {role: model.parent / role.removeprefix("external ") for role in roles}


def tree_edits(receipt: Receipt, tree: CompilerTree, session: Session) -> Edits:
    """The files of the tree that differ from the receipt's. Unread files count by name alone."""
    theirs = receipt.key.tagged(TAG)
    edits: Edits = {}
    for path in sorted({*theirs, *tree.names}):
        require_inside(path)
        then = None if theirs.get(path, ABSENT) == ABSENT else theirs[path]
        if then == UNREAD and path in tree.names:
            continue
        if (
            then is not None
            and then != UNREAD
            and session.memo.sha256(tree.folder / path) == receipt.reads.get(f"{TAG} {path}", "")
        ):
            continue  # spares parsing the file
        if (now := digest_of(tree.folder / path, session)) != then:
            edits[path] = [then, now]
    return edits


def require_none(name: str, changes: list[str], edits: Edits, attested: Edits, tree: Path) -> None:
    """Refuse, unless nothing differs but edits for which the package has evidence."""
    unproven = {path: pair for path, pair in edits.items() if path not in attested or attested[path][1] != pair[1]}
    advice = ""
    if unproven and not changes and all(map(is_runtime, unproven)):
        advice = " (for an edit to the runtime alone, `modelkiln package attest` on the device also does)"
    for path, (then, now) in unproven.items():
        changes = [*changes, f"{display_path(tree / path)} {how_it_differs(then, now)}"]
    if changes:
        more = f" and {len(changes) - 3} more" if len(changes) > 3 else ""
        raise Refused(f"{name} is out of date: {', '.join(changes[:3])}{more}{advice}")


def how_it_differs(then: str | None, now: str | None) -> str:
    return "added" if then is None else "removed" if now is None else "changed"


def digest_of(path: Path, session: Session) -> str | None:
    """A file's digest as keys have it: Python source counts by its code, not its comments."""

    def compute(watch: Watch) -> str | None:
        watch(path)
        return code_digest(path.read_bytes(), session.blob_cache) if path.is_file() else None

    return session.remember(f"code {path}", compute) if path.suffix == ".py" else session.memo.sha256(path)


def is_runtime(path: str) -> bool:
    """Whether a file is runtime code. Equal outputs prove nothing about an edit to a code generator."""
    return path.startswith("tinygrad/runtime/") and not path.rpartition("/")[2].startswith("compiler_")


def require_inside(path: str) -> None:
    """Refuse a path in a manifest that leaves the checkout."""
    if not is_inside(path) or "\\" in path:
        raise Refused(f"path {path!r:.200} in manifest.json escapes its folder")
