"""What needs a GPU, or TensorRT 10 or 11, against fakes that are held to the signatures of NVIDIA's bindings."""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from modelkiln.core import workspace
from tests.backends.tensorrt import models
from tests.backends.tensorrt.fakes.held import held_to
from tests.backends.tensorrt.models import PROFILE, receipt, statuses
from tests.support import wait_until

VERSIONS = ["10.0.1", "10.16.1.11", "11.4.0.106", "rtx"]


def test_a_fake_takes_only_what_the_real_class_takes(rtx):
    import tensorrt_rtx

    class IExecutionContext(held_to(tensorrt_rtx)):
        def set_tensor_address(self, *arguments):
            return True

        def execute_async_v9(self):
            return True

    assert IExecutionContext().set_tensor_address("x", 1)
    for arguments in [("x",), (1, "x"), ("x", 1, 2)]:
        with pytest.raises(TypeError):
            IExecutionContext().set_tensor_address(*arguments)
    with pytest.raises(AttributeError):
        IExecutionContext().execute_async_v9()


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_gets_every_option_and_passes_every_check(cli, machine, shared_library, tmp_path, version):
    here, onnx = machine(version), models.dense(tmp_path / "m.onnx", batch="n")
    options = ["--workspace", "1GiB", "--aux-streams", "2", "--optimization-level", "5", "--strip-weights"]
    options += ["--plugin", shared_library(tmp_path / "libops.so", "void getCreators() {}")]
    if version != "rtx":
        options += ["--version-compatible", "--hardware-compatibility", "ampere_plus"]
    ran = cli("plan", onnx, "m.plan", *here.flags, *options, *PROFILE, "--profile", "x=9x4:9x4:12x4")
    assert ", verified" in ran.out
    told = here.told("m.plan")
    assert told["flags"] == ["REFIT_IDENTICAL", "STRIP_PLAN", *["VERSION_COMPATIBLE"] * (version != "rtx")]
    assert (told["typed"], told["workspace"], told["aux_streams"], told["level"]) == (True, 1 << 30, 2, 5)
    assert told["hardware"] == (None if version == "rtx" else "AMPERE_PLUS")
    assert told["profiles"] == [{"x": [[1, 4], [2, 4], [8, 4]]}, {"x": [[9, 4], [9, 4], [12, 4]]}]
    assert list(statuses("m.plan").values()) == ["passed"] * 9
    assert receipt("m.plan")["details"]["plugins"][0]["creators"] == ["kiln::Scale version 1"]
    assert receipt("m.plan")["details"]["gpu"].items() >= {"name": "Fake L4", "capability": "8.9"}.items()


@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[2]])
def test_each_version_names_the_node_that_it_cannot_parse(cli, machine, tmp_path, version):
    (here := machine(version)).faults(unparsable=True)
    error = cli("plan", models.dense(tmp_path / "m.onnx", seed=24), "m.plan", *here.flags, fails=True).err
    assert 'node "t" (MatMul): Assertion failed: no such luck' in error


@pytest.mark.slow
def test_fp16_is_a_flag_in_10_and_a_converted_graph_in_11(cli, machine, tmp_path):
    import onnx

    source = models.dense(tmp_path / "m.onnx")
    cli("plan", source, "10.plan", *machine().flags, "--fp16", "--tf32", "--refit")
    told = machine().told("10.plan")
    assert (told["typed"], told["flags"]) == (False, ["FP16", "REFIT", "TF32"])
    cli("plan", source, "11.plan", *machine("11.4.0.106").flags, "--fp16")
    told = machine().told("11.plan")
    weights = onnx.ModelProto.FromString(told["onnx"]).graph.initializer
    assert (told["typed"], [tensor.data_type for tensor in weights]) == (True, [onnx.TensorProto.FLOAT16])
    assert set(statuses("11.plan").values()) == {"passed"}


@pytest.mark.parametrize(
    ("faults", "error"),
    [
        ({"wrong_at": [8, 3]}, 'at profile 0 max, output "y" differs from onnxruntime'),
        ({"unloadable": True}, "cannot deserialize it: Serialization (bad magic)"),
    ],
)
def test_a_plan_that_fails_a_check_is_not_published(cli, machine, tmp_path, faults, error):
    (here := machine()).faults(**faults)
    onnx = models.dense(tmp_path / "m.onnx", batch="n", seed=20)
    assert error in cli("plan", onnx, "m.plan", *here.flags, *PROFILE, fails=True).err
    assert not Path("m.plan").exists()


def test_shape_inputs_data_dependent_outputs_and_a_sample(cli, machine, tmp_path):
    graph = "g (float[1,1] x, int64[2] size) => (float[a,b] y, int64[2,c] at) { y = Expand(x, size)  at = NonZero(y) }"
    np.savez("real.npz", x=np.float32([[0]]), size=np.int64([3, 2]))
    options = ["--profile", "size=1x1:2x3:4x9", "--sample", "real.npz"]
    cli("plan", models.write(tmp_path / "m.onnx", graph), "m.plan", *machine().flags, *options)
    assert machine().told("m.plan")["profiles"] == [{"values of size": [[1, 1], [2, 3], [4, 9]]}]
    assert list(statuses("m.plan").items())[-2:] == [("profile 0 max", "passed"), ("sample", "passed")]


