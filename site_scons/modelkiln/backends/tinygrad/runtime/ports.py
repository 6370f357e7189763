"""What a receipt and the metadata say about an artifact's inputs and outputs, beyond their specs."""

from collections.abc import Mapping, Sequence
from typing import Any

from modelkiln.base.errors import KilnError


def state_pairs(artifact: Mapping[Any, Any], details: Mapping[str, Any]) -> dict[str, str]:
    """Each state input, and the output that is its next value."""
    inputs, outputs = artifact["input_specs"], artifact.get("output_specs", {})
    return {name: out for name, out in successors(artifact, details).items() if _alike(inputs[name], outputs[out])}


def successors(artifact: Mapping[Any, Any], details: Mapping[str, Any]) -> dict[str, str]:
    """The pairs that `state=` named, and each `X` with its `next_X`, unless that output is named or padded."""
    inputs, outputs = artifact["input_specs"], artifact.get("output_specs", {})
    declared = details.get("state") or artifact.get("state") or {}
    taken = {*declared.values(), *(details.get("counts_of") or artifact.get("counts_of") or ())}
    pairs = {**{name: f"next_{name}" for name in inputs if f"next_{name}" not in taken}, **declared}
    return {name: output for name, output in pairs.items() if name in inputs and output in outputs}


def _alike(first: Any, second: Any) -> bool:
    return (tuple(first[0]), *first[1:]) == (tuple(second[0]), *second[1:])


def refusals_of(artifact: Mapping[Any, Any]) -> Sequence[str]:
    """Why a model may refuse a call. Its `run` then returns the reason's number, from 1, or else 0."""
    metadata = artifact.get("metadata")
    return metadata.get("refusals", ()) if isinstance(metadata, dict) else ()


def frames_wanted(details: Mapping[str, Any]) -> dict[str, str]:
    """For each input that takes a camera's frame, what to tell a caller who passes a buffer of another size."""
    wanted = {}
    for name, frame in details.get("preprocess", {}).items():
        wanted[name] = (
            f"It takes the {frame['size']:,} bytes of a {frame['width']}x{frame['height']} {frame['format']} frame "
            f"with rows of {frame['stride']} bytes, as uint8. For another frame, build with another preprocess=."
        )
    if camera := details.get("comma_camera"):
        width, height = camera
        shape = next(tuple(port["shape"]) for port in details["inputs"] if port["name"] == "input_frame")
        rows = -(-height // 2)
        plain = f"{width},{height},{width},{height},{rows},{width * (height + rows)}"
        wanted["input_frame"] = (
            f"This warp takes a comma camera's padded buffer, of {shape[-1]:,} bytes a frame, in the shape "
            f"{shape}. For a plain {width}x{height} NV12 frame, build it "
            f"with --frame {plain} (W,H,STRIDE,Y,UV,SIZE, as in modelkiln.Nv12), or give the model preprocess=."
        )
    return wanted


def refuse_if_invalid(refusals: Sequence[str], number: Any) -> None:
    if number := int(number.item()):
        raise KilnError(refusals[number - 1], "Correct the inputs.")


def trimmed(outputs: dict[str, Any], counts_of: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The outputs with each padded one cut to its live count, and without the counts."""
    for name, padding in counts_of.items():
        count, axis = int(outputs[padding["count"]].item()), padding["axis"] % outputs[name].ndim
        if count > (room := outputs[name].shape[axis]):
            raise KilnError(
                f'output "{name}" has {count} entries, and room for {room}', "Build it with a larger bound."
            )
        first = getattr(outputs[name], "first", None)  # a DeviceArray's
        outputs[name] = first(count, axis) if first else outputs[name][(slice(None),) * axis + (slice(count),)]
    counts = {padding["count"] for padding in counts_of.values()}
    return {name: array for name, array in outputs.items() if name not in counts}


def variant_of(artifact: Mapping[Any, Any], name: str) -> Mapping[Any, Any]:
    """A model's dict for one variant. A model with none has the empty name."""
    own: Mapping[Any, Any] = artifact["variants"][name] if name else artifact
    return own


def details_of_variant(details: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A receipt's details, with one variant's ports in place of the first's."""
    return {**details, "state": None, "counts_of": None, **details.get("variants", {}).get(name, {})}
