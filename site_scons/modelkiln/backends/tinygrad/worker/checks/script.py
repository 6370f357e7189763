"""Check a script's outputs with the user's function, or the first of them against an ONNX file."""

import os
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.worker.any_script import side_by_side
from modelkiln.backends.tinygrad.worker.user_functions import function_in, load_with
from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.receipt import Check
from modelkiln.workers.process import context


def check_script(task: jobs.CheckScript) -> list[Check]:
    os.chdir(task.folder)
    checks, loaded = [], None
    if task.loader:
        loaded = load_with(task.loader, task.staged[0])
        checks.append(Check("loader", "passed", f"{task.loader[0].name}:{task.loader[1]} loaded it"))
    if task.model:
        checks.append(_against_onnx(task.staged[0], task.model, loaded))
    if task.function:
        links = side_by_side(task.outputs, context.scratch / "checked").values()
        for link, file in zip(links, task.staged, strict=True):
            link.symlink_to(file)
        checks.append(_by_function(*task.function, list(links)))
    return checks


def _by_function(file: Path, name: str, outputs: list[Path]) -> Check:
    function = function_in(file, name)
    try:
        # numpy's False is another object than Python's.
        fault = None if (result := function(*outputs)) is None or result else f"it returned {result!r}"
    except (Exception, SystemExit) as error:
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".removesuffix(": ")
    if fault:
        raise CheckFailed(f"failed the check {display_path(file)}:{name} ({fault})", "Nothing was published.")
    return Check("outputs", "passed", f"the project's own {file.name}:{name}")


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
