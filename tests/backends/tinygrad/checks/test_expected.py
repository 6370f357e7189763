"""Expected-outputs files: recorded with onnxruntime, and used by an interpreter that has only tinygrad and numpy."""

import json
import zipfile

import numpy as np
import pytest

from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import read_receipt
from modelkiln.oracles import recording
from modelkiln.oracles.draws import Draw
from tests.bare_python import bare_python
from tests.formats.samples import STORED
from tests.kit import write_model
from tests.onnx_models import assert_same, driving_model, floats, linear, oracle, save, write_chunks
from tests.support import copy_tree
from tests.trees import SKEWED_TILE

SCALED = "(float[n,4] x, float k) => (float[n,4] y) { y = Mul(x, k) }"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return f"--python={bare_python(tmp_path_factory.mktemp('bare'))}"


def note_of(artifact):
    (check,) = read_receipt(artifact).checks
    assert check.status == "passed"
    return check.note


@pytest.mark.slow
def test_a_bare_interpreter_checks_against_the_file_and_is_told_of_it(cli, tmp_path, bare):
    write_model(tmp_path / "m.onnx", external="m.data")
    refusal = cli("model", "m.onnx", "m.pkl", bare, fails=True).err
    assert "cannot be verified" in refusal and "`modelkiln expect`" in refusal
    assert "`modelkiln expect`" in cli("doctor", bare).out
    assert "needs onnx and onnxruntime" in cli("expect", "m.onnx", "m.npz", bare, fails=True).err

    assert "recorded" in cli("expect", "m.onnx", "m.npz").out
    assert "up to date" in cli("expect", "m.onnx", "m.npz").out
    build = ("model", "m.onnx", "m.pkl", "--expected=m.npz", bare)
    assert ", verified" in cli(*build).out
    assert "(recorded) on generated inputs, 3 calls; float32" in note_of(tmp_path / "m.pkl")
    assert "whole, verified" in cli("verify", "m.pkl").out
    cli("model", "m.onnx", "half.pkl", "--expected=m.npz", "--flags=FLOAT16=1", bare)
    assert "float16, rtol 0.01" in note_of(tmp_path / "half.pkl")

    np.savez(tmp_path / "sample.npz", x=floats(1, 24))
    cli("expect", "m.onnx", "m.npz", "--sample=sample.npz")
    assert ", verified (m.npz changed)" in cli(*build).out
    assert "on the sample and generated inputs, 4 calls" in note_of(tmp_path / "m.pkl")

    data = (tmp_path / "m.data").read_bytes()
    (tmp_path / "m.data").unlink()
    write_chunks(tmp_path / "m.data", data, 1024)
    assert "whole, verified" in cli("verify", "m.pkl").out
    write_chunks(tmp_path / "m.data", data[::-1], 1024)
    assert "m.npz was recorded with other weights in m.data" in cli(*build, fails=True).err


def test_a_file_for_another_model_or_other_options_is_refused(cli, tmp_path):
    save(tmp_path / "m.onnx", SCALED)
    save(tmp_path / "other.onnx", linear())
    np.savez(tmp_path / "sample.npz", x=floats(2, 4))
    cli("expect", "m.onnx", "m.npz", "--shape=n=2", "--constant=k=3")
    for words, cause in {
        "other.onnx": "for another model: m.onnx with SHA-256",
        "m.onnx --shape=n=3 --constant=k=3": 'with input "x" of shape (2, 4), not (3, 4)',
        "m.onnx --shape=n=2 --constant=k=4": 'with input "k" frozen at another value',
        "m.onnx --shape=n=2": 'with input "k" frozen.',
        "m.onnx --shape=n=2 --constant=k=3 --sample=sample.npz": 'with other values for input "x"',
    }.items():
        source, *options = words.split()
        assert (
            f"m.npz was recorded {cause}" in cli("model", source, "m.pkl", "--expected=m.npz", *options, fails=True).err
        )
    assert not (tmp_path / "m.pkl").exists()
    cli("model", "m.onnx", "m.pkl", "--expected=m.npz", "--shape=x=2x4", "--constant=k=3.0")


@pytest.mark.slow
def test_near_ties_pass_and_a_wrong_artifact_does_not(cli, tmp_path, bare):
    with (copy_tree(tmp_path / "tree") / "tinygrad/tensor.py").open("a") as file:
        file.write(SKEWED_TILE)
    text = "(float[64,8] x) => (int64[?,1] label) { p = MatMul(x, w) s = Tile(p, sizes) label = ArgMax<axis=1>(s) }"
    save(tmp_path / "tie.onnx", text, sizes=[1, 1], w=floats(8, 1).repeat(2, 1))
    save(tmp_path / "wrong.onnx", text, sizes=[2, 1], w=floats(8, 2))
    for name in ("tie", "wrong"):
        cli("expect", f"{name}.onnx", f"{name}.npz")
    cli("model", "tie.onnx", "m.pkl", "--expected=tie.npz", "--compiler-tree=tree", bare)
    assert "near ties" in note_of(tmp_path / "m.pkl")
    ran = cli("model", "wrong.onnx", "m.pkl", "--expected=wrong.npz", "--compiler-tree=tree", bare, fails=True)
    assert 'output "label" differs from onnxruntime' in ran.err


def test_a_quantized_model_with_shape_arithmetic_needs_no_onnx(cli, tmp_path, bare):
    text = """(float[2,8] x) => (float[16] y) {
        q = QuantizeLinear(x, scale) d = DequantizeLinear(q, scale) p = MatMul(d, w)
        shape = Shape(x) most = ReduceMax(shape) tiled = Tile(most, two) size = ReduceSum(tiled) y = Reshape(p, size)
    }"""
    cli("expect", save(tmp_path / "m.onnx", text, scale=np.float32(0.02), w=floats(8, 8), two=[2]), "m.npz")
    assert recording.read(tmp_path / "m.npz").roundings.keys() == {"float32", "float16"}
    cli("model", "m.onnx", "m.pkl", "--expected=m.npz", bare)
    assert "quantized" in note_of(tmp_path / "m.pkl")


