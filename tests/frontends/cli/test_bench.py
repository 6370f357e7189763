import json

import numpy as np

from tests.onnx_models import floats, linear, save


def test_bench_gives_latency_load_time_memory_and_kernels(cli, tmp_path):
    cli("model", save(tmp_path / "m.onnx", linear()), "m.pkl", "--container", "arena")
    report = json.loads(cli("bench", "m.pkl", "--seconds", 0, "--json").out)
    figures = report["captures"]["run"]
    assert 0 < figures["min_ms"] <= figures["median_ms"] <= figures["p99_ms"] <= figures["max_ms"]
    assert figures["calls"] == 10 and any(kernel["name"].startswith("matmul") for kernel in figures["kernels"])
    assert report["load_ms"] > 0 and report["memory"]["host_peak_bytes"] > report["memory"]["device_bytes"] > 0

    np.savez(tmp_path / "good.npz", x=floats(1, 16))
    np.savez(tmp_path / "bad.npz", z=floats(1, 16))
    assert "run: median" in cli("bench", "m.pkl", "--seconds", 0, "--sample", "good.npz").out
    assert "The inputs are: x" in cli("bench", "m.pkl", "--sample", "bad.npz", fails=True).err
    assert "Give 0 to 600" in cli("bench", "m.pkl", "--seconds", -1, fails=True).err
    (tmp_path / "m.pkl").write_bytes(b"torn")
    assert "does not match its receipt" in cli("bench", "m.pkl", fails=True).err
    assert "missing.pkl" in cli("bench", "missing.pkl", fails=True).err
