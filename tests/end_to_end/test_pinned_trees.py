"""Our kernels and the kernel cache on real trees of 2026. 0.12 keeps a capture as a list, and 0.13 as a UOp."""

import shutil

import numpy as np
import pytest

from modelkiln.backends.tinygrad.recipes.capture import CaptureRecipe
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.core.pipeline import build
from modelkiln.core.receipt import read_receipt
from modelkiln.shipping.release.needs import needs_of
from modelkiln.toolchain.cpu import this_machine
from tests.kernels.graphs import Graph
from tests.kit import model_recipe
from tests.onnx_models import assert_same, floats, oracle, save
from tests.support import Project
from tests.trees import release

VERSIONS = ["0.12.0", "0.13.0"]
NO_GPU = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
# A fork's loader, which has tinygrad alone. It prints how many launches a call makes.
PLAIN_LOADER = """
import pickle, sys, numpy
from tinygrad import GlobalCounters, Tensor
artifact = pickle.load(open("m.pkl", "rb"))
for _ in range(3):
    inputs = {name: Tensor(array).realize() for name, array in numpy.load("inputs.npz").items()}
    specs = artifact["output_specs"]
    outputs = {name: Tensor(numpy.zeros(shape, dtype)).realize() for name, (shape, dtype, _) in specs.items()}
    GlobalCounters.reset()
    artifact["run"](output_buffers=outputs, **inputs)
print(GlobalCounters.kernel_count, "modelkiln" in sys.modules)
numpy.savez("outputs.npz", **{name: tensor.numpy() for name, tensor in outputs.items()})
"""
TWO_WARPS = """
from modelkiln import Capture, Nv12
def build():
    return {str(fill): Capture.warp(Nv12.for_camera(64, 48), (32, 16), border_fill=fill) for fill in (1, 2)}
"""


def network(seed=0):
    """Our kernels read each other's outputs, an input that tinygrad's kernel reads too, and a slice of an input."""
    graph = Graph(seed)
    x = graph.input(1, 3, 12, 10)
    for channels in (3, 16):
        x = graph.node("Relu", graph.node("Conv", x, graph.weight(16, channels, 3, 3), graph.weight(16), pads=[1] * 4))
    rows = graph.input(4, 24)
    product = graph.node("MatMul", graph.node("Softmax", graph.node("MatMul", rows, graph.weight(24, 24))), "w4")
    part = graph.node("Slice", graph.input(4, 24), *(graph.node("Constant", value_ints=[at]) for at in (1, 3)))
    graph.outputs += [x, graph.node("Max", product, rows), graph.node("Softmax", part)]
    return graph


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=NO_GPU)])
def test_our_kernels_are_compiled_once_and_run_on_each_tree(session, tmp_path, target):
    graph, loader = network(), Project(tmp_path, "off")
    source = graph.save(tmp_path / "m.onnx")
    inputs = {name: floats(*array.shape, seed=7) for name, array in graph.inputs.items()}
    np.savez(tmp_path / "inputs.npz", **inputs)
    first = build(model_recipe(tmp_path / "m.pkl", source, Target(target)), session).receipt
    ours = [each for each in first.details["kernels"] if not each["name"].startswith(("E", "r"))]
    assert len(ours) >= 4
    for version in VERSIONS:
        on_tree = Target(target, compiler_tree=release(version))
        receipt = build(model_recipe(tmp_path / "m.pkl", source, on_tree), session).receipt
        assert [check.status for check in receipt.checks] == ["passed"]
        assert not receipt.details["pieces_off"].keys() & {"kernel cache", "kernels", "linking"}
        if target == "cpu" and this_machine() == "x86_64":  # An install must know it, though 0.12 takes no level.
            assert needs_of(receipt).cpu.startswith("x86_64,x86-64")
        assert receipt.cost["kernels"]["reused"] >= len(ours)
        settings = {"PYTHONPATH": release(version), "DEV": target.upper()}
        assert loader.python("-c", PLAIN_LOADER, env=settings).out == "1 False\n"
        assert_same(dict(np.load(tmp_path / "outputs.npz")), oracle(source, inputs), 1e-3)


@pytest.mark.parametrize("version", VERSIONS)
def test_two_warps_that_differ_only_in_their_code_share_a_file(session, tmp_path, version):
    (script := tmp_path / "script.py").write_text(TWO_WARPS)
    recipe = CaptureRecipe(
        output=tmp_path / "c.pkl", script=script, target=Target("cpu", compiler_tree=release(version))
    )
    receipt = build(recipe, session).receipt
    assert [check.status for check in receipt.checks] == ["passed"] * 2 and receipt.details["counts"]["kernels"] == 2


@pytest.mark.parametrize("version", VERSIONS)
def test_new_weights_generate_no_kernel(session, tmp_path, version):
    target, graph = Target("cpu", compiler_tree=release(version)), network(seed=1)  # not the other test's model
    build(model_recipe(tmp_path / "m.pkl", graph.save(tmp_path / "m.onnx"), target), session)
    graph.weights = {name: weight / 2 for name, weight in graph.weights.items()}
    again = build(model_recipe(tmp_path / "m.pkl", graph.save(tmp_path / "m.onnx"), target), session)
    assert again.how == "compiled" and again.receipt.cost["kernels"]["generated"] == 0


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "text",
    [
        "(float[0,3] x) => (float[0,3] y) { y = Relu(x) }",
        "(bfloat16[2,3] x) => (bfloat16[3,2] y) { y = Transpose(x) }",
    ],
    ids=["no element", "bfloat16"],
)
def test_a_model_at_the_edge_of_what_a_jit_takes(cli, tmp_path, version, text):
    save(tmp_path / "m.onnx", text)
    cli("model", "m.onnx", "m.pkl", "--compiler-tree", release(version))
    assert [check.status for check in read_receipt(tmp_path / "m.pkl").checks] == ["passed"]
