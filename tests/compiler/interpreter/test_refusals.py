"""Indices out of range, and slices whose start is an input."""

import numpy as np
import pytest
from tinygrad import Tensor

import modelkiln
from modelkiln import KilnError
from tests import trees
from tests.onnx_models import assert_right, floats, save

PATHS = pytest.mark.parametrize("flags", ["", "PORTABLE=1"], ids=["default", "portable"])
TABLE = floats(10, 4)


@PATHS
def test_an_index_out_of_range_is_refused_and_never_looks_like_data(cli, tmp_path, flags):
    graph = "(int64[2] ids) => (float[2,4] y, int64[2,1] best) { y = Gather(table, ids) best = ArgMax<axis=1>(y) }"
    cli("model", source := save(tmp_path / "m.onnx", graph, table=TABLE), "m.pkl", f"--flags={flags}")
    assert_right("m.pkl", source, {"ids": np.array([-1, 0])})
    (tmp_path / "m.pkl.receipt.json").unlink()
    with pytest.raises(KilnError, match="has no receipt"):
        modelkiln.Session("m.pkl")
    session, own_run = modelkiln.Session("m.pkl", verify=False), modelkiln.load("m.pkl", verify=False)["run"].unguarded
    for index in (10, -11, 2**32 + 1, -(2**63)):
        for call in (session.run, lambda **inputs: modelkiln.run("m.pkl", verify=False, **inputs)):
            with pytest.raises(KilnError, match=r'm\.pkl: node "y" \(Gather\) got an index out of range'):
                call(ids=[1, index])
        outputs = {"y": Tensor(np.zeros((2, 4), "f")).realize(), "best": Tensor(np.zeros((2, 1), "i8")).realize()}
        assert own_run(ids=Tensor(np.array([1, index])).realize(), output_buffers=outputs).item() == 1
        assert np.isnan(outputs["y"].numpy()).all() and (outputs["best"].numpy() == -(2**63)).all()
        np.testing.assert_array_equal(session.run(ids=[9, -10])["y"], TABLE[[9, 0]])


def test_each_kind_of_index_is_tested(cli, tmp_path):
    graph = """(int64[1,4] a, int64[1,2] b, int64[1,4] c, int64[1,2] d, int64[4] e, int32[2] f, float[10,4] x)
            => (float[1,4] elements, float[1] point, float[10,4] placed, float[10,4] set,
                float[10,4] reversed, int32[2] share) {
        elements = GatherElements(x, a)  point = GatherND(x, b)
        placed = ScatterElements(x, c, row)  set = ScatterND(x, d, one)
        reversed = ReverseSequence(x, e)  share = Div(whole, f)
    }"""
    cli(
        "model", source := save(tmp_path / "m.onnx", graph, row=floats(1, 4), one=floats(1), whole=np.int32(7)), "m.pkl"
    )
    valid = {"a": [[9, -10, 0, 1]], "b": [[-10, 3]], "c": [[9, -10, 0, 1]], "d": [[9, -4]], "e": [10, 1, 2, 3]}
    valid = {name: np.array(value) for name, value in valid.items()} | {"f": np.int32([2, -3]), "x": TABLE}
    assert_right("m.pkl", source, valid)
    invalid = {
        "GatherElements": {"a": [[0, 0, 10, 0]]},
        "GatherND": {"b": [[0, 4]]},
        "ScatterElements": {"c": [[0, -11, 0, 0]]},
        "ScatterND": {"d": [[1, -5]]},
        "ReverseSequence": {"e": [1, 1, 11, 1]},
        "Div": {"f": [1, 0]},
    }
    for op, change in invalid.items():
        with pytest.raises(KilnError, match=rf"\({op}\) (got an index out of range|divides an integer by zero)"):
            modelkiln.run("m.pkl", **valid | change)


def test_a_decoder_refuses_positions_past_its_context(cli, tmp_path):
    graph = """(float[1,1,16] q, int64[1] first, int32[1] last, float[1,1,4,16] past)
            => (float[1,1,16] turned, float[1,1,16] y) {
        turned = com.microsoft.RotaryEmbedding(q, first, table, table)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(q, q, q, past, past, last, total)
    }"""
    np.savez(
        "sample.npz",
        **(
            valid := {"q": floats(1, 1, 16), "first": np.array([5]), "last": np.int32([3]), "past": floats(1, 1, 4, 16)}
        ),
    )
    source = save(tmp_path / "m.onnx", graph, table=floats(6, 8), total=np.int32(4))
    cli("model", source, "m.pkl", "--sample=sample.npz")
    assert_right("m.pkl", source, valid)
    for change in ({"first": [6]}, {"first": [-1]}, {"last": [4]}, {"last": [-3]}):
        with pytest.raises(KilnError, match="got an index out of range"):
            modelkiln.run("m.pkl", **valid | change)


