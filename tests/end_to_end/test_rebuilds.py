"""What is rebuilt, what is reused, and what the build and `why` say about it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import modelkiln
from modelkiln.core.receipt import read_receipt
from modelkiln.toolchain.cpu import X86_LEVELS, choose_cpu
from tests.kit import WARP, write_model
from tests.support import TINY_WARP, Project, copy_tree, need

TARGETS = ["generated.pkl", "m.pkl", "w.pkl"]
BODY = f"""
    env["MODELKILN_COMPILER_TREE"] = ARGUMENTS.get("tree", "#tree")
    env.TinygradModel("m.pkl", "m.onnx", container="arena")
    env.TinygradWarp("w.pkl", {TINY_WARP}, layout="yuv420")
    env.TinygradModel("generated.pkl", "m.onnx", container="frames", MODELKILN_FLAGS="NATIVE=0", verify=False)
"""


@pytest.fixture(scope="module")
def first(tmp_path_factory, new_cache):
    first = Project(tmp_path_factory.mktemp("first"), new_cache())
    copy_tree(first / "tree")
    write_model(first / "m.onnx")
    first.sconstruct(BODY)
    assert first.scons("-j8", env={"PYTHONHASHSEED": 1}).compiled == TARGETS
    return first


@pytest.fixture
def checkout(first, tmp_path):
    """A built checkout that a test may change, moved from where it was built."""
    shutil.copytree(first.folder, tmp_path / "moved")
    return Project(tmp_path / "moved", first.environment["MODELKILN_CACHE"])


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def kernels(artifact):
    return read_receipt(artifact).cost["kernels"]


@pytest.mark.slow
def test_the_same_key_gives_the_same_bytes_anywhere(first, project):
    copy_tree(project / "deeper/other tree")
    shutil.copyfile(first / "m.onnx", project / "m.onnx")
    project.sconstruct(BODY)
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    options = {"env": {"PYTHONHASHSEED": 2, "TZ": "Asia/Tokyo"}, **(one_core if sys.platform == "linux" else {})}
    assert project.scons("-j1", "tree=deeper/other tree", *reversed(TARGETS), **options).compiled == TARGETS
    for name in TARGETS:
        key = read_receipt(project / name).key
        assert key == read_receipt(first / name).key and ": /" not in key.text
        assert (project / name).read_bytes() == (first / name).read_bytes()


@pytest.mark.slow
def test_edits_that_cannot_matter_build_nothing(checkout):
    tensor = checkout / "tree/tinygrad/tensor.py"
    tensor.write_bytes(b"# a comment\n\n" + tensor.read_bytes().replace(b"\n", b"\r\n"))
    append(checkout / "tree/tinygrad/runtime/ops_amd.py", "never_read = 1\n")
    for name in ("docs/index.md", "test/test_new.py", "tinygrad/README.md", "tinygrad/__pycache__/tensor.pyc"):
        checkout.write(f"tree/{name}", "new")
    os.utime(checkout / "m.onnx")
    assert checkout.scons().text == "scons: `.' is up to date.\n"
    assert checkout.modelkiln("why", "--exit-code", *TARGETS).out == "".join(f"{n}: up to date\n" for n in TARGETS)


def test_a_second_checkout_compiles_nothing(first, checkout):
    for path in [*checkout.folder.glob("*.pkl*"), checkout / ".sconsign.dblite"]:
        path.unlink()
    append(checkout / "tree/tinygrad/tensor.py", "# a comment\n")
    assert checkout.scons("-j8").cached == TARGETS
    assert all((checkout / name).read_bytes() == (first / name).read_bytes() for name in TARGETS)


@pytest.mark.slow
def test_a_change_is_named_and_going_back_compiles_nothing(first, checkout):
    original = (path := checkout / "tree/tinygrad/nn/state.py").read_bytes()
    append(path, "changed = 1\n")
    why = checkout.modelkiln("why", "--exit-code", "w.pkl", fails=True)
    assert why.out == "w.pkl: would be rebuilt\n  tinygrad/nn/state.py changed\n"
    ran = checkout.scons("w.pkl")
    assert ran.compiled == ["w.pkl"] and ran.out.endswith(", verified (tinygrad/nn/state.py changed)\n")
    path.write_bytes(original)
    assert checkout.scons().out == "w.pkl: from the cache (tinygrad/nn/state.py changed)\n"


def test_why_previews_another_tree_and_changes_nothing(checkout):
    other = copy_tree(checkout / "bumped")
    append(other / "tinygrad/runtime/ops_amd.py", "never_read = 1\n")
    assert checkout.modelkiln("why", "w.pkl", "--compiler-tree", "bumped").out == "w.pkl: up to date\n"
    append(other / "tinygrad/codegen/simplify.py", "changed = 1\n")
    (other / "tinygrad/new.py").touch()
    assert checkout.modelkiln("why", "generated.pkl", "--compiler-tree", "bumped").out == (
        "generated.pkl: would be rebuilt\n  tinygrad/codegen/simplify.py changed\n  tinygrad/new.py added\n"
    )
    assert checkout.modelkiln("why", "generated.pkl").out == "generated.pkl: up to date\n"


def test_a_new_toolchain_is_named_with_both_versions(checkout):
    need(shutil.which("clang"), "needs a clang other than pip's")
    version = read_receipt(checkout / "w.pkl").key.facts["toolchain clang"].split()[0]
    _, reason = checkout.modelkiln("why", "w.pkl", env={"MODELKILN_CC": "zig"}).out.splitlines()
    assert reason.startswith(f"  clang {version} -> ")
    assert f"would be built ({reason.strip()})" in checkout.scons("-n", "w.pkl", "MODELKILN_CC=zig").out


def test_why_uses_the_toolchain_that_the_sconstruct_chose(checkout):
    checkout.sconstruct(f'env.TinygradWarp("w.pkl", {TINY_WARP}, MODELKILN_LLVM="off")')
    checkout.scons()
    assert checkout.modelkiln("why", "w.pkl").out == "w.pkl: up to date\n"


def test_new_weights_generate_no_kernel_and_give_a_clean_builds_bytes(checkout, new_cache):
    generated = kernels(checkout / "generated.pkl")["generated"]
    write_model(checkout / "m.onnx", seed=1)
    assert checkout.scons("generated.pkl").out.endswith(" (m.onnx changed)\n")
    assert kernels(checkout / "generated.pkl") == {"generated": 0, "reused": generated} and generated > 0
    words = ("model", "m.onnx", "clean.pkl", "--container", "frames", "--flags", "NATIVE=0", "--no-verify")
    checkout.modelkiln(*words, "--compiler-tree", "tree", env={"MODELKILN_CACHE": new_cache()})
    assert (checkout / "clean.pkl").read_bytes() == (checkout / "generated.pkl").read_bytes()
    # It read less of the code generator, and must depend on it all the same.
    assert read_receipt(checkout / "clean.pkl").key == read_receipt(checkout / "generated.pkl").key


def test_artifacts_share_kernels(cli):
    cli(*WARP, "--warp-to", "26x10", "--output", "a.pkl")
    cli(*WARP, "--warp-to", "26x10", "--output", "b.pkl", "--transform-device", "NPY")
    assert kernels(Path("a.pkl"))["generated"] > 0 and kernels(Path("b.pkl"))["generated"] == 0


def test_a_portable_level_uses_no_later_instruction(cli):
    if choose_cpu(None).fact not in list(X86_LEVELS)[2:]:
        pytest.skip("this CPU is no x86-64 with AVX2")
    need(shutil.which("objdump"), "objdump is not installed")

    def uses_avx(*arguments):
        cli("model", write_model(Path("m.onnx")), "m.pkl", *arguments)
        uops = modelkiln.load("m.pkl")["run"].captured._linear.toposort()
        listings = []
        for binary in (uop.arg for uop in uops if uop.op.name == "BINARY"):
            Path("kernel").write_bytes(binary)
            form = ["-d"] if binary.startswith(b"\x7fELF") else ["-D", "-b", "binary", "-m", "i386:x86-64"]
            listings.append(subprocess.check_output(["objdump", *form, "kernel"], text=True))
        assert listings
        return ["\tvmov" in listing for listing in listings]

    assert any(uses_avx()) and not any(uses_avx("--cpu", "x86-64-v2"))
    assert read_receipt(Path("m.pkl")).key.facts["hardware CPU"] == "x86-64-v2"


@pytest.mark.slow
def test_200_artifacts_read_each_file_of_a_tree_at_most_once(checkout, new_cache):
    copy_tree(checkout / "other")
    checkout.sconstruct(f"""
        import atexit, collections, json, sys
        seen, trees = collections.Counter(), tuple(Dir(name).abspath + "/" for name in ("tree", "other"))
        def count(event, arguments):
            if event in ("open", "os.scandir") and str(arguments[0]).startswith(trees):
                seen[str(arguments[0])] += 1
        sys.addaudithook(count)
        atexit.register(lambda: json.dump(seen, open("seen.json", "w")))
        for number in range(200):
            own = env.Clone(MODELKILN_COMPILER_TREE=("tree", "other")[number % 2])
            own.TinygradWarp(f"many/{{number}}.pkl", {TINY_WARP}, layout="yuv420")
    """)
    assert len(checkout.scons("-j8").cached) == 200
    # With no cache, nothing is remembered from the run before.
    assert "is up to date" in checkout.scons("-j8", "MODELKILN_CACHE=off").out
    seen = json.loads((checkout / "seen.json").read_text())
    assert {seen[str(checkout / tree / "tinygrad/uop/ops.py")] for tree in ("tree", "other")} == {1}
    # These are also read for the spelling of the settings.
    spelled = {"helpers.py", "device.py", "cstyle.py", "compiler_cpu.py", "tensor.py"}
    assert {Path(path).name for path, count in seen.items() if count > 1} <= spelled
    assert max(seen.values()) <= 2  # for its hash and for the spelling, however many artifacts there are
    checkout.scons("-j8")
    assert json.loads((checkout / "seen.json").read_text()) == {}
