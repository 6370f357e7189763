"""Whether a plan agrees with the `config.pbtxt` by which Triton would serve it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelkiln.base.documents import read_text
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.receipt import Receipt
from modelkiln.shipping.release.pbtxt import Message, parse

CONFIG = "config.pbtxt"
_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}


def is_repository(folder: Path) -> bool:
    """Whether this is a Triton model repository, or one model's folder in it."""
    return folder.is_dir() and ((folder / CONFIG).is_file() or any(folder.glob(f"*/{CONFIG}")))


def config_of(plan: Path) -> Path:
    """Where the configuration is, if the plan lies in a model's version folder."""
    return plan.parent.parent / CONFIG


def config_faults(plan: Path, receipt: Receipt) -> Iterator[KilnError]:
    path = config_of(plan)
    if receipt.backend != "tensorrt" or not plan.parent.name.isdecimal() or not path.is_file():
        return
    try:
        config = parse(read_text(path))
        causes = list(_causes(config, plan, receipt.details))
    except ValueError as error:
        yield KilnError(f"cannot be read: {error}", "Correct it.", path)
    except (LookupError, TypeError, AttributeError):
        yield KilnError("has a field of the wrong kind, or its plan's receipt is damaged", "Correct it.", path)
    else:
        for cause in causes:
            fix = "Correct it, or build the plan to match."
            yield KilnError(f"disagrees with {plan.parent.name}/{plan.name}: {cause}", fix, path)


def _causes(config: Message, plan: Path, details: Json) -> Iterator[str]:
    kinds = {*config["platform"], *config["backend"]} - {""}
    if not kinds <= {"tensorrt_plan", "tensorrt"} or int(plan.parent.name) not in _served_versions(config, plan):
        return
    names = [*(config["default_model_filename"] or ["model.plan"]), *_at(config, "cc_model_filenames", "value")]
    if plan.name in names:
        yield from _disagreements(config, details)
    elif kinds and not any((plan.parent / name).exists() for name in names):
        yield f"Triton would load {names[0]}, which is not there (default_model_filename names another)"


def _served_versions(config: Message, plan: Path) -> list[int]:
    if specific := _at(config, "version_policy", "specific", "versions"):
        return [*map(_number, specific)]
    versions = sorted(int(each.name) for each in plan.parent.parent.iterdir() if each.name.isdecimal())
    latest = max(map(_number, _at(config, "version_policy", "latest", "num_versions")), default=1)
    return versions if _at(config, "version_policy", "all") else versions[-latest:]


def _disagreements(config: Message, details: Json) -> Iterator[str]:
    batch = max(map(_number, config["max_batch_size"]), default=0)
    # With no batch size, Triton takes the plan's, provided that every shape in the file leaves that axis out.
    ranks = {port["name"]: len(port["shape"]) for side in ("inputs", "outputs") for port in details[side]}
    shaped = [each for each in (*config["input"], *config["output"]) if _dims(each)]
    is_batched = batch > 0 or all(len(_dims(each)) + 1 == ranks.get(_name(each)) for each in shaped)
    for side in ("input", "output"):
        ports = {port["name"]: port for port in details[f"{side}s"]}
        for each in config[side]:
            if (name := _name(each)) not in ports:
                yield f'it names the {side} "{name}", and the plan has {", ".join(ports)}'
            else:
                is_plain = name not in details["shape_inputs"] and not _is_special(config, each)
                yield from _port_faults(side, each, ports[name], is_batched, is_plain)
    given = {*map(_name, config["input"]), *_at(config, "batch_input", "target_name")}
    given |= {*_at(config, "sequence_batching", "control_input", "name")}
    given |= {*_at(config, "sequence_batching", "state", "input_name")}
    for port in details["inputs"] if config["input"] else ():  # Triton fills in an empty list, but not a short one
        if port["name"] not in given:
            yield f'it lacks the input "{port["name"]}"'
    if not any(map(_is_ragged, config["input"])):
        yield from _profile_faults(config, details, batch)


def _port_faults(side: str, given: Message, port: Json, is_batched: bool, is_plain: bool) -> Iterator[str]:
    """`is_plain` says that the port's shape is the one that the configuration gives."""
    name, shape, dims = port["name"], port["shape"], _dims(given)
    actual = f"TYPE_{_TYPES.get(port['dtype'], port['dtype'].upper())}"
    for declared in given["data_type"]:
        if declared not in (actual, "TYPE_INVALID") and not declared.isdecimal():
            yield f'{side} "{name}" is {declared}, and in the plan {actual}'
    whole = [-1] * is_batched + dims
    fits = len(whole) == len(shape) and all(-1 in pair or pair[0] == pair[1] for pair in zip(whole, shape, strict=True))
    if is_plain and (dims or given["reshape"]) and not fits:
        needed = f"{shape[1:]}, as dims leave out the batch" if is_batched else shape
        yield f'{side} "{name}" has the dims {dims}, and the plan needs {needed}'


def _profile_faults(config: Message, details: Json, batch: int) -> Iterator[str]:
    profiles = details["profiles"] or [{}]
    used = [*map(_number, _at(config, "instance_group", "profile"))] or [0]
    if unknown := [number for number in used if not 0 <= number < len(profiles)]:
        yield f"it names profile {unknown[0]}, and the plan's last is {len(profiles) - 1}"
        return
    if batch > (most := max(_largest_batch(details, profiles[number]) for number in used)):
        yield f"max_batch_size is {batch}, and the plan takes at most {most}"
    for port in (port for port in config["input"] if _name(port) not in details["shape_inputs"]):
        for largest in (profiles[n][_name(port)]["max"] for n in used if _name(port) in profiles[n]):
            if any(size > limit for size, limit in zip(_dims(port)[::-1], largest[::-1], strict=False)):
                yield f'input "{_name(port)}" has the dims {_dims(port)}, and the plan takes at most {largest}'


def _largest_batch(details: Json, profile: Json) -> int:
    shapes = [profile[port["name"]]["max"] if port["name"] in profile else port["shape"] for port in details["inputs"]]
    return int(min((shape[0] if shape else 0 for shape in shapes), default=0))


def _is_special(config: Message, port: Message) -> bool:
    """Whether Triton rearranges this port, so that its dims are not the plan's."""
    return _is_ragged(port) or _name(port) in _at(config, "batch_output", "target_name")


def _is_ragged(port: Message) -> bool:
    return any(value.lower() in ("true", "t", "1") for value in port["allow_ragged_batch"])


def _dims(port: Message) -> list[int]:
    return [*map(_number, _at(port, "reshape", "shape") if port["reshape"] else port["dims"])]


def _name(port: Message) -> str:
    return "".join(port["name"])


def _number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{text!r:.40} is no whole number") from None


def _at(message: Message, first: str, *rest: str) -> list[Any]:
    """Every value at the end of a path of fields."""
    return [value for inner in message[first] for value in _at(inner, *rest)] if rest else message[first]
