"""What a model's check catches, and what it says."""

import numpy as np
import pytest

from modelkiln.core.receipt import read_receipt
from tests.onnx_models import assert_right, floats, linear, save
from tests.support import copy_tree, edit_in_place
from tests.trees import SKEWED_TILE

ROUNDED = "(float[64] x) => (float[64] y) { a = Mul(x, x) b = Erf(a) y = Neg(b) }"


def check_of(path):
    (check,) = read_receipt(path).checks
    return check


def test_a_wrong_compiler_is_caught_at_the_node_that_it_gets_wrong(cli, tmp_path):
    save(tmp_path / "m.onnx", "(float[8] x) => (float[8] y) { a = Neg(x) b = Tile(a, once) y = Relu(b) }", once=[1])
    cli("model", "m.onnx", "m.pkl")
    before, tree = (tmp_path / "m.pkl").read_bytes(), copy_tree(tmp_path / "tree")
    with (tree / "tinygrad/tensor.py").open("a") as file:
        file.write("\nTensor.repeat = lambda x, repeats: x.flip(0)\n")
    error = cli("model", "m.onnx", "m.pkl", "--compiler-tree", tree, fails=True).err
    assert 'output "y" differs from onnxruntime' in error and "the error is" in error
    assert 'The first to diverge is node "b" (Tile)' in error
    assert (tmp_path / "m.pkl").read_bytes() == before


@pytest.mark.slow
def test_near_ties_may_fall_either_way_but_a_wrong_decision_may_not(cli, tmp_path):
    with (copy_tree(tmp_path / "tree") / "tinygrad/tensor.py").open("a") as file:
        file.write(SKEWED_TILE)
    text = "(float[64,8] x) => (int64[?,1] label) { p = MatMul(x, w) s = Tile(p, sizes) label = ArgMax<axis=1>(s) }"
    save(tmp_path / "tie.onnx", text, sizes=[1, 1], w=floats(8, 1).repeat(2, 1))
    save(tmp_path / "wrong.onnx", text, sizes=[2, 1], w=floats(8, 2))
    cli("model", "tie.onnx", "m.pkl", "--compiler-tree=tree")
    assert "near ties" in check_of(tmp_path / "m.pkl").note
    assert 'output "label" differs' in cli("model", "wrong.onnx", "m.pkl", "--compiler-tree=tree", fails=True).err


def test_tolerances_can_be_overridden(cli, tmp_path):
    save(tmp_path / "m.onnx", ROUNDED)
    assert "rtol 0, atol 0)" in cli("model", "m.onnx", "m.pkl", "--rtol=0", "--atol=0", fails=True).err
    assert not (tmp_path / "m.pkl").exists()
    cli("model", "m.onnx", "m.pkl", "--rtol=0", "--atol=1e-4")
    check = check_of(tmp_path / "m.pkl")
    assert check.status == "passed" and 0 < check.largest_error < 1e-4 and "rtol 0, atol 0.0001" in check.note


def test_a_sample_checks_a_model_that_generated_inputs_cannot(cli, tmp_path):
    source = save(tmp_path / "m.onnx", "(float[4] x) => (float[4] y) { t = Sub(x, k) y = Log(t) }", k=np.float32(100))
    assert "--sample" in cli("model", source, "m.pkl", fails=True).err
    np.savez(tmp_path / "real inputs.npz", x=[101.0, 150, 200, 999])
    cli("model", source, "m.pkl", "--sample", "real inputs.npz")
    assert "on the sample" in check_of(tmp_path / "m.pkl").note
    assert_right(tmp_path / "m.pkl", source, {"x": floats(4) + 300})


