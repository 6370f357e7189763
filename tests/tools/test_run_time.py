"""The benchmark's report says how its run ended."""

import json
import shutil
import sys

import pytest

from tests.support import ROOT, wait_until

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
