"""The standard streams, as a parent process may have left them."""

import io
import os
import sys


def repair_streams() -> None:
    """Put /dev/null in place of a closed stream, and let any file name be printed."""
    # A closed descriptor would be the number of the next file opened, and children would write into that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, open(os.devnull, "w", errors="backslashreplace"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")
