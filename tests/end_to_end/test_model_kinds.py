"""The kinds of ONNX file that users report, each through SCons and through the command line."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest

import modelkiln
from modelkiln.backends.tinygrad.runtime.runner import call_in_sequence
from tests.onnx_models import assert_right, assert_same, floats, linear, model, oracle, pickled_slices, save

SLICES = {"plan": slice(0, 12), "pad": slice(-4, None)}


@dataclass
class Good:
    model: onnx.ModelProto
    calls: list
    shapes: dict = field(default_factory=dict)


def relu(first):
    return model(f"(float[{first},3] x) => (float[{first},3] y) {{ y = Relu(x) }}")


def empty_roi():
    text = "(float[1,1,2,2] x) => (float[1,1,4,4] y) { roi = Constant<value=float[1] {0}>() y = Resize(x, roi, s) }"
    made = model(text, opset=12, s=np.float32([1, 1, 2, 2]))
    made.graph.node[0].attribute[0].t.CopyFrom(onnx.TensorProto(dims=[0], data_type=onnx.TensorProto.FLOAT))
    return made


GOOD = {
    "named_dim": Good(relu("batch"), [{"x": floats(2, 3)}], {"batch": 2}),
    "minus_one_dim": Good(relu(-1), [{"x": floats(5, 3)}], {"x": (5, 3)}),
    "empty_constant": Good(empty_roi(), [{"x": floats(1, 1, 2, 2)}]),
    "scalar_input": Good(
        model("(float[4] x, float gain) => (float[4] y) { y = Mul(x, gain) }"),
        [{"x": floats(4), "gain": np.array(gain, np.float32)} for gain in (2, -0.5, 0)],
    ),
    "awkward_names": Good(
        model('(float[4] "input.1", float[4] self) => (float[4] "out/0:0") { "out/0:0" = Sub("input.1", self) }'),
        [{"input.1": floats(4), "self": floats(4, seed=1)}],
    ),
    "branch_on_input": Good(
        model(
            """(float[4] x, int64[1] rate) => (float[4] y) {
                c = Equal(rate, k)
                y = If(c) <then_branch = a () => (float[4] n) { n = Neg(x) },
                           else_branch = b () => (float[4] p) { p = Abs(x) }>
            }""",
            k=[16000],
        ),
        [{"x": np.float32([1, -2, 3, -4]), "rate": np.array([rate])} for rate in (16000, 8000, 16000)],
    ),
    "slice_by_input": Good(
        model("(float[8] x, int64[1] at) => (float[2] y) { end = Add(at, two) y = Slice(x, at, end) }", two=[2]),
        [{"x": floats(8), "at": np.array([start])} for start in (0, 6, 3, -8, -3)],
    ),
    "state_shift": Good(
        model(
            """(float[1] x, float[64] queue) => (float[64] next_queue, float[1] y) {
                head = Slice(queue, a, b)
                next_queue = Concat<axis=0>(x, head)
                y = ReduceSum(queue)
            }""",
            a=[0],
            b=[63],
        ),
        [{"x": floats(1, seed=step), "queue": floats(64)} for step in range(5)],
    ),
    "mask_input": Good(
        model(
            """(float[1,8] x, int64[1,8] keep) => (float[1,8] y) {
                m = Cast<to=1>(keep)
                off = Sub(one, m)
                bias = Mul(off, low)
                s = Add(x, bias)
                y = Softmax(s)
            }""",
            one=np.float32(1),
            low=np.finfo(np.float32).min,
        ),
        [{"x": floats(1, 8), "keep": np.array([[1, 1, 1, 0, 1, 0, 0, 0]])}],
    ),
    "passthrough": Good(
        model(
            "(float[4] x, float[2] unused) => (float[4] y, float[2] z) { y = Identity(x) z = Identity(k) }", k=floats(2)
        ),
        [{"x": floats(4, seed=seed), "unused": floats(2)} for seed in (0, 1)],
    ),
    "weight_listed_as_input": Good(
        model("(float[2] x, float[2] b) => (float[2] y) { y = Add(x, b) }", b=floats(2)), [{"x": floats(2, seed=1)}]
    ),
    "slices": Good(linear(properties=pickled_slices(SLICES)), [{"x": floats(1, 16)}]),
}

WHOLE = linear().SerializeToString()
WITHOUT_OPSETS = linear()
WITHOUT_OPSETS.ClearField("opset_import")
BAD = {
    "named_dim": (relu("batch"), ['input "x"', 'dimension 0 ("batch")', 'shapes={"batch": 1}', "--shape batch=1"]),
    "minus_one_dim": (relu(-1), ['input "x"', "dimension 0", "shapes=", "--shape"]),
    "slice_of_unknown_length": (
        model(
            "(float[8] x, int64[1] start) => (float[n] y) { y = Slice(x, start, end, axis, two) }",
            end=[8],
            axis=[0],
            two=[2],
        ),
        ['input "start"', 'constants={"start"', "--constant start="],
    ),
    "slices_other_global": (linear(properties=pickled_slices({"plan": range(12)})), ["builtins.range", "only slice"]),
    "data_dependent_shape": (
        model("(float[4] x) => (int64[n] found) { at = NonZero(x) found = Squeeze(at) }"),
        ['node "found" (Squeeze)', "rank would depend on values"],
    ),
    "unknown_ops": (
        model("(float[4] x) => (float[4] y) { t = local.Sharpen(x) y = local.Blur(t) }"),
        ["unsupported operators", "Blur", "Sharpen"],
    ),
    "no_opset": (WITHOUT_OPSETS, ["cut short"]),
    "cut_short": (WHOLE[: len(WHOLE) // 2], ["cut short"]),
    "empty": (b"", ["the file is empty"]),
    "lfs_pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7\n", ["git lfs pull"]),
}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())


def assert_good(name, artifact, source):
    calls, loaded = GOOD[name].calls, modelkiln.load(artifact)
    assert list(loaded["input_specs"]) == list(calls[0])
    assert loaded["metadata"]["metadata"] == (pickled_slices(SLICES) if name == "slices" else {})
    state = {"queue": calls[0]["queue"]} if name == "state_shift" else {}
    for inputs, actual in zip(calls, call_in_sequence(loaded, calls, list(state)), strict=True):
        assert_same(actual, expected := oracle(source, inputs | state))
        state = {key: expected[f"next_{key}"] for key in state}


def assert_refusal(name, text):
    (line,) = [line for line in text.splitlines() if f"{name}.onnx: " in line]
    assert all(words in line for words in BAD[name][1]), line


@pytest.mark.parametrize("name", GOOD)
def test_the_command_builds(name, cli, tmp_path):
    source = save(tmp_path / "m.onnx", GOOD[name].model)
    shapes = [f"--shape={key}={'x'.join(map(str, np.ravel(size)))}" for key, size in GOOD[name].shapes.items()]
    assert ", verified" in cli("model", source, "m.pkl", *shapes).out
    assert_good(name, tmp_path / "m.pkl", source)


@pytest.mark.parametrize("name", BAD)
def test_the_command_refuses_and_keeps_the_previous_artifact(name, cli, tmp_path):
    write(tmp_path / f"{name}.onnx", BAD[name][0])
    (tmp_path / "m.pkl").write_text("before")
    assert_refusal(name, cli("model", f"{name}.onnx", "m.pkl", fails=True).err)
    assert (tmp_path / "m.pkl").read_text() == "before"


@pytest.mark.slow
def test_scons_builds_every_good_kind(project):
    for name, good in GOOD.items():
        save(project / f"{name}.onnx", good.model)
    project.sconstruct("\n".join(f"env.TinygradModel('{n}.pkl', '{n}.onnx', shapes={GOOD[n].shapes})" for n in GOOD))
    ran = project.scons()
    assert ran.compiled == sorted(f"{name}.pkl" for name in GOOD)
    for name in GOOD:
        assert_good(name, project / f"{name}.pkl", project / f"{name}.onnx")
    assert "is up to date" in project.scons().out


def test_scons_refuses_every_bad_kind_and_builds_the_rest(project):
    for name, (content, _) in BAD.items():
        write(project / f"{name}.onnx", content)
    save(project / "fine.onnx", linear())
    project.sconstruct(f"for name in {[*BAD, 'fine']}: env.TinygradModel(name + '.pkl', name + '.onnx')")
    ran = project.scons("-k", fails=True)
    for name in BAD:
        assert_refusal(name, ran.text)
    assert [path.name for path in project.folder.glob("*.pkl")] == ["fine.pkl"]


def save_with_external_data(folder, seed):
    folder.mkdir(exist_ok=True)
    (folder / "weights 0.bin").unlink(missing_ok=True)
    onnx.save(linear(seed), folder / "m.onnx", save_as_external_data=True, location="weights 0.bin", size_threshold=0)


def link_as_the_hub_does(store, links):
    links.mkdir()
    for name in ("m.onnx", "weights 0.bin"):
        (links / name).symlink_to(store / name)


@pytest.mark.slow
def test_scons_follows_external_weights_through_symlinks(project):
    save_with_external_data(project / "store", 0)
    link_as_the_hub_does(project / "store", project / "links")
    project.sconstruct("env.TinygradModel('m.pkl', 'links/m.onnx')")
    graph = (project / "links/m.onnx").read_bytes()
    for seed in (0, 1):
        save_with_external_data(project / "store", seed)
        assert (project / "links/m.onnx").read_bytes() == graph
        assert project.scons("-C", project.folder, cwd=project.folder.parent).compiled == ["m.pkl"]
        assert_right(project / "m.pkl", project / "store/m.onnx", {"x": floats(1, 16)})


def test_the_command_follows_external_weights_through_symlinks(cli, tmp_path):
    save_with_external_data(tmp_path / "store", 2)
    link_as_the_hub_does(tmp_path / "store", tmp_path / "links")
    for seed in (2, 3):
        save_with_external_data(tmp_path / "store", seed)
        assert cli("model", "links/m.onnx", "m.pkl").compiled == ["m.pkl"]
        assert_right(tmp_path / "m.pkl", tmp_path / "store/m.onnx", {"x": floats(1, 16)})