@pytest.mark.slow
def test_another_gpu_or_version_neither_reuses_nor_loads_the_plan(cli, machine, tmp_path):
    cli("plan", models.dense(tmp_path / "m.onnx", seed=21), "m.plan", *machine().flags)
    turing, newer = machine(gpu="7 5 16 Fake T4"), machine("11.4.0.106")
    assert "GPU Fake L4 8.9 -> Fake T4 7.5" in cli("why", "m.plan", "--python", turing.python).out
    assert "tensorrt 10.16.1.11 -> 11.4.0.106" in cli("why", "m.plan", "--python", newer.python).out
    assert "but this GPU is 7.5 (Fake T4)" in cli("verify", "m.plan", "--python", turing.python, fails=True).err
    assert "but this machine has 11.4.0.106" in cli("verify", "m.plan", "--python", newer.python, fails=True).err
    refused = cli("plan", "m.onnx", "m.plan", *turing.flags, "--min-gpu-memory", "20GiB", fails=True)
    assert "but Fake T4 has 16.0 GiB" in refused.err
    assert "no GPU is usable" in cli("plan", "m.onnx", "m.plan", *machine(gpu="").flags, fails=True).err


@pytest.mark.slow
def test_verify_finishes_the_checks_on_the_deployment_machine(cli, machine, tmp_path):
    onnx = models.dense(tmp_path / "m.onnx", batch="n", seed=22)
    assert "NOT verified" in cli("plan", onnx, "out/m.plan", *machine("rtx", gpu="").flags, *PROFILE).out
    shutil.move("out", tmp_path / "robot" / "models")

    def verify(gpu, **options):
        return cli("verify", "robot/models/m.plan", "--python", machine("rtx", gpu).python, **options).out

    assert "it was not built for this compute capability" in verify("9 0 80 Fake H100", fails=True)
    partly = verify("8 9 24 Fake L4", fails=True)
    assert "context: passed" in partly and "put it beside the plan" in partly
    shutil.copy(onnx, "robot/models")
    assert "whole, verified" in verify("8 9 24 Fake L4")
    assert set(statuses("robot/models/m.plan").values()) == {"passed"}


@pytest.mark.slow
def test_timings_are_kept_for_each_gpu_and_damaged_ones_are_dropped(cli, machine, session, tmp_path):
    def known(operator, here):
        onnx = models.write(tmp_path / "m.onnx", f"g (float[4] x) => (float[4] y) {{ y = {operator}(x) }}")
        cli("plan", onnx, "m.plan", *here.flags)
        return here.told("m.plan")["timings known"]

    here = machine(gpu="8 6 24 Fake A10")
    assert known("Sin", here) == []
    assert known("Cos", machine(gpu="7 5 16 Fake T4")) == []
    assert known("Abs", here) == ["Sin"] and receipt("m.plan")["cost"]["timings_reused"]
    for entry in filter(Path.is_file, (session.blob_cache.folder / "timings").iterdir()):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert known("Neg", here) == []
    here.faults(refuses_timings=True)
    assert known("Exp", here) == []


def test_builds_that_overlap_merge_their_timings(machine, project):
    script = """
        import sys, threading
        from pathlib import Path
        from modelkiln.backends.tensorrt.runtime.api import Api
        from modelkiln.backends.tensorrt.worker.timing import TimingCache
        from modelkiln.base.blob_cache import BlobCache

        api, gpu = Api("tensorrt"), {"name": "L4", "capability": "8.9", "cuda": "12.8"}

        def start():
            return TimingCache(api, api.trt.Builder(api.logger).create_builder_config(), gpu, BlobCache(Path("shelf")))

        caches = [start() for _ in range(8)]
        for number, cache in enumerate(caches):
            cache._cache._entries.add(number)
        threads = [threading.Thread(target=cache.save) for cache in caches]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        sys.stdout.buffer.write(start()._cache.serialize())
    """
    here = machine()
    ran = project.run(here.python, project.write("merge.py", script), env={"LD_LIBRARY_PATH": here.site / "gpu/lib"})
    assert json.loads(ran.out) == list(range(8))


def test_progress_comes_from_the_monitor(cli, machine, tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "PROGRESS_SECONDS", 0)
    (here := machine()).faults(steps=5)
    ran = cli("plan", models.dense(tmp_path / "m.onnx", seed=23), "m.plan", *here.flags)
    assert "m.plan: compiling, Building engine, step 5 of 5" in ran.out


def test_ctrl_c_stops_the_builder_and_leaves_nothing(machine, project):
    (here := machine()).faults(steps=100_000)
    (marker := here.folder / "builder pid").unlink(missing_ok=True)
    models.dense(project / "m.onnx")
    command = [sys.executable, "-m", "modelkiln", "plan", "m.onnx", "m.plan", *here.flags]
    # A shell that runs the tests in the background has them ignore SIGINT.
    with project.start(*command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as build:
        try:
            builder = int(wait_until(lambda: build.poll() or (marker.exists() and marker.read_text())))
            build.send_signal(signal.SIGINT)
            assert build.communicate(timeout=120)[1] == "modelkiln: interrupted.\n"
        finally:
            build.kill()
    assert build.returncode == 130
    wait_until(lambda: not psutil.pid_exists(builder))
    assert [path.name for path in project.folder.iterdir()] == ["m.onnx"]
