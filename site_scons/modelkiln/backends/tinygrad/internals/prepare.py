"""What a freshly unpickled artifact needs before its first call. Works with any tinygrad tree."""

from typing import Any

from modelkiln.backends.tinygrad.constants import NOTE
from modelkiln.backends.tinygrad.internals.inventory import cpu_kernels
from modelkiln.backends.tinygrad.loader import captures_in, programs_in
from modelkiln.base.errors import KilnError
from modelkiln.toolchain.cpu import this_machine

# Filled only while a cross build is checked: what runs in place of each kernel, by that kernel's key.
host_kernels: dict[bytes, Any] = {}


def make_runnable(artifact: object, name: str, may_configure: bool) -> None:
    """Prepare each capture. `may_configure` says that tinygrad is unused so far, so settings may change."""
    for capture in captures_in(artifact).values():
        if not hasattr(getattr(capture, "_linear", None), "src"):
            continue
        if host_kernels:
            twins = {kernel: host_kernels[kernel.key] for kernel in cpu_kernels(capture._linear)}
            swapped = (c.replace(src=(twins.get(c.src[0], c.src[0]), *c.src[1:])) for c in capture._linear.src)
            capture._linear = capture._linear.replace(src=tuple(swapped))
        _require_this_machine(capture._linear, name)
        calls = capture._linear.src
        if any(part.arg == NOTE for call in calls for argument in call.src[1:] for part in argument.src[-1:]):
            _bind_addresses(capture, name, may_configure)
        elif renderers := {program.arg.target.renderer for program in programs_in(capture._linear, "QCOM")}:
            _choose_driver("IR3" in renderers, name, may_configure)


def _require_this_machine(linear: Any, name: str) -> None:
    """Refuse CPU code for another architecture, which would crash the process."""
    machine = this_machine()
    for program in programs_in(linear, "CPU"):
        architecture, _, cpu = program.arg.target.arch.partition(",")
        if architecture and architecture != machine:
            raise KilnError(
                f"was built for {architecture} ({cpu}), and this machine is {machine}",
                f"Load it on an {architecture} machine, or build it here with MODELKILN_CPU unset.",
                name,
            )


def _bind_addresses(capture: Any, name: str, may_configure: bool) -> None:
    from tinygrad.helpers import getenv

    from modelkiln.backends.tinygrad.internals import addresses

    if not getenv("HCQ2"):
        if not may_configure:
            raise KilnError(
                "was built for cpu-hcq, and tinygrad is already imported without HCQ2=1",
                "Set HCQ2=1, or load this file before anything imports tinygrad.",
                name,
            )
        addresses.switch_on()
    addresses.bind(capture)


def _choose_driver(is_mesas: bool, name: str, may_configure: bool) -> None:
    """Make DEV name the compiler that built the artifact, since the driver decodes binaries by DEV alone."""
    from tinygrad.helpers import DEV

    if (DEV.target("QCOM").renderer == "IR3") == is_mesas:
        return
    if not is_mesas:
        raise KilnError(
            "was built for qcom, and this process has DEV=QCOM:IR3",
            "Load it in a process with DEV=QCOM, and with no qcom-ir3 artifact.",
            name,
        )
    if not may_configure:
        raise KilnError(
            "was built for qcom-ir3, and tinygrad is already imported without DEV=QCOM:IR3",
            "Set DEV=QCOM:IR3, or load this file before anything imports tinygrad.",
            name,
        )
    DEV.value = "QCOM:IR3"
