"""Every change that modelkiln makes to tinygrad's own code at run time."""

import contextlib
import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# What may be replaced, as "module:attribute", and why.
PATCHES = {
    "tinygrad.codegen:apply_opts": "stop before optimization, to get a kernel's starting point for a search",
    "tinygrad.engine.realize:HCQ_RUNTIME_DEV": "turn HCQ2 on after the import, to load a cpu-hcq artifact",
    "tinygrad.engine.realize:hcq_compile": "turn HCQ2 on after the import",
    "tinygrad.engine.realize:hcq_link": "turn HCQ2 on after the import",
    "tinygrad.engine.realize:lower_and_compile": "take kernels from our cache",
    "tinygrad.renderer.cstyle:CUDARenderer.render": "make NVRTC's output repeatable",
    "tinygrad.runtime.ops_qcom:QCOMDevice": "run qcom-ir3 kernels on the host",
    "tinygrad.runtime.support.compiler_mesa:IR3Compiler.compile": "clear the pointers in Mesa's output",
    "tinygrad.tensor:Tensor._buffer": "refuse to freeze an input that Python reads during a trace",
    "tinygrad.uop.ops:UOp.contiguous_view": "keep views of inputs out of a GPU's graph, which never moves them",
    "tinygrad.uop.ops:UOp.to_elf": "keep the UOps that the host runs for qcom-ir3",
    "tinygrad.uop.ops:UOp.unique_num": "make the names in a kernel independent of earlier kernels",
}
# The folders whose code has replaced something. The kernel cache depends on them.
patching_folders: set[Path] = set()


def install(target: str, replacement: Any) -> Any:
    """Replace `target`, which must be listed in `PATCHES`, and return what was there."""
    assert target in PATCHES, f"{target} is not a listed patch"
    *owners, name = target.replace(":", ".").split(".")
    owner = pkgutil.resolve_name(".".join(owners))
    if inspect.isfunction(replacement) and replacement.__module__.startswith("modelkiln."):
        patching_folders.add(Path(inspect.getfile(replacement)).absolute().parent)
    original = getattr(owner, name, None)
    setattr(owner, name, replacement)
    return original


@contextlib.contextmanager
def temporary(target: str, replacement: Any) -> Iterator[None]:
    original = install(target, replacement)
    try:
        yield
    finally:
        install(target, original)
