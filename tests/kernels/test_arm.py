"""Our CPU kernels as Arm code, under qemu."""

import numpy as np
import pytest

from modelkiln.core.receipt import read_receipt
from modelkiln.toolchain.cpu import this_machine
from tests.arm_support import arm_python
from tests.kernels.graphs import one_of_each_kind
from tests.onnx_models import assert_same, oracle
from tests.support import Project

RUN = "import modelkiln, numpy; numpy.savez('out.npz', **modelkiln.run('m.pkl', **numpy.load('in.npz')))"
KINDS = "average_pool concat conv depthwise group_norm layer_norm matmul max_pool mean resample softmax winograd_in"


@pytest.mark.slow
@pytest.mark.skipif(this_machine() != "x86_64", reason="on Arm, the other tests run these kernels")
def test_every_kind_of_kernel_agrees_with_onnxruntime(cli, tmp_path):
    source = (graph := one_of_each_kind()).save(tmp_path / "m.onnx")
    cli("model", source, "m.pkl", "--cpu", "cortex-a75")
    names = [kernel["name"] for kernel in read_receipt(tmp_path / "m.pkl").details["kernels"]]
    assert [kind for kind in KINDS.split() if not any(name.startswith(kind) for name in names)] == []
    np.savez("in.npz", **graph.inputs)
    # Under qemu the clang is the host's, which cannot tell what "native" is.
    settings = {"DEV": "CPU:CLANG:arm64,cortex-a75", "CACHELEVEL": 0}
    Project(tmp_path, "off").run(arm_python(tmp_path / "arm"), "-c", RUN, env=settings)
    assert_same(dict(np.load("out.npz")), oracle(source, graph.inputs), tolerance=1e-3)
