import inspect
import json
import re
import subprocess
import sys

import pytest

from modelkiln.app import library, model, plan, script, warp
from modelkiln.base.errors import KilnError
from modelkiln.frontends.bazel import action, facts
from modelkiln.frontends.bazel.platform import flags_for
from modelkiln.frontends.cli import capture
from modelkiln.frontends.scons.release import release_bundle
from tests.onnx_models import linear, save
from tests.support import ROOT

pytestmark = pytest.mark.slow

RULES = ROOT / "tools/bazel/private"
# A builder's first arguments are a rule's `out` and `src`. docs/bazel.md says why the others have no attribute.
OTHERWISE = {"env", "target", "source", "size", "python", "strict", "tune"}


def attributes_in(*files):
    return {name for file in files for name in re.findall(r'"([a-z]\w*)": (?:attr\.|\w+_ATTR\b)', file.read_text())}


def attributes_of(name):
    """Those of a rule or of a dict of attributes, with the dicts that it includes whole."""
    rules = "\n".join(path.read_text() for path in RULES.glob("*.bzl"))
    text = re.search(rf"^{name} = .*?^[)}}]", rules, re.MULTILINE | re.DOTALL)[0]
    included = set(re.findall(r"\b_?[A-Z_]*(?:ATTRS|FLAG)\b(?!\[)", text)) - {name}
    return set(re.findall(r'"([a-z]\w*)": (?:attr\.|\w+_ATTRS?\b)', text)).union(*map(attributes_of, included))


@pytest.mark.parametrize(
    ("rule", "options", "shared"),
    [
        ("_tinygrad_model", model.OPTIONS, "_ATTRS"),
        ("_modelkiln_cc_library", library.OPTIONS, "_LIBRARY_ATTRS"),
        ("_expected_outputs", model.INPUT_OPTIONS, "ARTIFACT_ATTRS"),
        ("_tinygrad_warp", warp.OPTIONS, "_ATTRS"),
        ("_tinygrad_script", script.OPTIONS, "_ATTRS"),
        ("_tinygrad_capture", capture.OPTIONS, "_ATTRS"),
        ("_tensorrt_plan", plan.OPTIONS, "ARTIFACT_ATTRS"),
    ],
)
def test_a_rule_has_exactly_the_options_of_its_table(rule, options, shared):
    names = {option.name for option in options} - OTHERWISE
    assert (
        names
        <= attributes_of(rule)
        <= names | attributes_of(shared) | {"src", "warp_to", "arguments", "other_outs", "srcs"}
    )


def test_the_release_rule_has_every_option_of_its_builder():
    options = inspect.signature(release_bundle).parameters.keys() - {*OTHERWISE, "name"} | {"release_name"}
    assert options - attributes_in(RULES / "action.bzl", RULES / "release.bzl") == set()


def test_every_attribute_is_documented():
    page = (ROOT / "docs/bazel.md").read_text()
    assert {name for name in attributes_in(*RULES.glob("*.bzl")) if f"`{name}`" not in page} == {"facts", "warp_to"}


def test_an_executor_with_another_toolchain_builds_nothing(session):
    here = facts.GROUPS["software"](session)
    facts.require({"software": here}, session)
    with pytest.raises(KilnError, match=r"numpy 1\.0 -> .* declare a modelkiln_toolchain"):
        facts.require({"software": {**here, "library numpy": "1.0"}}, session)


def test_a_library_that_needed_no_cross_build_leaves_its_declared_calls_empty(session, tmp_path, monkeypatch):
    """This is the request that an arm64 executor gets for an arm64 platform."""
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "net.onnx", linear())
    names = ["libnet.a", "libnet.a.receipt.json", "net.h", "net.h.receipt.json", "libnet.a.calls.npz"]
    words, outputs = ["library", "net.onnx", "libnet.a"], {name: name for name in names}
    request = action.Action(words, "libnet.a", {"net.onnx": "net.onnx"}, {}, outputs, None, None, [], {})
    assert action.run(request, session) == 0
    assert [name for name in names if not (tmp_path / name).stat().st_size] == ["libnet.a.calls.npz"]


@pytest.mark.parametrize(
    ("platform", "flags", "error"),
    [
        (("linux", "", ""), "--target=cpu", "no CPU or system"),
        (("darwin", "arm64", ""), "--target=cpu", "not built on"),
        (("linux", "arm64", ""), "--target=cpu --cpu=x86-64", "is no arm64 processor"),
        (("linux", "x86_64", ""), "--target=cpu --cpu=cortex-a75", "is no x86_64 processor"),
        (("linux", "x86_64", ""), "--target=qcom-ir3", "run on aarch64"),
        (("linux", "arm64", "qcom"), "--target=cuda", "its device is qcom"),
    ],
)
def test_a_platform_that_cannot_be_served_is_refused(platform, flags, error):
    with pytest.raises(KilnError, match=error):
        flags_for(wanted(*platform), ["warp", *flags.split()])


def wanted(system, cpu, device, is_default=False):
    return {"name": "//:p", "os": system, "cpu": cpu, "device": device, "is_default": is_default}


def test_the_default_platform_is_served_unless_a_rule_names_other_code():
    mac = wanted("darwin", "arm64", "", is_default=True)
    for flags in ("--target=cpu", "--target=cpu --cpu=native", "--target=cuda"):
        with pytest.raises(KilnError, match="for arm64 darwin is not built on x86_64 linux"):
            flags_for(mac, ["warp", *flags.split()])
    assert [flags_for(mac, ["warp", *f.split()]) for f in ("--target=cpu --cpu=x86-64-v2", "--target=qcom-ir3")] == [
        [],
        [],
    ]


def test_a_worker_answers_a_request_that_it_cannot_read_and_then_the_next(project):
    requests = "".join(json.dumps({"arguments": [text], "requestId": n}) + "\n" for n, text in enumerate(["{", "{}"]))
    with project.start(
        sys.executable, "-m", "modelkiln.frontends.bazel.worker", "--persistent_worker", stdin=subprocess.PIPE
    ) as worker:
        worker.stdin.write(requests.partition("\n")[0]), worker.stdin.flush()
        answers = [worker.stdout.readline(), worker.communicate(requests.partition("\n")[2])[0]]
    assert [(each["requestId"], each["exitCode"]) for each in map(json.loads, answers)] == [(0, 1), (1, 1)]
