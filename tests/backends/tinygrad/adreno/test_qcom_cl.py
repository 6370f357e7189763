"""The device's own settings on a real OpenCL runtime."""

import json
from pathlib import Path

import numpy as np
import pytest

from modelkiln import Target
from modelkiln.core.receipt import read_receipt
from tests import comma_models
from tests.onnx_models import floats, save
from tests.support import ROOT, opencl_variables

PEER = Path(__file__).with_name("upstream_counts.py")
FRAME = ["--frame", "64,48,128,64,32,12288", "--warp-to", "32x16"]
CAPTURES = """
import numpy as np
from tinygrad import Tensor
from modelkiln import Capture, Nv12

def build(policy):
    w = np.random.default_rng(0).standard_normal((64, 8)).astype(np.float32)
    weights = Tensor(w).realize()
    return {
        "product": Capture(lambda x: x @ weights, {"x": ((4, 64), "float32")}, oracle=lambda x: x @ w),
        "run_policy": Capture.onnx(policy),
        (64, 48): Capture.warp(Nv12.for_camera(64, 48), (32, 16), "yuv420"),
    }
"""


@pytest.fixture
def project(project):
    project.environment |= opencl_variables()
    return project


def counts_of(path):
    receipt = read_receipt(path)
    assert {check.status for check in receipt.checks} == {"passed"}
    return receipt.details["counts"]


def upstream(project, *arguments):
    return json.loads(project.python(PEER, *arguments, env={**Target("qcom-cl").all_settings, "PARALLEL": 0}).out)


def test_the_rehearsal_differs_from_the_device_build_in_its_device_alone():
    assert Target("qcom-cl").all_settings == {**Target("qcom").all_settings, "DEV": "CL"}


@pytest.mark.parametrize("target", [["opencl"], ["qcom", "--flags", "DEV=CL"]], ids=["opencl", "qcom"])
def test_other_ways_to_opencl(project, target):
    project.modelkiln("warp", *FRAME, "--output", "warp.pkl", "--target", *target)
    assert counts_of(project / "warp.pkl")["kernels"] == 1
    assert read_receipt(project / "warp.pkl").details["device"] == "CL"


def test_a_missing_runtime_is_named(project):
    command = ["warp", *FRAME, "--output", "warp.pkl", "--target", "qcom-cl"]
    assert "needs an OpenCL runtime" in project.modelkiln(*command, fails=True, env={"OPENCL_PATH": "missing.so"}).err


@pytest.mark.slow
@pytest.mark.parametrize("graph", [comma_models.driving, comma_models.monitoring, comma_models.vision])
def test_commas_kind_of_model_is_right_and_counts_no_more_than_upstream(project, graph):
    graph(project / "model.onnx")
    project.modelkiln("model", "model.onnx", "model.pkl", "--target", "qcom-cl")
    ours, theirs = counts_of(project / "model.pkl"), upstream(project, "model.onnx")
    assert all(0 < ours[name] <= theirs[name] for name in ("kernels", "read_image", "gated_read_image")), (ours, theirs)


@pytest.mark.slow
def test_commas_kind_of_model_builds_for_the_adreno(project):
    comma_models.driving(project / "model.onnx", 16, 32)
    project.modelkiln("model", "model.onnx", "model.pkl", "--target", "qcom-ir3")
    checks = {check.name: check.status for check in read_receipt(project / "model.pkl").checks}
    assert checks == {"outputs": "passed", "machine code": "not run"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [["luma", "--border-fill", "16"], ["yuv420", "--frames", "2"]], ids=["dm", "driving"]
)
def test_a_warp_counts_no_more_than_the_plain_script(project, layout):
    warp = [*FRAME, "--layout", *layout, "--output"]
    project.modelkiln("warp", *warp, "warp.pkl", "--target", "qcom-cl")
    theirs = upstream(project, ROOT / "tools/benchmarks/plain/compile_warp.py", *warp, "plain.pkl")
    ours = counts_of(project / "warp.pkl")
    assert ours["kernels"] == 1 and 0 < ours["memory_traffic"] <= theirs["memory_traffic"]


@pytest.mark.slow
def test_a_fused_capture_is_checked_at_half_precision(project):
    project.write("fused.py", CAPTURES)
    queue = "next_h = Concat<axis=0>(rest, y) "
    body = f"p = MatMul(h, w) y = ReduceMean<axes=[0]>(p) rest = Slice(h, one, end) {queue}"
    ports = "(float[4,8] h) => (float[1,8] y, float[4,8] next_h)"
    save(project / "p.onnx", f"{ports} {{ {body} }}", w=floats(8, 8), one=[1], end=[4])
    project.sconstruct('env.TinygradCapture("fused.pkl", "fused.py", files={"policy": "p.onnx"}, container="arena")')
    project.scons(env={"MODELKILN_TARGET": "qcom-cl"})
    assert counts_of(project / "fused.pkl")["read_image"] > 0


@pytest.mark.slow
def test_products_that_images_would_get_wrong(project):
    """Integers past float16's 2048, a batch that is broadcast, three dimensions, and bytes cast straight to halves."""
    graph = """
        (uint8[2,64] a, float[2,1,3,4] b, float[1,2,3,3,3] c, uint8[4,4] d)
        => (int32[2,2] p, float[2,3,3,2] q, float[1,2,2,2,2] r, float16[4,4] s, uint8[4,4] t) {
            p = MatMulInteger(a, bytes)  q = MatMul(b, batch)  r = Conv(c, cube)
            halves = Cast<to=10>(d)  s = MatMul(halves, square)  t = Max(d, d)
        }"""
    weights = {"batch": floats(3, 4, 2), "cube": floats(2, 2, 2, 2, 2), "square": floats(4, 4, dtype=np.float16)}
    save(project / "model.onnx", graph, bytes=np.full((64, 2), 251, np.uint8), **weights)
    assert ", verified" in project.modelkiln("model", "model.onnx", "model.pkl", "--target", "qcom-cl").out
