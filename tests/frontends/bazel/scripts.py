"""The part of the Bazel story that runs scripts and writes a bare pickle."""

import tarfile

from modelkiln.core.receipt import read_receipt
from tests.onnx_models import for_onnx_runner

BUILD = """
load("@modelkiln//tools/bazel:defs.bzl", "expected_outputs", "release_bundle", "tinygrad_model", "tinygrad_script")

tinygrad_script(
    name = "made",
    src = "make.py",
    srcs = ["word.txt"],
    out = "made.bin",
    other_outs = ["side.txt"],
    args = ["--output", "$TARGET", "${SOURCES[1]}"],
    data = ["check.py"],
    check = "fork/check.py:check",
    require = "none",
)
expected_outputs(name = "calls", src = "small.onnx")
tinygrad_script(
    name = "fused",
    module = "fork.fuse",
    srcs = ["small.onnx"],
    data = ["fuse.py"],
    args = ["$SOURCE", "$TARGET"],
    expected = [":calls"],
    rtol = 2e-3,
)
tinygrad_model(name = "net_tinygrad", src = "net.onnx", shapes = {"x": (1, 32)}, abi = "jit", chunks = 1024)
release_bundle(name = "whole", artifacts = [":made", ":fused", ":net_tinygrad"], require_files_from = ["required.txt"])
release_bundle(name = "part", artifacts = [":made"], require_files_from = ["required.txt"])
release_bundle(name = "less", artifacts = [":made"], require_files = ["lost.pkl"])
"""
SCRIPT = """
import pathlib, sys
assert len(sys.argv) == 4
pathlib.Path(sys.argv[2]).write_text(open(sys.argv[3]).read())
pathlib.Path(__file__).resolve().with_name("side.txt").write_text("side")
"""
MODULE = """
import pickle, sys
from tinygrad import Tensor, TinyJit
from tinygrad.nn.onnx import OnnxRunner
runner = OnnxRunner(sys.argv[1])
jit = TinyJit(lambda x: runner({"x": x})["y"] + 1)
for _ in range(3):
    jit(Tensor.randn(1, 8).realize())
with open(sys.argv[2], "wb") as file:
    pickle.dump(jit, file)
"""
FILES = {
    "BUILD.bazel": BUILD,
    "make.py": SCRIPT,
    "fuse.py": MODULE,
    "check.py": "def check(made, side):\n    return made.read_text() == 'word'",
    "word.txt": "word",
    "required.txt": "fused.pkl\n",
}


def runs_scripts_and_writes_a_bare_pickle(bazel):
    for name, text in FILES.items():
        bazel.write(f"fork/{name}", text)
    (bazel.path / "fork/net.onnx").write_bytes((bazel.path / "net.onnx").read_bytes())
    for_onnx_runner(bazel.path / "fork/small.onnx", 8)
    bazel.build("//fork:whole")
    assert [bazel.output(f"fork/{name}").read_text() for name in ("made.bin", "side.txt")] == ["word", "side"]
    with tarfile.open(bazel.output("fork/whole.tar")) as bundle:
        assert {"made.bin", "side.txt", "net_tinygrad.pkl", "net_metadata.pkl"} <= set(bundle.getnames())
    model, capture = read_receipt(bazel.output("fork/fused.pkl")).checks
    assert (model.status, capture.status) == ("passed", "passed")
    assert "recorded" in model.note and "rtol 0.002" in model.note
    refusal = bazel.build("--keep_going", "//fork:part", "//fork:less", fails=True).output
    assert all(f"would lack the required file {name}" in refusal for name in ("lost.pkl", "fused.pkl"))
