"""The imports that a warm server does before it forks. It patches nothing, so compiles and checks can share it."""

import contextlib
import importlib
import os

from modelkiln.backends.tinygrad.constants import uses_hcq2
from modelkiln.backends.tinygrad.internals import contract
from modelkiln.backends.tinygrad.recipes import jobs


def warm_up(task: jobs.WarmUp) -> None:
    import numpy.random  # noqa: F401

    if task.purpose in ("onnxruntime", "any oracle"):
        reference = ("onnx.reference.ops", "onnx.reference.ops.aionnxml") if task.purpose == "any oracle" else ()
        for module in ("onnxruntime", *reference):
            with contextlib.suppress(ImportError):  # the job reports an oracle that is missing
                importlib.import_module(module)
        return
    if contract.searches_group_sizes(os.environ, contract.turned_off()):
        return  # each job has its own CACHEDB, which tinygrad reads as it is imported
    from tinygrad import Device

    is_probed = contract.is_probed()
    # A GPU context does not survive a fork, nor do the queue threads that HCQ2 and older trees start.
    if Device.DEFAULT == "CPU" and not uses_hcq2() and is_probed and contract.uses(contract.WARM_DEVICE):
        Device["CPU"]
    elif Device.DEFAULT == "CPU":
        _import_cpu_runtime()
    if is_probed and contract.uses(contract.KERNEL_CACHE):
        from modelkiln.backends.tinygrad.internals import tuned_kernels  # noqa: F401

        _compile_schedulers_rules()
    if is_probed and contract.uses(contract.CAPTURE):
        from modelkiln.backends.tinygrad.internals import containers, trace  # noqa: F401
    if task.purpose == "tinygrad and onnx":
        import onnx

        onnx.defs.has("Add")  # the first question builds every schema


def _import_cpu_runtime() -> None:
    """Import what opening the device would, which is nearly all of its cost."""
    uses_llvm = "LLVM" in os.environ.get("DEV", "") or os.environ.get("CPU_LLVM") == "1"
    for module in ("ops_cpu", "graph.hcq", *["autogen.llvm"] * uses_llvm):
        with contextlib.suppress(Exception):  # the job reports a real fault
            importlib.import_module(f"tinygrad.runtime.{module}")


def _compile_schedulers_rules() -> None:
    """tinygrad compiles each rewrite rule when it first uses it. Nothing runs here, and no real device may open."""
    import numpy as np
    from tinygrad import Context, Tensor

    with contextlib.suppress(Exception), Context(ALLOW_DEVICE_USAGE=0):
        x = Tensor(np.zeros((2, 2), np.float32))
        (getattr(y := (x.T + x).sum(0), "schedule_linear", None) or y.schedule)()
