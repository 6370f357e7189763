"""Compares the compiler files that a receipt names with those of a tree."""

from pathlib import Path

from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.files import sha256_bytes
from modelkiln.core.code_digest import code_digest
from modelkiln.core.receipt import Receipt

COMPILER = "compiler"


def changes_in_tree(receipt: Receipt | None, root: Path) -> list[str] | None:
    """One phrase for each file that the build read and whose code differs in `root`. None if it names no file."""
    if receipt is None:
        return None
    facts = receipt.key.tagged(COMPILER)
    reads = {file: seen for file in facts if (seen := receipt.reads.get(f"{COMPILER} {file}"))}
    # What the build read outside the package, such as a compile script, need not be shipped.
    changes = [_change(root, file, seen, facts[file]) for file, seen in reads.items() if file.startswith("tinygrad/")]
    return [change for change in changes if change] if changes else None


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
