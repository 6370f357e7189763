"""Our CPU kernels as Arm code, under qemu."""

import numpy as np
import pytest

from modelkiln.core.receipt import read_receipt
from modelkiln.toolchain.cpu import this_machine
from tests.arm_support import arm_python
from tests.kernels import graphs, quantized_graphs
from tests.onnx_models import assert_same, oracle
from tests.support import Project

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(this_machine() != "x86_64", reason="on Arm, the other tests run these kernels"),
]

RUN = """
import modelkiln, numpy, threading
inputs, session = dict(numpy.load("in.npz")), modelkiln.Session("m.pkl", threads=2)
alone, shared = session.run(**inputs), session.run(**inputs)
assert all(numpy.array_equal(alone[name], shared[name]) for name in alone)
numpy.savez("out.npz", **shared)
programs = {call.src[0].arg.name for call in modelkiln.load("m.pkl")["run"].captured.linear.src}
print(*programs, sum(thread.name == "modelkiln" for thread in threading.enumerate()))
"""
REFUSED = "import modelkiln\ntry: modelkiln.load('m.pkl')\nexcept modelkiln.KilnError as error: print(error)"
KINDS = "average_pool concat conv depthwise group_norm layer_norm matmul max_pool mean resample softmax winograd_in"


def on_arm(cli, tmp_path, graph, cpu, *options):
    """The outputs of a cross build, the kinds of its kernels, and the names of its programs with its helpers' count."""
    cli("model", graph.save(tmp_path / "m.onnx"), "m.pkl", "--cpu", cpu, *options)
    kinds = {graphs.kind_of(kernel["name"]) for kernel in read_receipt(tmp_path / "m.pkl").details["kernels"]}
    np.savez("in.npz", **graph.inputs)
    # Under qemu the clang is the host's, which cannot tell what "native" is.
    settings = {"DEV": "CPU:CLANG:arm64,generic", "CACHELEVEL": 0}
    python = arm_python(tmp_path / "arm", "cortex-a53" if cpu == "cortex-a53" else "cortex-a76")
    ran = Project(tmp_path, "off").run(python, "-c", RUN, env=settings)
    return dict(np.load("out.npz")), kinds, ran.out.split()


def test_every_kind_of_kernel_agrees_with_onnxruntime_in_a_linked_program_on_two_threads(cli, tmp_path):
    graph = graphs.one_of_each_kind()
    graph.outputs.append(graph.node("MatMul", graph.input(200, 256), graph.weight(256, 256)))
    outputs, kinds, printed = on_arm(cli, tmp_path, graph, "cortex-a75")
    assert set(KINDS.split()) <= kinds and printed == ["joined_v2", "1"]
    assert_same(outputs, oracle(tmp_path / "m.onnx", graph.inputs), tolerance=1e-3)


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a55+dotprod"])
def test_integer_kernels_agree_with_onnxruntime(cli, tmp_path, cpu):
    outputs, kinds, _ = on_arm(cli, tmp_path, graph := quantized_graphs.one_of_each_kind(), cpu)
    assert {"int8_conv", "int8_matmul", "int4_blocks", "int8_recur"} <= kinds
    quantized_graphs.assert_right(outputs, tmp_path / "m.onnx", graph.inputs)
    if cpu.endswith("dotprod"):
        older = arm_python(tmp_path / "older", "cortex-a53")
        assert "which this CPU cannot run" in Project(tmp_path, "off").run(older, "-c", REFUSED).out


def test_float16_arithmetic(cli, tmp_path):
    graph = graphs.Graph(0)
    x = graph.node("Conv", graph.input(1, 3, 9, 8), graph.weight(21, 3, 3, 3), graph.weight(21), pads=[1, 0, 1, 2])
    graph.outputs += [x, graph.node("Tanh", graph.node("MatMul", graph.input(7, 203), graph.weight(203, 48)))]
    outputs, kinds, _ = on_arm(cli, tmp_path, graph, "cortex-a76", "--precision", "fp16")
    assert {"float16_conv", "float16_matmul"} <= kinds
    assert_same(outputs, oracle(tmp_path / "m.onnx", graph.inputs), tolerance=3e-2)
