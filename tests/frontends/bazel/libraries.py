"""The part of the Bazel story that links a model's library into programs."""

import re
import shutil
import subprocess
import tarfile

import numpy as np

from modelkiln.core.receipt import read_receipt
from tests.onnx_models import linear, oracle, save
from tests.support import need

BUILD = """
load("@modelkiln//tools/bazel:cc.bzl", "modelkiln_cc_library")
load("@modelkiln//tools/bazel:defs.bzl", "modelkiln_test", "release_bundle")
load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

modelkiln_cc_library(name = "model", src = "net.onnx", out = "net", rtol = 1e-3)
cc_library(name = "node", srcs = ["node.c"], deps = [":model"])
cc_shared_library(name = "plugin", deps = [":node"], user_link_flags = ["-Wl,--no-undefined"])
cc_binary(name = "static", srcs = ["main.c"], deps = [":node"])
cc_binary(name = "dynamic", srcs = ["main.c"], dynamic_deps = [":plugin"])
cc_test(name = "unit", srcs = ["main.c"], deps = [":node"])
release_bundle(name = "release", artifacts = [":model"])
modelkiln_test(name = "checks", artifacts = [":model"], releases = [":release"])
platform(name = "jetson", constraint_values = [
    "@platforms//os:linux", "@platforms//cpu:aarch64", "@modelkiln//tools/bazel/device:cuda",
])
"""
NODE = """
#include <stdio.h>
#include "robot/net.h"

int step(void) {
  float x[NET_X_SIZE], y[NET_Y_SIZE];
  for (int i = 0; i < NET_X_SIZE; i++) x[i] = i;
  net *model = net_create(2);
  if (!model || net_run(model, x, y)) return 1;
  for (int i = 0; i < NET_Y_SIZE; i++) printf("%g ", y[i]);
  net_destroy(model);
  return 0;
}
"""
FILES = {"BUILD.bazel": BUILD, "node.c": NODE, "main.c": "int step(void);\nint main(void) { return step(); }\n"}
BUNDLED = {"libnet.a", "libnet.a.receipt.json", "net.h", "net.h.receipt.json"}


def links_a_library(bazel):
    need(shutil.which("qemu-aarch64"), "qemu is not installed: run .ci/setup.d/qemu.sh")
    for name, text in FILES.items():
        bazel.write(f"robot/{name}", text)
    source = save(bazel.path / "robot/net.onnx", linear())

    # The library is for the CPU, whichever device the other rules build for.
    tested = bazel.build(
        "//robot:all", "--@modelkiln//tools/bazel:target=qcom-ir3", "--test_output=all", command="test"
    )
    assert re.findall(r"//robot:(\w+) +PASSED", tested.output) == ["checks", "unit"]
    assert "libnet.a: whole, verified" in tested.output
    expected = oracle(source, {"x": np.arange(16, dtype=np.float32)[None]})["y"][0]
    for program in ("static", "dynamic"):
        printed = subprocess.check_output(bazel.output(f"robot/{program}"), text=True)
        np.testing.assert_allclose(np.array(printed.split(), float), expected, rtol=1e-4)
    assert not list(bazel.output("robot/static.runfiles").rglob("libnet.a"))
    assert bundled(bazel) >= BUNDLED

    bazel.build("//robot:release", "--platforms=//robot:jetson")
    archive = bazel.output("robot/libnet.a")
    headers = subprocess.check_output(["readelf", "--file-header", archive], text=True)
    assert set(re.findall(r"Machine: +(.*)", headers)) == {"AArch64"}
    assert {check.status for check in read_receipt(archive).checks} == {"passed"}
    assert bundled(bazel) >= {*BUNDLED, "libnet.a.calls.npz"}


def bundled(bazel):
    with tarfile.open(bazel.output("robot/release.tar")) as bundle:
        return set(bundle.getnames())
