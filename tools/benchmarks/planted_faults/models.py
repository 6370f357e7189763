"""The models in which faults are planted, each in float32, float16 and three forms of int8."""

import base64
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from modelkiln.onnx.preflight import scan
from modelkiln.onnx.shapes import bind_shapes
from modelkiln.oracles.inputs import Generator

PRECISIONS = ("fp32", "fp16", "int8-dynamic", "int8-qdq", "int8-qoperator")


@dataclass(frozen=True)
class Subject:
    model: onnx.ModelProto
    # Where the first output's parts begin, along its last axis. The check is not told.
    edges: tuple[int, ...] = ()
    shapes: dict[str, int] = field(default_factory=dict)


def _parsed(text: str, **weights: Any) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> graph {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def _weight(*shape: int, gain: float = 1) -> Any:
    inputs = np.prod(shape[1:]) if len(shape) == 4 else shape[0]
    return (np.random.default_rng(shape).standard_normal(shape) * gain / np.sqrt(inputs)).astype(np.float32)


def driving() -> Subject:
    """One flat output: a plan of up to 192 metres, and a hidden state near 0.05."""
    text = """(float[1,64] x) => (float[1,320] outputs) {
        a = Gemm(x, w, b) h = Tanh(a) plan = Gemm(h, u, far)
        hidden = MatMul(h, v) outputs = Concat<axis=1>(plan, hidden)
    }"""
    far = np.where(np.arange(192) % 6, 0, np.arange(192)).astype(np.float32)
    model = _parsed(text, w=_weight(64, 48), b=_weight(48), u=_weight(48, 192), far=far, v=_weight(48, 128, gain=0.07))
    slices = pickle.dumps({"plan": slice(0, 192), "hidden_state": slice(192, None)})
    onnx.helper.set_model_props(model, {"output_slices": base64.b64encode(slices).decode()})
    return Subject(model, (192,))


def detector() -> Subject:
    """Boxes in pixels beside scores near 0.002."""
    text = """(float[100,32] x) => (float[100,22] y) {
        a = MatMul(x, w) s = Sigmoid(a) boxes = Mul(s, pixels) l = Gemm(x, v, b) scores = Sigmoid(l)
        y = Concat<axis=1>(boxes, scores)
    }"""
    return Subject(
        _parsed(text, w=_weight(32, 4), pixels=np.float32(640), v=_weight(32, 18), b=np.full(18, -6.5, "f")), (4,)
    )


def classifier() -> Subject:
    text = """(float[1,3,32,32] x) => (float[1,24] y) {
        a = Conv<strides=[2,2]>(x, w, b) r = Relu(a) c = Conv<strides=[2,2]>(r, v) s = Relu(c)
        p = GlobalAveragePool(s) f = Flatten(p) y = Gemm(f, u, d)
    }"""
    weights = {
        "w": _weight(16, 3, 3, 3),
        "b": _weight(16),
        "v": _weight(32, 16, 3, 3),
        "u": _weight(32, 24),
        "d": _weight(24),
    }
    return Subject(_parsed(text, **weights))


def segmenter() -> Subject:
    """A map of uint8 labels."""
    text = """(float[1,3,32,32] x) => (uint8[1,28,28] y) {
        a = Conv(x, w, b) r = Relu(a) l = Conv(r, v) best = ArgMax<axis=1, keepdims=0>(l) y = Cast<to=2>(best)
    }"""
    return Subject(_parsed(text, w=_weight(16, 3, 3, 3), b=_weight(16), v=_weight(6, 16, 3, 3)))


def top_rows() -> Subject:
    """The best 60 of 800 boxes, with many near ties."""
    text = """(float[800,16] x) => (float[60,5] y) {
        boxes = MatMul(x, w) l = Gemm(x, v, b) s = Sigmoid(l) scores, at = TopK<axis=0>(s, k)
        flat = Squeeze(at, one) chosen = Gather(boxes, flat) y = Concat<axis=1>(chosen, scores)
    }"""
    weights = {"w": _weight(16, 4, gain=100), "v": _weight(16, 1, gain=0.5), "b": np.full(1, -4, "f")}
    return Subject(_parsed(text, k=[60], one=[1], **weights), (4,))


def deep() -> Subject:
    """Eight normalized layers, through which rounding grows."""
    layers = " ".join(
        f"m{n} = MatMul(x{n}, w{n}) t{n} = Tanh(m{n}) x{n + 1} = LayerNormalization(t{n}, g)" for n in range(8)
    )
    weights = {f"w{n}": np.roll(_weight(64, 64, gain=1.5), n * 97) for n in range(8)}
    text = f"(float[32,64] x0) => (float[32,96] y) {{ {layers} y = MatMul(x8, last) }}"
    return Subject(_parsed(text, g=np.ones(64, "f"), last=_weight(64, 96), **weights))


def minilm() -> Subject:
    from tools.fetch import fetch

    return Subject(onnx.load(fetch("minilm") / "model.onnx"), shapes={"batch_size": 1, "sequence_length": 16})


def resnet18() -> Subject:
    from tools.benchmarks.subjects import write_resnet18

    with tempfile.TemporaryDirectory() as folder:
        write_resnet18(path := Path(folder, "resnet18.onnx"))
        return Subject(onnx.load(path))


SYNTHETIC: dict[str, Callable[[], Subject]] = {
    make.__name__: make for make in (driving, detector, classifier, segmenter, top_rows, deep)
}
REAL: dict[str, Callable[[], Subject]] = {"minilm": minilm, "resnet18": resnet18}


def write(subject: Subject, precision: str, path: Path) -> None:
    """Save the model, converted by onnxruntime's own tools."""
    if precision == "int8-dynamic":
        from onnxruntime.quantization import QuantType, quantize_dynamic

        onnx.save(subject.model, path)
        quantize_dynamic(path, path, weight_type=QuantType.QUInt8, op_types_to_quantize=["Conv", "MatMul"])
    elif precision.startswith("int8"):
        _write_calibrated(subject, "QDQ" if precision == "int8-qdq" else "QOperator", path)
    elif precision == "fp16":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        onnx.save(convert_float_to_float16(subject.model, op_block_list=[]), path)
    else:
        onnx.save(subject.model, path)


def _write_calibrated(subject: Subject, form: str, path: Path) -> None:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    onnx.save(subject.model, path)
    model = scan(path)
    generator = Generator(model, path.parent, bind_shapes(model.graph.inputs, subject.shapes, set()))
    feeds = iter([generator.inputs("unit", turn) for turn in range(4)])

    class Reader:
        def get_next(self) -> Any:
            return next(feeds, None)

    # A final Concat stays in float, or its smallest part would be all zeros.
    operators = ["Add", "Conv", "Gemm", "GlobalAveragePool", "MatMul", "MaxPool", "Relu", "Sigmoid"]
    by_channel = model.opsets[""] >= 13  # earlier sets have no axis for a scale
    options = {"quant_format": QuantFormat[form], "activation_type": QuantType.QUInt8, "per_channel": by_channel}
    quantize_static(path, path, Reader(), op_types_to_quantize=operators, **options)
