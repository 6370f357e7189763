"""Build for Bazel's target platform, or refuse. The rules cannot know which machine will run an action."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from modelkiln.base.errors import KilnError
from modelkiln.toolchain.cpu import choose_cpu, this_machine

# Armv8.0, which every 64-bit Arm processor runs.
BASELINE_ARM = "cortex-a53"
_WITHOUT_CODE = ("expect", "release")
# The commands that have no --target.
_ONLY_TARGET = {"library": "cpu", "plan": "cuda"}


def flags_for(platform: Mapping[str, Any] | None, words: Sequence[str]) -> list[str]:
    """The flags that make a command build for `platform`, which gives a name, a cpu, an os and a device.

    `words` are modelkiln's own, without a script's arguments.
    """
    if platform is None or words[0] in _WITHOUT_CODE:
        return []
    given = dict(word.partition("=")[::2] for word in reversed(words))
    name, cpu, system = platform["name"], platform["cpu"], platform["os"]
    target = given.get("--target") or _ONLY_TARGET[words[0]]
    device = target.partition("-")[0]

    def refusal(cause: str, fix: str) -> KilnError:
        return KilnError(f"cannot be built for the platform {name}: {cause}", fix, f"this {words[0]}")

    # With no --platforms, a rule that names another machine's code gets that code.
    is_for_comma, named_cpu = "--package" in given or target == "qcom-ir3", given.get("--cpu", "native").lower()
    if platform["is_default"] and (is_for_comma or (device == "cpu" and named_cpu != "native")):
        return []
    if not (cpu and system):
        raise refusal("it has no CPU or system that modelkiln builds for", "Use x86_64 or aarch64, on linux or macos.")
    if device not in ("cpu", platform["device"] or device):
        raise refusal(f"its device is {platform['device']}, not {device}", "Set target_compatible_with on the rule.")
    if is_for_comma:  # Code for the comma device, wherever the action runs.
        if (system, cpu) != ("linux", "arm64"):
            raise refusal("QCOM artifacts run on aarch64 Linux", "Choose such a platform.")
        return []
    here = this_machine()
    crosses = (system, here, cpu, target) == ("linux", "x86_64", "arm64", "cpu")
    if system != sys.platform or (cpu != here and not crosses):
        raise refusal(
            f"{target} code for {cpu} {system} is not built on {here} {sys.platform}",
            "Register a modelkiln toolchain whose execution platform is such a machine, or name the machine that it "
            "is meant for with --platforms.",
        )
    if "--cpu" not in given:
        return [f"--cpu={BASELINE_ARM}"] if crosses else []
    if choose_cpu(given["--cpu"]).architecture.partition(",")[0] != cpu:
        raise refusal(f'cpu = "{given["--cpu"]}" is no {cpu} processor', "Choose it with select(), or leave it out.")
    return []
