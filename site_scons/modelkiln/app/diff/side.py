"""One side of a comparison: an artifact, what can be known of it without loading it, and how to run it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from modelkiln.app.bench import as_its_tool_built
from modelkiln.app.plan_tools import plan_runner
from modelkiln.app.variables import as_built_with
from modelkiln.backends.tensorrt.recipes.plan import PlanRecipe
from modelkiln.backends.tinygrad.recipes.host import find_host
from modelkiln.backends.tinygrad.recipes.jobs import WarmUp
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.freshness import require_intact
from modelkiln.core.job import Runtime, Task
from modelkiln.core.receipt import Receipt, read_receipt, receipt_path
from modelkiln.core.recipe import Recipe
from modelkiln.core.requirements import ACCURACY, INT8_QUANTIZATION
from modelkiln.core.session import Session
from modelkiln.onnx.preflight import scan
from modelkiln.pickles.built_by import changes_in_tree
from modelkiln.pickles.diagnose import explain_load_failure
from modelkiln.pickles.graph import Table
from modelkiln.pickles.layout import read_graph
from modelkiln.pickles.opcodes import Payload
from modelkiln.pickles.scan import scan_file
from modelkiln.shipping.packages.opaque import is_opaque
from modelkiln.shipping.packages.stored_recipes import decode_recipe
from modelkiln.shipping.release.compatibility import is_capture
from modelkiln.toolchain.compiler_tree import find_tree
from modelkiln.toolchain.gpus import ADRENO
from modelkiln.toolchain.interpreter import find_interpreter


@dataclass(frozen=True)
class Side:
    path: Path
    # How reports name it. The path may be temporary.
    label: str
    receipt: Receipt | None
    # A tree that the user named for it, and others that may be the one that built it.
    tree: Path | None = None
    nearby_trees: Sequence[Path] = ()
    # Beside an ONNX file, a model's variants are compared one at a time.
    variant: str = ""

    @cached_property
    def recipe(self) -> Recipe[Any] | None:
        with contextlib.suppress(KilnError):
            recipe = decode_recipe(self.receipt.recipe, self.path) if self.receipt else None
            return getattr(recipe, "original", recipe)
        return None

    @property
    def target(self) -> Target | None:
        target = getattr(getattr(self.recipe, "first", self.recipe), "target", None)
        return target if isinstance(target, Target) else None

    @property
    def details(self) -> dict[str, Any]:
        return self.receipt.details if self.receipt else {}

    @property
    def is_pickle(self) -> bool:
        return self.receipt.backend == "tinygrad" if self.receipt else not self.is_onnx

    @property
    def is_onnx(self) -> bool:
        return self.receipt is None and self.path.suffix.lower() == ".onnx"

    @property
    def must_load(self) -> bool:
        """False for a script's output in which the build found no capture: it may be no pickle, or need a loader."""
        return not is_opaque(self.receipt) or "counts" in self.details

    @property
    def is_only_data(self) -> bool:
        """Whether it is a side file or a script's output that has nothing of tinygrad's in it."""
        if self.is_onnx or (self.receipt and self.must_load):
            return False
        try:
            return not is_capture(scan_file(self.path))
        except KilnError:  # No pickle. A check under the file's own name says that it may hold a packed capture.
            return not any(self.path.name == check.name for check in self.receipt.checks) if self.receipt else False

    def model_hashes(self, session: Session) -> dict[str, str]:
        """The SHA-256 of an ONNX file under "", and of each file of its weights. For an artifact, its source's."""
        if self.is_onnx:
            files = {"": self.path, **{name: self.path.parent / name for name in scan(self.path).external_files}}
            return {name: session.sha256(path) for name, path in files.items()}
        sources = self.receipt.key.tagged("source") if self.receipt else {}
        roles = ((*role.partition(" ")[::2], sha256) for role, sha256 in sources.items())
        return {name: sha256 for kind, name, sha256 in roles if kind in ("onnx", "external", "data")}

    def metric(self) -> dict[str, str] | None:
        """What its build found of its accuracy. A plan that no GPU has run was measured as a quantized graph."""
        checks = [c for c in self.receipt.checks if c.name in (ACCURACY, INT8_QUANTIZATION)] if self.receipt else []
        checks.sort(key=lambda check: (check.status == "not run", check.name != ACCURACY))
        return {"status": checks[0].status, "note": checks[0].note} if checks else None

    def stored_ports(self) -> dict[str, str]:
        """The inputs and outputs that the receipt lists."""
        ports = {}
        for side in ("input", "output"):
            listed = self.details.get(f"{side}s")
            for port in listed if isinstance(listed, list) else ():
                if isinstance(port, dict):
                    ports[f"{side} {port.get('name')}"] = f"{port.get('dtype')} {port.get('shape')}"
        return ports

    def stored_metadata(self) -> dict[str, str]:
        """The model's properties, from the pickle's opcodes. Of a long one, only the length is known."""
        with contextlib.suppress(KilnError), chunks.open_joined(self.path) as stream:
            found = read_graph(stream, chunks.joined_size(self.path), self.label)[1].root if self.is_pickle else None
            for _ in range(2):
                found = found.get("metadata") if isinstance(found, Table) else None
            pairs = found.items() if isinstance(found, Table) else ()
            return {str(k): f"{v.length} bytes, not read" if isinstance(v, Payload) else str(v) for k, v in pairs}
        return {}


