"""The job behind `modelkiln model --print-passes`."""

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.worker.model.builtin_frontend import BuiltinFrontend, tinygrad_backend
from modelkiln.backends.tinygrad.worker.model.compile import device_settings
from modelkiln.backends.tinygrad.worker.model.program import Program
from modelkiln.base.errors import about
from modelkiln.compiler.ir import Graph
from modelkiln.compiler.printer import Printer


def print_passes(task: jobs.PrintPasses) -> str:
    if task.stand_in:
        from modelkiln.backends.tinygrad.worker.adreno import stand_in

        stand_in.install()
    frontend, printer, texts = Program(task.model).frontend, Printer(), dict[str, str]()
    assert isinstance(frontend, BuiltinFrontend)

    def show(name: str, graph: Graph) -> None:
        texts[name] = printer.text(graph)

    with device_settings(task.model.arithmetic), about(task.model.display_name):
        frontend.compiler.attempts.retrying(lambda: frontend.compiler.graph(tinygrad_backend(), show))
    return "\n".join(
        f"== {name}: no change" if text == before else f"== {name}\n{text}"
        for (name, text), before in zip(texts.items(), ["", *texts.values()], strict=False)
    )
