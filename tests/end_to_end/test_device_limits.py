"""What the comma device asks of a build: its cache folder, its Python, and no fork once the GPU is open."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from modelkiln.workers.limits import usable_cores
from tests import onnx_models
from tests.support import ROOT, copy_tree, need, opencl_variables

PYTHON_312 = ROOT / "third_party" / "python-3.12" / "bin" / "python3.12"
TINY_WARP = ("warp", "--frame=64x48", "--warp-to=32x16", "--output=w.pkl")


@pytest.mark.slow
def test_on_the_device_the_cache_is_on_the_data_partition(project):
    need(shutil.which("bwrap"), "bubblewrap is missing: run .ci/setup.d/bazel.sh")
    (data := project / "data").mkdir()
    folders = [str(path) for path in Path("/").iterdir() if path.is_dir() and path.name != "data"]
    device = ["bwrap", *(word for name in folders for word in ("--dev-bind", name, name))]
    device += ["--dir", "/AGNOS", "--bind", data, "/data", sys.executable, "-m", "modelkiln"]
    unset = {"MODELKILN_CACHE": None, "XDG_CACHE_HOME": None, "HOME": project / "home"}

    def stats(**variables):
        found = json.loads(project.run(*device, "cache", "stats", "--json", env=unset | variables).out)
        return found["folder"], found["capacity"]

    assert stats() == ("/data/modelkiln-cache", 2 << 30)
    assert stats(MODELKILN_CACHE="/data/mine", MODELKILN_CACHE_SIZE="5G") == ("/data/mine", 5 << 30)
    project.run(*device, *TINY_WARP, "--target=cpu", env=unset)
    assert list(data.glob("modelkiln-cache/*/artifacts/*")) and not (project / "home").exists()


@pytest.mark.slow
def test_python_312_with_numpy_alone_builds_and_verifies(project):
    need(PYTHON_312.exists(), "Python 3.12 is missing: run .ci/setup.d/python312.sh")
    tree = {"MODELKILN_COMPILER_TREE": copy_tree(project / "tinygrad_repo")}
    built = project.run(PYTHON_312, "-W", "error", "-m", "modelkiln", *TINY_WARP, env=tree)
    assert ", verified" in built.out and not built.err
    assert re.search(r"library Python\W+3\.12\.", json.loads((project / "w.pkl.receipt.json").read_text())["key_text"])
    project.run(PYTHON_312, "-m", "modelkiln", "verify", "w.pkl", env=tree)


def forks_in(trace):
    """For each fork in an strace log, whether its process had loaded the OpenCL runtime; and how many loaded it."""
    loaded, forks, process_of, unfinished = set(), [], {}, {}
    for line in trace.splitlines():
        thread, call = line.split(maxsplit=1)
        process = process_of.get(thread, thread)
        if call.endswith("<unfinished ...>"):
            unfinished[thread] = call
            continue
        call = unfinished.pop(thread, "") + call
        if "libintelocl.so" in call:
            loaded.add(process)
        elif "CLONE_THREAD" in call:
            process_of[call.rpartition("= ")[2]] = process
        # A vfork, which starts clang, shares the address space and so copies nothing.
        elif re.match(r"(clone3?|fork)\(", call) and "CLONE_VM" not in call:
            forks.append(process in loaded)
    return forks, len(loaded)


def write_model(project):
    """Each layer is a kernel of its own shape."""
    widths = range(4, 28, 4)
    layers = "\n".join(f"x{n + 4} = MatMul(x{n}, w{n})" for n in widths)
    weights = {f"w{n}": onnx_models.floats(n, n + 4) / n**0.5 for n in widths}
    onnx_models.save(project / "m.onnx", f"(float[4,4] x4) => (float[4,28] x28) {{ {layers} }}", **weights)


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["fork", "spawn"])
def test_nothing_forks_once_the_gpu_is_open(project, workers):
    need(shutil.which("strace"), "strace is missing: run .ci/setup.d/strace.sh")
    write_model(project)
    strace = ["strace", "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=fork,vfork,clone,clone3,openat"]
    build = [sys.executable, "-m", "modelkiln", "model", "m.onnx", "m.pkl", "--target=qcom-cl"]
    assert ", verified" in project.run(*strace, *build, env={**opencl_variables(), "MODELKILN_WORKERS": workers}).out
    trace = (project / "trace").read_text()
    forks, gpu_processes = forks_in(trace)
    assert gpu_processes >= 2 and not any(forks)
    assert bool(forks) == (workers == "fork")
    helped = re.search(r"/\d+\.part\b", trace) is not None
    assert helped == (workers == "fork" and usable_cores() > 1)


@pytest.mark.slow
def test_helpers_forked_before_the_gpu_opened_give_the_same_bytes(project, new_cache):
    write_model(project)
    project.sconstruct("env.TinygradModel(ARGUMENTS['out'], 'm.onnx', MODELKILN_TARGET='opencl')")
    for jobs in "12":
        project.scons(f"-j{jobs}", f"out={jobs}.pkl", env={**opencl_variables(), "MODELKILN_CACHE": new_cache()})
    assert (project / "1.pkl").read_bytes() == (project / "2.pkl").read_bytes()
