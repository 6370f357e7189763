"""NaN, tiny numbers, and windows that leave samples over or read only padding."""

import numpy as np

import modelkiln
from tests.onnx_models import assert_right, floats, save


def test_nan_passes_through_relu_and_max_pool_fused_or_not(cli, tmp_path):
    graph = """(float[1,8,2,2] x) => (float[1,8,2,2] fused, float[1,8,2,2] alone, float[1,8,1,1] pooled,
                                      float[1,8,1,1] whole, float[1,8,2] row, float[1,8,1,1] after_conv) {
        convolved = Conv(x, w)
        fused = Relu(convolved)
        alone = Relu(x)
        pooled = MaxPool<kernel_shape=[2,2]>(x)
        after_conv = MaxPool<kernel_shape=[2,2]>(convolved)
        whole = GlobalMaxPool(x)
        flat = Reshape(x, shape)
        row = MaxPool<kernel_shape=[2], strides=[2]>(flat)
    }"""
    cli("model", save(tmp_path / "m.onnx", graph, w=floats(8, 8, 1, 1), shape=np.array([1, 8, 4])), "m.pkl")
    x = floats(1, 8, 2, 2)
    x[0, range(4), [0, 0, 1, 1], [0, 1, 0, 1]] = np.nan, -np.nan, np.nan, -np.nan
    outputs = modelkiln.run("m.pkl", x=x)
    assert np.isnan(outputs["fused"]).all() and np.isnan(outputs["after_conv"]).all()
    np.testing.assert_array_equal(outputs["alone"], np.maximum(x, 0))
    np.testing.assert_array_equal(outputs["row"], x.max(3))
    for name in ("whole", "pooled"):
        np.testing.assert_array_equal(outputs[name], x.max((2, 3), keepdims=True), name)


def test_strides_longer_than_the_window_and_windows_of_padding(cli, tmp_path):
    graph = """(float[1,2,16,16] x, float[1,2,1,9] thin) => (float[1,4,4,2] upper, float[1,4,4,2] lower,
                                                            float[1,2,4,2] norm, float[1,4,3,11] padding) {
        upper = Conv<auto_pad="SAME_UPPER", strides=[4,8]>(x, point)
        lower = Conv<auto_pad="SAME_LOWER", strides=[4,8]>(x, point)
        norm = LpPool<auto_pad="SAME_UPPER", strides=[4,8], kernel_shape=[2,2]>(x)
        padding = Conv<group=2, dilations=[2,3], pads=[5,5,5,0], strides=[4,1]>(thin, w, b)
    }"""
    source = save(tmp_path / "m.onnx", graph, point=floats(4, 2, 1, 1), w=floats(4, 1, 2, 2), b=floats(4))
    cli("model", source, "m.pkl")
    assert_right("m.pkl", source, {"x": floats(1, 2, 16, 16), "thin": floats(1, 2, 1, 9)})


def test_a_float8_output_keeps_its_subnormals(cli, tmp_path):
    graph = "(float[2,2] x) => (float8e4m3fn[2,2] y) { narrow = Cast<to=17>(x) y = Transpose(narrow) }"
    cli("model", save(tmp_path / "m.onnx", graph, opset=21), "m.pkl")
    x = np.float32([[7, 1], [-3, 768]]) / 512
    np.testing.assert_array_equal(modelkiln.run("m.pkl", x=x)["y"].astype(np.float32), x.T)


def test_a_window_whose_ends_are_only_rounding_is_verified(cli, tmp_path):
    graph = "(float[2] x) => (float[10] window, float[2] y) { window = BlackmanWindow(size) y = Neg(x) }"
    assert ", verified" in cli("model", save(tmp_path / "m.onnx", graph, size=10), "m.pkl").out


def test_a_cast_to_bfloat16_and_back_rounds(cli, tmp_path):
    graph = "(float[64] x) => (float[64] y) { twice = Add(x, x) narrow = Cast<to=16>(twice) y = Cast<to=1>(narrow) }"
    cli("model", source := save(tmp_path / "m.onnx", graph), "m.pkl")
    assert_right("m.pkl", source, {"x": floats(64)}, tolerance=0)


def test_the_portable_path_trims_an_output_whose_size_varies(cli, tmp_path):
    graph = "(float[30] x) => (float[?] y) { above = Greater(x, zero) y = Compress<axis=0>(x, above) }"
    source = save(tmp_path / "m.onnx", graph, zero=np.float32(0))
    assert ", verified" in cli("model", source, "m.pkl", "--flags=PORTABLE=1").out
    assert modelkiln.load("m.pkl")["counts_of"] == {"y": {"count": "y_count", "axis": 0}}
    assert_right("m.pkl", source, {"x": floats(30)})


def test_the_portable_path_writes_a_float8_output(cli, tmp_path):
    graph = "(float[4] x) => (float8e4m3fn[4] y) { y = Cast<to=17>(x) }"
    cli("model", save(tmp_path / "m.onnx", graph, opset=21), "m.pkl", "--flags=PORTABLE=1")
    x = np.float32([7, 0.125, -3, 448])
    np.testing.assert_array_equal(modelkiln.run("m.pkl", x=x)["y"].astype(np.float32), x)
