"""Runs the compiler up to its last pass, for any machine. Nothing is compiled to machine code."""

from dataclasses import replace

from modelkiln.backends.tinygrad.recipes.admission import admit
from modelkiln.backends.tinygrad.worker.model.builtin_frontend import tinygrad_backend
from modelkiln.compiler.model import Compiler
from modelkiln.onnx.preflight import scan


def kernels_for(source, machine, **shapes):
    model = scan(source, source.name)
    graph = Compiler(model, source.parent, admit(model, shapes, {})).graph(replace(tinygrad_backend(), machine=machine))
    return [node.kernel for node in graph.nodes if node.kernel]
