"""tinygrad 0.13.0, through scripts of its own."""

import shutil

import pytest

from modelkiln.core.receipt import read_receipt
from tests.kit import WARP, write_model
from tests.support import ROOT, TINY_WARP, Project
from tests.trees import release

TARGETS = ["m.pkl", "w.pkl"]


@pytest.fixture(scope="module")
def older(tmp_path_factory, new_cache):
    older = Project(tmp_path_factory.mktemp("older"), new_cache())
    shutil.copytree(release("0.13.0") / "tinygrad", older / "old/tinygrad")
    shutil.copytree(ROOT / "tools/benchmarks/plain", older / "old/examples/openpilot")
    write_model(older / "m.onnx")
    older.sconstruct(f"""
        device = modelkiln.Target("cpu", compiler_tree="#old", driver="scripts", cache_dir="#device cache")
        env.TinygradModel("m.pkl", "m.onnx", container="frames", MODELKILN_TARGET=device)
        env.TinygradWarp("w.pkl", {TINY_WARP}, border_fill=16, MODELKILN_TARGET=device)
    """)
    older.names = set((older / "old").rglob("*"))
    older.built = older.scons("-j2")
    return older


def test_its_scripts_get_the_same_key_check_and_receipt(older):
    assert older.built.compiled == TARGETS and older.built.out.count(", verified (new)") == 2
    assert set((older / "old").rglob("*")) == older.names
    receipt = read_receipt(older / "m.pkl")
    assert receipt.details["container"] == "frames" and receipt.key.facts["option driver"] == "scripts"
    (older / "m.pkl").unlink()
    assert older.scons().cached == ["m.pkl"]


def test_it_builds_with_no_llvm(older):
    tools = ("--compiler-tree", "old", "--driver", "scripts")
    ran = older.modelkiln(*WARP, "--output", "clang.pkl", *tools, env={"MODELKILN_LLVM": "off"})
    assert ran.compiled == ["clang.pkl"] and ", verified" in ran.out


def test_a_script_and_what_it_imports_are_dependencies(older):
    for name, stale in (("compile_warp.py", TARGETS[1:]), ("plain_support.py", TARGETS)):
        original = (path := older / "old/examples/openpilot" / name).read_text()
        path.write_text(original + "changed = 1\n")
        lines = older.scons("-n").out.splitlines()
        path.write_text(original)
        assert lines == [f"{target}: would be built (examples/openpilot/{name} changed)" for target in stale]


@pytest.mark.parametrize(
    ("script", "error"),
    [(None, "which is missing"), ("", "did not write"), ("raise SystemExit('no GPU')", "stopped with 'no GPU'")],
)
def test_a_script_that_fails(cli, tmp_path, script, error):
    project = Project(tmp_path, "off")
    project.write("tree/tinygrad/__init__.py", "")
    if script is not None:
        project.write("tree/examples/openpilot/compile_warp.py", script)
    assert error in cli(*WARP, "--output", "w.pkl", "--compiler-tree", "tree", "--driver", "scripts", fails=True).err


def test_a_failed_check_names_the_first_node_that_diverges(older):
    shutil.copytree(older / "old", older / "wrong")
    with (older / "wrong/tinygrad/nn/onnx.py").open("a") as file:
        file.write("\nonnx_ops['Relu'] = onnx_ops['Abs']\n")
    with (older / "wrong/tinygrad/tensor.py").open("a") as file:  # for our own operators, which the search runs
        file.write("\nTensor.where = lambda self, a, b: a if isinstance(a, Tensor) else b\n")
    ran = older.modelkiln("model", "m.onnx", "x.pkl", "--compiler-tree", "wrong", "--driver", "scripts", fails=True)
    assert "The first to diverge is" in ran.err and "(Relu)" in ran.err
