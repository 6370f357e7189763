"""Give a recipe to SCons. SCons orders the work; whether an artifact is stale is the core's decision."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import SCons.Action
import SCons.Node
import SCons.Node.FS
import SCons.Util
from SCons.Script import GetOption

from modelkiln.app.variables import is_imported, memory_budget, obtained_here
from modelkiln.base.chunks import manifest_path
from modelkiln.base.errors import KilnError
from modelkiln.base.files import stamp
from modelkiln.base.paths import display_path
from modelkiln.core import requirements
from modelkiln.core.freshness import assess, has_moved
from modelkiln.core.hidden import for_scripts
from modelkiln.core.pipeline import build, summary
from modelkiln.core.publish import published_files
from modelkiln.core.receipt import read_receipt, receipt_path
from modelkiln.core.recipe import Recipe
from modelkiln.core.session import Session
from modelkiln.core.untouched import is_untouched
from modelkiln.core.workspace import staging_folder
from modelkiln.frontends.scons import environment
from modelkiln.frontends.scons.actions import BuildAction, add_action

LANE_MEMORY = 1 << 30
# In seconds.
STAMPS_LAST = 0.05
MOVED = "only its receipt needs new paths"
_lane_numbers = itertools.count()


@dataclass
class Declared:
    """What `node.attributes.modelkiln` holds for an artifact's node."""

    make_recipe: Callable[[], Recipe[Any]]
    variables: Mapping[str, str]
    # The top of the project.
    root: Path
    # SCons's env["ENV"]. As with any builder, it is read at build time.
    read_environment: Callable[[], Mapping[str, str]]
    # Where `ArtifactPackage` says that a cross build finds it.
    package_variables: Mapping[str, str] = field(default_factory=dict)
    node: Any = None
    _is_current: bool = field(default=False, init=False)

    @functools.cached_property
    def recipe(self) -> Recipe[Any]:
        """The recipe, made again at build time, when SCons knows which sources it generates."""
        return obtained_here(self.make_recipe(), {**self.variables, **self.package_variables}, self.root)

    @property
    def session(self) -> Session:
        session, given = environment.session_for(self.variables), for_scripts(self.read_environment())
        return replace(session, environment=given) if given else session

    def reasons(self) -> tuple[str, ...]:
        """Why the artifact is stale. "Up to date" is remembered, because SCons asks twice."""
        reasons = () if self._is_current else self._assess()
        self._is_current = not reasons and not GetOption("interactive")
        return reasons

    def _assess(self) -> tuple[str, ...]:
        try:
            session = self.session
            if self._is_untouched(session):
                return ()
            state = assess(self.recipe, session)
        except (KilnError, OSError):
            return ("it cannot be checked yet",)  # the action meets the same fault, and reports it
        if state.reasons or state.receipt is None:
            return tuple(state.reasons)
        if any(requirements.unmet(requirements.required_by(self.variables), state.receipt, self.recipe.output)):
            return ("it does not meet its requirements",)
        if staging_folder(self.recipe.output).exists():
            return ("an earlier build was cut short",)
        return (MOVED,) if has_moved(self.recipe, state.receipt, session) else ()

    def _is_untouched(self, session: Session) -> bool:
        # A step that the artifact waits for, such as a patch, may have just changed the compiler tree.
        executor = self.node.get_executor()
        earlier = [*executor.get_all_children(), *executor.get_all_prerequisites()]
        if not GetOption("interactive") and all(map(_waits_for_nothing, earlier)):
            session = replace(session, memo=session.memo.with_stamps(_stamps_of(int(time.monotonic() / STAMPS_LAST))))
        with contextlib.suppress(KilnError):
            return is_untouched(self.recipe, session) and not staging_folder(self.recipe.output).exists()
        return False


def _waits_for_nothing(node: Any) -> bool:
    return not (node.has_builder() or node.side_effect or node.children() or node.prerequisites)


@functools.lru_cache(maxsize=1)
def _stamps_of(period: int) -> Callable[[str], list[int] | None]:
    """Stamps that the artifacts share, so that each does not look at every file of the compiler tree again."""
    return functools.cache(stamp)


