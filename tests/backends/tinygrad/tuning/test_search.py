import signal
import sys

import pytest
from tinygrad import Device, Tensor

import modelkiln
from modelkiln.backends.tinygrad.internals.choices import program_for
from modelkiln.backends.tinygrad.internals.trial import Trial
from modelkiln.backends.tinygrad.recipes.model import ModelRecipe
from modelkiln.backends.tinygrad.recipes.tuning_file import Section, read_tuning, save_section
from modelkiln.core.receipt import read_receipt
from tests.onnx_models import assert_right, floats, save
from tests.support import wait_until

INPUTS = {"x": floats(12, 32)}


def product(path, seed=0, channels=32):
    graph = f"(float[12,32] x) => (float[12,{channels}] y) {{ y = MatMul(x, w) }}"
    return save(path, graph, w=floats(32, channels, seed=seed))


def only_section(path):
    ((device, section),) = read_tuning(path).items()
    return device, section


def choose_for_the_product(path, choice):
    device, section = only_section(path)
    (kernel,) = [name for name, comment in section.comments.items() if comment.startswith(("matmul", "r_"))]
    save_section(path, device, Section(section.searched, {kernel: choice}))


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "choice"), [("NATIVE=1", "ROWS=4 UNROLL=8"), ("NATIVE=0", "UPCAST:0:2 UNROLL:0:8")])
def test_a_search_writes_a_file_that_other_builds_replay(cli, tmp_path, flags, choice):
    source, file = product(tmp_path / "m.onnx"), tmp_path / "m.tuning"

    def build(output, *arguments):
        ran = cli("model", source, output, "--flags", flags, *arguments)
        assert_right(output, source, INPUTS)
        return ran

    assert "m.tuning: written" in build("m.pkl", "--tune", 1).out
    assert "written" not in build("m.pkl", "--tune", 1).out
    assert build("replayed.pkl", "--tuning", file).cached == ["replayed.pkl"]

    choose_for_the_product(file, "default")
    build("default.pkl", "--tuning", file)
    choose_for_the_product(file, choice)
    assert build("m.pkl", "--tuning", file).compiled == ["m.pkl"]
    assert (tmp_path / "m.pkl").read_bytes() != (tmp_path / "default.pkl").read_bytes()

    product(source, seed=1)
    assert "no longer apply" not in build("m.pkl", "--tuning", file).out
    receipt = read_receipt(tmp_path / "m.pkl")
    assert (receipt.details["tuning"]["tuned"], receipt.cost["kernels"]["generated"]) == (1, 0)

    choose_for_the_product(file, "UPCAST:7:4")
    assert "1 of the choices in m.tuning no longer apply" in build("m.pkl", "--tuning", file).out
    product(source, channels=16)
    assert "of its kernels are not in m.tuning" in build("m.pkl", "--tuning", file).out


@pytest.mark.slow
def test_a_stopped_search_goes_on_and_replays_to_the_same_bytes(project, new_cache):
    product(project / "m.onnx")
    project.sconstruct(
        'env.TinygradModel("m.pkl", "m.onnx", tuning="m.tuning", tune=int(ARGUMENTS.get("tune", 0)),'
        ' MODELKILN_FLAGS="NATIVE=0")'
    )
    file = project / "m.tuning"
    with project.start(sys.executable, "-m", "SCons", "tune=900") as process:
        wait_until(lambda: file.exists() and only_section(file)[1].searched >= 1, 600)
        process.send_signal(signal.SIGINT)
        process.communicate()
    searched = int(only_section(file)[1].searched)
    assert searched < 900 and not (project / "m.pkl").exists()
    assert "m.tuning: written" in project.scons(f"tune={searched + 1}").out
    assert only_section(file)[1].searched == searched + 1

    tuned = (project / "m.pkl").read_bytes()
    project.scons("-c")
    replayed = project.scons(env={"MODELKILN_CACHE": new_cache()})
    assert replayed.compiled == ["m.pkl"] and "written" not in replayed.out
    assert (project / "m.pkl").read_bytes() == tuned


def test_a_line_of_an_earlier_release_applies_by_its_kernels_name(cli, tmp_path):
    cli("model", source := product(tmp_path / "m.onnx"), "default.pkl", "--cpu=x86-64-v2")
    line = "00481d083c3b default  # matmul_1_12_32_k32\nab481d083c3b ROWS=2 UNROLL=8  # matmul_1_12_32_k32: 2 us"
    (tmp_path / "m.tuning").write_text(f"modelkiln tuning 1\n\n[cpu x86-64-v2] searched 1 s\n{line}\n")
    assert "no longer apply" not in cli("model", source, "m.pkl", "--cpu=x86-64-v2", "--tuning=m.tuning").out
    assert (tmp_path / "m.pkl").read_bytes() != (tmp_path / "default.pkl").read_bytes()
    assert_right("m.pkl", source, INPUTS)
    # A further search moves the choices to today's hashes.
    assert "no longer apply" not in cli("model", source, "m.pkl", "--cpu=x86-64-v2", "--tune=2").out
    assert "481d083c3b" not in (tmp_path / "m.tuning").read_text()


def test_a_file_for_another_device_is_reported(cli, tmp_path):
    save_section(tmp_path / "m.tuning", "cuda sm_90", Section(9, {"0123456789ab": "none"}))
    assert "has no choices for cpu" in cli("model", product(tmp_path / "m.onnx"), "m.pkl", "--tuning", "m.tuning").out


def test_a_file_from_a_device_serves_the_laptop(cli, tmp_path):
    source = save(tmp_path / "m.onnx", "(float[64,32] x) => (float[64] y) { y = ReduceMax<axes=[1], keepdims=0>(x) }")
    save_section(file := tmp_path / "m.tuning", "qcom", Section(9))
    cli("model", source, "plain.pkl", "--target", "qcom-ir3", "--tuning", file)
    (kernel,) = read_receipt(tmp_path / "plain.pkl").details["tuning"]["unlisted"]
    save_section(file, "qcom", Section(9, {kernel: "LOCAL:0:8 UNROLL:0:2"}))
    cli("model", source, "tuned.pkl", "--target", "qcom-ir3", "--tuning", file)
    assert read_receipt(tmp_path / "tuned.pkl").details["tuning"]["tuned"] == 1
    assert (tmp_path / "tuned.pkl").read_bytes() != (tmp_path / "plain.pkl").read_bytes()


def test_a_candidate_with_other_results_is_not_kept():
    def kernel(tensor):
        return tensor.schedule_linear().src[-1].src[0], Device["CPU"].renderer

    x = Tensor.empty(8, 16)
    trial = Trial(total := kernel(x.sum(1)), program_for(total, "default"), 1e-3)
    assert trial.agrees(program_for(total, "UNROLL:0:4"))
    assert not trial.agrees(program_for(kernel(x.max(1)), "default"))


@pytest.mark.parametrize("tune", [-1, "60", True, float("nan"), 10**9])
def test_a_budget_must_be_seconds(tmp_path, tune):
    with pytest.raises(modelkiln.KilnError, match="Give a number of seconds"):
        ModelRecipe(output=tmp_path / "m.pkl", source=tmp_path / "m.onnx", target=modelkiln.Target("cpu"), tune=tune)
