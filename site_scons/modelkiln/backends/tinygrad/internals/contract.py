"""The optimizations that use tinygrad's internals, and which of them a worker may use.

The build tests each one on the compiler tree (`recipes/probes.py`), and names those that fail in the environment.
"""

import os
from collections.abc import Collection, Mapping

VARIABLE = "MODELKILN_OPTIMIZATIONS_OFF"

STORAGE, KERNEL_CACHE, CAPTURE = "storage", "kernel cache", "capture"
KERNELS, LINKING, WARM_DEVICE = "kernels", "linking", "warm device"
# What the user loses while each is off, in the order in which they are tested.
COSTS = {
    STORAGE: "the file is larger, a load holds each weight twice, and two loads of one file share their buffers",
    KERNEL_CACHE: "each build compiles all its kernels, on one core",
    CAPTURE: "each build runs the model, tuning has no effect, and a receipt does not list the kernels",
    KERNELS: "products, convolutions and warps run at tinygrad's own speed",
    LINKING: "Python launches each CPU kernel, and a build that runs the model does so twice and stores its scratch",
    WARM_DEVICE: "each job opens the CPU device again",
}
NEEDS = {CAPTURE: (STORAGE, KERNEL_CACHE), LINKING: (KERNELS,)}


def turned_off() -> list[str]:
    return [name for name in os.environ.get(VARIABLE, "").split(",") if name]


def uses(optimization: str) -> bool:
    return optimization not in turned_off()


def searches_group_sizes(settings: Mapping[str, str], off: Collection[str]) -> bool:
    """Whether tinygrad's own search runs in place of ours. It needs tinygrad's cache of compiled kernels."""
    return settings.get("NOLOCALS", "0") != "0" and KERNEL_CACHE in off


def is_probed() -> bool:
    """False in the user's program, and behind a tree's own scripts."""
    return VARIABLE in os.environ


def assume_nothing_unless_probed() -> None:
    """Turn every optimization off for the rest of a job that runs our compiler on a tree which was not probed."""
    os.environ.setdefault(VARIABLE, ",".join(COSTS))
