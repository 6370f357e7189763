"""Scripts' arguments and environment variables. They may be secret, so receipts hold only their hashes.

The values stay in this user's part of the local cache, for the commands that run a script again from its receipt.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.core.receipt import Environment, Hashed, Receipt

if TYPE_CHECKING:
    from modelkiln.core.session import Session

SECTION = "hidden"
# The tag of a read of an environment variable, and the name that stands for all of them together.
VARIABLE, ALL = "variable", "*"
# These choose the worker's tools or describe the shell, and are never handed on.
_NOT_GIVEN = ("HOME", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PWD", "OLDPWD", "SHLVL", "_")
_OF_THE_TERMINAL = re.compile(
    r"(SSH|TERM|TMUX|ITERM|KITTY|KONSOLE|GNOME_TERMINAL|VSCODE|WT|XDG_SESSION|DBUS_SESSION)(_.*)?"
    r"|COLORTERM|COLUMNS|LINES|DISPLAY|WAYLAND_DISPLAY|WINDOWID|XAUTHORITY|GPG_TTY|STY|LS_COLORS"
)


def keep(sha256: str, value: Any, session: "Session") -> None:
    section, data = session.blob_cache.private(SECTION), json.dumps(value).encode()
    if session.blob_cache.get(section, sha256) != data:
        session.blob_cache.put(section, sha256, data)


def recall(sha256: str, session: "Session") -> Any:
    """What `keep` was given on this machine, or None."""
    return json.loads(session.blob_cache.get(session.blob_cache.private(SECTION), sha256) or "null")


def for_scripts(variables: Mapping[str, str]) -> dict[str, str]:
    """Those of the variables that the user's code is given."""
    return {n: value for n, value in variables.items() if n not in _NOT_GIVEN and not n.startswith("MODELKILN_")}


def describes_the_terminal(name: str) -> bool:
    """Whether a variable differs from one terminal or login to the next. Scripts get these, but no key has them."""
    return _OF_THE_TERMINAL.fullmatch(name) is not None


def variable_sha256(name: str, environment: Environment, top: str | None = None) -> str | None:
    """What the key holds for a variable, or None if it is not set. The checkout's own path does not count."""
    value = _value(name, environment)
    if isinstance(value, Hashed) or value is None:
        return None if value is None else value.sha256
    checkout = json.dumps(top or os.getcwd()).strip('"')
    return sha256_bytes(json.dumps(value, sort_keys=True).replace(checkout, "${ROOT}").encode())


def environment_in(reads: Mapping[str, str | None]) -> dict[str, Hashed]:
    """The variables that a build read and found set."""
    named = ((read.partition(" "), seen) for read, seen in reads.items())
    return {name: Hashed(seen) for (tag, _, name), seen in named if tag == VARIABLE and seen}


def with_variables_of(receipt: Receipt, session: "Session") -> "Session":
    """The session for a command that has no build file, and takes a script's variables to be as they were."""
    return replace(session, environment=environment_in(receipt.reads))


def keep_variables(reads: Mapping[str, str | None], session: "Session") -> None:
    for name, hashed in environment_in(reads).items():
        if not isinstance(value := _value(name, session.environment), Hashed):
            if name == ALL:  # what came from the shell is the shell's to keep
                value = {each: text for each, text in value.items() if os.environ.get(each) != text}
            keep(hashed.sha256, value, session)


def variables_for_a_job(session: "Session") -> dict[str, str]:
    """The session's environment, with each value that is known only by its hash looked up."""
    found: dict[str, str] = {}
    for name, value in sorted(session.environment.items()):
        if not isinstance(value, Hashed):
            found[name] = value
        elif name == ALL:
            found |= recall(value.sha256, session) or {}
        elif (kept := recall(value.sha256, session)) is not None:
            found[name] = kept
        elif variable_sha256(name, session.variables) == value.sha256:
            found[name] = session.variables[name]
        else:
            cause = f"its script reads {name}, whose value the receipt holds only as a hash"
            raise KilnError(cause, f"Set {name} as it was at the build, or build it here with the cache on.")
    return found


def _value(name: str, environment: Environment) -> Any:
    return environment.get(name) if name != ALL else environment.get(ALL) or _plain(environment) or None


def _plain(environment: Environment) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if isinstance(value, str) and not describes_the_terminal(name)
    }
