"""Give a user's code the build's environment variables, and record which of them it reads."""

import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from modelkiln.core.hidden import ALL, VARIABLE, describes_the_terminal, variable_sha256
from modelkiln.workers.process.activity import FINDS_A_LIBRARY, LOG_VARIABLE, PUBLISHED_VARIABLE
from modelkiln.workers.process.tracer import Tracer


class Variables:
    def __init__(self, tracer: Tracer, given: Mapping[str, str], for_tinygrad: bool) -> None:
        """The worker's own variables win. Unless `for_tinygrad`, the given ones do not reach tinygrad as settings."""
        self._tracer, self._given, self._top = tracer, given, os.getcwd()
        ours, note = {*os.environ, LOG_VARIABLE, PUBLISHED_VARIABLE}, self.note
        os.environ.update({name: value for name, value in given.items() if name not in ours})

        class Watched(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, key: Any) -> Any:
                if isinstance(key, str | bytes) and (name := os.fsdecode(key)) not in ours:
                    if for_tinygrad or not _is_tinygrads_own(sys._getframe(1)):
                        if not describes_the_terminal(name):
                            note(name)
                    elif name in given:
                        raise KeyError(key)
                return super().__getitem__(key)

            def __iter__(self) -> Iterator[Any]:
                if tracer.called_by_user(sys._getframe(1)) not in (None, FINDS_A_LIBRARY):
                    note(ALL)
                hidden = given.keys() - ours if not for_tinygrad and _is_tinygrads_own(sys._getframe(1)) else ()
                return (key for key in super().__iter__() if os.fsdecode(key) not in hidden)

        os.environ.__class__ = os.environb.__class__ = Watched

    def note(self, name: str) -> None:
        self._tracer.reads.setdefault(f"{VARIABLE} {name}", self.digest(name))

    def digest(self, name: str) -> str | None:
        """What the key would hold for a variable."""
        return variable_sha256(name, self._given, self._top)

    def values_read(self) -> list[str]:
        return [value for name, value in self._given.items() if f"{VARIABLE} {name}" in self._tracer.reads]


def _is_tinygrads_own(frame: FrameType | None) -> bool:
    """Whether tinygrad or modelkiln is asking for itself. Scripts also call tinygrad's `getenv`."""
    while frame is not None and (
        frame.f_globals.get("__name__") in ("os", "collections.abc", __name__) or frame.f_code.co_name == "getenv"
    ):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in ("tinygrad", "modelkiln")
