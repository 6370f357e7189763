"""Call a function of the user's: the config hook, or the application's loader."""

from typing import Any

from modelkiln.backends.tensorrt.recipes.settings import Hook
from modelkiln.backends.tensorrt.runtime.plugin_loading import import_file
from modelkiln.base.errors import KilnError


def call(option: str, hook: Hook, *arguments: Any) -> Any:
    path, function = hook
    try:
        return getattr(import_file(path), function)(*arguments)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise KilnError(f"the {option} {path.name}:{function} fails with {cause}", "Correct it") from None
