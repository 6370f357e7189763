"""The builder settings that decide a plan's bytes, validated and normalized."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln.backends.tensorrt.runtime.packages import PACKAGES as PACKAGES
from modelkiln.backends.tensorrt.runtime.packages import RTX as RTX
from modelkiln.base.errors import KilnError
from modelkiln.base.quantities import parse_size

PRECISIONS = ("onnx", "fp16", "int8")
HARDWARE_LEVELS = ("ampere_plus", "same_compute_capability")
_SWITCHES = ("tf32", "version_compatible", "strip_weights", "refit", "weak_typing", "sparsity", "gpu_fallback")
IO_TYPES = {"fp32": "FLOAT", "fp16": "HALF"}
LOG_LEVELS = ("error", "warning", "info", "verbose")
# A Python file, and the name of a function in it.
Hook = tuple[Path, str]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """TensorRT builder settings. None leaves the choice to TensorRT."""

    precision: str = "onnx"
    keep_fp32: Sequence[str] = ()
    tf32: bool = False
    workspace: int | None = None
    aux_streams: int | None = None
    optimization_level: int | None = None
    compute_capabilities: Sequence[str] = ()
    version_compatible: bool = False
    hardware_compatibility: str | None = None
    strip_weights: bool = False
    refit: bool = False
    # NVIDIA_TF32_OVERRIDE at the build. The program that loads the plan must then have the same value.
    tf32_override: int | None = None
    weak_typing: bool = False
    # "TYPE:FORMAT+FORMAT" by tensor name or pattern.
    io_formats: Mapping[str, str] = field(default_factory=dict)
    sparsity: bool = False
    # "+NAME" or "-NAME".
    tactic_sources: Sequence[str] = ()
    dla_core: int | None = None
    gpu_fallback: bool = False

    def __post_init__(self) -> None:
        normalized = {
            "precision": choice("precision", self.precision, PRECISIONS) or "onnx",
            "keep_fp32": tuple(sorted({str(name) for name in listed(self.keep_fp32)})),
            "workspace": byte_count("workspace", self.workspace),
            "aux_streams": _bounded("aux_streams", self.aux_streams, 2**31 - 1),
            "optimization_level": _bounded("optimization_level", self.optimization_level, 5),
            "compute_capabilities": tuple(sorted({_capability(each) for each in listed(self.compute_capabilities)})),
            "hardware_compatibility": choice("hardware_compatibility", self.hardware_compatibility, HARDWARE_LEVELS),
            "tf32_override": _bounded("tf32_override", self.tf32_override, 1),
            "io_formats": _io_formats(self.io_formats or {}),
            "tactic_sources": _tactic_sources(self.tactic_sources),
            "dla_core": _bounded("dla_core", self.dla_core, 255),
            **{name: switch(name, getattr(self, name)) for name in _SWITCHES},
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)
        if self.keep_fp32 and self.precision != "fp16":
            raise KilnError("keep_fp32 has no effect without fp16", 'Add precision="fp16", or drop it')
        if "current" in self.compute_capabilities and len(self.compute_capabilities) > 1:
            raise KilnError('the compute capability "current" cannot be listed with others', "Give it alone")
        if self.tf32_override not in (None, int(self.tf32)):
            raise KilnError(f"tf32_override={self.tf32_override} contradicts tf32={self.tf32}", "Change one of them")
        if self.keep_fp32 and (self.weak_typing or self.dla_core is not None):
            raise KilnError("keep_fp32 needs strong typing", "Set the layers' precision in a config_hook")
        if self.precision == "int8" and self.weak_typing:
            raise KilnError("int8 needs strong typing", "Drop weak_typing")
        if self.precision == "int8" and (self.refit or self.strip_weights):
            raise KilnError(
                "an int8 plan's weights could not be refitted from the float model",
                "Give a quantized model, and drop the precision option",
            )
        if self.gpu_fallback and self.dla_core is None:
            raise KilnError("gpu_fallback has no effect without dla_core", "Add that, or drop it")
        if self.precision != "fp16" and self.dla_core is not None:
            raise KilnError("a plan for a DLA is built in fp16", 'Give precision="fp16"')


def _io_formats(given: Any) -> dict[str, str]:
    form = rf"({'|'.join(IO_TYPES)})(:\w+(\+\w+)*)?"
    if not isinstance(given, Mapping) or not all(re.fullmatch(form, str(x).strip().lower()) for x in given.values()):
        raise KilnError(f"io_formats is {given!r}", 'Write it as {"images": "fp16:chw"}, with fp16 or fp32')
    texts = {str(name): str(value).strip().lower() for name, value in given.items()}
    return {name: text if ":" in text else f"{text}:chw" for name, text in texts.items()}


def _tactic_sources(given: Any) -> tuple[str, ...]:
    words = [word.strip().upper() for text in listed(given) for word in str(text).split(",")]
    if wrong := [word for word in words if not re.fullmatch(r"[+-]\w+", word)]:
        raise KilnError(f'tactic_sources holds "{wrong[0]}"', 'Write "+NAME" to add a source, or "-NAME" to remove it')
    return tuple(sorted({word[1:]: word for word in words}.values()))


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [] if value is None else [value]


def choice(option: str, value: Any, valid: Collection[str]) -> str | None:
    if value is None:
        return None
    for name in valid:
        if str(value).strip().lower().replace("-", "_") == name.replace("-", "_"):
            return name
    raise KilnError(f'{option} is "{value}"', f"Choose from: {', '.join(valid)}")


def switch(option: str, value: Any) -> bool:
    if value not in (True, False):  # The text "false" would otherwise switch it on.
        raise KilnError(f"{option} is {value!r}", "Give True or False")
    return bool(value)


def byte_count(option: str, value: Any) -> int | None:
    count = None if value is None else parse_size(str(value), option)
    if count is not None and not 0 < count < 2**63:
        raise KilnError(f"{option} is {value!r}", 'Give a number of bytes, or a size such as "512MiB" or "4GiB"')
    return count


def _bounded(option: str, value: Any, largest: int) -> int | None:
    if value is None or (type(value) is int and 0 <= value <= largest):
        return value
    raise KilnError(f"{option} is {value!r}", f"Give a whole number from 0 to {largest}")


def _capability(value: Any) -> str:
    text = str(value).strip().lower()
    if match := re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d)", text):
        return f"{match[1]}.{match[2]}"
    if text != "current":
        raise KilnError(f"{value!r} is not a compute capability", 'Write "8.9", "sm_89" or "current"')
    return text
