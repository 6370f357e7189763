"""Python trusts a cached `.pyc` file by its source's size and time alone. This compares the code."""

import importlib.util
import marshal
import re
import warnings
from pathlib import Path


def source_of(bytecode: Path) -> Path:
    """The source of a file in `__pycache__`."""
    return bytecode.parent.with_name(f"{bytecode.name.partition('.')[0]}.py")


def holds_its_source(bytecode: Path) -> bool | None:
    """Whether a file in `__pycache__` is its source, compiled. None if another version of Python wrote it."""
    data = bytecode.read_bytes()
    if data[:4] != importlib.util.MAGIC_NUMBER:
        return None
    level = int(found[1]) if (found := re.search(r"\.opt-([12])\.", bytecode.name)) else 0
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code = compile(source_of(bytecode).read_bytes(), "", "exec", dont_inherit=True, optimize=level)
        return bool(code == marshal.loads(data[16:]))
    except (OSError, SyntaxError, ValueError, EOFError, TypeError):
        return False
