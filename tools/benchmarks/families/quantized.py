"""Quantized copies of a model, made by onnxruntime's own tools. Given FORM SOURCE FILE, it writes one.

Activations are uint8 and weights int8, on which both peers are fastest.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

CALIBRATION_SEEDS = range(1, 5)
BLOCK = 32


def random_inputs(proto: onnx.ModelProto, seed: int = 0) -> dict[str, np.ndarray]:
    random, weights = np.random.default_rng(seed), {weight.name for weight in proto.graph.initializer}
    types = {port.name: port.type.tensor_type for port in proto.graph.input if port.name not in weights}
    return {
        name: random.random([size.dim_value for size in kind.shape.dim]).astype(
            helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
        for name, kind in types.items()
    }


def static(proto: onnx.ModelProto, path: Path, layout: str, reduce_range: bool = False) -> None:
    from onnxruntime import quantization

    feeds = iter([random_inputs(proto, seed) for seed in CALIBRATION_SEEDS])

    class Reader:
        def get_next(self) -> Any:
            return next(feeds, None)

    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    form = quantization.QuantFormat[layout]
    quantization.quantize_static(proto, path, Reader(), form, per_channel=True, reduce_range=reduce_range, **types)


def dynamic(proto: onnx.ModelProto, path: Path, reduce_range: bool = False) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(proto, path, reduce_range=reduce_range, weight_type=quantization.QuantType.QInt8)


def four_bits(proto: onnx.ModelProto, path: Path) -> None:
    """Symmetric MatMulNBits with int8 arithmetic. `MatMulNBitsQuantizer` wraps the same routine, but needs onnx-ir."""
    from onnxruntime.capi._pybind_state import quantize_matmul_4bits

    weights = {weight.name: weight for weight in proto.graph.initializer}
    for node in proto.graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weights or len(weights[node.input[1]].dims) != 2:
            continue
        rows, columns = (matrix := numpy_helper.to_array(weights[node.input[1]])).shape
        blocks = -(-rows // BLOCK)
        packed, scales = np.zeros((columns, blocks, BLOCK // 2), np.uint8), np.zeros((columns, blocks), np.float32)
        unused_zero_points = np.zeros((columns, -(-blocks // 2)), np.uint8)
        quantize_matmul_4bits(packed, matrix, scales, unused_zero_points, BLOCK, columns, rows, True)
        node.op_type, node.domain = "MatMulNBits", "com.microsoft"
        node.input[1:] = [f"{node.output[0]}_packed", f"{node.output[0]}_scales"]
        weights |= {
            name: numpy_helper.from_array(a, name) for name, a in zip(node.input[1:], (packed, scales), strict=True)
        }
        attributes = {"K": rows, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    if not any(node.op_type == "MatMulNBits" for node in proto.graph.node):
        sys.exit("the model has no MatMul with constant weights")
    read = {name for node in proto.graph.node for name in node.input}
    del proto.graph.initializer[:]
    proto.graph.initializer.extend(weight for name, weight in weights.items() if name in read)
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(proto, path)


FORMS: dict[str, Any] = {
    "qdq": functools.partial(static, layout="QDQ"),
    "qoperator": functools.partial(static, layout="QOperator"),
    "dynamic": dynamic,
}
# With 7-bit weights (`reduce_range`), the peers' sums do not saturate on an x86 that lacks VNNI.
FORMS |= {f"{name}7": functools.partial(write, reduce_range=True) for name, write in FORMS.items()}
FORMS["int4"] = four_bits

if __name__ == "__main__":
    FORMS[sys.argv[1]](onnx.load(sys.argv[2]), partial := Path(f"{sys.argv[3]}.partial"))
    partial.replace(sys.argv[3])
