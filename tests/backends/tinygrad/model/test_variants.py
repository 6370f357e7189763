"""Several shapes in one pickle or library."""

import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tinygrad import Tensor

import modelkiln
from tests.onnx_models import assert_same, floats, oracle, save

TEXT = """(float[1,length,256] x, float[1,256] h) => (float[1,length,256] y, float[1,256] next_h) {
    m = MatMul(x, w) y = Add(m, h) next_h = ReduceMean<axes=[1], keepdims=0>(y)
}"""
WEIGHTS = floats(256, 256) / 16
CALLER = """#include <stdio.h>
#include "net.h"
int main(void) {
  static float x[NET_X_SIZE], y[NET_Y_SIZE];
  net *model = net_create(1);
  if (fread(x, sizeof x, 1, stdin) != 1 || net_run(model, 2, x, y) != -2) return 1;
  if (net_run(model, NET_LENGTH_24, x, y) || net_run(model, NET_LENGTH_1, x, y)) return 2;
  return fwrite(y, sizeof *y, NET_LENGTH_1_Y_SIZE, stdout) != NET_LENGTH_1_Y_SIZE;
}
"""


def test_each_call_goes_to_the_variant_with_its_shapes(cli):
    save("m.onnx", TEXT, w=WEIGHTS)
    cli("expect", "m.onnx", "m.npz", "--variant", "length=1,24")
    assert ", verified" in cli("model", "m.onnx", "m.pkl", "--variant", "length=1,24", "--expected", "m.npz").out
    assert Path("m.pkl").stat().st_size < 1.3 * WEIGHTS.nbytes
    assert "length=24: x [1, 24, 256]" in cli("inspect", "m.pkl").out

    session, state = modelkiln.Session("m.pkl"), np.zeros((1, 256), np.float32)
    for length in (24, 1, 1, 24):
        right = oracle("m.onnx", {"x": floats(1, length, 256), "h": state})
        assert_same(session(x=floats(1, length, 256)), right)
        state = right["next_h"]
    with pytest.raises(modelkiln.KilnError, match=r'take: "x" \(1, 1, 256\); "x" \(1, 24, 256\)'):
        session(x=floats(1, 2, 256))

    def tensors(**arrays):
        return {name: Tensor(array).realize() for name, array in arrays.items()}

    inputs = {"x": floats(1, 24, 256), "h": state}
    for artifact in (modelkiln.load("m.pkl"), pickle.loads(Path("m.pkl").read_bytes())):
        outputs = tensors(next_h=state, y=inputs["x"])
        outputs = {name: outputs[name] for name in artifact["output_specs"]}
        artifact["run"](output_buffers=outputs, **tensors(**inputs))
        assert_same({name: tensor.numpy() for name, tensor in outputs.items()}, oracle("m.onnx", inputs))
        with pytest.raises((ValueError, modelkiln.KilnError), match=r"variants take: .*\(1, 24, 256\)"):
            artifact["run"](output_buffers=outputs, **tensors(x=floats(1, 2, 256), h=state))

    assert "NOT" not in cli("library", "m.onnx", "net", "--variant", "length=1,24").out
    assert Path("libnet.a").stat().st_size < 1.3 * WEIGHTS.nbytes
    Path("main.c").write_text(CALLER)
    subprocess.run(["gcc", "main.c", "libnet.a", "-lm", "-pthread", "-o", "main"], check=True)
    session.reset()
    session(x=inputs["x"])
    assert (
        subprocess.check_output("./main", input=inputs["x"].tobytes()) == session(x=inputs["x"][:, :1])["y"].tobytes()
    )


def test_a_missed_metric_in_a_later_variant_fails_the_build(cli):
    right = np.zeros((1, 3, 256), np.float32)
    np.savez("sample.npz", x=floats(1, 3, 256), h=right[0, :1], y=right)
    flags = ["--variant", "length=1,3", "--sample", "sample.npz", "--metric", "cosine>=0.99"]
    assert "not accurate enough" in cli("model", save("m.onnx", TEXT, w=WEIGHTS), "m.pkl", *flags, fails=True).err
    assert not Path("m.pkl").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--variant", "length=1,2", "--shape", "length=3"], "in both shapes and variants"),
        (["--variant", "length=" + ",".join(map(str, range(1, 66)))], "the limit is 64"),
        (["--variant", "width=1,2"], '"width", which is not an input'),
    ],
)
def test_bad_variants_are_refused(cli, flags, cause):
    assert cause in cli("model", save("m.onnx", TEXT, w=WEIGHTS), "m.pkl", *flags, fails=True).err
