"""An x86 laptop builds for a Cortex-A75, and an arm64 Python under qemu is the device."""

import pickle
import shutil

import numpy as np
import pytest

import modelkiln
from modelkiln.toolchain.cpu import this_machine
from tests.adreno_support import WARP, checks_of, quietly, receipt_of, write_model
from tests.arm_support import arm_python
from tests.onnx_models import oracle
from tests.support import Project

pytestmark = pytest.mark.skipif(this_machine() != "x86_64", reason="this is no x86-64 machine")

ARM = ("--cpu", "cortex-a75")
ARTIFACTS = ("warp.pkl", "net.pkl", "capture.pkl")
ELF_AARCH64, ARM_RETURN = 183, bytes.fromhex("c0035fd6")
# The table is a constant that kernels compute, and Python reads a value of it while the function is traced.
SCRIPT = """
import numpy as np, modelkiln
from tinygrad import Tensor, TinyJit

def scaled(x):
    table = (Tensor([1.0, 2.0, 3.0, 4.0]) * 3).contiguous().realize()
    return x * table + table.sum().item()

def build():
    return {"run": modelkiln.Capture(scaled, {"x": ((4,), "float32")}, oracle=lambda x: x * [3, 6, 9, 12] + 30)}

def bare():
    doubled = TinyJit(lambda x: (x * 2).realize())
    for _ in range(3):
        doubled(Tensor([1.0, 2.0]).realize())
    return {"doubled": doubled}
"""
ON_THE_DEVICE = """
import importlib.util, pickle, platform, numpy as np
from tinygrad import Tensor
import modelkiln
assert platform.machine() == "aarch64" and not any(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
np.save("y.npy", modelkiln.run("net.pkl", x=np.load("x.npy"))["y"])
with open("capture.pkl", "rb") as file:
    print(pickle.load(file)["run"](x=Tensor(np.ones(4, "f")).realize()).tolist())
"""


@pytest.fixture(scope="module")
def laptop(tmp_path_factory, session):
    laptop = Project(tmp_path_factory.mktemp("laptop"), session.variables["MODELKILN_CACHE"])
    quietly(session, *WARP, *ARM, "--output", laptop / "warp.pkl")
    quietly(session, "model", write_model(laptop / "net.onnx"), laptop / "net.pkl", *ARM)
    laptop.write("script.py", SCRIPT)
    laptop.sconstruct("""
        env.Replace(MODELKILN_CPU="cortex-a75")
        Default(env.TinygradCapture("capture.pkl", "script.py"))
        env.TinygradCapture("bare.pkl", "script.py", function="bare")
    """)
    laptop.scons()
    return laptop


@pytest.mark.slow
def test_the_laptop_checks_the_graph_and_stores_only_arm_code(laptop, cli):
    for name in ARTIFACTS:
        *graph, code = receipt_of(laptop / name)["checks"]
        assert [check["status"] for check in graph] == ["passed"]
        assert code["status"] == "not run" and "the arm64,cortex-a75 code has not run" in code["note"]
        uops = pickle.loads((laptop / name).read_bytes())["run"].captured._linear.toposort()
        binaries = [uop.arg for uop in uops if uop.op.name == "BINARY"]
        # A linked program is no object file.
        assert binaries and all(b[18] == ELF_AARCH64 if b[:4] == b"\x7fELF" else ARM_RETURN in b for b in binaries)
        with pytest.raises(
            modelkiln.KilnError, match=r"was built for arm64 \(cortex-a75\), and this machine is x86_64"
        ):
            modelkiln.load(laptop / name)
    assert "NOT verified" in cli("verify", laptop / "net.pkl", fails=True).out
    assert "entry doubled is a bare TinyJit" in laptop.scons("bare.pkl", fails=True).err


@pytest.mark.slow
def test_the_device_runs_and_verifies_with_no_onnxruntime(laptop, tmp_path, new_cache):
    device, python = Project(tmp_path / "device", new_cache()), arm_python(tmp_path / "arm")
    for path in (*laptop.folder.glob("*.pkl*"), laptop / "script.py"):
        shutil.copy(path, device.folder)
    np.save(device / "x.npy", x := np.random.default_rng(5).normal(size=(1, 4, 8, 8)).astype("f"))
    # Under qemu the clang is the host's, which cannot tell what "native" is.
    ran = device.run(python, "-c", ON_THE_DEVICE, env={"DEV": "CPU:CLANG:arm64,cortex-a75", "CACHELEVEL": 0})
    assert ran.out.strip() == "[33.0, 36.0, 39.0, 42.0]"
    np.testing.assert_allclose(np.load(device / "y.npy"), oracle(laptop / "net.onnx", {"x": x})["y"], atol=1e-4)

    assert device.run(python, "-m", "modelkiln", "verify", *ARTIFACTS).out.count("whole, verified") == 3
    for name in ARTIFACTS:
        code = checks_of(device / name)["machine code"]
        assert code["status"] == "passed" and code["note"].startswith("on the arm64 device")
    assert "stored calls of onnxruntime" in checks_of(device / "net.pkl")["machine code"]["note"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--cpu", "cortex-a9"), 'there is no CPU level "cortex-a9"'),
        (("--cpu", "cortex-a75,sve"), "there is no CPU level"),
        (("--cpu", " Cortex-A75", "--target", "cpu-hcq"), "with HCQ2=1 the build runs its kernels"),
        ((*ARM, "--flags", "JITBEAM=2"), "with JITBEAM=2 the build runs its kernels"),
        ((*ARM, "--driver", "scripts"), 'with driver="scripts" the build runs its kernels'),
    ],
)
def test_what_cannot_be_cross_built_is_refused(cli, arguments, message):
    assert message in cli(*WARP, "--output", "warp.pkl", *arguments, fails=True).err


def test_a_search_is_refused(cli, tmp_path):
    ran = cli("model", write_model(tmp_path / "net.onnx"), "net.pkl", *ARM, "--tune", "5", fails=True)
    assert "this machine cannot run arm64,cortex-a75 code. Tune on the device" in ran.err
