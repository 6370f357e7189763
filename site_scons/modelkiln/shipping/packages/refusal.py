"""Every refusal of a package ends with the same fix: record it again on the device."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.shipping.archive import Refused


class NeedsVersion2(Refused):
    """A version 1 package cannot describe the artifact."""


@contextlib.contextmanager
def refusing(package: Path, version: int = 2) -> Iterator[None]:
    try:
        yield
    except Refused as cause:
        command = f"scons && modelkiln package record {shlex.quote(display_path(package))} ARTIFACT..."
        if version == 1 and not isinstance(cause, NeedsVersion2):
            command += " --version 1"
        raise KilnError(str(cause), f"On the device, run: {command}", package) from None
