"""The changes that modelkiln makes to tinygrad's own code at run time, but for those that suit any tree."""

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
    "tinygrad.codegen:do_to_program": "take kernels from our cache",
    "tinygrad.device:Compiler.compile_cached": "take binaries from our cache",
    "tinygrad.device:_Device.__getitem__": "start the process that forks helpers before a GPU opens",
    "tinygrad.engine.jit:CapturedJit.__reduce__": "see what state a script's capture has when it is pickled",
    "tinygrad.engine.jit:_TinyJit.__call__": "see which function a script captures",
    "tinygrad.engine.jit:jit_lower": "generate a capture's kernels together",
    "tinygrad.engine.realize:HCQ_RUNTIME_DEV": "turn HCQ2 on after the import, to load a cpu-hcq artifact",
    "tinygrad.engine.realize:compile_linear": "generate a schedule's kernels together",
    "tinygrad.engine.realize:hcq_compile": "turn HCQ2 on after the import",
    "tinygrad.engine.realize:hcq_link": "turn HCQ2 on after the import",
    "tinygrad.engine.realize:local_size_cache": "remember the group sizes that tinygrad finds",
    "tinygrad.engine.realize:optimize_local_size": "the same, until April 2026",
    "tinygrad.nn.onnx:OnnxRunner.__call__": "compare a script's calls of a model with the oracle",
    "tinygrad.nn.onnx:OnnxRunner.__init__": "see which ONNX file a script runs",
    "tinygrad.renderer.cstyle:CUDARenderer.render": "make NVRTC's output repeatable, and let kernels start early",
    "tinygrad.runtime.ops_qcom:QCOMDevice": "run qcom-ir3 kernels on the host",
    "tinygrad.runtime.support.compiler_mesa:IR3Compiler.compile": "clear the pointers in Mesa's output",
    "tinygrad.tensor:Tensor._buffer": "refuse to freeze an input that Python reads during a trace",
    "tinygrad.uop.ops:CustomKernel.__repr__": "tell our kernels apart in the cache of schedules, in January 2026",
    "tinygrad.uop.ops:UOp.contiguous_view": "keep views of inputs out of a GPU's graph, which never moves them",
    "tinygrad.uop.ops:UOp.contiguous_view_offset": "the same, before 0.14",
    "tinygrad.uop.ops:UOp.is_contiguous": "spare a copy between two of our kernels, in January 2026",
    "tinygrad.uop.ops:UOp.to_elf": "keep the UOps that the host runs for qcom-ir3",
    "tinygrad.uop.ops:UOp.unique_num": "make the names in a kernel independent of earlier kernels",
    "tinygrad.uop.ops:UOpMetaClass.__call__": "keep what is unpickled apart from an earlier copy of it",
}
# The functions that trees until April 2026 have in place of these.
RENAMED = {"get_program": "do_to_program", "linear_to_schedule": "compile_linear", "run_schedule": "compile_linear"}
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


def wrap(wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """Wrap listed functions and methods, named as "function" or "Class.method", now or once tinygrad defines them.

    Each wrapper gets the plain function first. tinygrad is not imported, as a script may yet set its variables.
    """
    listed = {target: wrappers[name] for target in PATCHES if (name := target.partition(":")[2]) in wrappers}
    assert len(listed) == len(wrappers), "a patch is not listed"
    wrapped: dict[Any, Any] = {}

    def wrap_those_in(module: ModuleType) -> None:
        if not module.__name__.startswith("tinygrad.") or ".autogen" in module.__name__:
            return
        for name, value in list(vars(module).items()):
            if isinstance(value, type) and value.__module__ == module.__name__:
                owner = MOVED.get(found := f"{module.__name__}:{name}", found)
                for method in (target.rpartition(".")[2] for target in listed if target.startswith(f"{owner}.")):
                    setattr(value, method, _wrapped(getattr(value, method), listed[f"{owner}.{method}"]))
            # A function goes by its name alone, as trees move them and modules import them.
            elif (wrapper := wrappers.get(RENAMED.get(name, name))) and value not in wrapped.values():
                setattr(module, name, wrapped.setdefault(value, _wrapped(value, wrapper)))

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        plain_exec_module(loader, module)
        wrap_those_in(module)

    plain_exec_module = SourceFileLoader.exec_module
    setattr(SourceFileLoader, "exec_module", exec_module)  # noqa: B010
    for name in [name for name in sys.modules if name.startswith("tinygrad.")]:
        wrap_those_in(sys.modules[name])


def _wrapped(plain: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    function: Any = functools.wraps(plain)(lambda *arguments, **keywords: wrapper(plain, *arguments, **keywords))
    function.plain = plain
    return function  # type: ignore[no-any-return]


@contextlib.contextmanager
def temporary(target: str, replacement: Any) -> Iterator[None]:
    original = install(target, replacement)
    try:
        yield
    finally:
        install(target, original)
