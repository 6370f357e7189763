"""A Triton configuration against a plan from the real builder."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from modelkiln.frontends.cli.main import main
from tests.backends.tensorrt import models
from tests.support import need

RIGHT = """\
name: "net"  # input { name: "in a comment" }
platform: "tensorrt_plan"
max_batch_size: 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ 4 ] } ]
output < name: 'y', data_type: TYPE_FP32; dims: 3 >
parameters { key: "note" value: { string_value: "a \\"}\\" " "#" } }
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory, session):
    need(importlib.util.find_spec("tensorrt_rtx"), "tensorrt-rtx is not installed")
    folder = tmp_path_factory.mktemp("triton")
    source, plan = models.dense(folder / "m.onnx", batch="n", seed=50), folder / "repo/net/1/model.plan"
    profiles = [*models.PROFILE, "--profile=x=9x4:9x4:16x4"]
    assert not main(["plan", str(source), str(plan), *profiles, "--compute-capability=8.9"], session)
    return folder / "repo"


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("", "", None),
        (RIGHT, 'backend: "tensorrt"', None),
        ("max_batch_size: 8", "", None),
        ("max_batch_size: 8", 'max_batch_size: 16 instance_group [{profile: ["0", "1"]}]', None),
        ("dims: [ 4 ]", "dims: [2, 2] reshape { shape: [-1] }", None),
        ('"x"', '"images"', 'it names the input "images", and the plan has x'),
        ("'y'", "'logits'", 'it names the output "logits"'),
        ("TYPE_FP32 dims", "TYPE_FP16 dims", 'input "x" is TYPE_FP16, and in the plan TYPE_FP32'),
        ("max_batch_size: 8", "max_batch_size: 16", "max_batch_size is 16, and the plan takes at most 8"),
        ("dims: 3", "dims: 5", 'output "y" has the dims [5], and the plan needs [3], as dims leave out the batch'),
        ("[ 4 ]", "[ -1, 4 ]", 'input "x" has the dims [-1, 4], and the plan needs [4]'),
        (RIGHT, 'input { name: "x" dims: [32, 4] }', "the plan takes at most [8, 4]"),
        ("max_batch_size: 8", 'default_model_filename: "net.plan"', "Triton would load net.plan"),
        ("max_batch_size: 8", 'instance_group { profile: "2" }', "it names profile 2"),
        ("max_batch_size: 8", "max_batch_size: eight", "'eight' is no whole number"),
        ("} ]", "]", "cannot be read: at line 4"),
        ("max_batch_size: 8", "input: 8", "has a field of the wrong kind"),
    ],
)
def test_a_configuration_must_agree_with_its_plan(cli, repository, old, new, fault):
    shutil.copytree(repository, "repo")
    Path("repo/net/config.pbtxt").write_text(RIGHT.replace(old, new), encoding="utf-8-sig", newline="\r\n")
    for words in (("check", "repo"), ("build", "r.tar", "repo", "--assume-fresh")):
        error = cli("release", *words, fails=bool(fault)).err
        assert error.startswith("repo/net/config.pbtxt: ") and fault in error if fault else not error


def test_only_the_versions_that_are_served_count(cli, repository):
    shutil.copytree(repository, "repo")
    Path("repo/net/2").mkdir()
    for policy, is_served in (
        ("", False),
        ("all {}", True),
        ("latest {num_versions: 2}", True),
        ("specific {versions: 2}", False),
    ):
        Path("repo/net/config.pbtxt").write_text(f"max_batch_size: 99 version_policy {{ {policy} }}")
        cli("release", "check", "repo", fails=is_served)


def test_a_lone_models_files_keep_their_folder(cli, repository):
    shutil.copytree(repository, "repo")
    Path("repo/net/config.pbtxt").write_text(RIGHT)
    built = cli(
        "release", "build", "r.tar", "repo/net/1/model.plan", "--file=repo/net/config.pbtxt", "--assume-fresh", "--json"
    )
    assert json.loads(built.out)["artifacts"] == ["net/1/model.plan"]
