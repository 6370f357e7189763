"""Models, warps and captures on trees whose internals are not those of tinygrad 0.14."""

import json
import shutil
from dataclasses import replace

import pytest
from onnx import parser

from modelkiln.backends.tinygrad.internals.contract import COSTS
from modelkiln.backends.tinygrad.recipes import probes, tested_tree
from modelkiln.backends.tinygrad.recipes.capture import CaptureRecipe
from modelkiln.backends.tinygrad.recipes.host import find_host, settings_for
from modelkiln.backends.tinygrad.recipes.older_trees import adapt_settings
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.core.pipeline import build
from modelkiln.core.receipt import read_receipt
from modelkiln.toolchain.compiler_tree import find_tree
from tests.kit import warp_recipe
from tests.support import INSTALLED_TREE, Project, copy_tree
from tests.trees import release, rewritten
from tools.trees import write_model

MODEL = ("--shape", "batch=1", "--constant", "gain=[0.5]")
SCRIPT = """
import modelkiln, numpy
from tinygrad import Tensor

def build():
    calls, seen = Tensor(numpy.zeros(4, "f")).realize(), []
    def step(x):
        calls.assign(calls + 1).realize()
        return x * calls
    def oracle(x):
        seen.append(x)
        return x * len(seen)
    return {"step": modelkiln.Capture(step, {"x": ((4,), "float32")}, oracle=oracle)}
"""
# Both warps are called before either result is read, so a shared output buffer would show.
TWO_IN_ONE_PROCESS = """
import modelkiln, numpy
warps = [modelkiln.load(name) for name in ("fill 1.pkl", "fill 2.pkl")]
from tinygrad import Tensor
frame = numpy.zeros(warps[0]["input_specs"]["input_frame"][0], "u1")
outside = numpy.array([[1, 0, -99], [0, 1, 0], [0, 0, 1]], "f")
results = [warp["run"](input_frame=Tensor(frame).realize(), M_inv=Tensor(outside).realize()) for warp in warps]
print([int(result.numpy().max()) for result in results])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "container"), [("0.11.0", "arena"), ("0.12.0", "frames"), ("0.13.0", "arena"), ("rewritten", "frames")]
)
def test_it_builds_and_says_what_is_off(cli, session, tmp_path, version, container):
    tree = rewritten(tmp_path / "tree") if version == "rewritten" else release(version)
    on_tree = ("--compiler-tree", tree)
    write_model(tmp_path / "m.onnx")
    assert ", verified" in cli("model", "m.onnx", "m.pkl", *MODEL, "--container", container, *on_tree).out
    receipt = read_receipt(tmp_path / "m.pkl")
    assert '"h" as state' in receipt.checks[0].note
    off = receipt.details["pieces_off"]
    assert off["capture"] == COSTS["capture"] and ("kernels" in off) == (version in ("0.11.0", "rewritten"))
    assert receipt.key.tagged("optimization") == dict.fromkeys(off, "off")

    is_thorough = version in ("0.11.0", "rewritten")  # the two that are furthest from 0.14
    for fill in (1, 2) if is_thorough else (1,):
        warp = ("warp", "--frame", "64x48", "--warp-to", "8x4", "--layout", "luma", "--border-fill", fill)
        assert ", verified" in cli(*warp, "--output", f"fill {fill}.pkl", *on_tree).out
    if not is_thorough:
        return
    loader = Project(tmp_path, "off")
    assert loader.python("-c", TWO_IN_ONE_PROCESS, env={"MODELKILN_COMPILER_TREE": tree}).out == "[1, 2]\n"

    (script := tmp_path / "script.py").write_text(SCRIPT)
    recipe = CaptureRecipe(output=tmp_path / "c.pkl", script=script, target=Target("cpu", compiler_tree=tree))
    assert [check.status for check in build(recipe, session).receipt.checks] == ["passed"]

    if version == "rewritten":
        assert json.loads(cli("bench", "m.pkl", "--seconds", "0.05", "--json").out)["captures"]["run"]["kernels"] == []
        assert f"kernels: {COSTS['kernels']}" in cli("doctor", *on_tree).out
        error = cli("model", "m.onnx", "f.pkl", *MODEL, "--frontend", "tinygrad", *on_tree, fails=True).err
        assert "has no OnnxRunner" in error
    if version == "0.11.0":
        assert ", verified" in cli("model", "m.onnx", "f.pkl", *MODEL, "--frontend", "tinygrad", *on_tree).out


def test_the_portable_path_rebuilds_exactly(session, tmp_path):
    target, uncached = Target("cpu", settings={"PORTABLE": 1}), replace(session, stores=())
    first, second = (build(warp_recipe(tmp_path / name, (8, 4), target), uncached) for name in ("a.pkl", "b.pkl"))
    assert second.how == "compiled" and "storage" in second.receipt.details["pieces_off"]
    assert first.receipt.artifact == second.receipt.artifact


def test_the_tree_that_is_never_probed_passes_every_probe(session):
    host = find_host(Target("cpu"), session)
    for kind, digests in tested_tree.DIGESTS.items():
        files = probes.files_named(tested_tree.names(host.tree, kind), host.tree)
        assert [probes.bytes_digest(files, session), probes.code_only_digest(files, session)] == digests
    prober = probes.Prober(host.runtime, None, session)
    assert prober.failures() == {}
    read = {name for name in prober.reads if name.startswith("compiler ") and "/autogen/" not in name}
    assert read == set(tested_tree.names(host.tree, "CPU"))


def test_the_probes_run_again_only_for_code_that_they_read(session, tmp_path):
    shutil.copytree(release("0.13.0") / "tinygrad", tmp_path / "tinygrad", ignore=shutil.ignore_patterns("__pycache__"))

    def probes_after(name, line):
        with open(tmp_path / "tinygrad" / name, "a") as file:
            print(line, file=file)
        find_host(Target("cpu", compiler_tree=tmp_path), replace(session, report=(said := []).append))
        return len(said)

    assert probes_after("tensor.py", "READ = 1") == 1
    assert probes_after("runtime/ops_amd.py", "UNREAD = 1") == probes_after("tensor.py", "# a comment") == 0
    assert probes_after("runtime/ops_cpu.py", "READ = 1") == 1


@pytest.mark.slow
def test_a_name_that_exists_is_no_proof(session, tmp_path):
    """Nothing here fails to import or raises. Two loaded artifacts would just get the same weights."""
    with (copy_tree(tmp_path) / "tinygrad/uop/ops.py").open("a") as file:
        file.write(
            "\n_plain, _first = UOp.from_buffer, {}\n"
            "def _from_buffer(buffer, device=None):\n"
            "  loading = sys._getframe(1).f_code.co_name == 'read_pickle' and buffer.is_allocated()\n"
            "  return _plain(_first.setdefault(buffer.nbytes, buffer) if loading else buffer, device)\n"
            "UOp.from_buffer, _from_buffer.__qualname__ = staticmethod(_from_buffer), 'UOp.from_buffer'\n"
        )
    off = find_host(Target("cpu", compiler_tree=tmp_path), session).off
    assert "is wrong" in off["storage"] and off["capture"] == "it needs storage" and "warm device" not in off


def test_a_device_whose_state_forks_would_share_is_not_kept_warm(session, tmp_path):
    """In August 2026 such a counter told each job after the first that its kernels had already run."""
    with (copy_tree(tmp_path) / "tinygrad/runtime/ops_cpu.py").open("a") as file:
        file.write(
            "\n_launches, _launch = mmap.mmap(-1, 1), CPUProgram.__call__\n"
            "def _counted(*arguments, **keywords):\n"
            "  _launches[0] += 1\n"
            "  return _launch(*arguments, **keywords)\n"
            "CPUProgram.__call__ = _counted\n"
        )
    target, said = Target("cpu", compiler_tree=tmp_path), []
    for _ in range(2):
        off = find_host(target, replace(session, report=said.append)).off
        assert list(off) == ["warm device"] and "forks would share" in off["warm device"]
    assert len(said) == 1 and "testing which optimizations work" in said[0]


@pytest.mark.slow
def test_the_trees_own_operators(cli, tmp_path):
    with (copy_tree(tmp_path / "tree") / "tinygrad/nn/onnx.py").open("a") as file:
        file.write("\nonnx_ops['Sub'] = onnx_ops['Add']\n")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[4] a, float[4] b) => (float[4] y) { y = Sub(a, b) }'
    (tmp_path / "m.onnx").write_bytes(parser.parse_model(text).SerializeToString())
    assert ", verified" in cli("model", "m.onnx", "m.pkl", "--frontend", "tinygrad").out
    assert read_receipt(tmp_path / "m.pkl").key.facts["option frontend"] == "tinygrad"
    error = cli("model", "m.onnx", "m.pkl", "--frontend", "tinygrad", "--compiler-tree", "tree", fails=True).err
    assert "differs from onnxruntime" in error and "(Sub)" in error
    error = cli("model", "m.onnx", "m.pkl", "--frontend", "tinygrad", "--precision", "fp16", fails=True).err
    assert "takes no fp16" in error


def test_a_later_trees_gpu_pickle_depends_on_this_cpu(session, tmp_path):
    def facts(tree):
        found, target = {}, Target("cuda", compiler_tree=tree)
        adapt_settings(find_tree(tree, None, session), settings_for(target), found, target, session)
        return found

    with (copy_tree(tmp_path) / "tinygrad/device.py").open("a") as file:
        file.write("\nclass BufferStorage: pass\n")
    assert "native" in facts(tmp_path)["hardware CPU"] and not facts(INSTALLED_TREE)
