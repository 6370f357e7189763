import hashlib
import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from modelkiln.base.errors import KilnError
from modelkiln.hub import resolve_input
from modelkiln.hub.request import Request, read_address
from tests.backends.tensorrt import models
from tests.hub.server import REPO
from tests.support import need

MODEL, WEIGHTS = "onnx/m.onnx", "onnx/weights 0.bin"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def snapshot(tmp_path):
    def make(seed=0):
        onnx = models.dense(tmp_path / "exported" / "m.onnx", seed=seed, external=True)
        weights = onnx.with_name("weights 0.bin")
        return {MODEL: onnx.read_bytes(), WEIGHTS: weights.read_bytes(), "config.json": b'{"seed": %d}' % seed}

    return make


def test_addresses():
    assert read_address("hf://a/b/onnx/m.onnx") == Request("a/b", ("onnx/m.onnx",))
    assert read_address("hf://a/b@refs/pr/3/m.onnx").revision == "refs/pr/3"
    assert read_address(f"hf://a/b@v%2F1/p.py#sha256={'A' * 64}") == Request(
        "a/b", ("p.py",), "v/1", {"p.py": "a" * 64}
    )
    assert read_address("hf://a/b@refs/convert/parquet-v2/m.onnx") == Request(
        "a/b", ("m.onnx",), "refs/convert/parquet-v2"
    )
    for address in (
        "hf://buckets/a/b/m.onnx",
        "hf://kernels/a/b/m.onnx",
        "hf://a/b",
        "hf://a/b/../m.onnx",
        "hf://a/b/p.py#sha256=12",
    ):
        with pytest.raises(KilnError):
            read_address(address)


def test_the_lock_pins_the_commit_and_external_data_comes_along(cli, hub, snapshot):
    commit = hub.push(first := snapshot())
    cli("hub", REPO, "onnx/*.onnx", "--folder", "here")
    entry = json.loads(Path("hub.lock.json").read_bytes())["repositories"][f"{REPO}@main"]
    assert (entry["commit"], entry["patterns"]) == (commit, {"onnx/*.onnx": [MODEL]})
    assert {name: file["sha256"] for name, file in entry["files"].items()} == {
        name: sha256(first[name]) for name in (MODEL, WEIGHTS)
    }
    assert Path("here", WEIGHTS).read_bytes() == first[WEIGHTS]

    hub.push(snapshot(seed=1))
    shutil.rmtree(hub.home)
    assert "does not pin" in cli("hub", REPO, "config.json", "--locked", fails=True).err
    cli("hub", REPO, "onnx/*.onnx", "config.json", "--folder", "elsewhere")
    assert {name: Path("elsewhere", name).read_bytes() for name in first} == first


def test_a_folder_takes_a_newer_commit_and_keeps_the_users_own_file(cli, hub, snapshot):
    hub.push(snapshot())
    cli("hub", REPO, MODEL, "--folder", "here")
    hub.push(newer := snapshot(seed=1))
    Path("hub.lock.json").unlink()
    cli("hub", REPO, MODEL, "--folder", "here")
    assert Path("here", WEIGHTS).read_bytes() == newer[WEIGHTS]
    Path("here/config.json").write_text("mine")
    assert "config.json: would be lost" in cli("hub", REPO, "config.json", "--folder", "here", fails=True).err
    assert Path("here/config.json").read_text() == "mine"


def test_once_fetched_nothing_is_asked_and_a_damaged_copy_is_fetched_again(cli, hub, snapshot, session):
    hub.push(files := snapshot())
    weights = Path(cli("hub", REPO, MODEL).out.strip()).with_name("weights 0.bin")
    hub.requests.clear()
    assert resolve_input(f"hf://{REPO}/{MODEL}", session).read_bytes() == files[MODEL] and not hub.requests
    weights.write_bytes(bytes(len(files[WEIGHTS])))
    cli("hub", REPO, MODEL)
    assert weights.read_bytes() == files[WEIGHTS]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([REPO, MODEL, "*.engine"], '"*.engine" matches no file. The files are: config.json'),
        ([REPO, "onnx/model.onnx"], '"onnx/model.onnx" matches no file. The files are: onnx/m.onnx'),
        ([REPO, MODEL, "--revision", "v9"], "no such revision"),
        (["acme/other", MODEL], "no such repository, or no access"),
        ([REPO, MODEL, "--sha256", f"{MODEL}={'0' * 64}"], "but is pinned to 0000"),
    ],
)
def test_a_bad_request_pins_nothing(cli, hub, snapshot, arguments, error):
    hub.push(snapshot())
    assert error in cli("hub", *arguments, fails=True).err
    assert not Path("hub.lock.json").exists()


def test_a_partial_snapshot_is_an_error(cli, hub, snapshot, monkeypatch):
    hub.push({MODEL: snapshot()[MODEL]})
    assert f"partial: {MODEL} keeps weights in {WEIGHTS}" in cli("hub", REPO, MODEL, fails=True).err
    hub.push(snapshot())
    Path(cli("hub", REPO, MODEL).out.strip()).with_name("weights 0.bin").resolve().unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert f"cannot fetch {WEIGHTS}: it is not on this machine in full" in cli("hub", REPO, MODEL, fails=True).err


def test_wrong_bytes_are_refused_with_or_without_a_lock(cli, hub, snapshot):
    hub.push(snapshot())
    hub.corrupts = True
    for name in (MODEL, "config.json"):
        assert "another size or hash than the Hub lists" in cli("hub", REPO, name, fails=True).err
    hub.corrupts = False
    cli("hub", REPO, MODEL)
    shutil.rmtree(hub.home)
    hub.corrupts = True
    assert "but hub.lock.json pins" in cli("hub", REPO, MODEL, "--folder", "here", fails=True).err
    assert not Path("here").exists()


