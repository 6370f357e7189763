"""The benchmark of operators leaves out none that onnxruntime can run."""

from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from modelkiln.onnx.operators import OPERATORS, RANDOM
from tools.benchmarks.every_operator.cases import CASES, UNTIMED


def test_every_operator_has_a_case():
    theirs = {f"{kernel.domain}.{kernel.op_name}".lstrip(".") for kernel in get_all_opkernel_def()}
    assert (OPERATORS.keys() & theirs) - {case.kind for case in CASES.values()} - {*RANDOM} == UNTIMED
