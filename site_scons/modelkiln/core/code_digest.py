"""A hash of Python source that ignores comments and layout."""

import ast
import contextlib
import gc
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.files import sha256_bytes

VERSION = 3
# CPython 3.11's parser keeps its recursion depth in state that threads share.
_parser = threading.Lock()


def counts_by_code(name: str) -> bool:
    """Whether a file's comments are left out of keys. Generated bindings are most of a tree, and nobody edits those."""
    return name.endswith(".py") and "tinygrad/runtime/autogen/" not in name


def code_digest(source: bytes, blob_cache: BlobCache) -> str:
    raw = sha256_bytes(source)
    with _parser:
        if known := known_digest(raw, blob_cache):
            return known
        try:
            with warnings.catch_warnings(action="ignore"), _no_collection():
                digest = sha256_bytes(_serialize(ast.parse(source)).encode())
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return raw  # perhaps written for a newer Python than this one
        blob_cache.put("code", f"{VERSION} {raw}", digest.encode())
        return digest


def known_digest(sha256: str, blob_cache: BlobCache) -> str | None:
    """The digest of the source with these bytes, if a build has worked it out."""
    known = blob_cache.get("code", f"{VERSION} {sha256}")
    return None if known is None else known.decode()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A syntax tree has no cycles, and searching it for them takes longer than parsing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _serialize(node: Any) -> str:
    """Like `ast.dump`, less the empty fields, which Python versions keep adding."""
    kind = type(node)
    if kind is ast.Constant:
        return f"Constant({node.value!a})"
    if kind is ast.Name:  # the commonest node, spelled out for speed
        return f"Name(id={node.id!a},ctx={type(node.ctx).__name__}())"
    if kind is list:
        return f"[{','.join(map(_serialize, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = []
    for name in node._fields:
        if (value := getattr(node, name, None)) is not None and value != []:
            fields.append(f"{name}={_serialize(value)}")
    return f"{kind.__name__}({','.join(fields)})"
