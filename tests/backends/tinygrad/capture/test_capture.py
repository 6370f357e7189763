import textwrap

import numpy as np
import pytest
from tinygrad import Tensor

import modelkiln
from modelkiln.backends.tinygrad.recipes.capture import CaptureRecipe
from modelkiln.core.pipeline import build
from modelkiln.core.receipt import read_receipt
from tests.onnx_models import floats, for_onnx_runner, linear, oracle, save

FUSED = """
import modelkiln
from cameras import CAMERAS

def build(policy, revision):
    model = modelkiln.Capture.onnx(policy)
    warps = {size: modelkiln.Capture.warp(modelkiln.Nv12.for_camera(*size), (32, 16), "yuv420") for size in CAMERAS}
    return {"run_policy": model, **warps, "metadata": model.metadata, "compiler_revision": revision}
"""
HEAD = "import numpy as np\nfrom tinygrad import Tensor\nfrom modelkiln import Capture\nX = {'x': ((4,), 'float32')}\n"


@pytest.fixture
def capture(tmp_path, session):
    def run(text):
        (script := tmp_path / "script.py").write_text(HEAD + textwrap.dedent(text))
        output = tmp_path / "out.pkl"
        build(CaptureRecipe(output=output, target=modelkiln.Target("cpu"), script=script), session)
        return output

    return run


@pytest.mark.slow
def test_a_policy_and_a_warp_for_each_camera_share_one_file(project):
    project.write("fused.py", FUSED)
    project.write("cameras.py", "CAMERAS = [(64, 48), (96, 32)]\n")
    source = save(project / "policy.onnx", linear())
    project.sconstruct(
        'env.TinygradCapture("fused.pkl", "fused.py", files={"policy": "policy.onnx"}, arguments={"revision": "r1"},'
        ' container="frames")'
    )
    assert project.scons().compiled == ["fused.pkl"]
    checks = read_receipt(project / "fused.pkl").checks
    assert {check.name: check.status for check in checks} == dict.fromkeys(
        ["run_policy", "(64, 48)", "(96, 32)"], "passed"
    )

    fused = modelkiln.load(project / "fused.pkl")
    assert list(fused) == ["run_policy", (64, 48), (96, 32), "metadata", "compiler_revision"]
    assert (fused["compiler_revision"], fused["metadata"]["input_shapes"]) == ("r1", {"x": (1, 16)})
    fused["run_policy"](output_buffers={"y": (y := Tensor(floats(1, 16, seed=1)).realize())}, x=Tensor(floats(1, 16)))
    np.testing.assert_allclose(y.numpy(), oracle(source, {"x": floats(1, 16)})["y"], atol=1e-4)
    for size in ((64, 48), (96, 32)):
        nv12 = modelkiln.Nv12.for_camera(*size)
        frame = np.random.default_rng(0).integers(0, 256, nv12.size, np.uint8)
        planes = fused[size](input_frame=Tensor(frame), M_inv=Tensor(np.eye(3, dtype=np.float32))).numpy()
        np.testing.assert_array_equal(planes[0], frame[: 16 * nv12.stride].reshape(16, -1)[::2, :32:2])

    timed = project.modelkiln("bench", "fused.pkl", "--seconds", "0").out
    assert all(f"\n{name}: median" in timed for name in ("run_policy", "(64, 48)", "(96, 32)"))

    project.write("fused.py", FUSED + "# a comment\n")
    assert project.scons().compiled == []
    project.write("cameras.py", "CAMERAS = [(64, 48)]\n")
    rebuilt = project.scons()
    assert rebuilt.compiled == ["fused.pkl"] and "cameras.py changed" in rebuilt.out
    assert (96, 32) not in modelkiln.load(project / "fused.pkl")


def test_one_function_makes_a_file_that_run_can_call(capture):
    output = capture("def build(): return Capture(lambda x: x * 2 + 1, X, oracle=lambda x: x * 2 + 1)")
    np.testing.assert_array_equal(modelkiln.run(output, x=np.arange(4))["output"], [1, 3, 5, 7])
    assert [check.status for check in read_receipt(output).checks] == ["passed"]


def test_state_is_stored_at_its_initial_value_and_then_advances(capture):
    output = capture("""
        def build():
            total, expected = Tensor.ones(4).contiguous(), [np.ones(4, "f4")]
            def oracle(x):
                expected[0] = expected[0] + x
                return expected[0] * 2
            return Capture(lambda x: total.assign(total + x).realize() * 2, X, oracle=oracle)
    """)
    assert [modelkiln.run(output, x=np.full(4, 3))["output"][0] for _ in range(2)] == [8, 14]


def test_with_no_oracle_the_file_is_compared_with_the_uncaptured_function(capture):
    (check,) = read_receipt(capture("def build(): return Capture(lambda x: x + 1, X)")).checks
    assert check.status == "passed" and "the uncaptured function" in check.note


@pytest.mark.parametrize(
    "model",
    ["ours.function", "lambda **given: runner(given)"],
    ids=["ours", "OnnxRunner"],
)
def test_a_model_inside_a_function_is_compared_with_the_oracle(capture, tmp_path, model):
    output = capture(f"""
        from tinygrad.nn.onnx import OnnxRunner
        PATH = {str(for_onnx_runner(tmp_path / "net.onnx", 16))!r}
        def build():
            runner, ours, last = OnnxRunner(PATH), Capture.onnx(PATH), Tensor.zeros(1, 16).contiguous().realize()
            model = {model}
            return Capture(lambda x: model(x=last.assign(last * 0.5 + x).realize())["y"] * 2, {{"x": ((1, 16), "f4")}})
    """)
    notes = {check.name: check.note for check in read_receipt(output).checks if check.status == "passed"}
    assert notes.keys() == {"run", "net.onnx"} and "inputs from the captured function" in notes["net.onnx"]


def test_a_jit_that_the_script_captured_itself_is_checked(capture):
    text = """
        from tinygrad import TinyJit
        def build():
            total, calls = Tensor.zeros(4).contiguous().realize(), []
            jit = TinyJit(lambda x: calls.append(x) or total.assign(total + x).realize() * {})
            for _ in range(3):
                jit(Tensor(np.random.rand(4).astype("f4")))
            return {{"step": jit}}
    """
    (check,) = read_receipt(capture(text.format(2))).checks
    assert (check.name, check.status) == ("step", "passed") and "tensors of its own as state" in check.note
    with pytest.raises(modelkiln.KilnError, match="step differs from the function that it was captured from"):
        capture(text.format("len(calls)"))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("def build(): return Capture(lambda x: x + 1, X, oracle=lambda x: x + 2)", "differs from the oracle"),
        ("def build(): return Capture(lambda x: x * x[0].item(), X)", "which a capture would freeze"),
        ("def build(): return Capture(lambda x: x.log(), X)", "is not finite"),
        ("def build(): return Capture(lambda x: x, {'x': 4})", 'input "x" is 4'),
        ("def build(): return {}", "gave no capture"),
        ("def make(): pass", r"has no function build\(\)"),
        ("def build(): return 1 / 0", r"script\.py:5 with ZeroDivisionError"),
    ],
)
def test_a_bad_script_publishes_nothing(capture, tmp_path, text, error):
    with pytest.raises(modelkiln.KilnError, match=error):
        capture(text)
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]
