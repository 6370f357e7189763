"""The one exception that users see."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from modelkiln.base.paths import display_path


class KilnError(Exception):
    """An error that the user can act on. It prints as "subject: cause. fix", with no traceback.

    `subject` is the file or option at fault. `KilnError("text")` prints the text as it is.
    """

    def __init__(self, cause: str = "", fix: str = "", subject: object = None) -> None:
        self.cause, self.fix = cause, fix
        self.subject = display_path(subject) if isinstance(subject, Path) else str(subject or "") or None
        super().__init__(f"{self.problem}. {fix}" if fix else self.problem)

    @property
    def problem(self) -> str:
        """The message without the fix."""
        return f"{self.subject}: {self.cause}" if self.subject else self.cause

    def about(self, subject: Path | str | None) -> "KilnError":
        """The same error under another subject. A different subject that it had becomes part of the cause."""
        outer = type(self)(self.cause, self.fix, subject)
        return outer if outer.subject == self.subject else type(self)(self.problem, self.fix, subject)


class CheckFailed(KilnError):
    """The artifact ran, and was wrong. Other errors of a check say only that it could not be made."""


class Crashed(KilnError):
    """A worker died of a fault in native code."""


@contextlib.contextmanager
def about(subject: Path | str) -> Iterator[None]:
    """Put `subject` before each line of an error that the block raises, and end it with a full stop."""
    try:
        yield
    except KilnError as error:
        inner = error.about(subject)
        cause = f".\n{inner.subject}: ".join(line.rstrip(".") for line in inner.cause.splitlines())
        cause, fix = (cause, f"{inner.fix.rstrip('.')}.") if inner.fix else (f"{cause}.", "")
        raise type(error)(cause, fix, subject) from error


_MOST_LINES = 6


_LONGEST_LINE = 300


def error_text(output: str) -> str:
    """What a failed program printed, on one line. Of a long text, the first errors and the end.

    The last line alone seldom gives the cause: clang's is "1 error generated."
    """
    lines = output.splitlines()
    if any(line.startswith("Traceback (most recent") for line in lines):
        lines = [line for line in lines if not line.startswith(("Traceback (most recent", " "))]
    # Lines with no word in them only underline the one above.
    lines = [" ".join(line.split())[:_LONGEST_LINE] for line in lines if re.search(r"[^\s^~|]", line)]
    if len(lines) > _MOST_LINES:
        errors = [line for line in lines[:-2] if re.search(r"error\b|fatal\b", line, re.IGNORECASE)]
        lines = errors[: _MOST_LINES - 2] + lines[-2:] if errors else lines[-_MOST_LINES:]
    return "; ".join(lines).rstrip(".")


def printable(text: str) -> str:
    """Escape unprintable characters, so that a name from a file keeps a message on one line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
