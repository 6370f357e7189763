"""Compile the twin with which a quantized model is checked."""

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.worker.steps import compile_artifact
from modelkiln.workers.process import context


def compile_twin(task: jobs.CompileTwin) -> jobs.Compiled:
    # A cross build leaves its host kernels in the scratch folder, where the artifact's already are.
    context.scratch = task.compile.artifact.parent
    context.scratch.mkdir(exist_ok=True)
    return compile_artifact(task.compile)
