import base64
import os
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from modelkiln import KilnError
from modelkiln.onnx.arrays import read_array
from modelkiln.onnx.parse import MAX_NESTING, MAX_NODES
from modelkiln.onnx.preflight import scan
from modelkiln.onnx.slices import decode_output_slices
from tests.onnx_models import DRIVING_SLICES, floats, linear, model, pickled_slices, save, write_chunks

IN_A_BRANCH = """(bool c) => (float[2] y) {
    y = If(c) <then_branch = a () => (float[2] p) { p = Constant<value=float[2] {1, 2}>() },
               else_branch = b () => (float[2] q) { q = Constant<value=float[2] {3, 4}>() }>
}"""


def stored_outside(tensor, location):
    for name in ("raw_data", "float_data"):
        tensor.ClearField(name)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)


def with_external(path, location):
    made = linear()
    stored_outside(made.graph.initializer[0], location)
    path.write_bytes(made.SerializeToString())
    return path


def test_no_prefix_of_a_file_is_taken_for_a_model(tmp_path):
    made = linear()
    del made.opset_import[1:]
    whole = made.SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(KilnError, match="cut short"):
            scan(tmp_path / "m.onnx")


def test_damage_gives_a_model_or_a_refusal_and_nothing_else(tmp_path):
    whole, chance, refused = model(IN_A_BRANCH).SerializeToString(), random.Random(0), 0
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            scan(tmp_path / "m.onnx")
        except KilnError:
            refused += 1
    assert refused > 500


@pytest.mark.parametrize("content", [b"<!DOCTYPE html><html>", b"PK\x03\x04 a checkpoint", b'{"error": 404}'])
def test_another_kind_of_file_is_refused(content, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(KilnError, match="not an ONNX model"):
        scan(tmp_path / "m.onnx")


def test_a_pointer_saved_on_windows_is_still_a_pointer(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"\xef\xbb\xbfversion https://git-lfs.github.com/spec/v1\r\nsize 1\r\n")
    with pytest.raises(KilnError, match="git lfs pull"):
        scan(tmp_path / "m.onnx")


@pytest.mark.parametrize("location", ["../w.bin", "a/../../w.bin", "{folder}/w.bin", "C:\\w.bin", "..\\w.bin", ""])
def test_external_data_stays_in_the_folder(location, tmp_path):
    (tmp_path / "w.bin").write_bytes(bytes(1024))
    (tmp_path / "inner").mkdir()
    with pytest.raises(KilnError, match="outside the model's folder"):
        scan(with_external(tmp_path / "inner/m.onnx", location.format(folder=tmp_path)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "is missing"), (bytes(1023), "is cut short"), (b"version https://git-lfs.github.com", "git lfs pull")],
    ids=["missing", "short", "pointer"],
)
def test_external_data_is_whole(content, cause, tmp_path):
    if content:
        (tmp_path / "w.bin").write_bytes(content)
    with pytest.raises(KilnError, match=f'"w.bin" .*{cause}'):
        scan(with_external(tmp_path / "m.onnx", "w.bin"))


def test_external_data_of_an_attribute_in_a_subgraph_counts(tmp_path):
    made = model(IN_A_BRANCH)
    stored_outside(made.graph.node[0].attribute[0].g.node[0].attribute[0].t, "data/p.bin")
    (tmp_path / "m.onnx").write_bytes(made.SerializeToString())
    with pytest.raises(KilnError, match=r'"data/p\.bin" is missing'):
        scan(tmp_path / "m.onnx")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/p.bin").write_bytes(bytes(8))
    assert scan(tmp_path / "m.onnx").external_files == ["data/p.bin"]


def test_chunks_are_read_across_their_edges(tmp_path):
    write_chunks(tmp_path / "m.onnx", linear().SerializeToString(), 100, surplus=2)
    (tmp_path / "m.onnx").write_text("a manifest wins over this")
    np.testing.assert_array_equal(read_array(scan(tmp_path / "m.onnx").graph.weights["w"], tmp_path), floats(16, 16))


def test_weights_are_not_loaded(tmp_path):
    save(tmp_path / "m.onnx", "(float[1] x) => (float[n] y) { y = Add(x, w) }", w=np.zeros(1 << 22, np.float32))
    tracemalloc.start()
    try:
        assert scan(tmp_path / "m.onnx").weight_bytes == 16 << 20
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("kind", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT8", "INT4", "INT64", "UINT32", "BOOL"])
def test_tensors_read_as_onnx_reads_them(kind, raw, tmp_path):
    element_type = getattr(TensorProto, kind)
    array = np.array([0, 1, -3, 7, -8]).astype(helper.tensor_dtype_to_np_dtype(element_type))
    made = model("() => (float[5] y) { y = Cast<to=1>(w) }")
    made.graph.initializer.append(
        numpy_helper.from_array(array, "w") if raw else helper.make_tensor("w", element_type, [5], array)
    )
    read = read_array(scan(save(tmp_path / "m.onnx", made)).graph.weights["w"], tmp_path)
    assert (read.dtype, read.tolist()) == (array.dtype, array.tolist())


@pytest.mark.parametrize(
    ("body", "cause"),
    [("y = Add(x, lost)", "nothing produces"), ("t = Add(x, y) y = Neg(t)", "its own output"), ("t = Neg(x)", '"y"')],
)
def test_a_broken_graph_is_refused(body, cause, tmp_path):
    with pytest.raises(KilnError, match=cause):
        scan(save(tmp_path / "m.onnx", f"(float[1] x) => (float[1] y) {{ {body} }}"))


def test_too_many_nodes_are_refused(tmp_path):
    made = linear()
    made.graph.node.extend([made.graph.node[0]] * MAX_NODES)
    with pytest.raises(KilnError, match=f"more than {MAX_NODES:,} nodes"):
        scan(save(tmp_path / "m.onnx", made))


def test_too_deep_a_nesting_is_refused(tmp_path):
    graph = (made := linear()).graph
    for _ in range(MAX_NESTING):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "inner"
    with pytest.raises(KilnError, match=f"more than {MAX_NESTING} deep"):
        scan(save(tmp_path / "m.onnx", made))


def test_output_slices_keep_their_negative_and_open_ends():
    assert decode_output_slices(pickled_slices(DRIVING_SLICES)["output_slices"]) == DRIVING_SLICES


def test_output_slices_never_call_anything(tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(KilnError, match="only slice"):
        decode_output_slices(pickled_slices({"plan": Folder()})["output_slices"])
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("text", ["", "not base64", base64.b64encode(b"junk"), *pickled_slices({"a": 1}).values()])
def test_output_slices_of_another_form_are_refused(text):
    with pytest.raises(KilnError, match="output_slices"):
        decode_output_slices(text)
