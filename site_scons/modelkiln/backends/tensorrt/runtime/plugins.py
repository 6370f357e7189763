"""Plugins: Python files and installed modules that register creators when imported, and shared libraries."""

import importlib.util
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes

# A file, or the name of a module that is installed for the recipe's interpreter.
Plugin = Path | str


CODE_FILE = re.compile(r"\.(py|so(\.\d+)*)$", re.IGNORECASE)


def is_module_name(given: object) -> bool:
    return isinstance(given, str) and not CODE_FILE.search(given) and all(map(str.isidentifier, given.split(".")))


def plugin_name(plugin: Plugin) -> str:
    return plugin if isinstance(plugin, str) else plugin.name


def plugin_kind(plugin: Plugin) -> str:
    if isinstance(plugin, str):
        return "module"
    if not CODE_FILE.search(plugin.name):
        raise no_such_plugin(plugin.name)
    return "python" if plugin.suffix.lower() == ".py" else "library"


def plugin_folders(plugins: Iterable[Plugin]) -> list[Path]:
    """The folders of the Python files. A receipt tags what was read there "plugins", "plugins1" and so on."""
    return list(dict.fromkeys(Path(plugin).parent for plugin in plugins if plugin_kind(plugin) == "python"))


def module_places(name: str) -> list[str]:
    """Find a module's top-level package without importing it."""
    spec = importlib.util.find_spec(name.partition(".")[0])
    if spec is None or not (spec.submodule_search_locations or spec.has_location):
        raise no_such_plugin(name)
    return list(spec.submodule_search_locations or [str(spec.origin)])


def code_sha256(places: Iterable[str], sha256: Callable[[Path], str | None]) -> str:
    """Hash all the code in a package, since an edit changes no version number."""
    contents = [
        (str(file.relative_to(place.parent)), sha256(file))
        for place in map(Path, places)
        for file in (sorted(place.rglob("*")) if place.is_dir() else [place])
        if CODE_FILE.search(file.name)
    ]
    return sha256_bytes(ascii(contents).encode())


def no_such_plugin(name: str) -> KilnError:
    return KilnError(
        f"plugin {name} is no Python file (.py), shared library (.so) or installed module", "Give one of those"
    )
