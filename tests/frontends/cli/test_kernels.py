"""What `--print-passes`, `inspect` and `bench` say about a model's kernels."""

import json
import re

from modelkiln.compiler.passes.order import PASSES
from tests.onnx_models import floats, save

MODEL = """(float[4,16] x) => (float[4,16] y) {
    [first] p = MatMul(x, w)  [clamp] r = Relu(p)  [wave] c = Cos(r)  [second] y = Gemm<alpha=2.0>(c, v)
}"""


def write_model(tmp_path):
    return save(tmp_path / "m.onnx", MODEL, w=floats(16, 16), v=floats(16, 16, seed=1))


def test_the_graph_is_printed_after_each_pass_and_nothing_is_built(cli, tmp_path):
    printed = cli("model", write_model(tmp_path), "m.pkl", "--print-passes").out
    assert re.findall(r"^== (\w+)", printed, re.MULTILINE) == ["record", *(each.__name__ for each in PASSES)]
    assert "== fold_pads: no change" in printed and "[no kernel: its alpha or beta is not 1]" in printed
    assert "Relu(" in printed.partition("== fuse_epilogues")[0] and "Relu(" not in printed.partition("== fuse_epi")[2]
    assert not (tmp_path / "m.pkl").exists()
    assert "only our own" in cli("model", "m.onnx", "m.pkl", "--print-passes", "--frontend=tinygrad", fails=True).err


def test_inspect_and_bench_name_each_kernels_nodes_and_say_why_one_has_none_of_ours(cli, tmp_path):
    cli("model", write_model(tmp_path), "m.pkl")
    for text in (cli("inspect", "m.pkl").out, cli("bench", "m.pkl", "--seconds=0").out):
        assert re.search(r"matmul\w+: first \(MatMul\), clamp \(Relu\)\n", text)
        assert "second (Gemm), because its alpha or beta is not 1" in text
    kernels = json.loads(cli("bench", "m.pkl", "--seconds=0", "--json").out)["captures"]["run"]["kernels"]
    generated = {node for kernel in kernels if not kernel["name"].startswith("matmul") for node in kernel["nodes"]}
    assert generated == {"wave (Cos)", "second (Gemm)"}
