"""Recording, the archive formats, and signatures."""

import json
import os
import shutil
from pathlib import Path

import pytest

from modelkiln.base.signing import generate_key
from tests.adreno_support import ARTIFACTS, append, edit_json, model_command, rewrite, warp_command

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize("name", ["a folder", "p.zip", "p.tar", "p.tar.gz", "P.TGZ"])
def test_each_form_is_reproducible_and_imports(on_device, device, cli, name):
    def contents():
        return [path.read_bytes() for path in (Path(name), *sorted(Path(name).rglob("*"))) if path.is_file()]

    assert cli("package", "record", name, *ARTIFACTS).out == f"{name}: recorded 2 artifacts, version 2, not signed\n"
    first = contents()
    cli("package", "record", name, *reversed(ARTIFACTS))
    assert contents() == first and Path(name).is_dir() == (name == "a folder")
    Path("models/net.pkl").unlink()
    assert "imported in" in cli(*model_command(), "--package", name).out
    assert Path("models/net.pkl").read_bytes() == (device / "models/net.pkl").read_bytes()


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_a_folder_as_people_copy_and_pack_it(package, cli, form):
    rewrite(package / "manifest.json", lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    (package / ".DS_Store").touch()
    assert ": whole" in cli("package", "verify", shutil.make_archive("packed", form, base_dir=package)).out


def test_chunks_are_joined_in_a_package_and_may_be_cut_again_on_import(on_device, device, cli):
    cli(*warp_command(), "--chunk-size", "4K")
    cli("package", "record", "package", "models/warp.pkl.chunkmanifest")
    whole = (device / "models/warp.pkl").read_bytes()
    assert os.listdir("package/artifacts") == ["warp.pkl"] and Path("package/artifacts/warp.pkl").read_bytes() == whole
    cli(*warp_command(), "--package", "package", "--chunk-size", "8K")
    assert b"".join(path.read_bytes() for path in sorted(Path("models").glob("warp.pkl.chunk*of*"))) == whole


@pytest.mark.slow
def test_a_refused_recording_leaves_all_as_it_was(on_device, cli):
    cli(*warp_command(), "--target", "cpu", "--output", "cpu.pkl")
    shutil.copytree("models", "other")
    append(Path("models/net.pkl"), "!")
    Path("other/net.pkl.receipt.json").unlink()
    before = {path: path.read_bytes() for path in Path().glob("[pm]*/**/*.*")}
    for arguments, cause in (
        (["package", "cpu.pkl"], "cpu.pkl: was built for cpu"),
        (["package", "models/net.pkl"], "models/net.pkl: does not match its receipt"),
        (["package", "other/net.pkl"], "other/net.pkl.receipt.json: No such file"),
        (["package", "absent.pkl"], "absent.pkl: no such file"),
        (["package", "models/warp.pkl", "other/warp.pkl"], "a package goes by file names"),
        (["package", "models/warp.pkl", "--sign", "cpu.pkl"], "not an Ed25519 private key"),
        (["models", "other/warp.pkl"], "models/net.onnx: is not modelkiln's"),
        (["models/net.onnx", "models/warp.pkl"], "models/net.onnx: is a file but no package"),
    ):
        assert cause in cli("package", "record", *arguments, fails=True).err
    assert {path: path.read_bytes() for path in Path().glob("[pm]*/**/*.*")} == before


def test_only_a_trusted_signature_is_accepted(on_device, cli, refusal):
    ours, theirs = generate_key(Path("ours")), generate_key(Path("theirs"))
    imported = [*warp_command(), "--package", "package", "--trusted-keys", "ours.pub"]
    assert "manifest.json: not signed" in refusal(*imported)
    cli("package", "record", "package", *ARTIFACTS, "--sign", "theirs")
    assert f"signed by {theirs!r}, which is not trusted" in refusal(*imported)
    assert "signature not checked" in cli("package", "verify", "package").out

    cli("package", "record", "package", *ARTIFACTS, "--sign", "ours")
    assert "imported in" in cli(*imported).out
    assert json.loads(Path("models/warp.pkl.receipt.json").read_text())["details"]["package"]["signer"] == ours
    edit_json(Path("package/manifest.json"), lambda manifest: manifest["artifacts"].pop("net.pkl"))
    assert "manifest.json: changed since it was signed" in refusal(*imported)


def test_a_key_taken_off_the_list_stops_an_artifact_that_is_in_place(on_device, cli, refusal):
    for name in ("old", "new"):
        generate_key(Path(name))
    cli("package", "record", "package", *ARTIFACTS, "--sign", "old")
    Path("trusted").write_text(Path("new.pub").read_text() + Path("old.pub").read_text())
    cli(*(imported := [*warp_command(), "--package", "package", "--trusted-keys", "trusted"]))
    Path("trusted").write_text(Path("new.pub").read_text())
    assert "which is not trusted" in refusal(*imported)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_package_with_its_signature_and_evidence_still_reads(cli, version):
    sample = SAMPLES / f"version-{version}.tar.gz"
    lines = cli("package", "verify", sample, "--trusted-keys", SAMPLES / "signer.pub").out.splitlines()
    assert f"whole, version {version}, signed by SHA256:" in lines[0]
    assert lines[1].startswith("  warp.pkl: ") and lines[2] == "  evidence covers tinygrad/runtime/ops_qcom.py"


@pytest.mark.parametrize("is_package", [False, True])
def test_recording_deletes_no_strangers_file(cli, on_device, is_package):
    if is_package:
        cli("package", "record", "out", "models/warp.pkl")
    else:
        Path("out/artifacts").mkdir(parents=True)
        Path("out/manifest.json").write_text('{"tool": "trainer"}')
    Path("out/artifacts/checkpoint.bin").write_text("a week of training")
    refusal = cli("package", "record", "out", "models/warp.pkl", "--force", fails=True).err
    assert "checkpoint.bin: is not modelkiln's" in refusal and Path("out/artifacts/checkpoint.bin").exists()


@pytest.mark.skipif(Path("/dev/kgsl-3d0").exists(), reason="this machine has an Adreno GPU")
def test_adreno_code_is_signed_unrun_and_installed_only_for_its_target(cli, on_device):
    cli("keygen", "release.key")
    cli("release", "build", "r.tar", "models/warp.pkl", "--sign=release.key", "--assume-fresh")
    assert "is for QCOM, which this machine lacks" in cli("release", "install", "r.tar", "car", fails=True).err
    cli("release", "install", "r.tar", "car", "--target=qcom-ir3")
