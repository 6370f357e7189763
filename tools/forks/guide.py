"""The SConscripts of docs/forks.md, so that the examples there are the ones that run."""

import re
from pathlib import Path

GUIDE = Path(__file__).resolve().parents[2] / "docs/forks.md"
HEADINGS = {"bare": "openpilot, February to April 2026", "fused": "openpilot, May and June 2026"}
_BUILDER = re.compile(r"\w+\.TinygradScript")


def example(heading: str) -> str:
    """The first block of Python under a heading."""
    found = re.search(rf"^#+ {re.escape(heading)}\n.*?```python\n(.*?)```", GUIDE.read_text(), re.DOTALL | re.MULTILINE)
    assert found, f"{GUIDE.name} has no example under {heading}"
    return found[1]


def sconscript(generation: str, verify: bool = True) -> str:
    text = example(HEADINGS[generation])
    return text if verify else "from functools import partial\n" + _BUILDER.sub(r"partial(\g<0>, verify=False)", text)
