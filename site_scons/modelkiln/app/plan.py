"""The options of a TensorRT plan."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln.app.options import (
    ATOL,
    BUDGET,
    CHUNKS,
    METRIC,
    REFERENCE,
    REPEATED,
    RTOL,
    SAMPLE,
    Convert,
    Option,
    chunk_size,
    file_option,
    function_option,
)
from modelkiln.backends.tensorrt.recipes.pins import Pins
from modelkiln.backends.tensorrt.recipes.plan import PlanRecipe
from modelkiln.backends.tensorrt.recipes.preflight import Preflight
from modelkiln.backends.tensorrt.recipes.profiles import from_arguments
from modelkiln.backends.tensorrt.recipes.settings import HARDWARE_LEVELS, LOG_LEVELS, PACKAGES, Settings, listed
from modelkiln.backends.tensorrt.runtime.plugins import is_module_name
from modelkiln.base.errors import KilnError
from modelkiln.core.budget import checked_budget


def _plugin_files(convert: Convert, plugins: Any) -> list[Any]:
    return [plugin if is_module_name(plugin) else convert(plugin) for plugin in listed(plugins)]


def _pinned_files(convert: Convert, pins: Any) -> dict[Any, str]:
    if not isinstance(pins := pins or {}, Mapping):
        raise KilnError(f"pins is {pins!r}", 'Write it as {"VERSION": "<sha256>"}.')
    return {convert(file): digest for file, digest in pins.items()}


def _read_pins(texts: list[str]) -> dict[str, str]:
    pins = {name: digest for name, _, digest in (text.rpartition("=") for text in texts)}
    if "" in pins:
        raise KilnError("--pin lacks a file or its hash", "Write --pin FILE=SHA256")
    return pins


def _read_formats(texts: list[str]) -> dict[str, str]:
    return {name or "*": value for name, _, value in (text.rpartition("=") for text in texts)}


def _read_capabilities(texts: list[str]) -> list[str]:
    return [each for text in texts for each in text.split(",")]


def _list(name: str, flag: str, metavar: str, help: str, **more: Any) -> Option:
    return Option(name, metavar, help, (), flag=flag, parser=REPEATED, **more)


OPTIONS = (
    Option("profiles", "NAME=MIN:OPT:MAX", "the ranges of input shapes", (), flag="", read=from_arguments),
    _list("outputs", "--output-name", "NAME", "keep only these outputs"),
    Option("precision", "onnx|fp16|int8", "by default, the ONNX file's types; int8 needs samples", "onnx"),
    _list("keep_fp32", "--keep-fp32", "NAME", "an operator or node that stays in fp32"),
    Option("tf32", None, "allow TF32 arithmetic", False),
    Option("tf32_override", "0|1", "build with this NVIDIA_TF32_OVERRIDE; loaders then need it", parser={"type": int}),
    Option("weak_typing", None, "let TensorRT 10 choose the layers' types", False),
    _list("io_formats", "--io-format", "[NAME=]TYPE:FORMAT", "such as images=fp16:chw", read=_read_formats),
    Option("sparsity", None, "use kernels for 2:4 sparse weights", False),
    _list("tactic_sources", "--tactic-sources", "+NAME,-NAME", "add or remove sources of kernels"),
    Option("dla_core", "N", "run on this DLA core of a Jetson", parser={"type": int}),
    Option("gpu_fallback", None, "run on the GPU what the DLA cannot", False),
    function_option("config_hook", "FILE:FUNCTION", "called with (builder, network, config) last of all"),
    Option("log_level", "|".join(LOG_LEVELS), "keep TensorRT's log as OUT.plan.log"),
    Option("workspace", "SIZE", "the most scratch memory, such as 4GiB"),
    Option("aux_streams", "N", "the most auxiliary streams", parser={"type": int}),
    Option("optimization_level", "0-5", "how long the builder searches", parser={"type": int}),
    _list("compute_capabilities", "--compute-capability", "8.9", 'or "current"', read=_read_capabilities),
    Option("version_compatible", None, "load with later TensorRT versions too", False),
    Option("hardware_compatibility", "|".join(HARDWARE_LEVELS), "load on other GPUs too"),
    Option("strip_weights", None, "leave the weights out, to be refitted from the ONNX", False),
    Option("refit", None, "allow other weights to be refitted", False),
    _list("plugins", "--plugin", "FILE", "a Python file, a shared library or an installed module", files=_plugin_files),
    Option("onnx_sha256", "HEX", "stop unless the ONNX file has this hash"),
    file_option("checkpoint", "FILE", "what the ONNX was exported from"),
    Option("checkpoint_sha256", "HEX", "stop unless the checkpoint has this hash"),
    file_option("export_manifest", "FILE", "its hashes must match; copied beside the plan"),
    Option("export_manifest_sha256", "HEX", "stop unless the export manifest has this hash"),
    Option(
        "pins", "FILE=HEX", "any other file's hash", flag="--pin", parser=REPEATED, read=_read_pins, files=_pinned_files
    ),
    Option("tensorrt_version", "VERSION", "stop unless this version is installed"),
    Option("min_gpu_memory", "SIZE", "stop unless the GPU has this much"),
    Option("strict", None, "never overwrite a plan", False),
    Option("tensorrt_package", "|".join(PACKAGES), "by default, the first that is installed"),
    Option("python", "PATH", "the interpreter that builds; by default, MODELKILN_PYTHON"),
    _list("library_overlay", "--library-overlay", "DIR", "libraries, under its site-packages or absolute"),
    _list("preflight_libraries", "--preflight-library", "'[NAME=VALUE ...] LIBRARY'", "must load first"),
    _list("preflight_commands", "--preflight-command", "'[NAME=VALUE ...] COMMAND'", "must succeed first"),
    Option("verify", None, "publish unchecked, and say so in the receipt", True, flag="--no-verify"),
    function_option("loader", "FILE:FUNCTION", "also check the engine that this returns for a path"),
    file_option("expected", "FILE", "what `modelkiln expect` recorded; `verify` then needs no ONNX file or oracle"),
    *(SAMPLE, REFERENCE, METRIC, RTOL, ATOL, CHUNKS),
    dataclasses.replace(BUDGET, metavar="size=SIZE", help="a limit on the plan's size"),
)


def plan_recipe(
    *, source: Path, pins: Any, tensorrt_package: str | None, chunks: bool | int, **rest: Any
) -> PlanRecipe:
    def take(cls: Any) -> dict[str, Any]:
        return {field.name: rest.pop(field.name) for field in dataclasses.fields(cls) if field.name in rest}

    preflight = [Preflight.read(check, library=True) for check in listed(rest.pop("preflight_libraries"))]
    preflight += [Preflight.read(check, library=False) for check in listed(rest.pop("preflight_commands"))]
    rest |= {"settings": Settings(**take(Settings)), "pins": Pins(**take(Pins), files=pins or {})}
    rest |= {"plugins": rest["plugins"] or (), "preflight": tuple(preflight), "package": tensorrt_package}
    rest["budget"] = checked_budget(rest.get("budget"), ["size"])
    rest["checked"] = rest.pop("verify")
    return PlanRecipe(onnx=source, chunk_size=chunk_size(chunks), **rest)