def test_constants_that_numpy_folds_are_the_oracles(cli, tmp_path, bare):
    text = """(float[2,3] x) => (float[2,3] y, float[6,1] flat, int64[2] least, bool[2,3] odd) {
        r = Round(c) s = Sign(c) k = Clip(c, , top) t = Sum(r, s, k) y = Add(x, t)
        flat = Flatten<axis=2>(c) least = ReduceMin<axes=[-1], keepdims=0>(n)
        a = Less(c, top) b = Less(r, c) odd = Xor(a, b)
    }"""
    c = np.float32([[-2.5, -0.5, 0], [0.5, 1.5, 7.2]])
    cli("expect", save(tmp_path / "m.onnx", text, c=c, top=np.float32(1), n=[[4, -3], [2, 9]]), "m.npz")
    assert ", verified" in cli("model", "m.onnx", "m.pkl", "--expected=m.npz", bare).out


def test_a_type_that_needs_ml_dtypes_is_named(cli, tmp_path, bare):
    save(tmp_path / "m.onnx", "(float[4] x) => (bfloat16[4] y) { y = Cast<to=16>(x) }")
    cli("expect", "m.onnx", "m.npz")
    assert "needs ml_dtypes. Install it" in cli("model", "m.onnx", "m.pkl", "--expected=m.npz", bare, fails=True).err


def test_an_operator_that_needs_onnx_is_named(cli, tmp_path, bare):
    save(tmp_path / "m.onnx", "(float[4] x) => (float[4] y) { y = Shrink(x) }")
    error = cli("model", "m.onnx", "m.pkl", bare, fails=True).err
    assert "Shrink" in error and "the onnx package, which is not installed" in error


def test_scons_records_and_a_capture_uses_the_file(project, bare):
    save(project / "m.onnx", linear())
    project.write(
        "fused.py", "from modelkiln import Capture\nbuild = lambda m, e: {'run': Capture.onnx(m, expected=e)}"
    )
    project.sconstruct(f"""
        expected = env.ExpectedOutputs("m.npz", "m.onnx")
        env.Replace(MODELKILN_PYTHON={bare.partition("=")[2]!r})
        env.TinygradCapture("fused.pkl", "fused.py", files={{"m": "m.onnx", "e": expected}})
        env.TinygradModel("m.pkl", "m.onnx", expected=expected)
    """)
    assert project.scons().compiled == ["fused.pkl", "m.pkl"]
    assert all("(recorded)" in note_of(project / name) for name in ("fused.pkl", "m.pkl"))
    assert "is up to date" in project.scons().out


def test_the_file_is_small_true_and_the_same_each_time(cli, project, tmp_path):
    source = save(tmp_path / "m.onnx", driving_model())
    cli("expect", source, "m.npz")
    project.modelkiln("expect", source, "again.npz")
    assert (tmp_path / "m.npz").read_bytes() == (project / "again.npz").read_bytes()
    found = recording.read(tmp_path / "m.npz").expected
    assert found.state == ["img_queue", "features"] and len(found.calls) == 5
    assert (tmp_path / "m.npz").stat().st_size < found.calls[0].inputs["img"].nbytes / 3
    for call in found.calls:
        assert_same(call.outputs, oracle(source, call.inputs), 2e-2)


def test_draws_have_their_distributions():
    normal, integers = Draw("normal", "a", (100_000,)).values(), Draw("integers", "a", (999,), -2, 3).values()
    assert abs(normal.mean()) < 0.01 and abs(normal.std() - 1) < 0.01 and normal.max() > 3
    assert set(integers) == set(range(-2, 4))


@pytest.mark.parametrize(("version", "edge_calls"), [(1, 0), (recording.VERSION, 4)])
def test_each_version_is_read(version, edge_calls):
    """Each array is checked against its stored hash, so this also holds the draws to what they were."""
    found = recording.read(STORED / f"expected-{version}.npz").expected
    assert len(found.edges) == edge_calls
    assert [array.dtype.name for array in found.calls[0].inputs.values()] == ["float32", "uint8"]
    assert_same(found.calls[2].outputs, {"y": found.calls[2].inputs["x"] + found.calls[2].inputs["frame"]})


def test_damage_gets_one_error(tmp_path):
    whole, path = (STORED / "expected-1.npz").read_bytes(), tmp_path / "m.npz"
    with zipfile.ZipFile(STORED / "expected-1.npz") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def refused(cause):
        with pytest.raises(KilnError, match=rf"m\.npz {cause}"):
            recording.read(path)

    def with_index(**changes):
        with zipfile.ZipFile(path, "w") as archive:
            index = json.dumps(json.loads(members["index.json"]) | changes)
            for name, data in (members | {"index.json": index}).items():
                archive.writestr(name, data)

    for data in (b"", whole[:-30], whole[:200] + bytes(8) + whole[208:], whole[:-900] + bytes(8) + whole[-892:]):
        path.write_bytes(data)
        refused("is damaged")
    np.savez(path, x=np.array([{}]))
    refused("is damaged, or is no expected-outputs file")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("is a Git LFS pointer")
    for changes in ({"draws": []}, {"calls": []}, {"subject": 3}):
        with_index(**changes)
        refused("is damaged")
    with_index(version=3)
    refused("has version 3, not 2. Upgrade")
