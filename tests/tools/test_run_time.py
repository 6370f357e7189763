"""The benchmark's report says how its run ended."""

import json
import shutil
import sys

import onnx
import pytest

from tests.support import ROOT, wait_until
from tools.benchmarks.families import graphs
from tools.benchmarks.families.__main__ import with_peer
from tools.benchmarks.families.quantized import random_inputs
from tools.benchmarks.run_time.cases import Case, Entrant
from tools.benchmarks.run_time.turns import Contest

COMMAND = (sys.executable, "-m", "tools.benchmarks.run_time", "--rounds", "1", "--report")


@pytest.mark.slow
def test_a_stopped_run_keeps_the_cases_that_it_finished(project):
    report = project / "report.json"
    with project.start(*COMMAND, report, "dm_warp_1344x760", "dm_warp_1928x1208", cwd=ROOT) as process:
        wait_until(lambda: process.poll() or (report.exists() and json.loads(report.read_bytes())["cases"]), 600)
        process.terminate()
        assert "interrupted" in process.communicate()[0]
    saved = json.loads(report.read_bytes())
    assert saved["status"] == "interrupted" and saved["provenance"]["libraries"]["tinygrad"]
    figures = saved["cases"]["dm_warp_1344x760"]
    assert list(figures) == ["modelkiln", "plain script", "OpenCV"]
    assert all(each["agreement"] > 0.99 and each["host_bytes"] for each in figures.values())


def test_an_unknown_case_is_an_error(project):
    project.run(*COMMAND, project / "report.json", "resnet19", cwd=ROOT, fails=True)
    saved = json.loads((project / "report.json").read_bytes())
    assert saved["status"] == "error" and "resnet18" in saved["reason"]


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="needs a machine with no NVIDIA GPU")
def test_cuda_with_no_gpu_is_infeasible(project):
    project.run(*COMMAND, project / "report.json", "--target", "cuda", cwd=ROOT, fails=True)
    assert json.loads((project / "report.json").read_bytes())["status"] == "infeasible"


def test_a_peer_that_cannot_load_the_model_is_left_out(tmp_path):
    onnx.save(model := graphs.lstm(width=8, steps=2, layers=1), source := tmp_path / "m.onnx")
    entrants = {"first": Entrant("onnxruntime", source), "onnxruntime": Entrant("onnxruntime", source)}
    entrants["openvino"] = Entrant("openvino", tmp_path / "absent.onnx", optional=True)
    with Contest(Case(random_inputs(model), entrants, noise=0.01, threads=2), tmp_path) as contest:
        contest.wait_for_imports()
        figures = with_peer(contest.measure(1, on_gpu=False), contest.left_out)
    assert list(contest.left_out) == ["openvino"]
    assert (figures["peer"]["name"], figures["peer"]["difference"]) == ("onnxruntime", 0)
