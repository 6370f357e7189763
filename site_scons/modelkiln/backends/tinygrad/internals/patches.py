"""The changes that modelkiln makes to tinygrad's own code at run time, but for `exact.py` and `private_memory.py`."""

import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

# What may be replaced, as "module:attribute", and why.
PATCHES = {
    "tinygrad.codegen:apply_opts": "stop before optimization, to get a kernel's starting point for a search",
    "tinygrad.engine.jit:CapturedJit.__reduce__": "see what state a script's capture has when it is pickled",
    "tinygrad.engine.jit:_TinyJit.__call__": "see which function a script captures",
    "tinygrad.engine.realize:HCQ_RUNTIME_DEV": "turn HCQ2 on after the import, to load a cpu-hcq artifact",
    "tinygrad.engine.realize:hcq_compile": "turn HCQ2 on after the import",
    "tinygrad.engine.realize:hcq_link": "turn HCQ2 on after the import",
    "tinygrad.engine.realize:lower_and_compile": "take kernels from our cache",
    "tinygrad.nn.onnx:OnnxRunner.__call__": "compare a script's calls of a model with the oracle",
    "tinygrad.nn.onnx:OnnxRunner.__init__": "see which ONNX file a script runs",
    "tinygrad.renderer.cstyle:CUDARenderer.render": "make NVRTC's output repeatable",
    "tinygrad.runtime.ops_qcom:QCOMDevice": "run qcom-ir3 kernels on the host",
    "tinygrad.runtime.support.compiler_mesa:IR3Compiler.compile": "clear the pointers in Mesa's output",
    "tinygrad.tensor:Tensor._buffer": "refuse to freeze an input that Python reads during a trace",
    "tinygrad.uop.ops:UOp.contiguous_view": "keep views of inputs out of a GPU's graph, which never moves them",
    "tinygrad.uop.ops:UOp.contiguous_view_offset": "the same, before 0.14",
    "tinygrad.uop.ops:UOp.to_elf": "keep the UOps that the host runs for qcom-ir3",
    "tinygrad.uop.ops:UOp.unique_num": "make the names in a kernel independent of earlier kernels",
    "tinygrad.uop.ops:UOpMetaClass.__call__": "keep what is unpickled apart from an earlier copy of it",
}
# The classes that other trees keep elsewhere, and their names above.
MOVED = {
    "tinygrad.engine.jit:TinyJit": "tinygrad.engine.jit:_TinyJit",
    "tinygrad.frontend.onnx:OnnxRunner": "tinygrad.nn.onnx:OnnxRunner",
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


def wrap_methods(wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """Wrap listed methods, named as "Class.method", now or as soon as tinygrad defines them.

    Each wrapper gets the plain method first. tinygrad is not imported, as a script may yet set its variables.
    """

    def wrap_those_in(module: ModuleType) -> None:
        for name, owner in list(vars(module).items()):
            if isinstance(owner, type) and owner.__module__ == module.__name__:
                listed = MOVED.get(found := f"{module.__name__}:{name}", found)
                for target in PATCHES:
                    if target.rpartition(".")[0] == listed and (wrapper := wrappers.get(target.partition(":")[2])):
                        method = target.rpartition(".")[2]
                        setattr(owner, method, _wrapped(getattr(owner, method), wrapper))

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        plain_exec_module(loader, module)
        if module.__name__.startswith("tinygrad."):
            wrap_those_in(module)

    plain_exec_module = SourceFileLoader.exec_module
    setattr(SourceFileLoader, "exec_module", exec_module)  # noqa: B010
    for name in [name for name in sys.modules if name.startswith("tinygrad.")]:
        wrap_those_in(sys.modules[name])


def _wrapped(plain: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(plain)(lambda *arguments, **keywords: wrapper(plain, *arguments, **keywords))


@contextlib.contextmanager
def temporary(target: str, replacement: Any) -> Iterator[None]:
    original = install(target, replacement)
    try:
        yield
    finally:
        install(target, original)
