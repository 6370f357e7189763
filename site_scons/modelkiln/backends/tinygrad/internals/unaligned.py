"""Make tinygrad's CPU kernels accept any array that is aligned as its elements are, as our own kernels do.

A library can then pass on its caller's pointers. malloc's are aligned to 16 bytes, and tinygrad assumes 32 or more.
The same rewrite lets LLVM vectorize loops over booleans, and use a register's whole width.
"""

import contextlib
import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

from tinygrad import Device

from modelkiln.backends.tinygrad.constants import uses_hcq2

_VECTOR_ACCESS = re.compile(r"^ *(\S+ = load|store) <\d+ x (?!.*, align ).*", re.MULTILINE)
_FLAG_STORE = re.compile(r"^ *store i1 (\S+), i1\* (\S+)$", re.MULTILINE)
_FLAG_LOAD = re.compile(r"^ *(\S+) = load i1, i1\* (\S+)$", re.MULTILINE)
_VECTOR_TYPE = re.compile(r"aligned\(\d+\)(?=, ?(ext_vector_type|vector_size))")


@functools.cache
def install() -> None:
    """Patch the CPU's two renderers for the rest of this process. Every job that caches a model's kernels must."""
    if Device.DEFAULT != "CPU" or uses_hcq2():
        return
    with contextlib.suppress(ImportError, AttributeError):
        llvm, c = (importlib.import_module(f"tinygrad.renderer.{name}") for name in ("llvmir", "cstyle"))
        _rewrite(getattr(llvm, "CPULLVMRenderer", llvm.LLVMRenderer), _llvm_text)
        _rewrite(c.ClangRenderer, functools.partial(_VECTOR_TYPE.sub, "aligned(1)"))


def is_in_effect() -> bool:
    """False under any other renderer, or on a tree that has moved these two."""
    return hasattr(type(Device["CPU"].renderer).render, "rewrite")


def _llvm_text(text: str) -> str:
    text = text.replace('"no-builtins"', '"no-builtins" "prefer-vector-width"="512"')
    text = _FLAG_LOAD.sub(
        r"\1_at = bitcast i1* \2 to i8*\n\1_byte = load i8, i8* \1_at\n\1 = icmp ne i8 \1_byte, 0", text
    )
    text = _FLAG_STORE.sub(_stored_as_byte, text)
    return _VECTOR_ACCESS.sub(r"\g<0>, align 1", text.replace(" noalias align 32", " noalias"))


def _stored_as_byte(store: re.Match[str]) -> str:
    name, (flag, place) = f"%flag{store.start()}", store.groups()
    return f"{name} = zext i1 {flag} to i8\n{name}_at = bitcast i1* {place} to i8*\nstore i8 {name}, i8* {name}_at"


def _rewrite(renderer: Any, rewrite: Callable[[str], str]) -> None:
    plain = renderer.render
    renderer.render = lambda self, *arguments: rewrite(plain(self, *arguments))
    renderer.render.rewrite = rewrite
