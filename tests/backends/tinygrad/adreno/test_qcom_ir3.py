"""Real Adreno 630 pickles, from Mesa. Their machine code never runs: the "device" is a fake that replays UOps."""

from pathlib import Path

import numpy as np
import pytest

from modelkiln.backends.tinygrad.worker.checks import stored_calls
from modelkiln.pickles.scan import scan_file
from tests.adreno_support import (
    ARTIFACTS,
    RUNTIME,
    TREE,
    checks_of,
    device_checkout,
    linked_copy,
    model_command,
    receipt_of,
    rewrite,
    warp_command,
)
from tests.support import INSTALLED_TREE

KERNELS = """
import modelkiln
from modelkiln.backends.tinygrad.worker.adreno import stand_in
from modelkiln.backends.tinygrad.internals.inventory import nodes_in
from tinygrad.helpers import DEV
from tinygrad.runtime.support.compiler_mesa import IR3Compiler
stand_in.install()
try: modelkiln.load("models/net.pkl")
except modelkiln.KilnError as error: print(error)
DEV.value = "QCOM:IR3"
try: modelkiln.load("vendor.pkl", verify=False)
except modelkiln.KilnError as error: print(error)
for node in set(nodes_in(modelkiln.load("models/net.pkl")["run"].captured._linear)):
    if node.op.name == "PROGRAM":
        variant, *_, instructions = IR3Compiler.unpack_lib(node.src[-1].arg)
        print(node.arg.target.arch, len(instructions), variant.image_mapping.num_tex)
"""


@pytest.fixture
def built(tmp_path_factory, session, cli):
    linked_copy(device_checkout(tmp_path_factory, session), Path())


@pytest.mark.parametrize("name", ARTIFACTS)
def test_the_host_checks_the_graph_and_only_a_device_finishes_the_check(built, cli, name):
    assert "QCOM" in scan_file(Path(name)).devices
    checks = checks_of(name)
    machine_code, (outputs,) = checks.pop("machine code"), checks.values()
    assert outputs["status"] == "passed" and "UOps ran on the host" in outputs["note"]
    assert machine_code["status"] == "not run" and "experimental" in machine_code["note"]
    assert "NOT verified" in cli("verify", name, "--compiler-tree", INSTALLED_TREE, fails=True).out

    Path("models/net.onnx").unlink()
    assert "machine code: passed" in cli("verify", name).out  # the fake GPU also takes onnx and onnxruntime away
    assert checks_of(name)["machine code"]["status"] == "passed"


@pytest.mark.parametrize("name", ARTIFACTS)
def test_a_device_that_computes_wrongly_fails_the_check(built, cli, name):
    rewrite(Path(TREE, RUNTIME), lambda data: data.replace(b"FAULTY = False", b"FAULTY = True"))
    assert " differ" in cli("verify", name, fails=True).err
    assert checks_of(name)["machine code"]["status"] != "passed"


def test_the_kernels_are_a630_code_that_uses_images_and_needs_mesas_driver(built, project):
    Path("vendor.pkl").write_bytes(Path("models/warp.pkl").read_bytes().replace(b"\x8c\x03IR3", b"\x8c\x03OCL"))
    refusal, reverse, *kernels = project.python("-c", KERNELS, cwd=Path.cwd()).out.splitlines()
    assert "was built for qcom-ir3" in refusal and "Set DEV=QCOM:IR3" in refusal
    assert reverse.startswith("vendor.pkl: was built for qcom, and this process has DEV=QCOM:IR3")
    architectures, sizes, textures = zip(*map(str.split, kernels), strict=True)
    assert set(architectures) == {"a630,IMAGE_PITCH_ALIGNMENT=64"}
    assert all(map(int, sizes)) and any(map(int, textures))


def test_the_stored_outputs_are_onnxruntimes(built):
    import onnxruntime

    stored, oracle = stored_calls.read(Path("models/net.pkl")), onnxruntime.InferenceSession("models/net.onnx")
    assert len(stored.inputs) > 1
    for inputs, outputs in zip(stored.inputs, stored.outputs, strict=True):
        np.testing.assert_allclose(outputs["y"], oracle.run(None, dict(inputs))[0], rtol=1e-4, atol=1e-5)


def test_the_host_check_can_fail(built, cli):
    before = receipt_of("models/net.pkl")
    assert (
        'output "y" differs from onnxruntime'
        in cli(*model_command(), "--rtol", "1e-9", "--atol", "1e-9", fails=True).err
    )
    assert receipt_of("models/net.pkl") == before


def test_a_two_frame_colour_warp(built, cli):
    colour = ("--layout", "yuv420", "--frames", 2, "--output", "colour.pkl")
    cli("warp", "--frame", "64x48", "--warp-to", "32x16", *colour, "--target", "qcom-ir3", "--compiler-tree", TREE)
    assert [check["status"] for check in checks_of("colour.pkl").values()] == ["passed", "not run"]


def test_group_sizes_cannot_come_from_timing(built, cli):
    assert "NOLOCALS=1 picks group sizes by timing" in cli(*warp_command(), "--flags", "NOLOCALS=1", fails=True).err


@pytest.mark.parametrize("name", ARTIFACTS)
def test_harden_says_that_there_is_no_host_loop(built, cli, name):
    line = cli("harden", name, "out.pkl", "--device", "QCOM").out.splitlines()[-1]
    assert line.startswith("out.pkl: no host loop, so nothing was rewritten and its waits are NOT bounded")
    assert Path("out.pkl").read_bytes() == Path(name).read_bytes()
    assert checks_of("out.pkl")["bounded wait"]["status"] == "not run"