def test_a_lock_file_as_people_save_it(cli, hub, snapshot):
    hub.push(snapshot())
    path = cli("hub", REPO, MODEL).out
    text = (lock := Path("hub.lock.json")).read_bytes()
    lock.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert cli("hub", REPO, MODEL, "--locked").out == path
    edits = [(b"onnx/w", b"../w"), (b'"commit"', b'"c"'), (b'"version": 1', b'"version": "1"')]
    edits.append((b'"size":', b'"size": 1e999, "was":'))
    for damaged in (b"<<<<<<< HEAD\n" + text, *(text.replace(*edit) for edit in edits)):
        lock.write_bytes(damaged)
        assert "Repair it, or delete it" in cli("hub", REPO, MODEL, fails=True).err


@pytest.mark.parametrize("place", ["variable", "file"])
def test_the_token_comes_from_the_usual_places_and_is_written_nowhere(cli, hub, snapshot, monkeypatch, place):
    hub.push(snapshot())
    hub.token = "hf_" + "secret" * 6
    assert "hf auth login" in cli("hub", REPO, MODEL, fails=True).err
    if place == "variable":
        monkeypatch.setenv("HF_TOKEN", hub.token)
    else:
        hub.home.mkdir(exist_ok=True)
        (hub.home / "token").write_text(hub.token)
    assert hub.token not in cli("hub", REPO, MODEL).text + Path("hub.lock.json").read_text()


def test_code_runs_only_when_pinned(cli, hub, snapshot, session):
    need(importlib.util.find_spec("tensorrt_rtx"), "tensorrt-rtx is not installed")
    plugin, helper = b"open('plugin ran', 'w')\nimport helper\n", b"open('helper ran', 'w')\n"
    hub.push({**snapshot(), "plugin.py": plugin, "helper.py": helper})
    command = ["plan", f"hf://{REPO}/{MODEL}", "m.plan", "--plugin"]
    assert "plugin.py is code, which needs a pin" in cli(*command, f"hf://{REPO}/plugin.py", fails=True).err
    assert "is pinned to" in cli(*command, f"hf://{REPO}/plugin.py#sha256={sha256(helper)}", fails=True).err
    # The refusal leaves the helper in the Hub's cache, beside the plugin.
    assert "helper.py is code" in cli("hub", REPO, "*", fails=True).err
    assert not Path("plugin ran").exists()
    pinned = f"hf://{REPO}/plugin.py#sha256={sha256(plugin)}"
    assert "No module named 'helper'" in cli(*command, pinned, fails=True).err
    assert Path("plugin ran").exists() and not Path("helper ran").exists()
    resolve_input(f"hf://{REPO}/helper.py#sha256={sha256(helper)}", session)
    assert cli(*command, pinned).compiled and Path("helper ran").exists()


@pytest.mark.slow
def test_hub_files_feed_every_builder(project, hub, snapshot):
    need(importlib.util.find_spec("tensorrt_rtx"), "tensorrt-rtx is not installed")
    hub.push(files := snapshot())
    project.sconstruct(f"""
        model = env.HubFiles("{REPO}", "onnx/*")
        config = env.HubFiles("{REPO}", "config.json")
        plan = env.TensorRTPlan("m.plan", model, export_manifest=config)
        env.TensorRTReport("report.json", plan)
        env.TinygradModel("m.pkl", model)
        env.Command("copy.json", config, Copy("$TARGET", "$SOURCE"))
    """)
    assert "would be fetched" in project.scons("-n").out
    assert not hub.downloads and not list(project.folder.glob("hub*"))
    assert "would be fetched" in project.scons("-n", env={"HF_HUB_OFFLINE": "1"}).out

    assert project.scons("-j2").compiled == ["m.pkl", "m.plan"]
    assert (project / "copy.json").read_bytes() == files["config.json"]
    assert json.loads((project / "report.json").read_bytes())["totals"]["plans"] == 1

    assert project.modelkiln("model", f"hf://{REPO}/{MODEL}", "by address.pkl").cached

    hub.requests.clear()
    (project / "hub" / REPO / WEIGHTS).write_bytes(b"torn")
    assert not project.scons().compiled and (project / "hub" / REPO / WEIGHTS).read_bytes() == files[WEIGHTS]
    assert not hub.requests

    hub.push(snapshot(seed=1))
    (project / "hub.lock.json").unlink()
    assert project.scons("m.plan").compiled == ["m.plan"]


def test_a_data_set_is_read_from_its_own_repository(hub, session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.push({"val/a.npz": b"samples"})
    hub.is_dataset = True
    assert resolve_input(f"hf://datasets/{REPO}/val/a.npz", session).read_bytes() == b"samples"
    assert list(json.loads(Path("hub.lock.json").read_bytes())["repositories"]) == [f"datasets/{REPO}@main"]


def test_a_silent_listing_times_out(cli, hub, snapshot, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "2")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 2)  # read when it is imported
    hub.push(snapshot())
    hub.lists.clear()
    assert "no answer in 2 s" in cli("hub", REPO, MODEL, fails=True).err


def test_locked_builds_ask_the_hub_for_no_new_pin(cli, project, hub):
    for command in ("model", "plan", "expect"):
        assert "does not pin" in cli(command, f"hf://{REPO}/{MODEL}", "out.npz", "--locked", fails=True).err
    project.sconstruct(f'env.HubFiles("{REPO}", "{MODEL}")')
    assert "does not pin" in project.scons("MODELKILN_HUB_LOCKED=1", fails=True).err
    assert not hub.requests
