import dataclasses
import io
import json
import os
import shutil
import tarfile
import threading

import pytest

from modelkiln.core.key import Key
from modelkiln.core.receipt import Check, read_receipt, receipt_path
from modelkiln.shipping.release.admit import refuse_mixed_trees
from tests.formats.samples import write_model
from tests.support import INSTALLED_TREE, TINY_WARP, copy_tree

TREE = ("--compiler-tree", INSTALLED_TREE)
WARP = ("warp", "--frame", "64x48", "--warp-to", "32x16", "--output")


def rewrite_receipt(artifact, **changes):
    receipt_path(artifact).write_bytes(dataclasses.replace(read_receipt(artifact), **changes).to_bytes())


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def repack(bundle, change):
    with tarfile.open(bundle) as archive:
        members = {member.name: archive.extractfile(member).read() for member in archive}
    change(members)
    with tarfile.open(bundle, "w") as archive:
        for name, data in members.items():
            (header := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(header, io.BytesIO(data))


def test_a_bundle_installs_checks_and_verifies(cli, models, tmp_path):
    assert cli("release", "build", "r.tar", "models", "--chunk-size", "4K").out == "r.tar: 2 artifacts, not signed\n"
    assert "r.tar/net.pkl: ok, model for CPU" in cli("release", "check", "r.tar", *TREE).out
    cli("release", "install", "r.tar", "device", *TREE)
    installed = files_in(tmp_path / "device")
    parts = [data for name, data in sorted(installed.items()) if name.startswith("net.pkl.chunk0")]
    assert len(parts) > 1 and b"".join(parts) == (models / "net.pkl").read_bytes()
    assert (
        installed.keys() - {"modelkiln-release.json"} == json.loads(installed["modelkiln-release.json"])["files"].keys()
    )
    cli("release", "check", "device", *TREE)
    cli("verify", "device/warp.pkl")
    shutil.copy(models / "net.onnx", tmp_path / "device")
    cli("verify", "device/net.pkl")


def test_another_build_gives_the_same_signed_bytes(cli, models, tmp_path):
    cli("keygen", "key")
    cli("release", "build", "first.tar", "models/net.pkl", "models/warp.pkl", "--sign", "key")
    cli("model", write_model(tmp_path / "far/away/net.onnx"), "a/b/net.pkl", "--container", "frames", *TREE)
    cli(*WARP, "a/b/warp.pkl", "--chunk-size", "4K")
    rewrite_receipt(tmp_path / "a/b/net.pkl", cost={"seconds": 99})
    cli("release", "build", "second.tar", "a/b/warp.pkl.chunkmanifest", "a/b/net.pkl", "--sign", "key")
    assert (tmp_path / "first.tar").read_bytes() == (tmp_path / "second.tar").read_bytes()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda models: write_model(models / "net.onnx", seed=1), "is stale (models/net.onnx changed)"),
        (lambda models: os.truncate(models / "net.pkl", 999), "is cut short"),
        (lambda models: receipt_path(models / "net.pkl").unlink(), "has no receipt"),
    ],
)
def test_a_bad_artifact_is_refused_and_the_last_bundle_stays(cli, models, tmp_path, spoil, cause):
    cli("release", "build", "r.tar", "models")
    before = (tmp_path / "r.tar").read_bytes()
    spoil(models)
    assert cli("release", "build", "r.tar", "models", fails=True).err.startswith(f"models/net.pkl: {cause}")
    assert (tmp_path / "r.tar").read_bytes() == before


def test_mistaken_arguments_overwrite_nothing(cli, models):
    before = files_in(models)
    assert "Name the bundle first" in cli("release", "build", "models/net.pkl", "models/warp.pkl", fails=True).err
    assert "is for CPU, not for QCOM" in cli("release", "build", "r.tar", "models", "--target=qcom", fails=True).err
    assert "would delete it" in cli("release", "build", "r.tar", "models", "--hub-folder=models", fails=True).err
    cli("release", "build", "r.tar", "models")
    assert files_in(models) == before


@pytest.mark.slow
def test_two_trees_for_one_target_are_refused(cli, models, tmp_path):
    with open(copy_tree(tmp_path / "fork") / "tinygrad/helpers.py", "a") as file:
        file.write("FORK = 1\n")
    cli(*WARP, "models/warp.pkl", "--compiler-tree", "fork")
    error = cli("release", "build", "r.tar", "models", fails=True).err
    assert "another compiler tree than net.pkl (tinygrad/helpers.py differs)" in error


def test_each_target_may_have_its_own_tree(models):
    cpu = read_receipt(models / "warp.pkl")
    key = Key({**cpu.key.facts, "compiler tinygrad/helpers.py": "0" * 64})
    refuse_mixed_trees({"a": cpu, "b": dataclasses.replace(cpu, key=key, details={"target": "qcom"})})
    grown = Key({**cpu.key.facts, "compiler tinygrad/new.py": "unread"})
    with pytest.raises(Exception, match=r"tinygrad/new\.py differs"):
        refuse_mixed_trees({"a": cpu, "b": dataclasses.replace(cpu, key=grown)})


