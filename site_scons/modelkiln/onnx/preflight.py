"""Opens an ONNX file and refuses one that no backend could build, before any weight is read."""

import struct
from pathlib import Path

from modelkiln.base import wire
from modelkiln.base.chunks import exists, parts
from modelkiln.base.errors import KilnError, about
from modelkiln.base.files import LFS_POINTER
from modelkiln.base.paths import is_inside
from modelkiln.onnx.graph import BITS, Model, StoredTensor
from modelkiln.onnx.interface import Interface
from modelkiln.onnx.order import check_connected
from modelkiln.onnx.parse import Parser
from modelkiln.onnx.rewrite import rewritten
from modelkiln.onnx.slices import decode_output_slices

_FETCH_AGAIN = "Download or export it again"


def scan(path: Path, display_name: str | None = None, interface: Interface | None = None) -> Model:
    """The model at `path`, whole or chunked. Errors call the file `display_name`."""
    with about(display_name or path):
        model = parse(path)
        check_connected(model.graph, set())
        model = rewritten(model, interface or Interface())
        _check_tensors(model, path.parent)
        if "output_slices" in model.metadata:
            decode_output_slices(model.metadata["output_slices"])
    return model


def parse(path: Path) -> Model:
    try:
        data = wire.map_files(parts(path))
    except OSError as error:
        raise KilnError(f"cannot read it: {error.strerror}", "Check the path") from None
    if not len(data):
        raise KilnError("the file is empty", _FETCH_AGAIN)
    if LFS_POINTER in data[0:64]:
        raise KilnError("this is a Git LFS pointer, not the model", "Run `git lfs pull`")
    try:
        # Every writer starts with the IR version or the producer's name; text and archives do not.
        if data[0] not in (0x08, 0x12, 0x3A):
            raise wire.MalformedError
        model = Parser(data).model()
    except wire.CutShortError:
        raise KilnError(f"the file is cut short: it ends after {len(data):,} bytes", _FETCH_AGAIN) from None
    except (wire.MalformedError, struct.error, TypeError, ValueError, LookupError):
        raise KilnError("this is not an ONNX model, or it is damaged", _FETCH_AGAIN) from None
    # The operator sets follow the graph, so a file cut between the two still parses.
    if not model.opsets or ("" not in model.opsets and any(not node.domain for node in model.graph.nodes)):
        raise KilnError("the file is cut short: it names no ONNX operator set (opset)", _FETCH_AGAIN)
    if not model.graph.outputs:
        raise KilnError("the graph has no outputs", "Export it again")
    return model


def _check_tensors(model: Model, folder: Path) -> None:
    sizes = {location: _external_size(folder, location) for location in model.external_files}
    for tensor in model.tensors:
        if not _is_whole(tensor):
            raise KilnError(f'tensor "{tensor.name}" does not hold the data its shape calls for', _FETCH_AGAIN)
        if tensor.external and (end := tensor.external.offset + tensor.nbytes) > sizes[tensor.external.location]:
            location = tensor.external.location
            raise KilnError(
                f'external data "{location}" is cut short: it has {sizes[location]:,} bytes and tensor '
                f'"{tensor.name}" ends at {end:,}',
                _FETCH_AGAIN,
            )


def _is_whole(tensor: StoredTensor) -> bool:
    if any(size < 0 for size in tensor.shape):
        return False
    if not BITS.get(tensor.dtype) or not tensor.nbytes:
        return True
    if tensor.external:
        return tensor.external.offset >= 0 and tensor.external.length in (None, 0, tensor.nbytes)
    return tensor.raw[1] - tensor.raw[0] == tensor.nbytes if tensor.raw else bool(tensor.listed)


def _external_size(folder: Path, location: str) -> int:
    if not location or not is_inside(location):
        raise KilnError(
            f'external data "{location}" lies outside the model\'s folder', "Save the model with its data beside it"
        )
    if not exists(folder / location):
        raise KilnError(f'external data "{location}" is missing', "Put it beside the model")
    data = wire.map_files(parts(folder / location))
    if len(data) < 1024 and LFS_POINTER in data[0:64]:
        raise KilnError(f'external data "{location}" is a Git LFS pointer', "Run `git lfs pull`")
    return len(data)
