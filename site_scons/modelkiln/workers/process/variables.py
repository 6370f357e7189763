"""Give a user's code the build's environment variables, and record which of them it reads."""

import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from modelkiln.core.hidden import ALL, VARIABLE, variable_sha256
from modelkiln.workers.process.activity import LOG_VARIABLE, PUBLISHED_VARIABLE, STARTS_A_PROGRAM
from modelkiln.workers.process.tracer import Tracer


def install(tracer: Tracer, given: Mapping[str, str], for_tinygrad: bool) -> None:
    """The worker's own variables win. Unless `for_tinygrad`, the given ones do not reach tinygrad as settings."""
    ours, top = {*os.environ, LOG_VARIABLE, PUBLISHED_VARIABLE}, os.getcwd()
    os.environ.update({name: value for name, value in given.items() if name not in ours})

    def note(name: str) -> None:
        tracer.reads.setdefault(f"{VARIABLE} {name}", variable_sha256(name, given, top))

    class Watched(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            if isinstance(name, str) and name not in ours:
                if for_tinygrad or not _is_tinygrads_own(sys._getframe(1)):
                    note(name)
                elif name in given:
                    raise KeyError(name)
            return super().__getitem__(name)  # type: ignore[no-any-return]

        def __iter__(self) -> Iterator[str]:
            if tracer.called_by_user(sys._getframe(1)) is not None:
                note(ALL)
            is_hidden = not for_tinygrad and _is_tinygrads_own(sys._getframe(1))
            return (name for name in super().__iter__() if not is_hidden or name in ours or name not in given)

    def audit(event: str, _: tuple[Any, ...]) -> None:
        if event in (*STARTS_A_PROGRAM, "os.fork") and tracer.called_by_user(sys._getframe(1)) is not None:
            note(ALL)  # another process may read any of them

    os.environ.__class__ = Watched
    sys.addaudithook(audit)


def _is_tinygrads_own(frame: FrameType | None) -> bool:
    """Whether tinygrad or modelkiln is asking for itself. Scripts also call tinygrad's `getenv`."""
    while frame is not None and (
        frame.f_globals.get("__name__") in ("os", "collections.abc", __name__) or frame.f_code.co_name == "getenv"
    ):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in ("tinygrad", "modelkiln")