def open_side(path: Path, session: Session, label: str | None = None, **trees: Any) -> Side:
    """Refuses a file that is missing, that differs from its receipt, or that has none and is no pickle or model."""
    chunks.parts(path)
    receipt = read_receipt(path) if receipt_path(path).exists() else None
    side = Side(path, label or display_path(path), receipt, **trees)
    if receipt:
        require_intact(path, receipt, session)
    else:
        (scan if side.is_onnx else scan_file)(path)
    return side


def oracle_runtime(usual: Target, session: Session) -> Runtime:
    python = find_interpreter(usual.python, session)
    return Runtime(python.executable, python.environment, preload=WarmUp("onnxruntime"))


@dataclass(frozen=True)
class Runner:
    runtime: Runtime
    device: str
    # None for a plan.
    tree: Path | None
    # False if the tree differs from the one that built the artifact, and only looks able to load it.
    is_own_tree: bool
    # Turns an `Observe` or a `Call` into its backend's task.
    task_for: Callable[[Any], Task[Any]] = field(default=lambda asked: asked)


def find_runner(side: Side, other: Side, usual: Target, folder: Path, session: Session) -> Runner:
    """How to run a side under its own settings and tree. The error says why this machine cannot.

    For an artifact that is compared with nothing, `other` is `side`.
    """
    if isinstance(side.recipe, PlanRecipe):
        recipe = replace(side.recipe, python=usual.python or side.recipe.python)
        runtime, task_for = plan_runner(recipe, folder, session)
        return Runner(runtime, "CUDA", None, True, task_for)
    if not side.is_pickle:
        raise KilnError(
            f"a {side.receipt and side.receipt.kind} is neither a pickle nor a plan", "Give the model's pickle."
        )
    target = side.target or (as_its_tool_built(usual) if side.receipt is None else other.target or usual)
    target = replace(target, python=usual.python or target.python, cache_dir=None)
    if target.is_stand_in:
        if not Path(ADRENO).exists():
            raise KilnError("it needs an Adreno GPU")
    elif (device := side.details.get("device", target.device)) != target.device:
        raise KilnError(f"it needs a {device} device")
    session = as_built_with(session, side.receipt) if side.receipt else session
    trees = list(dict.fromkeys(_trees(side, other, target, usual, session)))
    tree, is_own = _choose_tree(side, trees, "--compiler-tree" if side is other else "--tree-a or --tree-b")
    host = find_host(replace(target, compiler_tree=tree), session)
    if host.cross_cpu:
        raise KilnError(f"it holds {host.cross_cpu} code")
    return Runner(host.runtime, target.device, tree, is_own)


def _trees(side: Side, other: Side, target: Target, usual: Target, session: Session) -> Iterator[Path]:
    """The trees to choose from. A receipt's path is relative, so in a copied folder it may lead nowhere."""
    interpreter = find_interpreter(target.python, session)
    if side.tree:
        yield find_tree(side.tree, interpreter, session).folder
        return
    theirs = [other.tree, other.target.compiler_tree if other.target else None, *other.nearby_trees]
    # A file that is compared with itself gets the other side's tree last.
    last = [theirs.pop(0)] if side.path == other.path and other.tree else []
    own = getattr(side.recipe, "compiler_tree", target.compiler_tree)  # a hardened file's recipe has no target
    for folder in (*filter(None, [own, *side.nearby_trees, usual.compiler_tree, *theirs]), None, *last):
        with contextlib.suppress(KilnError):
            yield find_tree(Path(folder) if folder else None, interpreter, session).folder


def _choose_tree(side: Side, trees: list[Path], flag: str) -> tuple[Path, bool]:
    for tree in trees:
        if changes_in_tree(side.receipt, tree) == []:
            return tree, True
    fault = "no tinygrad tree was found"
    for tree in trees:
        if (error := explain_load_failure(side.path, tree)) is None:
            return tree, False
        fault = error.cause
    raise KilnError(f"{fault}; name its tree with {flag}")
