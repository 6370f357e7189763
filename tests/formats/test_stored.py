"""Files that earlier versions wrote stay readable. A new format version adds a sample; none is ever rewritten."""

import json

import pytest

from modelkiln.backends.tinygrad.recipes import tuning_file as tuning
from modelkiln.backends.tinygrad.worker.checks import stored_calls
from modelkiln.base import signing
from modelkiln.core import key, receipt
from modelkiln.hub import lock
from modelkiln.oracles import recording
from modelkiln.shipping.packages import evidence
from modelkiln.shipping.packages import manifest as package
from modelkiln.shipping.release import index
from modelkiln.shipping.release import manifest as release
from modelkiln.store import remote, remote_entry
from tests.formats.readers import READERS, lay_out
from tests.formats.samples import STORED
from tests.support import INSTALLED_TREE

HOLDS = {
    **{f"{name} container": name for name in ("plain", "frames", "arena")},
    **{f"{name} scan": "model" for name in ("plain_protocol_3", "frames", "arena")},
    **{name: [("net.pkl", "model")] for name in ("chunk manifest", "release manifest", "signature")},
    "receipt": ("model", "frames"),
    "bundle": ["net.pkl"],
    "trusted keys": 1,
    "cache entry": "model",
    "signed cache entry": "model",
    "cache index": 1,
    "cache index 2": 1,
    "release index": ["net for cpu"],
    "signed release index": ["net for cpu"],
    "package 1": (1, ["net.pkl"]),
    "package 2": (2, ["net.pkl"]),
    "package evidence": ["tinygrad/runtime/ops_qcom.py"],
    "hub lock": ["acme/tiny@main"],
    "tuning file": ["cpu x86-64-v2"],
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return lay_out(tmp_path_factory.mktemp("stored") / "samples")


@pytest.mark.parametrize("name", READERS)
def test_a_stored_sample_is_read(samples, name):
    assert READERS[name].read(samples / READERS[name].sample) == HOLDS[name]


def test_each_version_that_is_written_has_a_sample(samples):
    def versions(pattern):
        return {json.loads(path.read_bytes())["version"] for path in samples.glob(pattern)}

    assert receipt.VERSION in versions("*/*.receipt.json")
    assert {1, release.VERSION} <= versions(f"*/{release.NAME}") | versions("release-manifest-*")
    assert index.VERSION in versions("release-index-*")
    assert signing.VERSION in versions("*/*.sig")
    assert remote_entry.VERSION in versions("cache-entry-*")
    assert {package.STARPILOT, package.OWN} <= versions("package-*")
    assert evidence.VERSION in versions("evidence-*")
    assert lock.VERSION in versions("hub-lock-*")
    assert any(path.read_text().startswith(f"{tuning.HEADER}\n") for path in samples.glob("tuning-*"))
    assert any(key.HEADER in path.read_text() for path in samples.glob("*/*.receipt.json"))


@pytest.mark.parametrize("version", range(1, stored_calls.VERSION + 1))
def test_stored_calls_are_read(version):
    calls = stored_calls.read(STORED / f"model-{version}")
    assert {(call["x"].shape, call["x"].dtype.name) for call in calls.inputs} == {((1, 32), "float32")}
    assert [list(call) for call in calls.outputs] == [["y"]] * len(calls.inputs)


def test_entries_on_a_server_keep_their_address():
    assert remote.index_path("0" * 64) == "ac/0d2af2084e431152dc0994b8fd52963b6af4d4e402540aa13bda86d82eaf35a3"


def test_a_stored_release_installs(cli):
    trust = ("--trusted-keys", STORED / "signer.pub", "--compiler-tree", INSTALLED_TREE)
    assert "signature verified" in cli("release", "install", STORED / "release-1.tar", "device", *trust).out
    assert "whole" in cli("inspect", "device/net.pkl").out


def test_a_release_manifest_with_folders_and_executables_opens(samples):
    stored = release.Manifest.from_bytes((samples / "release-manifest-2.json").read_bytes(), "stored")
    assert (stored.folders, stored.executables) == (("all/1",), ("lib/stub",))


def test_a_release_manifest_with_a_name_and_a_version_opens():
    stored = release.Manifest.from_bytes((STORED / "release-manifest-2-labelled.json").read_bytes(), "stored")
    assert stored.label == "drive 1.4.0"


def test_a_later_variant_is_read():
    recorded = recording.read(STORED / "expected-2-variants.npz", {"x": (2, 32)}).expected
    for expected in (recorded, stored_calls.read(STORED / "model-2-variants", 1).expected):
        assert {call.outputs["y"].shape for call in expected.calls} == {(2, 8)}
