"""The checks that users give: a function for a script's outputs or for several artifacts, or an ONNX file."""

import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.worker.any_script import joined_copies
from modelkiln.backends.tinygrad.worker.redirect import Redirection
from modelkiln.backends.tinygrad.worker.staged import at_real_paths
from modelkiln.backends.tinygrad.worker.user_functions import function_in, load_with
from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.receipt import Check, receipt_path
from modelkiln.workers.process.context import noting_installed_imports


def check_script(task: jobs.CheckScript) -> list[Check]:
    os.chdir(task.folder)
    checks, loaded, first = [], None, task.files.staged[0]
    with at_real_paths(task.files) as whole_files:
        if task.loader:
            loaded = load_with(task.loader, first)
            checks.append(Check("loader", "passed", f"{task.loader[0].name}:{task.loader[1]} loaded it"))
        if task.model:
            checks.append(_against_onnx(first, task.model, loaded))
        if task.function:
            _call(*task.function, whole_files, "Nothing was published.")
            checks.append(Check("outputs", "passed", f"the project's own {task.function[0].name}:{task.function[1]}"))
    return checks


def check_together(task: jobs.CheckTogether) -> None:
    os.chdir(task.folder)
    redirection = Redirection({}, joined_copies(task.artifacts))
    redirection.install()
    _call(*task.function, task.artifacts, "Mend the artifacts or the test. A release that requires it is refused.")
    # They count by their contents, and a receipt differs from build to build.
    redirection.forget_reads({str(receipt_path(path)) for path in task.artifacts}.__contains__)


def _call(file: Path, name: str, paths: Sequence[Path], fix: str) -> None:
    """Call a check with the paths, or with nothing if it takes nothing."""
    function = function_in(file, name)
    if (
        inspect.isgeneratorfunction(function)
        or inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
    ):
        raise KilnError(
            f"{display_path(file)}:{name} would not run when it is called", "Write it with no `async` or `yield`."
        )
    try:
        with noting_installed_imports():
            result = function(*(paths if inspect.signature(function).parameters else ()))
        # numpy's False is another object than Python's.
        fault = None if result is None or result else f"it returned {result!r}"
    except (Exception, SystemExit) as error:
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".removesuffix(": ")
    if fault:
        raise CheckFailed(f"failed the check {display_path(file)}:{name} ({fault})", fix)


def _against_onnx(artifact: Path, spec: jobs.ModelSpec, loaded: Any) -> Check:
    from modelkiln.backends.tinygrad.internals.unpickle import prepared, unpickle
    from modelkiln.backends.tinygrad.worker.checks.model import check_model

    found = unpickle(artifact, None) if loaded is None else prepared(loaded, artifact)
    if found.keys() == {"run"} and hasattr(found["run"], "captured"):
        found = _as_compile3_writes(found["run"], spec)
    if not {"run", "input_specs", "output_specs"} <= found.keys():
        raise KilnError(
            "is no bare TinyJit, nor a dict with run, input_specs and output_specs, so an ONNX file cannot check it",
            "Give a function as the check.",
        )
    return check_model(found, spec, "outputs")


def _as_compile3_writes(jit: Any, spec: jobs.ModelSpec) -> dict[Any, Any]:
    """A bare model, whose ports come from its ONNX file. A dimension with no size is 1."""
    import numpy as np
    from tinygrad import Device

    from modelkiln.backends.tinygrad.internals import bare
    from modelkiln.backends.tinygrad.internals.buffers import to_tensor
    from modelkiln.onnx.preflight import scan

    graph = scan(spec.source, spec.display_name).graph
    inputs = {
        port.name: (
            tuple(size if isinstance(size, int) else 1 for size in port.shape or ()),
            port.dtype,
            Device.DEFAULT,
        )
        for port in graph.inputs
    }
    zeros = {name: to_tensor(np.zeros(*port[:2]), port[2]) for name, port in bare.passed_as(inputs).items()}
    output = (tuple(jit(**zeros).shape), graph.outputs[0].dtype, Device.DEFAULT)
    return bare.as_dict(jit, {"input_specs": inputs, "output_specs": {graph.outputs[0].name: output}})
