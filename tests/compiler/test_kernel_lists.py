"""Which of our kernels five models get, on a CPU and on a GPU. A change here is a change in their speed."""

from collections import Counter

import pytest

from modelkiln.kernels.machine import Machine
from tests import comma_models
from tests.compiler.recording import kernels_for
from tests.kernels.graphs import kind_of
from tools.fetch import fetch
from tools.resnet18_onnx import convert

MACHINES = {"avx2": Machine.cpu("x86-64-v3"), "cuda": Machine.cuda(132, has_warpgroups=True)}
LISTS = {
    ("resnet18", "avx2"): "10 conv, 1 interleave, 11 matmul, 1 max_pool, 1 mean, 10 winograd_in, 10 winograd_out",
    ("resnet18", "cuda"): "20 conv, 1 matmul, 1 max_pool, 1 mean",
    ("minilm", "avx2"): "13 layer_norm, 48 matmul, 6 softmax",
    ("minilm", "cuda"): "6 attention, 13 layer_norm, 24 matmul",
    ("driving", "avx2"): "4 conv, 12 convert, 2 depthwise, 1 layer_norm, 7 matmul, 1 mean, 1 softmax",
    ("driving", "cuda"): "1 attention, 4 conv, 2 depthwise, 1 layer_norm, 5 matmul, 1 mean",
    ("monitoring", "avx2"): "2 conv, 12 convert, 1 depthwise, 1 layer_norm, 3 matmul, 1 mean",
    ("monitoring", "cuda"): "2 conv, 1 depthwise, 1 fold, 1 layer_norm, 3 matmul, 2 mean",
    ("vision", "avx2"): "5 conv, 17 convert, 3 depthwise, 5 matmul, 2 mean, 1 tanhgelu",
    ("vision", "cuda"): "5 conv, 3 depthwise, 1 elementwise, 5 matmul, 2 mean",
}


def source_of(name, path):
    if name == "minilm":
        return fetch("minilm") / "model.onnx", {"batch_size": 1, "sequence_length": 128}
    if name == "resnet18":
        convert(fetch("resnet18") / "model.safetensors", path)
    else:
        getattr(comma_models, name)(path)
    return path, {}


@pytest.mark.parametrize(("name", "machine"), LISTS)
def test_the_kernels_of_a_model(tmp_path, name, machine):
    source, shapes = source_of(name, tmp_path / "m.onnx")
    counts = Counter(kind_of(kernel.name) for kernel in kernels_for(source, MACHINES[machine], **shapes))
    assert ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())) == LISTS[name, machine]
