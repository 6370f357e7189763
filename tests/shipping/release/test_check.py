import json
import os
import pickle
import shutil

import pytest

from modelkiln.base import chunks
from tests.formats.samples import STORED, edit, with_device
from tests.pickles.test_diagnose import BREAKS
from tests.support import INSTALLED_TREE, copy_tree

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


@pytest.fixture(params=["with receipts", "without receipts"])
def either(shipped, request):
    for receipt in shipped.glob("*.receipt.json") if "without" in request.param else ():
        receipt.unlink()
    return shipped


def faults(cli, *options):
    report = json.loads(cli("release", "check", "tree", "--json", *options, fails=True).out)
    assert report["ok"] is False
    return "\n".join(report["faults"])


def own_tree(shipped):
    (shipped.parent / "tinygrad_repo/tinygrad").unlink()
    return copy_tree(shipped.parent / "tinygrad_repo") / "tinygrad"


def split(path):
    parts = chunks.split(path, 2000)
    assert len(parts) > 2
    path.unlink()
    return parts


def test_a_sound_tree_passes(cli, shipped):
    split(shipped / "net.pkl")
    assert cli("release", "check", "tree", "--target", "cpu").out.splitlines() == [
        "tree/models/net.pkl: ok, model for CPU",
        "tree/models/warp.pkl: ok, warp for CPU",
        "tree: 2 artifacts, 0 faults",
    ]


def test_pickles_of_other_tools_pass_and_say_what_was_not_checked(cli, shipped):
    shutil.copytree(STORED, shipped / "other")
    (shipped / "metadata.pkl").write_bytes(pickle.dumps({"output_slices": {"plan": slice(0, 4)}}))
    report = json.loads(cli("release", "check", "tree", "--json").out)
    found = {entry["path"].removeprefix("tree/models/"): entry for entry in report["artifacts"]}
    assert report["ok"] and len(found) == 7
    assert found["metadata.pkl"]["kind"] == "data"
    assert (found["other/arena.pkl"]["kind"], found["other/arena.pkl"]["not_run"]) == (
        "model",
        ["hash (it has no receipt)"],
    )


@pytest.mark.parametrize("change", ["field added", "field removed", "class became a function", "op inserted"])
def test_a_changed_class(cli, either, change):
    package, (edits, cause) = own_tree(either), BREAKS[change]
    for file, old, new in edits:
        edit(package / file, old, new)
    lines = faults(cli).splitlines()
    assert len(lines) == 2 and all(cause in line for line in lines)


def test_a_receipt_also_catches_changed_behaviour_but_not_a_comment(cli, shipped):
    jit = own_tree(shipped) / "engine/jit.py"
    jit.write_text(jit.read_text() + "# a remark\n")
    cli("release", "check", "tree")
    jit.write_text(jit.read_text() + "LIMIT = 3\n")
    assert "tinygrad/engine/jit.py differs" in faults(cli)
    cli("release", "check", "tree", "--compiler-tree", INSTALLED_TREE)
    cli("release", "check", "tree", "--compiler-tree", f"cpu={INSTALLED_TREE}")


def test_a_cut_last_buffer(cli, either):
    os.truncate(either / "net.pkl", (either / "net.pkl").stat().st_size - 4)
    assert faults(cli).startswith("tree/models/net.pkl: ") and "cut short" in faults(cli)


def test_a_stale_chunk_manifest(cli, either):
    newer = (either / "net.pkl").read_bytes()
    shutil.copy(STORED / "frames.pkl", either / "net.pkl")
    split(either / "net.pkl")
    (either / "net.pkl").write_bytes(newer)
    assert "net.pkl.chunkmanifest: this stale chunk manifest hides net.pkl" in faults(cli)


@pytest.mark.parametrize("which", [0, 1, -1])
def test_a_missing_chunk(cli, either, which):
    (gone := split(either / "net.pkl")[which]).unlink()
    assert f"{gone.name}: this chunk is missing" in faults(cli)


