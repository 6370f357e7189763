"""The devices that we build for, and the tinygrad settings of each."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.backends.tinygrad.constants import RUNTIME_DEVICE, nanoseconds
from modelkiln.base.errors import KilnError

_COMMA_SETTINGS = {"IMAGE": "1", "FLOAT16": "1", "NOLOCALS": "1", "JIT_BATCH_SIZE": "0", "OPENPILOT_HACKS": "1"}

SETTINGS: dict[str, dict[str, str]] = {
    # The renderer and the CPU level are added once the toolchain is known.
    "cpu": {"DEV": "CPU"},
    # Kernels are launched by host programs, as on a GPU, so the bounded wait can be tried with none.
    "cpu-hcq": {"DEV": "CPU:CLANG", "HCQ2": "1", "HCQ_RUNTIME_DEV": RUNTIME_DEVICE},
    # comma's external GPU, with the settings of their build. It has never run on one.
    "amd-usb": {
        "DEV": "USB+AMD:LLVM",
        "FRAME_DEV": "CPU",
        "FLOAT16": "1",
        "JIT_BATCH_SIZE": "0",
        "GMMU": "0",
        "TC_OPT": "2",
        "TC_MIN_GLOBALS": "32",
        "OPENPILOT_HACKS": "1",
    },
    "cuda": {"DEV": "CUDA"},
    # JIT=2 turns off graph batching, which gives wrong outputs on Metal after buffers change.
    "metal": {"DEV": "METAL", "HCQ_RUNTIME_DEV": "CPU:CLANG", "JIT": "2"},
    "opencl": {"DEV": "CL"},
    "qcom": {"DEV": "QCOM", **_COMMA_SETTINGS},
    # A rehearsal of the device build, on any OpenCL device that has images.
    "qcom-cl": {"DEV": "CL", **_COMMA_SETTINGS},
    # Experimental: Mesa compiles for the Adreno 630, with no device. NOLOCALS would pick group sizes by timing.
    "qcom-ir3": {"DEV": "QCOM:IR3", "IMAGE": "1", "FLOAT16": "1", "JIT_BATCH_SIZE": "0", "OPENPILOT_HACKS": "1"},
}
AFFINITY = {"qcom": tuple(range(8))}
DRIVERS = ("builtin", "scripts")


def platform_target() -> str:
    """The default target for this operating system. No device is opened."""
    if sys.platform == "darwin":
        return "metal"
    return "qcom" if os.path.exists("/AGNOS") else "cpu"


@dataclass(frozen=True)
class Target:
    """A named target and the tools that build for it. Fields left out come from the MODELKILN_ variables."""

    name: str
    # tinygrad variables, over the target's own.
    settings: Mapping[str, str | int] = field(default_factory=dict, kw_only=True)
    compiler_tree: Path | str | None = field(default=None, kw_only=True)
    python: Path | str | None = field(default=None, kw_only=True)
    # Becomes XDG_CACHE_HOME, and holds CACHEDB.
    cache_dir: Path | str | None = field(default=None, kw_only=True)
    affinity: tuple[int, ...] | None = field(default=None, kw_only=True)
    # The instruction set of CPU kernels, such as "x86-64-v2", "cortex-a75" or "native".
    cpu: str | None = field(default=None, kw_only=True)
    # "scripts" runs the tree's own compile_onnx.py and compile_warp.py in place of our compile code.
    driver: str | None = field(default=None, kw_only=True)
    # Seconds after which a host program that waits for the device ends the process.
    bounded_wait: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", str(self.name).strip().lower())
        if self.name not in SETTINGS:
            raise KilnError(f'there is no target "{self.name}"', f"Choose from {', '.join(SETTINGS)}.")
        if self.driver not in (None, *DRIVERS):
            raise KilnError(f'there is no driver "{self.driver}"', f"Choose from {', '.join(DRIVERS)}.")
        if self.runs_scripts and self.name in ("cpu-hcq", "qcom-ir3"):
            raise KilnError(f'the {self.name} target cannot be built with driver="scripts"', "Use the builtin driver.")
        if self.bounded_wait is not None:
            object.__setattr__(self, "bounded_wait", nanoseconds(self.bounded_wait, "the bounded wait") / 1e9)
        if not isinstance(self.settings, Mapping) or not all(re.fullmatch(r"\w+", str(n)) for n in self.settings):
            raise KilnError(f"{self.settings!r} are not tinygrad settings", 'Give them as {"FLOAT16": 1}.')
        if self.affinity is not None:
            cores = tuple(self.affinity) if isinstance(self.affinity, tuple | list | range | set) else (None,)
            if not all(type(core) is int and core >= 0 for core in cores):
                raise KilnError(f"the affinity {self.affinity!r} is no list of cores", "Give one such as range(8).")
            object.__setattr__(self, "affinity", cores)

    @property
    def all_settings(self) -> dict[str, str]:
        own = {name: str(int(value) if isinstance(value, bool) else value) for name, value in self.settings.items()}
        return {**SETTINGS[self.name], **own}

    @property
    def device(self) -> str:
        """tinygrad's name for the default device: "AMD" for DEV=USB+AMD:LLVM."""
        return self.all_settings["DEV"].split(";")[0].rpartition("+")[2].partition(":")[0].upper()

    @property
    def runs_scripts(self) -> bool:
        """Whether a script does the compiling. None of our compile code runs then, so the tree is not probed."""
        return self.driver == "scripts"

    @property
    def is_for_comma(self) -> bool:
        """Whether this is the comma device's build, or a rehearsal of it."""
        return self.device == "QCOM" or self.name in ("qcom", "qcom-cl")

    @property
    def is_stand_in(self) -> bool:
        """Whether the host takes the GPU's place during the build."""
        return self.name == "qcom-ir3"

    @property
    def cores(self) -> tuple[int, ...]:
        return AFFINITY.get(self.name, ()) if self.affinity is None else self.affinity
