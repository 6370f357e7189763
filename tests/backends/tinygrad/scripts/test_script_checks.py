"""The default check of a script's pickle, and the tools that call such a pickle."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from modelkiln.core.receipt import read_receipt
from tests import trees
from tests.bare_python import bare_python
from tests.onnx_models import for_onnx_runner
from tests.support import copy_tree, opencl_variables

HEAD = """
import pickle, sys
import numpy as np
from tinygrad import Tensor, TinyJit

def captured(function, *shapes, **keywords):
    jit = TinyJit(function)
    for _ in range(3):
        jit(*(Tensor(np.random.randn(*shape).astype("f4")).realize() for shape in shapes), **keywords)
    return jit

def dump(value):
    with open(sys.argv[1], "wb") as file:
        pickle.dump(value, file)
"""
# A queue as state, a temporary copy of the model, and a function for each camera that is defined in a loop.
FUSED = """
import os, shutil, tempfile
try:
    from tinygrad.nn.onnx import OnnxRunner
except ImportError:
    from tinygrad.frontend.onnx import OnnxRunner
runner = OnnxRunner(copy := shutil.copy(sys.argv[2], tempfile.mktemp()))
os.remove(copy)

def policy(queue, x):
    queue.assign(queue[1:].cat(x).contiguous()).realize()
    return runner({"x": queue.sum(0, keepdim=True)})["y"] * 2

