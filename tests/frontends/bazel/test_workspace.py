"""Bazel 7 with a WORKSPACE file: in the sandbox, through nginx, and in sandboxed workers."""

import pytest

from tests.frontends.bazel.libraries import links_a_library
from tests.store.servers import nginx
from tests.support import need
from tools.loopback import NGINX

pytestmark = pytest.mark.slow


def test_sandboxed_cached_and_worker_builds_agree(start_bazel, by_hand, tmp_path):
    need(NGINX, "nginx is not installed: run .ci/setup.d/nginx.sh")
    bazel = start_bazel("7.7.1")
    bazel.vendor_as_the_manual_says()
    with nginx(tmp_path / "nginx") as server:
        flags = ("//:warp", "--spawn_strategy=sandboxed", f"--remote_cache={server.url()}")
        assert bazel.build(*flags).ran["warp"].endswith("-sandbox")
        assert bazel.output("warp.pkl").read_bytes() == by_hand["warp.pkl"]
        bazel.output("warp.pkl").unlink()
        assert bazel.build(*flags).ran == {"warp": "remote cache hit"}
    assert bazel.build("//...", "--worker_sandboxing").ran == {"net": "worker", "release": "worker"}
    assert bazel.products() == by_hand
    links_a_library(bazel)

    bazel.environment["MODELKILN_PYTHON"] = "not-installed"
    assert "not-installed: no such Python" in bazel.build("//...", fails=True).output
