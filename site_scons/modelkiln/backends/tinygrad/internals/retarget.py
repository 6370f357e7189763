"""Stores CPU programs as source, as upstream's `--retargetable` does. `loader.py` compiles them again."""

from typing import Any

from modelkiln.backends.tinygrad.loader import captures_in, is_compiled, lower_and_compile, with_programs
from modelkiln.base.errors import KilnError


def drop_cpu_binaries(artifact: object) -> None:
    """Leave each CPU program with its source alone. A GPU's programs keep their binaries."""
    if lower_and_compile() is None:
        raise KilnError(
            "this tinygrad tree has no lower_and_compile, with which a loader compiles a retargetable file",
            "Build without retargetable.",
        )

    def without_binary(program: Any) -> Any:
        return program.replace(src=program.src[:-1]) if _is_for_cpu(program) and is_compiled(program) else None

    for capture in captures_in(artifact).values():
        capture._linear = with_programs(capture._linear, without_binary)


def _is_for_cpu(program: Any) -> bool:
    return getattr(getattr(program.arg, "target", None), "device", None) == "CPU"
