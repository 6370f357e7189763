"""`modelkiln.load`. It imports tinygrad into the caller's process."""

import contextlib
import functools
import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.backends.tinygrad.constants import nanoseconds
from modelkiln.backends.tinygrad.internals.cuda_calls import sharing_the_primary_context
from modelkiln.backends.tinygrad.internals.private_memory import allocating_privately
from modelkiln.backends.tinygrad.internals.unpickle import loader_errors, tree_in_use, unpickle
from modelkiln.backends.tinygrad.loader import buffer_of, watch
from modelkiln.backends.tinygrad.runtime.forking import TINYGRAD, watch_forks
from modelkiln.backends.tinygrad.runtime.intact import Stamps, read_intact
from modelkiln.backends.tinygrad.runtime.ports import details_of_variant
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.job import Json
from modelkiln.core.receipt import Receipt
from modelkiln.pickles.diagnose import refuse_other_tree
from modelkiln.toolchain.cpu import NEEDED_CPU, lacks_extensions


class Loaded(NamedTuple):
    artifact: dict[Any, Any]
    # The receipt's. Empty for a pickle that has none.
    details: Json
    stamps: Stamps


def load(path: str | os.PathLike[str], /, *, deadline: float | None = None, verify: bool = True) -> dict[Any, Any]:
    """The dict that an artifact holds, for any container, chunked or not. Load only files that you trust.

    With a `deadline`, each call also waits for the device, and the process exits 73 if that takes more seconds.
    A file that lacks its receipt, differs from it or failed a later check is refused, unless `verify` is false.
    """
    artifact, details, _ = load_unguarded(Path(path), deadline, verify)
    if is_callable_by_name(artifact):
        from modelkiln.backends.tinygrad.runtime.guard import Guarded
        from modelkiln.backends.tinygrad.runtime.variants import run_variant

        variants, name = artifact["variants"] if has_variants(artifact) else {}, display_path(Path(path))
        for variant, own in variants.items():
            own["run"] = Guarded(own, details_of_variant(details, variant), name)
        artifact["run"] = (
            functools.partial(run_variant, Path(path), variants) if variants else Guarded(artifact, details, name)
        )
    return artifact


def alias(tensor: Any) -> Any:
    """A second Tensor over the memory of `tensor`, to pass one buffer as both a state and its next value."""
    from modelkiln.backends.tinygrad.internals import buffers

    buffer_of(tensor.realize())
    return buffers.alias(tensor)


def is_callable_by_name(artifact: Any) -> bool:
    """Whether the artifact is a model, a warp or a lone capture."""
    return isinstance(artifact, dict) and callable(artifact.get("run")) and "input_specs" in artifact


def has_variants(artifact: Mapping[Any, Any]) -> bool:
    """Whether the artifact is a model with variants. A script's own pickle may use that key for something else."""
    variants = artifact.get("variants")
    return isinstance(variants, dict) and bool(variants) and all(map(is_callable_by_name, variants.values()))


def load_unguarded(path: Path, deadline: float | None, verify: bool) -> Loaded:
    if deadline is not None:
        nanoseconds(deadline, "deadline")

    def read(receipt: Receipt | None) -> tuple[dict[Any, Any], Json]:
        details = receipt.details if receipt else {}
        if receipt and receipt.backend == "c":
            raise KilnError("is for C programs", "For Python, build the model with `modelkiln model`.", path)
        if (needed := details.get(NEEDED_CPU)) and lacks_extensions(needed):
            fix = "Build it here, or name this machine's CPU in MODELKILN_CPU."
            raise KilnError(f"holds {needed} code, which this CPU cannot run", fix, display_path(path))
        if tree := tree_in_use():
            # Another tree may load the pickle with no error and then misread it.
            refuse_other_tree(path, tree)
            from modelkiln.backends.tinygrad.internals.calls import avoid_unusable_disk_cache

            avoid_unusable_disk_cache()
        is_on_cpu = bool(tree) and details.get("device", "CPU") == "CPU" and details.get("target") != "cpu-hcq"
        is_on_cuda = bool(tree) and details.get("device") == "CUDA"
        manner = (
            allocating_privately if is_on_cpu else sharing_the_primary_context if is_on_cuda else contextlib.nullcontext
        )
        with TINYGRAD, manner():
            return unpickle(path, details.get("device"), is_first_use), details

    with TINYGRAD:
        is_first_use = "tinygrad" not in sys.modules
        _provide_tinygrad()
    (artifact, details), stamps = read_intact(path, read, verify)
    watch_forks()
    if deadline is not None:
        with loader_errors(path):
            watch(artifact, deadline)
    return Loaded(artifact, details, stamps)


def _provide_tinygrad() -> None:
    """Use the tree that the build was told to use, and pip's clang where the system has none."""
    if (tree := os.environ.get("MODELKILN_COMPILER_TREE")) and "tinygrad" not in sys.modules:
        sys.path.insert(0, os.path.abspath(tree))
    compiler = os.environ.get("CC", "clang")
    if "clang" in compiler and shutil.which(compiler):
        return
    if clang := shutil.which("clang"):
        os.environ["CC"] = clang
    elif (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        from modelkiln.toolchain.compilers import ZIG_CLANG

        os.environ.update(CC=ZIG_CLANG, MODELKILN_ZIG=os.path.join(os.path.dirname(zig.origin), "zig"))
