"""Keep a capture that is unpickled apart from its original, in trees whose captures are lists of launches.

There a loaded capture's launches get buffers of their own, while its result is a UOp, which tinygrad takes to be the
original's if that is still alive. It then returns the original's last result for ever. A script that loads its own
pickle has dropped the original by then, but one that is watched has not.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from modelkiln.backends.tinygrad.internals import patches

_MAKE = "tinygrad.uop.ops:UOpMetaClass.__call__"


def keep_apart_from_copies(capture: Any) -> None:
    if hasattr(capture, "input_replace"):
        _install()


@contextlib.contextmanager
def loading_apart() -> Iterator[None]:
    """The same while one file is unpickled, which may have been loaded before."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):
            from tinygrad.engine.jit import CapturedJit

            if "input_replace" in CapturedJit.__dataclass_fields__:
                stack.enter_context(patches.temporary(_MAKE, _renumbering()))
        yield


@functools.cache
def _install() -> None:
    patches.install(_MAKE, _renumbering())


def _renumbering() -> Callable[..., Any]:
    from tinygrad.uop.ops import UOpMetaClass

    plain = UOpMetaClass.__call__

    def make(cls: Any, *fields: Any, **keywords: Any) -> Any:
        made = plain(cls, *fields, **keywords)
        # Only a pickle passes a buffer, and it does so last.
        if fields and type(fields[-1]).__name__ == "Buffer" and made.buffer is not fields[-1]:
            op, dtype, (_, *sources), *rest = fields
            return plain(cls, op, dtype, (cls.unique(), *sources), *rest)
        return made

    return make