class _Manifest(SCons.Node.FS.File):  # type: ignore[misc]
    """A chunk manifest whose signature is the artifact's hash, as its own contents are only a count."""

    __slots__ = ()

    def get_csig(self) -> str:
        try:
            receipt = read_receipt(Path(self.get_abspath().removesuffix(".chunkmanifest")))
        except KilnError:
            return str(super().get_csig())
        self.get_ninfo().csig = SCons.Util.hash_signature(f"{receipt.artifact.sha256} {receipt.chunk_size}")
        return str(self.get_ninfo().csig)


def declare(env: Any, make_recipe: Callable[[], Recipe[Any]], sources: Sequence[Any] = ()) -> Any:
    """Add an artifact to the build. Returns its node, or its chunk manifest's, and those of its other outputs."""
    recipe, variables = make_recipe(), environment.variables_of(env)
    artifact = _node(env, manifest_path(recipe.output) if recipe.chunk_size else recipe.output)
    others = [_node(env, path) for path in recipe.other_outputs]
    if (earlier := getattr(artifact.attributes, "modelkiln", None)) is not None:
        if earlier.make_recipe() != recipe:
            raise KilnError("is declared twice, differently", "Give each its own name.", recipe.output)
        return SCons.Node.NodeList([artifact, *others])
    declared = Declared(
        make_recipe,
        variables,
        Path(env.fs.Top.get_abspath()),
        lambda: environment.process_environment(env),
        node=artifact,
    )
    artifact.attributes.modelkiln = declared
    if recipe.chunk_size:
        artifact.__class__ = _Manifest  # as SCons itself changes a node's kind
    inputs = [node for source in sources for node in environment.source_nodes(env, source)]
    outputs = (recipe.output, *recipe.other_outputs)
    nodes = [artifact, *others, *(_node(env, receipt_path(path)) for path in outputs)]
    for other in others:
        other.attributes.modelkiln = declared

    def announce() -> str | None:
        """The line before the build: MODELKILN_COMSTR, or in a dry run the reasons."""
        if text := env.subst("$MODELKILN_COMSTR", target=nodes, source=inputs):
            return str(text)
        if not GetOption("no_exec") or (reasons := declared.reasons()) in ((), (MOVED,)):
            return None
        return f"{display_path(recipe.output)}: would be built ({summary(reasons)})"

    def obtain() -> None:
        outcome = build(declared.recipe, session := declared.session)
        unverified = any(check.status != "passed" or check.weak for check in outcome.receipt.checks)
        if outcome.reasons and (unverified or not env.get("MODELKILN_COMSTR")):
            session.report(str(outcome))

    targets = add_action(
        env, nodes, inputs, BuildAction(obtain, announce, lambda: bool(declared.reasons()), recipe.output)
    )
    if GetOption("clean"):
        # A file with no receipt is not ours to delete.
        ours = [path for path in outputs if receipt_path(path).exists() or staging_folder(path).exists()]
        env.NoClean([node for node, path in zip(targets, outputs, strict=False) if path not in ours])
        leftovers = [file for path in ours for file in (*published_files(path), staging_folder(path))]
        env.Clean(targets, [env.fs.Entry(str(path)) for path in leftovers if path.exists()])
    if lane := _lane(recipe, variables):
        env.SideEffect(env.fs.File(f"#.modelkiln-lane-{lane}"), artifact)
    return SCons.Node.NodeList(targets[: len(outputs)])


def _node(env: Any, path: Path) -> Any:
    return env.fs.File(str(path))  # env.File would expand a "$" in the path


def _lane(recipe: Recipe[Any], variables: Mapping[str, str]) -> str | None:
    """The queue for a job that needs a GPU or memory. Waiting in it takes none of SCons's -j slots."""
    if recipe.device is not None and not recipe.shares_device and not is_imported(recipe, variables):
        return recipe.device
    lanes = _lanes(variables.get("MODELKILN_MEMORY", ""))
    return f"memory-{next(_lane_numbers) % lanes}" if lanes < GetOption("num_jobs") else None


@functools.cache
def _lanes(memory: str) -> int:
    return max(1, memory_budget({"MODELKILN_MEMORY": memory}) // LANE_MEMORY)
