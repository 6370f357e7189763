"""Turn MODELKILN_ variables into a session and a target."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.constants import DEFAULT_SECONDS
from modelkiln.backends.tinygrad.recipes.target import Target, platform_target
from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import without_home
from modelkiln.base.quantities import OFF, is_on, parse_seconds, parse_size
from modelkiln.core.hidden import with_variables_of
from modelkiln.core.memo import Memo
from modelkiln.core.receipt import Receipt
from modelkiln.core.recipe import Recipe
from modelkiln.core.session import Session, Store
from modelkiln.store.local import LocalStore
from modelkiln.toolchain.gpus import CUDA_VARIABLES
from modelkiln.toolchain.interpreter import SEARCH_VARIABLES
from modelkiln.toolchain.opencl import OPENCL_VARIABLES
from modelkiln.workers.limits import Limits, available_memory, usable_cores
from modelkiln.workers.pool import WorkerPool

DEFAULT_CACHE_SIZE = "10G"
# The comma device's home folder is a 100 MB tmpfs, lost at each boot. /data lasts, and also holds the drives' logs.
DEVICE_CACHE, DEVICE_CACHE_SIZE = "/data/modelkiln-cache", "2G"
DEFAULT_TIMEOUT = "3600"
CROSS_BUILD = "COMMA_LAPTOP_CROSS_BUILD"
DEFAULT_PACKAGE = ".cache/qcom-artifact-package"
_FINDING = (
    *SEARCH_VARIABLES,
    *CUDA_VARIABLES,
    *OPENCL_VARIABLES,
    *("MODELKILN_CC", "CC", "MODELKILN_LLVM", "LLVM_PATH", "NVRTC_PATH"),
)


def local_store(variables: Mapping[str, str], writable: bool = True) -> LocalStore | None:
    named = variables.get("MODELKILN_CACHE", "").strip()
    if named.lower() in OFF:
        return None
    is_device = os.path.exists("/AGNOS")
    folder = os.path.expanduser(named) if named else _default_cache(variables, is_device)
    if folder.startswith("~"):
        return None
    size = variables.get("MODELKILN_CACHE_SIZE") or (DEVICE_CACHE_SIZE if is_device else DEFAULT_CACHE_SIZE)
    return LocalStore(Path(folder).absolute(), parse_size(size, "MODELKILN_CACHE_SIZE"), writable)


def _default_cache(variables: Mapping[str, str], is_device: bool) -> str:
    if caches := variables.get("XDG_CACHE_HOME"):
        return os.path.join(caches, "modelkiln")
    if is_device:
        return DEVICE_CACHE
    home = variables.get("HOME") or os.path.expanduser("~")  # with no HOME, the account's
    return os.path.join(home, "Library/Caches" if sys.platform == "darwin" else ".cache", "modelkiln")


def spawns_workers(variables: Mapping[str, str]) -> bool:
    """Whether each job is a new interpreter, and not a fork of a warm server."""
    choices = ("spawn",) if sys.platform == "darwin" else ("fork", "spawn")
    mode = variables.get("MODELKILN_WORKERS", "").strip().lower() or choices[0]
    if mode not in choices:
        raise KilnError(f'MODELKILN_WORKERS: "{mode}" is no way to start workers here', f"Give {' or '.join(choices)}.")
    return mode == "spawn"


def memory_budget(variables: Mapping[str, str]) -> int:
    named = variables.get("MODELKILN_MEMORY")
    return parse_size(named, "MODELKILN_MEMORY") if named else available_memory() * 9 // 10


def open_session(
    variables: Mapping[str, str], jobs: int | None = None, read_only: bool = False, shared: dict[Any, Any] | None = None
) -> Session:
    """Open a session that uses at most `jobs` cores. A `read_only` one, for dry runs, writes nothing.

    Sessions that get the same `shared` hash each file once between them, and keep to one memory budget.
    """
    shared = {} if shared is None else shared
    local = local_store(variables, writable=not read_only)
    blob_cache = BlobCache(local.root if local else None, writable=not read_only)
    stores: list[Store] = [local] if local else []
    timeout = parse_seconds(variables.get("MODELKILN_TIMEOUT") or DEFAULT_TIMEOUT, "MODELKILN_TIMEOUT")
    limits = Limits(min(jobs or usable_cores(), usable_cores()), memory_budget(variables), timeout)
    limits = shared.setdefault(("limits", variables.get("MODELKILN_MEMORY")), limits)
    if blob_cache not in shared:
        shared[blob_cache] = Memo(blob_cache, os.getcwd())
    if is_on(variables, "MODELKILN_REMOTE_CACHE"):
        from modelkiln.store.remote import RemoteStore

        stores.append(RemoteStore(variables["MODELKILN_REMOTE_CACHE"].strip(), variables, warn))

    workers = WorkerPool(limits, blob_cache, timeout, is_on(variables, "MODELKILN_DEBUG"), spawns_workers(variables))
    claim = local.claim if local else lambda *_: contextlib.nullcontext()
    verbose = is_on(variables, "MODELKILN_VERBOSE")
    return Session(variables, workers, blob_cache, shared[blob_cache], stores, claim, timeout, verbose=verbose)


def chosen_tools(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that find tools, where build files gave them other values than the shell has."""
    chosen = {name: variables[name] for name in _FINDING if variables.get(name) not in (None, os.environ.get(name))}
    if "PATH" in chosen:
        chosen["PATH"] = chosen["PATH"].removesuffix(os.pathsep + os.environ.get("PATH", ""))
    return {name: without_home(value) for name, value in chosen.items()}