out = {"metadata": {"output_slices": {"plan": slice(0, 4)}, "output_shapes": {"y": (1, 8)}}}
out["policy"] = pickle.loads(pickle.dumps(captured(policy, (3, 8), (1, 8))))
for width in (6, 10):
    out[width, 2] = captured(lambda frame: frame[: width // 2] + width, (width,))
dump(out)
"""
AS_TENSOR = "OnnxRunner(Tensor(open(sys.argv[2], 'rb').read()))"
COPIED = FUSED.replace("os.remove(copy)", "import copy; runner = copy.copy(runner)")
FUSED_COMMAND = ("script", "--output", "models/out.pkl", "make.py", "$TARGET", "net.onnx")


@pytest.fixture
def build(cli):
    def run(text, *flags, **options):
        Path("make.py").write_text(HEAD + textwrap.dedent(text))
        for_onnx_runner(Path("net.onnx"), 8)
        return cli(FUSED_COMMAND[0], *flags, *FUSED_COMMAND[1:], **options)

    return run


def notes():
    return {check.name: check.note for check in read_receipt(Path("models/out.pkl")).checks}


def wrong_tanh(tree):
    """Plant a fault that the captured and the uncaptured function share."""
    (path,) = (path for path in tree.glob("tinygrad/*/onnx.py"))
    text = path.read_text()
    assert text.count("  def Gelu(") == 1
    path.write_text(text.replace("  def Gelu(", "  def Tanh(x): return x.tanh() * 1.05\n  def Gelu("))
    return tree


@pytest.mark.parametrize(
    "version", [None, *(pytest.param(version, marks=pytest.mark.slow) for version in trees.WHEELS)]
)
def test_both_halves_are_checked_with_nothing_asked_for(build, cli, version):
    tree = ("--compiler-tree", trees.release(version)) if version else ()
    assert ", verified" in build(FUSED, *tree, "--budget", "kernels=20").out
    assert notes().keys() == {"net.onnx", "out.pkl[policy]", "out.pkl[(6, 2)]", "out.pkl[(10, 2)]"}
    assert "onnxruntime" in notes()["net.onnx"] and "inputs from the captured function" in notes()["net.onnx"]
    assert 'uncaptured function on new inputs, 3 calls with "argument 0" as state' in notes()["out.pkl[policy]"]
    timed = json.loads(cli("bench", "models/out.pkl", "--seconds", "0", "--json").out)["captures"]
    assert timed.keys() == {"policy", "(6, 2)", "(10, 2)"}
    assert "over budget: kernels" in build(FUSED, *tree, "--budget", "kernels=2", fails=True).err


@pytest.mark.slow
def test_a_miscompile_in_the_tree_fails_the_build(build, tmp_path):
    build(FUSED)
    before = Path("models/out.pkl").read_bytes()
    error = build(FUSED, "--compiler-tree", wrong_tanh(copy_tree(tmp_path / "bad")), fails=True).err
    assert 'net.onnx, as the script runs it: output "y" differs from onnxruntime' in error
    assert "The first to diverge is" in error and "Tanh" in error

    # This tree computes well, and loses a part of each buffer that it pickles.
    device = copy_tree(tmp_path / "lossy") / "tinygrad/device.py"
    stored = "else bytearray(self.as_memoryview())"
    assert stored in device.read_text()
    device.write_text(device.read_text().replace(stored, f"{stored}[:-4] + bytes(4)"))
    error = build(FUSED, "--compiler-tree", tmp_path / "lossy", fails=True).err
    assert "out.pkl[policy] differs from the function that it was captured from" in error
    assert Path("models/out.pkl").read_bytes() == before


@pytest.mark.slow
def test_a_device_with_no_oracle_uses_recorded_outputs(build, cli, tmp_path):
    device = ("--python", bare_python(tmp_path / "device"))
    assert "cannot be verified: no oracle can run net.onnx" in build(FUSED, *device, fails=True).err
    cli("expect", "net.onnx", "net.npz")
    assert ", verified" in build(FUSED, *device, "--expected", "net.npz").out
    assert "(recorded)" in notes()["net.onnx"]
    bad = ("--compiler-tree", wrong_tanh(copy_tree(tmp_path / "bad")))
    assert "differs from onnxruntime" in build(FUSED, *device, *bad, "--expected", "net.npz", fails=True).err
    cli("expect", for_onnx_runner(Path("other.onnx"), 8, seed=1), "other.npz")
    assert "none of the expected= files" in build(FUSED, *device, "--expected", "other.npz", fails=True).err


@pytest.mark.slow
def test_a_result_that_an_older_tree_keeps_in_a_half_image_is_read(project):
    text = """
        from tinygrad.nn.onnx import OnnxRunner
        runner = OnnxRunner("net.onnx")
        dump(captured(lambda x: runner({"x": x})["y"], (1, 64)))
    """
    project.write("make.py", HEAD + textwrap.dedent(text))
    for_onnx_runner(project / "net.onnx", 64, last="Identity")
    target = ("--target", "qcom-cl", "--compiler-tree", trees.release("0.12.0"))
    ran = project.modelkiln("script", *target, "--output", "out.pkl", "make.py", "$TARGET", env=opencl_variables())
    assert ", verified" in ran.out


def test_state_inside_a_capture_is_checked_from_what_the_file_holds(build, cli):
    text = """
        total = Tensor.zeros(4).contiguous().realize()
        dump([jit := captured(lambda x, scale: total.assign(total + x).realize() * scale, (4,), scale=3)])
        jit(Tensor(np.ones(4, "f4")).realize(), scale=3)
        pickle.dumps(jit)
    """
    assert ", verified" in build(text).out and "tensors of its own as state" in notes()["out.pkl[0]"]


@pytest.mark.parametrize("version", [None, pytest.param("0.12.0", marks=pytest.mark.slow)])
def test_inputs_of_every_form_are_given_new_values(build, version):
    text = """
        def tensor(*shape, dtype="f4", **where):
            return Tensor((np.random.rand(*shape) * 3).astype(dtype), **where).realize()

        def step(scale, turned, unused, pair, *, named, index, on_host):
            chosen = pair[1][index] * scale + Tensor.rand(2) + named["shift"]
            return {"chosen": chosen, "rest": [turned.contiguous() + pair[0], on_host.to(turned.device).log()]}

        jit = TinyJit(step)
        for _ in range(3):
            keywords = dict(named={"shift": tensor(2)}, index=tensor(2, dtype="i4"), on_host=tensor(5, device="NPY"))
            jit(3, tensor(4, 6).T, tensor(7), [tensor(4), tensor(3)], **keywords)
        dump(jit)
    """
    if version:  # It does not look into lists and dicts, so the capture keeps the tensors that it was given.
        text = text.replace("[tensor(4), tensor(3)]", "PAIR").replace('{"shift": tensor(2)}', "NAMED")
        text = text.replace("jit = ", "PAIR, NAMED = [tensor(4), tensor(3)], {'shift': tensor(2)}; jit = ")
    assert ", verified" in build(text, *(("--compiler-tree", trees.release(version)) if version else ())).out


def test_state_that_only_python_carries_fails_the_build(build):
    text = """
        class Filter:
            last = Tensor.zeros(4).contiguous().realize()
            def __call__(self, x):
                self.last = (self.last * 0.5 + x).realize()
                return self.last + 0.0
        # That another function cannot be checked is no excuse.
        from tinygrad import Variable
        symbolic = TinyJit(lambda x, i: (x + i).realize())
        for i in range(3):
            symbolic(Tensor(np.ones(8, "f4")).realize(), Variable("i", 1, 8).bind(i + 1))
        dump([symbolic, captured(Filter(), (4,))])
    """
    assert "out.pkl[1] differs from the function" in (error := build(text, fails=True).err)
    assert "keep state in tensors" in error and not Path("models/out.pkl").exists()
    assert "NOT verified: the check was turned off" in build(text, "--no-verify").out


@pytest.mark.parametrize("container", ["list", pytest.param("collections.deque", marks=pytest.mark.slow)])
def test_a_history_in_python_is_followed_until_it_shows(build, container):
    text = f"""
        import collections
        zeros = lambda: Tensor(np.zeros(4, "f4")).realize()
        history = {container}(zeros() for _ in range(6))
        def step(x):
            oldest = history[0]
            del history[0]
            history.append((x + 0.0).clone().realize())
            return x - oldest
        jit = TinyJit(step)
        for _ in range(3):
            jit(zeros())
        dump(jit)
    """
    assert "differs from the function" in build(text, fails=True).err


def test_a_model_that_is_given_as_a_tensor_is_checked(build):
    text = FUSED.replace("OnnxRunner(copy := shutil.copy(sys.argv[2], tempfile.mktemp()))\nos.remove(copy)", AS_TENSOR)
    assert text != FUSED and ", verified" in build(text).out and "onnxruntime" in notes()["net.onnx"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("import gzip; gzip.open(sys.argv[1], 'wb').write(pickle.dumps(captured(abs_, (4,))))", "in no container"),
        ("class Box: pass\nbox = Box(); box.jit = captured(abs_, (4,)); dump(box)", "name its loader"),
        ("dump({'size': 4})", "they hold no TinyJit"),
        ("dump([captured(abs_, (4,)), pickle.dumps(captured(abs_, (5,)))])", "a part of out.pkl is in no container"),
        (COPIED, "its OnnxRunner is a copy"),
    ],
    ids=["gzip", "class", "data", "nested", "copied runner"],
)
def test_what_cannot_be_checked_is_built_and_says_so(build, text, why):
    line = build(f"abs_ = lambda x: x.abs() + 1\n{text}").out
    assert "NOT verified" in line and why in line


@pytest.mark.slow
def test_a_loader_opens_a_file_of_the_scripts_own_format(build):
    Path("own.py").write_text("import gzip, pickle\ndef load(path): return pickle.loads(gzip.open(path).read())")
    text = "import gzip\ngzip.open(sys.argv[1], 'wb').write(pickle.dumps(captured(lambda x: x + 1, (4,))))"
    assert ", verified" in build(text, "--loader", "own.py:load").out and notes().keys() == {"loader", "out.pkl"}


@pytest.mark.slow
def test_verify_runs_the_script_again_and_changes_no_file(build, cli):
    Path(".logs").mkdir()
    build(FUSED + "open('.logs/log.txt', 'a').write('x')", "--no-verify")
    assert "whole, verified" in cli("verify", "models/out.pkl").out and Path(".logs/log.txt").read_text() == "x"
    assert all(check.status == "passed" for check in read_receipt(Path("models/out.pkl")).checks)
    Path("make.py").write_text(HEAD + FUSED)
    assert "make.py has changed since the build" in cli("verify", "models/out.pkl", fails=True).err


@pytest.mark.slow
def test_diff_calls_pickles_that_another_tool_built(build, cli):
    build(FUSED)
    for name, old, new in (
        ("same", "", ""),
        ("queue", "queue[1:].cat(x)", "x.cat(queue[:2])"),
        ("cut", "0, 4", "0, 5"),
    ):
        Path("other.py").write_text(HEAD + FUSED.replace(old, new))
        subprocess.run([sys.executable, "other.py", f"{name}.pkl", "net.onnx"], check=True)

    def diff(name, **options):
        words = ("diff", "models/out.pkl", f"{name}.pkl", "--steps", "4", "--seconds", "0", "--exit-code", "--json")
        return json.loads(cli(*words, **options).out)["artifacts"][0]

    same = diff("same")
    assert (same["verdict"], same["interface"], same["inputs"]["state"]) == ("same", [], ["argument 0"])
    assert same["figures"]["kernels"]["a"] == same["figures"]["kernels"]["b"] > 0
    differing = {part["output"] for part in diff("queue", fails=True)["outputs"]["parts"] if part["differs"]}
    assert differing == {"policy output", "policy next argument 0"}
    assert diff("cut", fails=True)["interface"] == [{"name": "slice plan", "a": "0:4", "b": "0:5"}]
    assert "(6, 2): median" in cli("bench", "same.pkl", "--seconds", "0").out


def test_diff_compares_data_and_never_vouches_for_what_it_cannot_read(cli):
    Path("data.py").write_text("import decimal, pickle, sys\npickle.dump(eval(sys.argv[2]), open(sys.argv[1], 'wb'))")
    values = {"a": "{'n': {'plan': slice(0, 9)}}", "b": "{'n': {'plan': slice(0, 5)}}"}
    for name, value in (values | {"c": "[decimal.Decimal(1)]", "d": "[decimal.Decimal(2)]"}).items():
        cli("script", "--output", f"{name}.pkl", "data.py", "$TARGET", value)
    report = cli("diff", "a.pkl", "b.pkl", "--exit-code", fails=True)
    assert report.status == 1 and "value n.plan" in report.out and "slice(0, 5, None)" in report.out
    report = cli("diff", "c.pkl", "d.pkl", "--exit-code", fails=True)
    assert report.status == 3 and "cannot be compared" in report.out and "same" not in report.out


@pytest.mark.slow
def test_diff_sees_deep_state_bound_arguments_and_data_beside_specs(cli):
    text = """
        import functools
        side, kind = int(sys.argv[2]), sys.argv[3]
        queue = Tensor.zeros(6, 4).contiguous().realize()
        def step(x):
            result = (x + queue[0] * side).realize()
            queue.assign(queue[1:].cat(x[None]).contiguous()).realize()
            return result
        jit, specs = captured(step, (4,)), {"x": ((4,), "float32", "CPU")}
        queue.assign(Tensor.zeros(6, 4)).realize()
        bound = functools.partial(captured(lambda x, y: x * y, (4,), (4,)), Tensor([float(side)] * 4).realize())
        dump({"state": jit, "bound": {"run": bound}, "specs": {"input_specs": specs, "mean": np.ones(3) * side}}[kind])
    """
    Path("make.py").write_text(HEAD + textwrap.dedent(text))
    for kind, status, words in (("state", 1, "from step 7"), ("bound", 3, "cannot be compared"), ("specs", 1, "mean")):
        for side in "12":
            subprocess.run([sys.executable, "make.py", f"{side}.pkl", side, kind], check=True)
        report = cli("diff", "1.pkl", "2.pkl", "--seconds", "0", "--exit-code", fails=True)
        assert report.status == status and words in report.out, report.out


@pytest.mark.slow
def test_a_pickle_with_no_receipt_is_not_previewed_with_the_new_tree_on_both_sides(cli, tmp_path):
    Path("make.py").write_text(HEAD + "dump(captured(lambda x: x + 1, (4,)))")
    subprocess.run([sys.executable, "make.py", "today.pkl"], check=True)
    words = ("--exit-code", "--seconds", "0", "--steps", "2", "--json", "--compiler-tree")
    (entry,) = json.loads(cli("diff", *words, copy_tree(tmp_path / "next"), "today.pkl").out)["artifacts"]
    assert entry["a"]["tree"] != entry["b"]["tree"] == "next"

    old = trees.release("0.12.0")
    subprocess.run([sys.executable, "make.py", "old.pkl"], check=True, env={**os.environ, "PYTHONPATH": str(old)})
    report = cli("diff", *words, old, "old.pkl", fails=True)
    assert report.status == 3 and "A ran under B's tree" in report.out


@pytest.mark.slow
def test_a_preview_deletes_no_folder(cli, tmp_path):
    Path("make.py").write_text(
        "import os, shutil, tinygrad\nshutil.rmtree('.work', ignore_errors=True)\nos.mkdir('.work')\n"
        "for name in '.work/log', 'models/a', 'models/b': open(name, 'w').write('x')"
    )
    cli("script", "--output", "models/a", "--output", "models/b", "make.py")
    ((tree := copy_tree(tmp_path / "next")) / "tinygrad/added.py").touch()
    report = cli("diff", "--verbose", "--compiler-tree", tree, "models", "--exit-code", fails=True)
    assert report.out.count("would delete .work") == 2 and Path(".work/log").read_text() == "x"


@pytest.mark.slow
def test_a_new_pin_is_previewed_on_scripts_and_side_files(build, cli, tmp_path):
    Path(".logs").mkdir()
    build(FUSED + "open('.logs/log.txt', 'a').write('x')")
    Path("side.py").write_text(
        "import pickle\nfor n in 'ab': pickle.dump({n: 1}, open(f'models/{n}_metadata.pkl', 'wb'))"
    )
    cli("script", "--output", "models/a_metadata.pkl", "--output", "models/b_metadata.pkl", "side.py")
    cli("model", "net.onnx", "models/net_tinygrad.pkl", "--abi", "jit")
    shutil.copy("models/out.pkl", "models/foreign.pkl")
    before = {path: path.read_bytes() for path in (Path(".logs/log.txt"), *Path("models").iterdir())}

    def preview(tree, **options):
        words = ("diff", "--compiler-tree", tree, "models", "--exit-code", "--seconds", "0", "--steps", "3", "--json")
        return {Path(entry["name"]).name: entry for entry in json.loads(cli(*words, **options).out)["artifacts"]}

    entries = preview(copy_tree(tmp_path / "next"))
    assert {name: entry["verdict"] for name, entry in entries.items()} == {
        **dict.fromkeys(("a_metadata.pkl", "b_metadata.pkl", "net_metadata.pkl"), "identical"),
        **dict.fromkeys(("foreign.pkl", "net_tinygrad.pkl", "out.pkl"), "same"),
    }
    entry = preview(wrong_tanh(tmp_path / "next"), fails=True)["out.pkl"]
    assert entry["verdict"] == "failed" and "differs from onnxruntime" in entry["build_error"]
    assert before == {path: path.read_bytes() for path in (Path(".logs/log.txt"), *Path("models").iterdir())}
