"""Compares the compiler files that a receipt names with those of a tree."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.files import sha256_bytes
from modelkiln.core.code_digest import code_digest
from modelkiln.core.receipt import Receipt

COMPILER = "compiler"
# By path in the tree: the SHA-256 of a file's bytes, and its hash in the key, which ignores comments.
FilesRead = Mapping[str, tuple[str, str]]


def files_read(receipt: Receipt) -> FilesRead:
    """The files of the tinygrad package that a build read. Others, such as a compile script, need not be shipped."""
    facts = {file: digest for file, digest in receipt.key.tagged(COMPILER).items() if file.startswith("tinygrad/")}
    return {file: (seen, facts[file]) for file in facts if (seen := receipt.reads.get(f"{COMPILER} {file}"))}


def changes_in_tree(receipt: Receipt | None, root: Path) -> list[str] | None:
    """One phrase for each file that the build read and whose code differs in `root`. None if it names no file."""
    return list(changes(files, root)) if receipt and (files := files_read(receipt)) else None


def changes(files: FilesRead, root: Path) -> Iterator[str]:
    return filter(None, (_change(root, file, *hashes) for file, hashes in files.items()))


def _change(root: Path, file: str, seen: str, digest: str) -> str | None:
    try:
        source = (root / file).read_bytes() if (root / file).is_file() else None
    except (OSError, ValueError):
        source = None
    if source is None:
        return f"{file} is missing"
    if sha256_bytes(source) == seen or (file.endswith(".py") and code_digest(source, BlobCache(None)) == digest):
        return None
    return f"{file} differs"
