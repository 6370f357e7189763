"""What a script gets when it is run by hand, it gets from us: CPU threads, and tinygrad's cache of compiled kernels."""

import json
import os
import shutil

import pytest

from modelkiln.core.receipt import read_receipt
from tests.support import INSTALLED_TREE, opencl_variables
from tests.trees import release

SCRIPT = """
    import json, sys
    from tinygrad import Device, helpers
    compiler, compiled = Device["CPU"].compiler, []
    compiler.compile = lambda source: compiled.append(source) or b"binary"
    for _ in range(3):
        compiler.compile_cached("the same source")
    threads = (helpers.NUM_CPU_THREADS if hasattr(helpers, "NUM_CPU_THREADS") else helpers.CPU_COUNT).value
    json.dump({"threads": threads, "compiles": len(compiled)}, open(sys.argv[1], "w"))
"""
NOTING_COMPILES = """
import os
def _noted(compiler, source, compile=CLCompiler.compile):
  with open({log!r}, "a") as log: print(os.getpid(), hash(source), "warp" * ("12582914" in source), file=log)
  return compile(compiler, source)
CLCompiler.compile = _noted
"""


@pytest.mark.parametrize("version", ["0.13.0", "installed"])
def test_a_script_has_its_threads_and_a_cache_that_ends_with_it(project, version):
    tree = INSTALLED_TREE if version == "installed" else release(version)
    project.write("make.py", SCRIPT)
    project.python("make.py", "stock.json", env={"PYTHONPATH": tree, "CACHEDB": project / "stock.db"})
    stock = json.loads((project / "stock.json").read_text())

    def build(**target):
        project.sconstruct(f"""
            target = modelkiln.Target("cpu", compiler_tree={str(tree)!r}, cache_dir="#kept", **{target!r})
            env.TinygradScript("out.json", "make.py", args="$TARGET", MODELKILN_TARGET=target)
        """)
        assert project.scons().compiled == ["out.json"]
        return json.loads((project / "out.json").read_text()), read_receipt(project / "out.json").key

    seen, key = build()
    assert seen == stock and stock["compiles"] == 1
    assert key.facts["hardware CPU threads"] == str(stock["threads"])
    assert not key.tagged("setting").keys() & {"NUM_CPU_THREADS", "CPU_COUNT"}

    seen, key = build(settings={"NUM_CPU_THREADS": 3})
    assert seen == {"threads": 3, "compiles": 1} and "hardware CPU threads" not in key.facts
    assert build(settings={"CCACHE": 0})[0]["compiles"] == 3


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two cores, and Linux")
def test_another_core_count_rebuilds_a_script(project):
    project.write("make.py", SCRIPT)
    command = ("script", "--output", "out.json", "--compiler-tree", release("0.12.0"), "make.py", "out.json")
    project.modelkiln(*command)
    ran = project.modelkiln(*command, preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]))
    assert "CPU threads" in ran.out and json.loads((project / "out.json").read_text())["threads"] == 1


@pytest.mark.parametrize(
    "options",
    ["--border-fill 16 --transform-device NPY --abi jit", "--layout yuv420 --frames 2"],
    ids=["monitoring", "driving"],
)
def test_a_warp_on_an_older_tree_is_smaller_than_its_result(cli, tmp_path, options):
    tree = ("--compiler-tree", release("0.13.0"))
    warp = ("warp", "--frame", "1344x760", "--warp-to", "512x256", *options.split(), "--output", "w.pkl")
    assert ", verified" in cli(*warp, *tree).out
    assert (tmp_path / "w.pkl").stat().st_size < 512 * 256
    cli("release", "check", tmp_path, *tree)


@pytest.mark.slow
def test_the_search_for_group_sizes_compiles_each_kernel_once_on_an_older_tree(project):
    shutil.copytree(release("0.13.0") / "tinygrad", project / "tree/tinygrad")
    with (project / "tree/tinygrad/runtime/ops_cl.py").open("a") as file:
        file.write(NOTING_COMPILES.format(log=str(project / "compiles")))
    warp = ("warp", "--frame", "64x48", "--warp-to", "32x16", "--target", "qcom-cl", "--compiler-tree", "tree")
    assert ", verified" in project.modelkiln(*warp, "--output", "w.pkl", env=opencl_variables()).out
    compiles = [line for line in (project / "compiles").read_text().splitlines() if line.endswith("warp")]
    assert compiles and len(compiles) == len(set(compiles))