TWO_SESSIONS = """
import modelkiln

first, second = modelkiln.Session("m.pkl"), modelkiln.Session("m.pkl")
for session, index in ((second, 10), (first, 1), (first, 10), (second, 1)):
    try:
        print(session.run(id=[index])["y"].shape)
    except modelkiln.KilnError:
        print("refused")
"""


@pytest.mark.slow
def test_on_an_older_tree_each_load_judges_its_own_calls(project):
    tree = trees.release("0.12.0")
    save(project / "m.onnx", "(int64[1] id) => (float[1,4] y) { y = Gather(table, id) }", table=TABLE)
    project.modelkiln("model", "m.onnx", "m.pkl", "--compiler-tree", tree)
    assert project.python("-c", TWO_SESSIONS, env={"MODELKILN_COMPILER_TREE": tree}).out == "refused\n(1, 4)\n" * 2


@PATHS
def test_a_refused_call_leaves_the_state(cli, tmp_path, flags):
    graph = (
        "(int64[1] id, float[1,4] h) => (float[1,4] y, float[1,4] next_h) { y = Gather(table, id) next_h = Add(h, y) }"
    )
    cli("model", save(tmp_path / "m.onnx", graph, table=TABLE), "m.pkl", f"--flags={flags}")
    session = modelkiln.Session("m.pkl")
    session.run(id=[3])
    with pytest.raises(KilnError, match="out of range"):
        session.run(id=[10])
    np.testing.assert_array_equal(session.run(id=[4])["next_h"], TABLE[[3]] + TABLE[[4]])


def test_branches_not_taken_and_padding_refuse_nothing(cli, tmp_path):
    graph = """(int64[1] id, float[12] x) => (float[1,4] y, float[?,4] rows) {
        is_known = Less(id, ten)
        y = If(is_known) <then_branch = known () => (float[1,4] row) { row = Gather(table, id) },
                          else_branch = unknown () => (float[1,4] blank) { blank = Identity(zeros) }>
        is_large = Greater(x, limit)  places = NonZero(is_large)  flat = Squeeze(places, first)
        earlier = Sub(flat, eleven)  rows = Gather(table, earlier)
    }"""
    weights = {"ten": [10], "zeros": np.zeros((1, 4), "f"), "limit": np.float32(9), "first": [0], "eleven": [11]}
    np.savez("sample.npz", **(inputs := {"id": np.array([50]), "x": np.arange(12, dtype="f")}))
    cli("model", source := save(tmp_path / "m.onnx", graph, table=TABLE, **weights), "m.pkl", "--sample=sample.npz")
    assert_right("m.pkl", source, inputs)
    for change in ({"id": [-11]}, {"x": np.full(12, 10)}):
        with pytest.raises(KilnError, match="out of range"):
            modelkiln.run("m.pkl", **inputs | change)


WINDOW = "end = Add(start, four) part = Slice(x, start, end)"


@PATHS
def test_a_live_slice_clamps(cli, tmp_path, flags):
    graph = f"(int32[16] x, int64[1] start) => (int32[?] part, int32[1] total) {{ {WINDOW} total = ReduceSum(part) }}"
    cli("model", source := save(tmp_path / "m.onnx", graph, four=[4]), "m.pkl", f"--flags={flags}")
    for start in (0, 12, 14, 16, 99, 2**40, -5, -4, -2, -18, -40):
        assert_right("m.pkl", source, {"x": np.arange(16, dtype="i4"), "start": np.array([start])})


def test_a_slice_too_short_for_its_reader_is_refused(cli, tmp_path):
    graph = f"(float[16] x, int64[1] start) => (float[4] y) {{ {WINDOW} y = Add(part, w) }}"
    cli("model", source := save(tmp_path / "m.onnx", graph, four=[4], w=floats(4)), "m.pkl")
    for start in (12, 15):  # one element broadcasts
        assert_right("m.pkl", source, {"x": floats(16), "start": np.array([start])})
    with pytest.raises(KilnError, match=r"\(Add\) got shapes that do not fit"):
        modelkiln.run("m.pkl", x=floats(16), start=[14])


def test_a_reader_that_needs_a_fixed_size_gets_a_whole_slice_or_none(cli, tmp_path):
    graph = """(float[1,2,16] x, int64[1] start) => (float[1,3,?] y, float[1,2,?] tail) {
        end = Add(start, four) part = Slice(x, start, end, last) y = Conv(part, w)
        later = Add(end, four) tail = Slice(x, end, later, last)
    }"""
    cli("model", source := save(tmp_path / "m.onnx", graph, four=[4], last=[2], w=floats(3, 2, 2)), "m.pkl")
    assert_right("m.pkl", source, {"x": floats(1, 2, 16), "start": np.array([10])})
    with pytest.raises(KilnError, match=r"\(Slice\) runs out of range"):
        modelkiln.run("m.pkl", x=floats(1, 2, 16), start=[13])
