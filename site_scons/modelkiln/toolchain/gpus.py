"""What a GPU target's kernels depend on: the chip and the vendor's compiler."""

import glob
import json
import os
import platform
import sys
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.toolchain.compilers import library_folders
from modelkiln.toolchain.cpu import choose_cpu
from modelkiln.toolchain.interpreter import Interpreter
from modelkiln.toolchain.programs import output_of

ADRENO = "/dev/kgsl-3d0"

CUDA_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_PATH")
_CUDA_PROBE = """
import ctypes, json, sys
cuda = ctypes.CDLL("libcuda.so.1")
if status := cuda.cuInit(0):
    sys.exit(f"cuInit gave error {status}")
name, numbers = ctypes.create_string_buffer(256), [ctypes.c_int() for _ in range(4)]
cuda.cuDeviceGetName(name, 256, 0)
cuda.cuDeviceComputeCapability(ctypes.byref(numbers[0]), ctypes.byref(numbers[1]), 0)
ctypes.CDLL(sys.argv[1]).nvrtcVersion(ctypes.byref(numbers[2]), ctypes.byref(numbers[3]))
print(json.dumps([name.value.decode(), *(number.value for number in numbers)]))
"""
_AMD_PROBE = """
import sys
sys.path[0] = sys.argv[1]
from tinygrad import Device
print("architecture", Device["AMD"].arch)
"""


@dataclass(frozen=True)
class Gpu:
    facts: dict[str, str]
    environment: dict[str, str] = field(default_factory=dict)
    has_images: bool = True


def find_cuda(interpreter: Interpreter, session: Session) -> Gpu:
    environment = {name: session.variables[name] for name in CUDA_VARIABLES if name in session.variables}
    toolkits = [*filter(None, [environment.get("CUDA_PATH")]), "/usr/local/cuda", "/opt/cuda"]
    folders = [f"{glob.escape(toolkit)}/{lib}" for toolkit in toolkits for lib in ("lib64", "targets/*/lib")]
    folders += map(glob.escape, library_folders(interpreter))
    folders += [f"{glob.escape(folder)}/nvidia/*/lib" for folder in interpreter.path]
    named = session.variables.get("NVRTC_PATH")

    def probe(watch: Watch) -> Json:
        watch(None)  # a card can be swapped with no file changing
        found = [named] if named else [p for folder in folders for p in sorted(glob.glob(f"{folder}/libnvrtc.so*"))]
        try:
            if not found:
                raise KilnError("libnvrtc is not installed")
            command = [interpreter.executable, "-I", "-S", "-c", _CUDA_PROBE, found[0]]
            answer = json.loads(output_of(command, {**interpreter.environment, **environment}))
        except KilnError as problem:
            raise KilnError(
                f"the cuda target needs an NVIDIA GPU, its driver and NVRTC: {problem}",
                "Install them, or set MODELKILN_TARGET=cpu.",
            ) from None
        return {"nvrtc": found[0], "answer": answer}

    found = session.remember(f"cuda {named} {folders} {environment}", probe)
    name, major, minor, nvrtc_major, nvrtc_minor = found["answer"]
    facts = {
        "hardware GPU": f"{name} sm_{major}{minor}",
        "toolchain NVRTC": f"{nvrtc_major}.{nvrtc_minor} {session.memo.sha256(found['nvrtc'])}",
    }
    return Gpu(facts, {**environment, "NVRTC_PATH": found["nvrtc"]})


def amd_architecture(interpreter: Interpreter, tree: Path, environment: dict[str, str], session: Session) -> str:
    """Such as "gfx1200". Over USB, tinygrad is the only driver, so it is asked."""

    def probe(watch: Watch) -> str:
        watch(None)  # a card can be swapped with no file changing
        command = [interpreter.executable, "-B", "-c", _AMD_PROBE, os.fspath(tree)]
        try:
            with session.workers.reserve(0, "AMD", session.reporting_waits()):  # only one process can open it
                answer = output_of(command, {**environment, "CACHELEVEL": "0"})
        except KilnError as problem:
            raise KilnError(
                f"this target needs an AMD GPU, and tinygrad opens none: {problem}",
                "Connect it, and stop the programs that use it.",
            ) from None
        return answer.rpartition("architecture ")[2].split()[0]

    return session.remember(f"amd {interpreter.executable} {tree} {environment['DEV']}", probe)


def find_metal(interpreter: Interpreter, session: Session) -> Gpu:
    if sys.platform != "darwin":
        raise KilnError("the metal target needs macOS", "Set MODELKILN_TARGET=cpu here.")
    # The Metal compiler ships with the system.
    return Gpu({"hardware GPU": choose_cpu("native").fact, "toolchain macOS": platform.mac_ver()[0]})


def find_qcom(interpreter: Interpreter, session: Session) -> Gpu:
    if not os.path.exists(ADRENO):
        raise KilnError(
            f"the qcom target needs the Adreno GPU ({ADRENO})",
            "Build on the device, or import what it built with COMMA_LAPTOP_CROSS_BUILD=1.",
        )
    model = Path("/sys/class/kgsl/kgsl-3d0/gpu_model")
    facts = {"hardware GPU": model.read_text().strip() if model.exists() else "Adreno"}
    for folder in library_folders(interpreter):
        if compiler := session.memo.sha256(os.path.join(folder, "libllvm-qcom.so")):
            facts.setdefault("toolchain libllvm-qcom", compiler)
    return Gpu(facts)


def find_mesa(interpreter: Interpreter, session: Session) -> Gpu:
    if "tinymesa" not in interpreter.versions:
        raise KilnError(
            "the qcom-ir3 target needs Mesa", f"Install it: {interpreter.executable} -m pip install tinymesa"
        )
    return Gpu(interpreter.facts("tinymesa"))
