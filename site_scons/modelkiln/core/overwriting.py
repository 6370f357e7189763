"""Refuse an output whose writing would destroy something that is no artifact."""

from pathlib import Path

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import refuse_special_file
from modelkiln.core.receipt import receipt_path

_MODEL_ENDINGS = (".onnx", ".onnx.chunkmanifest", ".onnx.data", ".onnx_data")
# A model starts with its IR version, field 1, and then one of its other fields.
_SECOND_FIELDS = b"\x12\x1a\x22\x28\x32\x3a\x42"


def refuse_to_destroy(output: Path) -> None:
    if output.is_dir():
        raise KilnError("is a folder", "Name the file to write.", output)
    refuse_special_file(output)
    if output.name.lower().endswith(_MODEL_ENDINGS) or _holds_a_model(output):
        raise KilnError("is an ONNX file, and cannot be the output", "Give one model, then the file to write.", output)


def _holds_a_model(path: Path) -> bool:
    if not chunks.exists(path) or receipt_path(path).exists():
        return False
    try:
        with chunks.open_joined(path) as file:
            head = file.read(8)
    except (KilnError, OSError):
        return False
    is_a_length = head[5:] == bytes(3)  # as a pickle's container starts
    return len(head) == 8 and head[0] == 8 and 0 < head[1] < 32 and head[2] in _SECOND_FIELDS and not is_a_length
