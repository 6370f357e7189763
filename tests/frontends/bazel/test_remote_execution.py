"""Bazel 9 against buildbox. Bazel 7 speaks an older version of the API than buildbox accepts."""

import hashlib
import json
import shutil
import sys

import pytest

from modelkiln.core.receipt import read_receipt
from tests.frontends.bazel.buildbox import BUILDBOX, buildbox
from tests.support import need

pytestmark = pytest.mark.slow

CLUSTER = f"""
load("@modelkiln//tools/bazel:defs.bzl", "modelkiln_toolchain", "tinygrad_warp")
modelkiln_toolchain(name = "image", python = {json.dumps(sys.executable)}, identity = ["image.digest"])
tinygrad_warp(name = "warp", frame = (64, 48), size = (32, 16), border_fill = 16, toolchain = ":image", chunks = "4K")
tinygrad_warp(name = "on_gpu", frame = (64, 48), size = (32, 16), target = "cuda", toolchain = ":image",
              exec_properties = {{"Pool": "gpu"}})
"""


def test_an_executor_builds_the_same_bytes(start_bazel, by_hand, tmp_path):
    need(shutil.which("bwrap") and BUILDBOX.exists(), "buildbox is not installed: run .ci/setup.d/bazel.sh")
    bazel = start_bazel("9.0.0")
    bazel.write("cluster/BUILD.bazel", CLUSTER)
    bazel.write("cluster/image.digest", "sha256:1")
    with buildbox(tmp_path / "buildbox") as address:
        flags = (f"--remote_executor={address}", "--spawn_strategy=remote", "--remote_download_all")
        assert bazel.build("//:release", *flags).ran == dict.fromkeys(("net", "warp", "release"), "remote")
        assert bazel.products() == by_hand
        bazel.output("net.pkl").unlink()
        assert bazel.build("//:net", *flags).ran == {"net": "remote cache hit"}
        assert bazel.build("//cluster:warp", *flags).ran == {"warp": "remote"}
    chunked = read_receipt(bazel.output("cluster/warp.pkl.files/warp.pkl"))
    assert chunked.artifact.sha256 == hashlib.sha256(by_hand["warp.pkl"]).hexdigest()
    assert chunked.key == read_receipt(bazel.output("warp.pkl")).key

    (action,) = bazel.actions("//cluster:on_gpu")
    assert {"key": "Pool", "value": "gpu"} in action["executionInfo"]