def test_checks_that_were_not_run_are_listed_everywhere(cli, models, tmp_path):
    rewrite_receipt(models / "net.pkl", checks=(Check("outputs", "not run", "no GPU"),))
    line = "net.pkl: check NOT run: outputs (no GPU)"
    assert line in cli("release", "build", "r.tar", "models", "--hub-folder", "hub").out
    assert line in cli("release", "install", "r.tar", "device").out
    assert "NOT run: outputs (no GPU)" in cli("release", "check", "hub", *TREE).out
    hub = files_in(tmp_path / "hub")
    assert b"- `net.pkl`: outputs (no GPU)" in hub.pop("README.md") and b"filter=lfs" in hub.pop(".gitattributes")
    assert hub == files_in(tmp_path / "device")


def test_only_trusted_signers_are_accepted(cli, models, tmp_path):
    cli("keygen", "ours")
    cli("keygen", "theirs")
    trust = ("--trusted-keys", "ours.pub")
    for signing, cause in (((), "not signed"), (("--sign", "theirs"), "not trusted")):
        cli("release", "build", "r.tar", "models", *signing)
        assert cause in cli("release", "install", "r.tar", "device", *trust, fails=True).err
    assert not (tmp_path / "device").exists()
    cli("release", "build", "r.tar", "models", "--sign", "ours")
    cli("release", "install", "r.tar", "device", *trust)
    cli("release", "check", "device", *trust, *TREE)
    # An artifact and its receipt replaced together, with the signed receipt offered as a chunk.
    receipt = receipt_path(tmp_path / "device/net.pkl")
    receipt.rename(f"{receipt}.chunk01of01")
    for suffix in ("", ".receipt.json"):
        shutil.copy(models / f"warp.pkl{suffix}", tmp_path / f"device/net.pkl{suffix}")
    assert "net.pkl.receipt.json: is" in cli("release", "check", "device", *trust, *TREE, fails=True).err
    receipt.with_name(f"{receipt.name}.chunkmanifest").write_text("1")
    assert "only an artifact can be in chunks" in cli("release", "check", "device", *trust, *TREE, fails=True).err


@pytest.mark.parametrize(
    "spoil",
    [
        lambda bundle: os.truncate(bundle, bundle.stat().st_size // 2),
        lambda bundle: repack(bundle, lambda members: members.pop("warp.pkl")),
        lambda bundle: repack(bundle, lambda members: members.update({"net.pkl": members["net.pkl"][::-1]})),
        lambda bundle: repack(bundle, lambda members: members.update({"../outside": b"x"})),
    ],
)
def test_a_damaged_bundle_leaves_the_installed_release(cli, models, tmp_path, spoil):
    cli("release", "build", "r.tar", "models")
    cli("release", "install", "r.tar", "device")
    before = files_in(tmp_path / "device")
    spoil(tmp_path / "r.tar")
    assert "r.tar: is no whole release bundle" in cli("release", "install", "r.tar", "device", fails=True).err
    assert files_in(tmp_path / "device") == before
    assert sorted(os.listdir(tmp_path)) == ["device", "models", "r.tar"]


def test_a_reader_never_finds_a_release_half_installed(cli, models, tmp_path):
    for name in ("net", "warp"):
        cli("release", "build", f"{name}.tar", f"models/{name}.pkl")
    cli("release", "install", "net.tar", "device")
    seen, done = set(), threading.Event()

    def watch():
        while not done.is_set():
            try:
                seen.add((tmp_path / "device/modelkiln-release.json").stat().st_size > 0)
            except OSError:
                seen.add(False)

    (watcher := threading.Thread(target=watch)).start()
    try:
        for name in ("warp", "net", "warp"):
            cli("release", "install", f"{name}.tar", "device")
    finally:
        done.set()
        watcher.join()
    assert seen == {True}
    left = {".modelkiln-previous.tar", "modelkiln-release.json", "warp.pkl", "warp.pkl.receipt.json"}
    assert set(os.listdir(tmp_path / "device")) == left


@pytest.mark.slow
def test_scons_keeps_a_bundle_current(cli, project):
    cli("keygen", project / "key")
    # The warp has another toolchain than the bundle's environment and the command line would find.
    build = f"""
        warp = env.Clone(MODELKILN_LLVM="off").TinygradWarp("models/warp.pkl", {TINY_WARP}, chunks=4096)
        env.ReleaseBundle("release.tar", [warp], hub_folder="hub", %s)
    """
    line = "release.tar: 1 artifact, not signed"
    project.sconstruct(build % "")
    assert "release.tar: would be bundled" in project.scons("-n").out
    assert line in project.scons().out
    first = (project / "release.tar").read_bytes()
    assert "is up to date" in project.scons().out
    for spoiled in ("release.tar", "hub/warp.pkl"):
        (project / spoiled).write_bytes(b"spoiled")
        assert line in project.scons().out
    cli("release", "build", "cli.tar", project / "models")
    assert (project / "release.tar").read_bytes() == first == (project.folder.parent / "cli.tar").read_bytes()
    assert read_receipt(project / "models/warp.pkl").variables and not read_receipt(project / "hub/warp.pkl").variables
    project.sconstruct(build % 'signing_key="key"')
    assert "release.tar: 1 artifact, signed" in project.scons().out
    project.sconstruct(build % 'targets="qcom"')
    assert "is for CPU, not for QCOM" in project.scons(fails=True).err