@pytest.mark.parametrize("pair", [(0, 1), (1, -1)])
def test_swapped_chunks(cli, either, pair):
    parts = split(either / "net.pkl")
    contents = [parts[index].read_bytes() for index in pair]
    for index, content in zip(pair, reversed(contents), strict=True):
        parts[index].write_bytes(content)
    assert faults(cli).startswith("tree/models/net.pkl")


def test_surplus_empty_chunks_pass(cli, either):
    data = (either / "net.pkl").read_bytes()
    (either / "net.pkl").unlink()
    for path, content in zip(chunks.chunk_paths(either / "net.pkl", 3), (data[:-99], data[-99:], b""), strict=True):
        path.write_bytes(content)
    (either / "net.pkl.chunkmanifest").write_text("3")
    cli("release", "check", "tree")


def test_a_metal_artifact_in_a_qcom_release(cli, shipped):
    for path in shipped.iterdir():
        path.unlink()
    sample = (STORED / "plain.pkl").read_bytes()
    (shipped / "dm.pkl").write_bytes(with_device(sample, "CPU", "QCOM"))
    cli("release", "check", "tree", "--target", "qcom")
    (shipped / "driving.pkl").write_bytes(with_device(sample, "CPU", "METAL"))
    assert faults(cli, "--target", "QCOM") == (
        "tree/models/driving.pkl: is for METAL, not for QCOM. Build it for the target qcom."
    )
    assert "mixes devices" in faults(cli)
    cli("release", "check", "tree", "--target", "qcom", "--target", "metal")


@pytest.mark.parametrize("chunked", [False, True])
def test_an_lfs_pointer(cli, either, chunked):
    (split(either / "net.pkl")[1] if chunked else either / "net.pkl").write_bytes(POINTER)
    assert "this is a Git LFS pointer" in faults(cli)


@pytest.mark.parametrize(("name", "key"), [("net", b"output_specs"), ("net", b"run"), ("warp", b"input_specs")])
def test_a_missing_key(cli, shipped, name, key):
    (shipped / f"{name}.pkl.receipt.json").unlink()
    path, text = shipped / f"{name}.pkl", bytes([len(key)]) + key
    path.write_bytes(path.read_bytes().replace(text, text[:-1] + b"_", 1))
    assert f'lacks the key "{key.decode()}"' in faults(cli)


def test_a_missing_artifact_tree_or_folder(cli, shipped):
    (shipped / "warp.pkl").unlink()
    assert faults(cli) == "tree/models/warp.pkl: is missing. Copy or build it again."
    cli("release", "check", "tree", "--exclude", "warp.*")
    (shipped.parent / "tinygrad_repo/tinygrad").unlink()
    assert "net.pkl: no tinygrad for it was found" in faults(cli)
    shutil.rmtree(shipped)
    assert "holds no artifact" in faults(cli)
    assert "nowhere: is not a folder" in cli("release", "check", "nowhere", fails=True).err
    assert "Choose from cpu" in cli("release", "check", "tree", "--target", "qcmo", fails=True).err


def test_nothing_is_unpickled_or_imported(project, shipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(project / "ran"),)

    (shipped / "trap.pkl").write_bytes(pickle.dumps(Trap()))
    imports = project.python("-X", "importtime", "-m", "modelkiln", "release", "check", shipped.parent).err
    assert not (project / "ran").exists()
    assert not {line.split()[-1] for line in imports.splitlines()} & {"tinygrad", "numpy", "onnx", "SCons"}


@pytest.mark.parametrize("change", ["argument added", "field added"])
def test_load_gives_the_same_line(cli, project, shipped, change):
    package, (edits, cause) = own_tree(shipped), BREAKS[change]
    for file, old, new in edits:
        edit(package / file, old, new)
    script = "import modelkiln\ntry: modelkiln.load('tree/models/warp.pkl')\nexcept modelkiln.KilnError as e: print(e)"
    line = project.python("-c", script, cwd=project.folder.parent, env={"MODELKILN_COMPILER_TREE": package.parent}).out
    assert cause in line and line.strip() == faults(cli).splitlines()[1]