def as_built_with(session: Session, receipt: Receipt) -> Session:
    """The session with the tools that an artifact's build chose, and the variables that its script read."""
    chosen = {name: receipt.variables[name].split(os.pathsep) for name in _FINDING if name in receipt.variables}
    tools = {name: os.pathsep.join(map(os.path.expanduser, parts)) for name, parts in chosen.items()}
    tools["PATH"] = os.pathsep.join(filter(None, (tools.get("PATH"), session.variables.get("PATH"))))
    return dataclasses.replace(with_variables_of(receipt, session), variables={**session.variables, **tools})


def stored_recipe(receipt: Receipt, artifact: Path, tree: Path | None, python: Path | str | None) -> Recipe[Any]:
    """A receipt's recipe. A tree or an interpreter that is given takes the place of the build's."""
    from modelkiln.shipping.packages.stored_recipes import decode_recipe

    changes: dict[str, Any] = {name: tool for name, tool in (("compiler_tree", tree), ("python", python)) if tool}
    recipe = decode_recipe(receipt.recipe, artifact)
    if isinstance(target := getattr(recipe, "target", None), Target):
        changes = {"target": dataclasses.replace(target, **changes)}
    return dataclasses.replace(recipe, **{name: value for name, value in changes.items() if hasattr(recipe, name)})


def warn(message: str) -> None:
    sys.stderr.write(f"modelkiln: warning: {message}\n")


def choose_target(lookup: Callable[[str], Any], to_path: Callable[[Any], Path]) -> Target:
    """The target that MODELKILN_TARGET names, with its empty fields filled from the other variables."""
    chosen = lookup("MODELKILN_TARGET") or platform_target()
    target = chosen if isinstance(chosen, Target) else Target(chosen)
    tree = target.compiler_tree or lookup("MODELKILN_COMPILER_TREE")
    python = target.python or lookup("MODELKILN_PYTHON")
    driver = target.driver or lookup("MODELKILN_DRIVER")
    return dataclasses.replace(
        target,
        settings={**_parse_flags(lookup("MODELKILN_FLAGS")), **target.settings},
        compiler_tree=to_path(tree) if tree else None,
        python=choose_python(python, to_path),
        cache_dir=to_path(target.cache_dir) if target.cache_dir else None,
        cpu=target.cpu or lookup("MODELKILN_CPU") or None,
        driver=str(driver).strip().lower() if driver else None,
        bounded_wait=target.bounded_wait or _parse_wait(lookup("MODELKILN_BOUNDED_WAIT")),
    )


def _parse_wait(given: Any) -> float | None:
    word = str(given).strip().lower()
    if not given or word in OFF:
        return None
    return DEFAULT_SECONDS if word in ("true", "on", "yes") else parse_seconds(word, "MODELKILN_BOUNDED_WAIT")


def obtained_here(recipe: Recipe[Any], variables: Mapping[str, str], root: Path) -> Recipe[Any]:
    """The recipe to run on this machine. In a cross build, one for the comma device becomes an import."""
    if not is_imported(recipe, variables):
        return recipe
    from modelkiln.shipping.packages.imported import import_of

    package = file_named(variables, "MODELKILN_PACKAGE", root) or root / DEFAULT_PACKAGE
    return import_of(recipe, root, package, file_named(variables, "MODELKILN_TRUSTED_KEYS", root))


def with_package(
    recipe: Recipe[Any], variables: Mapping[str, str], package: str | None, trusted_keys: str | None
) -> dict[str, str]:
    """The variables that make `recipe` an import from `package`, if one is given."""
    changes = {CROSS_BUILD: package and "1", "MODELKILN_PACKAGE": package, "MODELKILN_TRUSTED_KEYS": trusted_keys}
    changed = {**variables, **{name: value for name, value in changes.items() if value}}
    if package and not is_imported(recipe, changed):
        raise KilnError("a package holds QCOM artifacts", "Give --target qcom, or leave out --package.", package)
    return changed


def is_imported(recipe: Recipe[Any], variables: Mapping[str, str]) -> bool:
    target = getattr(recipe, "target", None)
    return is_on(variables, CROSS_BUILD) and isinstance(target, Target) and target.is_for_comma


def file_named(variables: Mapping[str, str], name: str, root: Path) -> Path | None:
    named = variables.get(name, "").strip()
    return (
        Path(os.path.abspath(root / os.path.expanduser(named.removeprefix("#/").removeprefix("#")))) if named else None
    )


def choose_python(python: Any, to_path: Callable[[Any], Path]) -> Path | str | None:
    """The interpreter as a path, or as a bare name that is looked up on PATH when the build runs."""
    if not python:
        return None
    return python if isinstance(python, str) and os.sep not in python else to_path(python)


def _parse_flags(flags: Any) -> dict[str, Any]:
    if isinstance(flags, Mapping):
        return dict(flags)
    words = flags.split() if isinstance(flags, str) else [str(word) for word in flags or ()]
    for word in words:
        if "=" not in word:
            raise KilnError(f'MODELKILN_FLAGS: "{word}" is no setting', 'Give them as "FLOAT16=1 JIT=2".')
    return {name: value for name, _, value in (word.partition("=") for word in words)}
