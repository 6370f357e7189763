"""The int8 forms that the quantizer writes, run by onnxruntime."""

import numpy as np
import onnx
import pytest

from modelkiln.base.errors import KilnError
from modelkiln.onnx.interface import Interface
from modelkiln.onnx.preflight import scan
from modelkiln.oracles.runtimes import Float32Copy, OnnxRuntime
from modelkiln.oracles.samples import Sample
from modelkiln.oracles.to_int8 import CPU, TENSORRT, quantize

NETWORK = """g (T[n,4,8,8] x) => (T[n,4] y, T[n,4,8,8] spare) {
    a = Conv<pads=[1,1,1,1]>(x, w, b)  n = BatchNormalization(a, gain, b, b, gain)  r = Relu(n)
    c = Conv<pads=[1,1,1,1]>(r, w, b)  s = Add(c, r)  p = GlobalAveragePool(s)  f = Flatten(p)
    m = Gemm(f, square, row)  t = Tanh(m)  u = MatMul(t, square)  y = Softmax(u)  spare = Neg(x)
}"""
WEIGHTS = {"w": (4, 4, 3, 3), "b": (4,), "gain": (4,), "square": (4, 4), "row": (1, 4)}


def write(path, graph=NETWORK, dtype="float32", opset=17):
    text = graph.replace("T[", f"{dtype.removesuffix('32')}[")
    proto = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["" : {opset}]> {text}')
    random = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        values = random.normal(name == "gain", 0.25, shape).astype(dtype)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    path.parent.mkdir(exist_ok=True)
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=200)
    return path


def named(inputs):
    return [Sample(f"{number}.npz", each) for number, each in enumerate(inputs)]


def feeds(dtype="float32"):
    return [{"x": np.random.default_rng(n).normal(size=(n, 4, 8, 8)).astype(dtype)} for n in (2, 5)]


@pytest.mark.parametrize(
    ("form", "dtype", "opset"), [(CPU, "float32", 9), (CPU, "float16", 17), (TENSORRT, "float32", 17)]
)
def test_a_quantized_model_keeps_its_interface_and_stays_close(form, dtype, opset, tmp_path, capfd):
    path = write(tmp_path / "user" / "m.onnx", dtype=dtype, opset=opset)
    model = scan(path, interface=Interface(outputs=["y"]))
    counts = quantize(model, path, named(feeds(dtype)), out := tmp_path / "q.onnx", form)
    quantize(model, path, named(feeds(dtype)), again := tmp_path / "again.onnx", form)
    assert out.read_bytes() == again.read_bytes()
    assert capfd.readouterr() == ("", "")
    assert sorted(file.name for file in path.parent.iterdir()) == ["m.onnx", "weights"]

    between = {"Add": 1, "Flatten": 1, "GlobalAveragePool": 1, "Relu": 1} if form is CPU else {}
    assert counts == {"Conv": 2, "Gemm": 1, "MatMul": 1, **between}
    onnx.checker.check_model(out, full_check=True)
    result = scan(out)
    assert (result.graph.inputs, result.graph.outputs) == (model.graph.inputs, model.graph.outputs)
    producers = {node.outputs[0]: node.op for node in result.graph.nodes}
    read = {node.op: producers.get(node.inputs[0]) for node in result.graph.nodes}
    assert (read["Tanh"], read["Softmax"], read["Conv"]) == ("Gemm", "MatMul", "DequantizeLinear")
    assert "BatchNormalization" not in read
    integers = {tensor.dtype for tensor in result.tensors} - {"float32"}
    assert integers == ({"int8", "uint8", "int32"} if form is CPU else {"int8"})
    for feed in feeds(dtype):
        expected = Float32Copy(model, path).run(feed)["y"]
        np.testing.assert_allclose(OnnxRuntime(result, out).run(feed)["y"], expected, atol=0.01)


def test_outputs_and_branches_still_see_what_comes_before_a_relu(tmp_path):
    graph = """g (T[n,4,8,8] x) => (T[n,4,8,8] a, T[n,4,8,8] y) {
        a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)  c = Conv<pads=[1,1,1,1]>(r, w)  s = Relu(c)
        d = Conv<pads=[1,1,1,1]>(s, w)  sum = ReduceSum<keepdims=0>(x)  is_set = Cast<to=9>(sum)
        y = If(is_set) <then_branch = t () => (T[n,4,8,8] u) { u = Add(c, d) },
                        else_branch = e () => (T[n,4,8,8] v) { v = Neg(d) }>
    }"""
    path = write(tmp_path / "m.onnx", graph)
    quantize(scan(path), path, named(feeds()), out := tmp_path / "q.onnx")
    onnx.checker.check_model(out, full_check=True)
    expected, actual = (OnnxRuntime(scan(file), file).run(feeds()[0]) for file in (path, out))
    for name, array in expected.items():
        assert np.linalg.norm(actual[name] - array) < 0.03 * np.linalg.norm(array)


def test_what_cannot_be_quantized_gets_one_clear_error(tmp_path):
    def refuses(path, given, message):
        with pytest.raises(KilnError, match=message):
            quantize(scan(path), path, named(given), tmp_path / "refused.onnx")
        assert not (tmp_path / "refused.onnx").exists()

    path = write(tmp_path / "a" / "m.onnx")
    refuses(path, [], "needs samples")
    refuses(path, [{}], '0.npz lacks input "x"')
    refuses(path, [{"x": np.full((1, 4, 8, 8), np.nan, np.float32)}], 'NaN in input "x"')
    refuses(path, [*feeds(), {"x": np.full((1, 4, 8, 8), np.inf, np.float32)}], "not finite")
    refuses(
        write(tmp_path / "b" / "m.onnx", "g (T[n,4,8,8] x) => (T[n,4,8,8] y) { y = MatMul(x, x) }"), feeds(), "nothing"
    )
    quantize(scan(path), path, named(feeds()), tmp_path / "q.onnx")
    refuses(tmp_path / "q.onnx", feeds(), "already quantized")
