"""The imports that a warm server does before it forks. Compiles and checks never share a server."""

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

    # A GPU context does not survive a fork, nor do the queue threads that HCQ2 and older trees start.
    if Device.DEFAULT == "CPU" and not uses_hcq2() and contract.is_probed() and contract.uses(contract.WARM_DEVICE):
        Device["CPU"]
    if task.purpose != "verify" and contract.uses(contract.CAPTURE):
        from modelkiln.backends.tinygrad.internals import containers, kernel_cache, trace  # noqa: F401
    if task.purpose == "compile with onnx":
        import onnx

        onnx.defs.has("Add")  # the first question builds every schema
