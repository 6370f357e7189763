"""Put a staged artifact in place. At every instant a reader finds the old one whole, or the new one whole."""

import contextlib
import os
from pathlib import Path

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import fsync
from modelkiln.core.receipt import Receipt, read_receipt, receipt_path
from modelkiln.core.workspace import staging_folder


def publish(staged: Path, output: Path, receipt: Receipt) -> None:
    """Rename `staged` and its companions into place. It has the name and file system of `output`."""
    # All that takes disk space comes first: a full disk must strike before the first rename.
    new_chunks = chunks.split(staged, receipt.chunk_size) if receipt.chunk_size else []
    receipt_path(staged).write_bytes(receipt.to_bytes())
    for path in staged.parent.iterdir():
        fsync(path)

    def move(path: Path) -> None:
        os.replace(path, output.with_name(path.name))

    old_companions = _companions(output)
    # Readers prefer a manifest to a whole file. So the whole file stands in while the chunks are exchanged,
    # and each change of manifest is the single step that switches readers over.
    move(staged)
    fsync(output.parent)
    if chunks.manifest_path(output).exists():
        chunks.manifest_path(output).unlink()
        fsync(output.parent)
    for chunk in chunks.chunks_beside(output):
        chunk.unlink()
    if new_chunks:
        for chunk in new_chunks:
            move(chunk)
        fsync(output.parent)
        move(chunks.manifest_path(staged))
        fsync(output.parent)
        output.unlink()
    for suffix in old_companions - receipt.companions.keys():
        output.with_name(output.name + suffix).unlink(missing_ok=True)
    for suffix in receipt.companions:
        move(staged.with_name(staged.name + suffix))
    # Last, so that a receipt never vouches for a publication that was cut short.
    move(receipt_path(staged))
    fsync(output.parent)


def staged_artifact(output: Path) -> Path:
    """Where a build keeps the artifact, and beside it the receipt, until `publish` has moved them."""
    return staging_folder(output) / "out" / output.name


def published_files(*outputs: Path) -> list[Path]:
    """Every file that belongs to the artifacts, or may have been left by an earlier form of one."""
    listed = {folder: chunks.chunks_by_file(folder) for folder in {output.parent for output in outputs}}
    files = []
    for output in outputs:
        files += [output, chunks.manifest_path(output), *listed[output.parent].get(output.name, ())]
        files += [*(output.with_name(output.name + each) for each in sorted(_companions(output))), receipt_path(output)]
    return files


def _companions(output: Path) -> set[str]:
    with contextlib.suppress(KilnError):
        return set(read_receipt(output).companions)
    return set()
