"""The part of the Bazel story that runs a script and writes a bare pickle."""

import tarfile

BUILD = """
load("@modelkiln//tools/bazel:defs.bzl", "release_bundle", "tinygrad_model", "tinygrad_script")

tinygrad_script(
    name = "made",
    src = "make.py",
    srcs = ["word.txt"],
    out = "made.bin",
    other_outs = ["side.txt"],
    args = ["--output", "$TARGET", "${SOURCES[1]}"],
    data = ["check.py"],
    check = "fork/check.py:check",
)
tinygrad_model(name = "net_tinygrad", src = "net.onnx", shapes = {"x": (1, 32)}, abi = "jit", chunks = 1024)
release_bundle(name = "all", artifacts = [":made", ":net_tinygrad"])
"""
SCRIPT = """
import pathlib, sys
pathlib.Path(sys.argv[2]).write_text(open(sys.argv[3]).read())
pathlib.Path(__file__).resolve().with_name("side.txt").write_text("side")
"""


def runs_a_script_and_writes_a_bare_pickle(bazel):
    check = "def check(made, side):\n    return made.read_text() == 'word'"
    for name, text in {"BUILD.bazel": BUILD, "make.py": SCRIPT, "check.py": check, "word.txt": "word"}.items():
        bazel.write(f"fork/{name}", text)
    (bazel.path / "fork/net.onnx").write_bytes((bazel.path / "net.onnx").read_bytes())
    bazel.build("//fork:all")
    assert [bazel.output(f"fork/{name}").read_text() for name in ("made.bin", "side.txt")] == ["word", "side"]
    with tarfile.open(bazel.output("fork/all.tar")) as bundle:
        assert {"made.bin", "side.txt", "net_tinygrad.pkl", "net_metadata.pkl"} <= set(bundle.getnames())
