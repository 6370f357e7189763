"""With no option, a release holds nothing private, is signed only if verified, and goes only where it runs."""

import json
import platform
import py_compile
import tarfile
from pathlib import Path

import numpy as np
import pytest

from modelkiln.core.receipt import read_receipt
from tests.kit import WARP, write_model
from tests.onnx_models import floats
from tests.support import INSTALLED_TREE

TREE = ("--compiler-tree", INSTALLED_TREE)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")


def names_in(bundle):
    with tarfile.open(bundle) as archive:
        return set(archive.getnames())


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_a_folder_ships_without_its_hidden_files_and_never_with_a_key(cli, models):
    write({"models/.env": "TOKEN=1", "models/.git/config": "url", "models/__pycache__/a.pyc": "", "models/labels": "a"})
    command = ("release", "build", "r.tar", "models", "--file=models")
    assert "models/.env: left out" in cli(*command).out
    assert {name for name in names_in("r.tar") if "pkl" not in name} == {"modelkiln-release.json", "labels", "net.onnx"}
    cli(*command, "--file=models/.env")
    assert ".env" in names_in("r.tar")
    cli("keygen", "models/deploy")
    assert "models/deploy: is a private key" in cli(*command, fails=True).err
    cli(*command, "--file=models/deploy")


def test_a_weak_check_is_signed_only_on_request_or_with_a_metric(cli):
    cli("keygen", "key")
    np.savez("s.npz", x=floats(1, 24))
    build = ("model", write_model(Path("m.onnx")), "m.pkl", "--sample=s.npz", "--atol=99")
    sign = ("release", "build", "r.tar", "m.pkl", "--sign=key")
    assert "weakly verified" in cli(*build).out
    assert "must be verified to be signed" in cli(*sign, fails=True).err
    assert "m.pkl: weakly verified" in cli(*sign, "--require=none").out
    assert "m.pkl: weakly verified" in cli("release", "install", "r.tar", "device").out
    assert ", verified" in cli(*build, "--metric=cosine>=0.999", "--require=verified").out
    assert cli(*sign).out == "r.tar: 1 artifact, signed\n"


def test_verify_on_the_device_leaves_the_signed_release_sound(cli):
    cli("keygen", "key")
    cli("model", write_model(Path("m.onnx")), "m.pkl", "--no-verify")
    cli("release", "build", "r.tar", "m.pkl", "--file=m.onnx", "--sign=key")
    cli("release", "install", "r.tar", "device")
    cli("verify", "device/m.pkl")
    check = ("release", "check", "device", *TREE, "--trusted-keys=key.pub", "--require=verified")
    assert "a later `modelkiln verify`, and unsigned" in cli(*check).out
    receipt = json.loads((path := Path("device/m.pkl.receipt.json")).read_text())
    path.write_text(json.dumps({**receipt, "kind": "warp"}, indent=1) + "\n")
    assert "m.pkl.receipt.json: is too long" in cli(*check, fails=True).err


@pytest.mark.parametrize(
    ("shipped", "added", "is_fault"),
    [
        ("net/config.pbtxt", "net/2/model.onnx", True),
        ("net/config.pbtxt", "other/config.pbtxt", True),
        ("labels.txt", "numpy.py", True),
        ("labels.txt", "notes/net.onnx", False),
    ],
)
def test_an_added_file_is_a_fault_if_it_could_be_loaded(cli, models, shipped, added, is_fault):
    cli("keygen", "key")
    write({f"models/{shipped}": ""})
    cli("release", "build", "r.tar", "models", f"--file=models/{shipped}", "--sign=key")
    cli("release", "install", "r.tar", "device")
    write({f"device/{added}": ""})
    check = ("release", "check", "device", *TREE, "--trusted-keys=key.pub")
    assert (f"{added}: is not in the release" in cli(*check, fails=is_fault).err) == is_fault
    cli(*check, f"--exclude={added}")
    cli("release", "install", "r.tar", "device", "--trusted-keys=key.pub", fails=is_fault)


def test_bytecode_is_no_addition_unless_it_holds_other_code(cli, models):
    cli("keygen", "key")
    write({"models/helper.py": "GAIN = 1", "other.py": "GAIN = 2"})
    cli("release", "build", "r.tar", "models", "--file=models/helper.py", "--sign=key")
    cli("release", "install", "r.tar", "device")
    check, bytecode = (
        ("release", "check", "device", *TREE, "--trusted-keys=key.pub"),
        py_compile.compile("device/helper.py"),
    )
    cli(*check)
    py_compile.compile("other.py", bytecode)
    assert f"{bytecode}: is not in the release" in cli(*check, fails=True).err


@on_x86
def test_code_for_another_cpu_is_installed_only_for_that_cpu(cli, models):
    cli(*WARP, "--cpu=cortex-a75", "--output=arm/warp.pkl")
    cli("release", "build", "arm.tar", "arm"), cli("release", "build", "own.tar", "models")
    cli("release", "install", "own.tar", "device")
    for flags in ((), ("--cpu=amd64",), ("--target=cpu",), ("--force",)):
        assert "holds arm64 code" in cli("release", "install", "arm.tar", "device", *flags, fails=True).err
    assert Path("device/warp.pkl").read_bytes() == (models / "warp.pkl").read_bytes()
    assert "cannot run" in cli("release", "install", "own.tar", "old", "--cpu=x86-64", fails=True).err
    cli("release", "install", "arm.tar", "device", "--cpu=arm64")


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("option", ["--sample=s.npz", "--expected=e.npz"])
def test_stored_calls_with_a_sample_are_shipped_only_on_request(cli, option):
    np.savez("s.npz", x=(x := floats(1, 24, seed=5)))
    cli("expect", write_model(Path("m.onnx")), "e.npz", "--sample=s.npz")
    cli("model", "m.onnx", "m.pkl", "--cpu=cortex-a75", option)
    assert "m.pkl.calls.npz: left out" in cli("release", "build", "r.tar", "m.pkl").out
    assert x.tobytes() not in Path("r.tar").read_bytes()
    cli("release", "check", "r.tar", *TREE)
    cli("release", "build", "r.tar", "m.pkl", "--share-samples")
    assert x.tobytes() in Path("r.tar").read_bytes() and ".calls.npz" in read_receipt(Path("m.pkl")).companions
