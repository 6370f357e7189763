"""The user's checks of the machine: libraries that must load and commands that must succeed."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelkiln.base.errors import KilnError

_SECRET = re.compile(r"^-*[\w-]*(token|secret|password|api[_-]key)=|\bhf_[a-z0-9]{30}", re.IGNORECASE)
# As a leading word, it gives one check folders of libraries in place of the recipe's.
OVERLAY = "library_overlay"


@dataclass(frozen=True)
class Preflight:
    library: bool
    words: Sequence[str]
    environment: Mapping[str, str]

    @classmethod
    def read(cls, given: Any, library: bool) -> "Preflight":
        """Parse a check from words or text, with no shell. Leading NAME=VALUE words set its environment."""
        try:
            words = shlex.split(given) if isinstance(given, str) else [os.fspath(word) for word in given]
        except (TypeError, ValueError) as error:
            raise KilnError(f"a preflight check cannot be read ({error})", "Give text, or a list of words") from None
        if any(_SECRET.search(word) for word in words):
            raise KilnError("a preflight check holds a token, which the receipt would publish", "Take it out")
        environment = {}
        while words and (setting := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.DOTALL)):
            environment[setting[1]] = setting[2]
            del words[0]
        if not words or (library and len(words) > 1):
            wanted = "one library, such as libcudnn.so.9" if library else "a command"
            raise KilnError(f"the preflight check {given!r} is not {wanted}", "Correct it")
        return cls(library, tuple(words), environment)
