"""What a receipt says about an artifact's target and checks, and the form in which it is shipped."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePath
from typing import Any

from modelkiln.backends.tinygrad.recipes.target import SETTINGS, Target
from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import Check, Receipt

PLAN_DEVICE = "CUDA"
MESA_TARGET = "qcom-ir3"
# tinygrad devices that no target is named for, but that settings or other tools build for.
OTHER_DEVICES = ("amd", "cl", "dsp", "hip", "nv", "webgpu")
# The backends whose receipts name a target and a device.
_WITH_TARGETS = ("tinygrad", "c")
# Fields of a recipe that say where the tools lay on the machine that built it, or how its files were split there.
_LOCAL_FIELDS = frozenset({"compiler_tree", "python", "cache_dir", "chunk_size"})


def target_of(receipt: Receipt) -> str:
    if receipt.backend not in _WITH_TARGETS:
        return receipt.backend
    return str(receipt.details.get("target") or receipt.details.get("device") or "unknown").lower()


def device_in(receipt: Receipt) -> str:
    return str(receipt.details.get("device")).upper() if receipt.backend in _WITH_TARGETS else PLAN_DEVICE


def checked_target(text: str) -> str:
    known = (*SETTINGS, "tensorrt", *OTHER_DEVICES)
    if (name := text.strip().lower()) not in known:
        raise KilnError(f'there is no target or device "{text}"', f"Choose from {', '.join(known)}.")
    return name


def device_of(target: str) -> str:
    if target == "tensorrt":
        return PLAN_DEVICE
    return Target(target).device if target in SETTINGS else target.upper()


def failed_checks(name: str, checks: Iterable[Check]) -> Iterator[KilnError]:
    for check in checks:
        if check.status == "failed":
            yield KilnError(f'failed its check "{check.name}" ({check.note})', "Build it again.", name)


def device_faults(name: str, devices: Collection[str], targets: Collection[str]) -> Iterator[KilnError]:
    expected = {device_of(target) for target in targets}
    if targets and not set(devices) <= expected:
        yield KilnError(
            f"is for {' and '.join(sorted(devices))}, not for {' or '.join(sorted(expected))}",
            f"Build it for the target {' or '.join(sorted(targets))}.",
            name,
        )


def built_by_mesa(receipt: Receipt) -> bool:
    return target_of(receipt) == MESA_TARGET or ":IR3" in receipt.key.facts.get("setting DEV", "").upper()


def adreno_faults(name: str, is_mesas: bool, targets: Collection[str]) -> Iterator[KilnError]:
    """Report a mix-up of qcom and qcom-ir3, whose code the driver cannot tell apart."""
    built = MESA_TARGET if is_mesas else "qcom"
    if built not in targets and (others := sorted(target for target in targets if device_of(target) == "QCOM")):
        yield KilnError(f"was built for {built}, not for {others[0]}", f"Build it for the target {others[0]}.", name)


def opencl_faults(name: str, built: str, device: str, targets: Collection[str]) -> Iterator[KilnError]:
    """Report a mix-up of opencl and qcom-cl, which share a device."""
    wanted = {"opencl", "qcom-cl"}.intersection(targets)
    if wanted and device == "CL" and built not in targets:
        yield KilnError(
            f"was built for {built}, not for {min(wanted)}", f"Build it for the target {min(wanted)}.", name
        )


def cpu_in(receipt: Receipt) -> str:
    """The CPU that an artifact's code is for, such as "arm64,cortex-a75". Empty if the receipt does not say."""
    cpu = str(receipt.details.get("cross_cpu") or receipt.key.facts.get("setting DEV", "").split(":", 2)[-1])
    # Trees before April 2026 take no CPU in DEV, and compile for the machine that they run on.
    architecture, is_native, _ = receipt.key.facts.get("hardware CPU", "").partition(" native ")
    return cpu if "," in cpu else f"{architecture},native" if is_native else ""


def architecture_in(receipt: Receipt) -> str:
    return cpu_in(receipt).partition(",")[0]


def portable_recipe(encoded: Any) -> Any:
    """The recipe without the checkout's paths. `modelkiln verify` looks for sources beside the artifact."""
    if isinstance(encoded, list):
        return [portable_recipe(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if "$path" in encoded:
        return {"$path": PurePath(str(encoded["$path"])).name}
    if "original" in encoded:  # an import from a package
        return portable_recipe(encoded["original"])
    return {name: None if name in _LOCAL_FIELDS else portable_recipe(item) for name, item in encoded.items()}
