import importlib.util
import json
import pickle
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, need

FAKES = Path(__file__).with_name("fakes")
BINDINGS = ROOT / "third_party" / "tensorrt-bindings"
# The bindings take the address of these as they load. Nothing calls them.
STUB = "void getNvOnnxParserVersion(){} void getPluginRegistry(){} void getBuilderPluginRegistry(){} "
STUB += "void initLibNvInferPlugins(){}"


@pytest.fixture(scope="session")
def rtx():
    need(importlib.util.find_spec("tensorrt_rtx"), "tensorrt-rtx is not installed")


@pytest.fixture
def plan(rtx, cli):
    """`modelkiln plan` with the real builder. The shared session's cache is warm, so tests seed their own weights."""
    return lambda *arguments, **options: cli("plan", *arguments, "--tensorrt-package", "tensorrt-rtx", **options)


@pytest.fixture(scope="session")
def shared_library():
    need(compiler := shutil.which("clang") or shutil.which("cc"), "there is no C compiler")

    def build(path, source, *flags):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", path, *flags]
        subprocess.run(command, input=source, text=True, check=True)
        return path

    return build


class Machine:
    """A Python environment with a fake GPU and a fake TensorRT, which is held to the real bindings of `version`."""

    def __init__(self, folder, version, gpu, libraries):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.site = folder / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
        is_rtx = version == "rtx"
        need(is_rtx or (BINDINGS / version).is_dir(), "run .ci/setup.d/tensorrt.sh for TensorRT's bindings")
        (self.site / "fakes.pth").write_text(f"{FAKES}\n{BINDINGS / version}\n" + "\n".join(site.getsitepackages()))
        alias = "import sys, fake_tensorrt\nsys.modules[__name__] = fake_tensorrt\n"
        module = f"tensorrt_{version}" if version in ("rtx", "lean") else "tensorrt"
        (self.site / f"{module}.py").write_text(alias)
        (self.site / "gpu").symlink_to(libraries)
        (folder / "bindings").write_text(f"{module}_bindings")
        (folder / "gpu").write_text(gpu)
        self.faults()
        self.flags = ("--python", self.python, "--library-overlay", "gpu/lib")

    def faults(self, **faults):
        (self.folder / "faults").write_text(json.dumps(faults))

    @staticmethod
    def told(plan):
        """All that the builder was told."""
        return pickle.loads(Path(plan).read_bytes())


@pytest.fixture(scope="session")
def machine(tmp_path_factory, shared_library):
    """The same arguments give the same machine, whose probes are then remembered."""
    libraries, made = tmp_path_factory.mktemp("gpu"), {}
    shared_library(libraries / "lib" / "libcuda.so.1", (FAKES / "cuda.c").read_text())
    stub = shared_library(libraries / "stub.so", STUB)
    for name in ("nvinfer", "nvinfer_lean", "nvinfer_plugin", "nvonnxparser"):
        for major in (10, 11):
            shutil.copy(stub, libraries / "lib" / f"lib{name}.so.{major}")

    def make(version="10.16.1.11", gpu="8 9 24 Fake L4"):
        if (version, gpu) not in made:
            made[version, gpu] = Machine(tmp_path_factory.mktemp("machine"), version, gpu, libraries)
        made[version, gpu].faults()
        return made[version, gpu]

    return make
