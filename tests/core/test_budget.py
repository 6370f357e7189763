import re

import pytest

from modelkiln import KilnError
from modelkiln.core.budget import LATENCY_ATTEMPTS, checked_budget, enforce, overruns
from modelkiln.core.key import Key
from modelkiln.core.receipt import Blob, Receipt, read_receipt
from tests.kit import write_model
from tests.onnx_models import floats, save

RECEIPT = Receipt("model", "tinygrad", Key({}), "", {}, Blob("", 2049), (), {})


@pytest.mark.slow
def test_an_artifact_over_budget_is_not_published_and_a_new_budget_compiles_nothing(cli, tmp_path):
    write_model(tmp_path / "m.onnx")
    cli("model", "m.onnx", "m.pkl", "--budget", "memory=1M")
    kernels = read_receipt(tmp_path / "m.pkl").details["counts"]["kernels"]
    before = (tmp_path / "m.pkl").read_bytes()
    assert read_receipt(tmp_path / "m.pkl").cost["measured"]["memory"] >= 24 * 20 * 4
    assert "over budget: memory " in cli("model", "m.onnx", "m.pkl", "--budget", "memory=1K", fails=True).err
    assert "limit 0.001 ms" in cli("model", "m.onnx", "m.pkl", "--budget", "latency=1us", fails=True).err
    assert cli("model", "m.onnx", "m.pkl", "--budget", f"kernels={kernels}").out == "m.pkl: up to date\n"

    graph = "(float[1,24] x) => (float[1,24] y) { a = MatMul(x, w) b = Softmax(a) y = MatMul(b, w) }"
    save(tmp_path / "m.onnx", graph, w=floats(24, 24))
    refused = cli("model", "m.onnx", "m.pkl", "--budget", f"kernels={kernels}", fails=True)
    figure = re.match(
        rf"m.pkl: over budget: kernels (\d+), limit {kernels}, previously {kernels}\. Nothing", refused.err
    )
    assert (tmp_path / "m.pkl").read_bytes() == before
    assert cli("model", "m.onnx", "m.pkl", "--budget", f"kernels={figure[1]}").cached == ["m.pkl"]


def test_latency_is_measured_again_before_it_fails():
    def attempt(*times):
        runs = iter(times)
        return enforce({"latency": "5ms"}, RECEIPT, None, lambda: {"latency": next(runs)}, pytest.fail)

    assert attempt(9, 4).cost["measured"] == {"latency": 4}
    with pytest.raises(KilnError, match="latency 6 ms, limit 5 ms"):
        attempt(6, *[7] * (LATENCY_ATTEMPTS - 1))


def test_a_figure_that_cannot_be_had_is_never_passed_in_silence():
    warnings = []
    enforce({"latency": "5ms"}, RECEIPT, None, dict, warnings.append)
    assert "latency was NOT checked" in warnings[0]
    with pytest.raises(KilnError, match="cannot count"):
        enforce({"kernels": "5"}, RECEIPT, None, dict, pytest.fail)


def test_limits_are_read_as_people_write_them():
    budget = checked_budget({"Gated read-image": 3, "SIZE": " 2 KiB", "latency": "0.02 s"})
    at_the_limit = {"gated_read_image": 3, "size": 2048, "latency": 20}
    assert overruns(budget, at_the_limit) == []
    assert overruns(budget, {**at_the_limit, "size": 2049}) == ["size 2,049 bytes, limit 2,048 bytes"]


@pytest.mark.parametrize(
    "budget",
    [5, {"speed": 1}, {"kernels": -1}, {"kernels": True}, {"size": "big"}, {"latency": 20}, {"size": 1, "Size": 2}],
)
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(KilnError, match="budget"):
        checked_budget(budget)
