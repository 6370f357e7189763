"""Load plugins into TensorRT's registry."""

import ctypes
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from modelkiln.backends.tensorrt.runtime.api import Api
from modelkiln.backends.tensorrt.runtime.packages import LEAN
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json


def load_plugins(api: Api, plugins: Sequence[Sequence[str]]) -> list[list[str]]:
    """Load TensorRT's own plugins, then each (kind, place). Return the creators that each registers."""
    if api.package != LEAN:  # it has no plugins of its own
        api.trt.init_libnvinfer_plugins(api.logger, "")
    registry = api.trt.get_plugin_registry()
    registered = []
    for kind, place in plugins:
        before = _creators(registry)
        if kind == "library":
            _open(registry, Path(place))
        else:
            try:
                importlib.import_module(place) if kind == "module" else import_file(Path(place))
            except (Exception, SystemExit) as error:
                cause = f"{type(error).__name__}: {error}"
                raise KilnError(f"plugin {Path(place).name} fails on import: {cause}", "Correct it") from None
        registered.append(sorted(_creators(registry) - before))
    api.errors.clear()
    return registered


def require_creators(api: Api, plugins: Sequence[Json]) -> list[str]:
    """Check that the plugins in a receipt's details registered what they did to build. Return the creators."""
    present = _creators(api.trt.get_plugin_registry())
    for plugin in plugins:
        if missing := set(plugin["creators"]) - present:
            raise KilnError(f"plugin {plugin['name']} does not register {min(missing)} here, as it did to build")
    return [creator for plugin in plugins for creator in plugin["creators"]]


def _creators(registry: Any) -> set[str]:
    return {
        f"{creator.plugin_namespace}::{creator.name} version {creator.plugin_version}".removeprefix("::")
        for creator in registry.all_creators
        if creator is not None
    }


def import_file(path: Path) -> ModuleType:
    """Import a Python file, once. It can import its neighbours."""
    for name in (path.stem, other_name := f"modelkiln_plugin_{path}"):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
    name = other_name if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_loader(name, importlib.machinery.SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    # TensorRT holds no reference to a Python creator, so the module must stay alive.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(path.parent))
    return module


def _open(registry: Any, path: Path) -> None:
    try:
        library = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        cause = str(error).removeprefix(f"{path}: ")
        raise KilnError(f"plugin {path.name} does not load: {cause}", "Rebuild it, or extend the overlay") from None
    # A library registers itself as it loads, or exports its creators for the registry to take.
    if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
        registry.load_library(str(path))  # gives None if they are registered already
