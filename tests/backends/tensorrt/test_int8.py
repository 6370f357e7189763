"""Plans that are quantized from samples."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.backends.tensorrt import models
from tests.backends.tensorrt.models import receipt, statuses
from tests.backends.tensorrt.test_real_builder import without_gpu

GRAPH = """g (float[n,4,8,8] x) => (float[n,4] y) {
    a = Conv(x, w, b)  r = Relu(a)  s = Add(r, x)  t = ConvTranspose(s, w)  p = GlobalAveragePool(t)  f = Flatten(p)
    g = Gemm(f, m, b)  y = MatMul(g, m)
}"""
OPTIONS = ("--precision", "int8", "--profile", "n=1:2:4")


@pytest.fixture
def onnx(cli, tmp_path):
    random = np.random.default_rng(50)
    np.savez("real.npz", x=random.normal(size=(4, 4, 8, 8)).astype(np.float32))
    shapes = {"w": (4, 4, 1, 1), "b": (4,), "m": (4, 4)}
    weights = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    return models.write(tmp_path / "m.onnx", GRAPH, weights, external=True)


@without_gpu
def test_the_real_builder_takes_the_quantized_graph_and_new_samples_make_it_stale(plan, cli, onnx):
    assert "int8 needs real inputs" in plan(onnx, "m.plan", *OPTIONS, fails=True).err
    options = (*OPTIONS, "--sample", "real.npz", "--compute-capability", "8.9")
    error = plan(onnx, "m.plan", *options, "--metric", "max_error<=1e-6", fails=True).err
    assert 'in int8, on the CPU, on 1 sample against m.onnx, max_error of "y"' in error

    assert "NOT verified" in plan(onnx, "m.plan", *options).out
    assert receipt("m.plan")["details"]["quantized"] == {"Conv": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1}
    found = statuses("m.plan")
    assert (found["int8 quantization"], found["sample"], found["accuracy"]) == ("passed", "not run", "not run")
    np.savez("real.npz", x=np.ones((1, 4, 8, 8), np.float32))
    assert "real.npz changed" in cli("why", "m.plan").out


def test_verify_holds_a_deployed_plan_to_its_int8_graph_and_to_the_float_model(cli, machine, onnx):
    options = (*OPTIONS, "--sample", "real.npz", "--metric", "cosine>=0.999")
    cli("plan", onnx, "out/m.plan", *machine("rtx", gpu="").flags, *options)
    shutil.move("out", "robot")
    for file in (onnx, "weights 0.bin", "real.npz"):
        shutil.move(file, "robot")
    assert Path("robot/m.plan.int8.onnx").exists()
    assert "whole, verified" in cli("verify", "robot/m.plan", "--python", machine("rtx").python).out
    checks = {check["name"]: check for check in receipt("robot/m.plan")["checks"]}
    assert {check["status"] for check in checks.values()} == {"passed"} and "int8 quantization" in checks
    assert "against m.onnx, cosine" in checks["accuracy"]["note"]