def test_an_output_that_no_generated_input_moves_is_weakly_verified(cli, tmp_path):
    text = "(float[16] x) => (float[16] low, float[16] found) { low = Sub(x, k) found = Relu(low) }"
    assert ", verified" in cli("model", save(tmp_path / "m.onnx", text, k=np.float32(100)), "m.pkl").out
    ran = cli("model", save(tmp_path / "m.onnx", text, k=np.float32(1000)), "m.pkl")
    assert 'weakly verified: zeros would pass for "found"' in ran.out
    assert check_of(tmp_path / "m.pkl").weak == 'zeros would pass for "found"'


def test_the_reference_evaluator_checks_what_onnxruntime_cannot_run(cli, tmp_path):
    save(tmp_path / "m.onnx", "(bfloat16[8] x) => (bfloat16[8] y) { y = Mul(x, x) }")
    cli("model", "m.onnx", "m.pkl")
    check = check_of(tmp_path / "m.pkl")
    assert check.status == "passed" and "reference evaluator" in check.note


def test_with_no_oracle_nothing_is_published_unless_the_user_says_so(cli, tmp_path):
    save(tmp_path / "m.onnx", "(double[8] x) => (double[8] y) { y = com.microsoft.Gelu(x) }")
    assert "no oracle can run this model" in cli("model", "m.onnx", "m.pkl", fails=True).err
    assert not (tmp_path / "m.pkl").exists()
    assert "NOT verified" in cli("model", "m.onnx", "m.pkl", "--no-verify").out


def test_the_steps_of_a_large_state_count_towards_the_memory_limit(project):
    save(project / "m.onnx", "(uint8[20000000] queue) => (uint8[20000000] next_queue) { next_queue = Identity(queue) }")
    assert (
        "of memory to build"
        in project.modelkiln("model", "m.onnx", "m.pkl", fails=True, env={"MODELKILN_MEMORY": "512M"}).err
    )


def test_opting_out_is_recorded_and_never_stands_in_for_a_check(cli, tmp_path):
    save(tmp_path / "m.onnx", linear(5))
    assert "turned off" in cli("model", "m.onnx", "m.pkl", "--no-verify").text
    assert check_of(tmp_path / "m.pkl").status == "not run"
    cli("model", "m.onnx", "m.pkl")
    assert check_of(tmp_path / "m.pkl").status == "passed"


def test_verify_runs_the_artifact_and_finds_a_wrong_one_whose_hash_is_right(cli, tmp_path):
    save(tmp_path / "m.onnx", "(float[8] x) => (float[8] y) { y = Tile(x, once) }", once=[1])
    with (copy_tree(tmp_path / "tree") / "tinygrad/tensor.py").open("a") as file:
        file.write("\nTensor.repeat = lambda x, repeats: x.flip(0)\n")
    cli("model", "m.onnx", "m.pkl", "--compiler-tree=tree", "--no-verify")
    assert 'output "y" differs from onnxruntime' in cli("verify", "m.pkl", fails=True).text


def test_verify_finds_a_changed_weight_by_the_files_hash(cli, tmp_path):
    save(tmp_path / "m.onnx", linear(6))
    cli("model", "m.onnx", "m.pkl")
    cli("verify", "m.pkl")
    edit_in_place(tmp_path / "m.pkl", floats(16, 16, seed=6).tobytes()[:16], bytes(16))
    assert "does not match its receipt" in cli("verify", "m.pkl", fails=True).text


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--shape=z=1x16", 'The inputs are: "x"'),
        ("--shape=x=1xN", "Give NAME=1x3x224x224"),
        ("--shape=x=1x-1", "none negative"),
        ("--constant=z=1", 'The inputs are: "x"'),
        ("--constant=x=[1,2]", "does not fit its shape"),
        ("--rtol=nan", "a finite number"),
        ("--sample=m.onnx", "numpy.savez"),
        ("--sample=lost.npz", "lost.npz"),
    ],
)
def test_a_wrong_option_is_explained(option, message, cli, tmp_path):
    save(tmp_path / "m.onnx", linear())
    assert message in cli("model", "m.onnx", "m.pkl", option, fails=True).err
    assert not (tmp_path / "m.pkl").exists()
