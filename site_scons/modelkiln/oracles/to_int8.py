"""Static int8 quantization of a model, with onnxruntime's tools."""

import contextlib
import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.base.errors import KilnError, error_text
from modelkiln.onnx.arrays import Array, blocks
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Model
from modelkiln.oracles.runtimes import Float32Copy, _proto, _widen_halves
from modelkiln.oracles.samples import Sample

_FLOAT, _HALF = ELEMENT_NUMBERS["float32"], ELEMENT_NUMBERS["float16"]
# The first opset with a scale for each channel, and its file format.
_OPSET, _IR_VERSION = 13, 7
# The tools pass a model around as one protobuf message, which holds less than 2 GiB.
_MOST_BYTES = 2000 << 20
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer", "DynamicQuantize", "NBits", "QGemm")
# Operators that run in int8 between convolutions. All inputs of the first kind are data, and one of the second.
_JOINS = ("Add", "Mul", "Concat")
_LINKS = (
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Resize"),
    *("Flatten", "Reshape", "Transpose", "Split", "Slice", "Squeeze", "Unsqueeze"),
)
_ADVICE = 'Leave out precision="int8"'


@dataclass(frozen=True)
class Form:
    """The QDQ graphs that one consumer runs best."""

    # The operators whose constant weights become int8, with a symmetric scale for each channel.
    products: tuple[str, ...]
    activation_type: str
    # Whether the operators between convolutions are quantized too.
    joins_layers: bool
    # The `extra_options` of onnxruntime's quantizer.
    options: Mapping[str, Any]


CPU = Form(("Conv", "Gemm", "MatMul"), "QUInt8", True, {})
# TensorRT takes no zero point but 0 and no int32 bias, and itself extends int8 to a product's neighbours.
TENSORRT = Form(
    ("Conv", "ConvTranspose", "Gemm", "MatMul"),
    "QInt8",
    False,
    {"ActivationSymmetric": True, "QuantizeBias": False},
)


def quantize(
    model: Model, path: Path, samples: Sequence[Sample], destination: Path, form: Form = CPU
) -> dict[str, int]:
    """Write the model, scanned from `path`, as one QDQ file with the same inputs and outputs.

    Each sample gives every input, and each activation's range is the widest that the samples produce.
    Returns the number of quantized nodes, by operator.
    """
    _check_model(model)
    _check_samples(model, samples)
    with tempfile.TemporaryDirectory(prefix="quantizer") as folder, _quietly():
        try:
            proto = _simplified(_standard(model, path), Path(folder))
            chosen = _choose_nodes(proto.graph, form)
            proto = _calibrated(proto, chosen, [sample.inputs for sample in samples], form, Path(folder))
        except (KilnError, MemoryError, OSError):
            raise
        except Exception as error:  # onnxruntime's errors share no narrower class.
            _require_finite(samples)
            cause = error_text(str(error)) or type(error).__name__
            raise KilnError(f"onnxruntime cannot quantize the model: {cause}", _ADVICE) from error
    _drop_needless_rounding(proto.graph, chosen)
    _sort_nodes(proto.graph)
    _check_scales(proto.graph)
    destination.write_bytes(proto.SerializeToString(deterministic=True))
    return dict(sorted(Counter(chosen.values()).items()))


def _check_model(model: Model) -> None:
    if node := next((node for node in model.walk() if any(word in node.op for word in _QUANTIZED)), None):
        raise KilnError(f"the model is already quantized: it has {node.label}", _ADVICE)
    if sum(tensor.nbytes * (2 if tensor.dtype == "float16" else 1) for tensor in model.tensors) > _MOST_BYTES:
        raise KilnError("the weights take 2 GB or more in float32, too much to quantize here", "Give a quantized model")


def _require_finite(samples: Sequence[Sample]) -> None:
    for sample in samples:
        for name, array in sample.inputs.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise KilnError(
                    f'input "{name}" of sample {sample.name} is not finite', "For int8, give finite samples"
                )


def _check_samples(model: Model, samples: Sequence[Sample]) -> None:
    if not samples or not model.graph.inputs:
        raise KilnError("int8 needs samples of the model's inputs, to find each layer's range", "Add sample=")
    for name, feed in ((sample.name, sample.inputs) for sample in samples):
        for port in model.graph.inputs:
            if port.name not in feed:
                raise KilnError(f'sample {name} lacks input "{port.name}"', "For int8, give every input")
            shape, sizes = feed[port.name].shape, port.shape
            fixed = [(axis, size) for axis, size in enumerate(sizes or ()) if isinstance(size, int) and size > 0]
            if sizes is not None and (len(sizes) != len(shape) or any(shape[axis] != size for axis, size in fixed)):
                raise KilnError(
                    f'sample {name} gives input "{port.name}" the shape {shape}, but the model takes {sizes}'
                )
            # An infinity may be a mask, which stays in float. `_check_scales` catches the others.
            if feed[port.name].dtype.kind == "f" and np.isnan(feed[port.name]).any():
                raise KilnError(f'sample {name} has a NaN in input "{port.name}"', "For int8, give finite samples")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the tools, which log advice through the root logger."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _standard(model: Model, path: Path) -> Any:
    """The ModelProto with its weights inside, no functions, float32 arithmetic and a recent opset."""
    import onnx
    import onnx.inliner

    proto = _proto(model, None)
    places = {(each.external.location, each.external.offset): each for each in model.tensors if each.external}
    for tensor in onnx.external_data_helper._get_all_tensors(proto):
        if onnx.external_data_helper.uses_external_data(tensor):
            info = onnx.external_data_helper.ExternalDataInfo(tensor)
            tensor.raw_data = b"".join(blocks(places[info.location, info.offset or 0], path.parent))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    # Old exporters list weights as inputs, which onnxruntime then does not fold.
    _replace(proto.graph.input, [port for port in proto.graph.input if port.name not in model.graph.weights])
    proto.ir_version = max(proto.ir_version, _IR_VERSION)
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    if model.opsets.get("", _OPSET) < _OPSET:
        proto = onnx.version_converter.convert_version(proto, _OPSET)
    if Float32Copy.suits(model):
        _widen_between_ports(proto.graph)
    return proto


def _widen_between_ports(graph: Any) -> None:
    """Compute in float32, with casts from float16 inputs and to float16 outputs."""
    from onnx import helper

    inputs, outputs = ([p for p in ps if p.type.tensor_type.elem_type == _HALF] for ps in (graph.input, graph.output))
    _widen_halves(graph)
    wide = {port.name: f"{port.name} float32" for port in (*inputs, *outputs)}
    _rename(graph, wide)
    first = [helper.make_node("Cast", [port.name], [wide[port.name]], to=_FLOAT) for port in inputs]
    passed_on = {port.name for port in inputs}
    last = [helper.make_node("Cast", [wide[p.name]], [p.name], to=_HALF) for p in outputs if p.name not in passed_on]
    _replace(graph.node, [*first, *graph.node, *last])
    for port in (*inputs, *outputs):
        port.type.tensor_type.elem_type = _HALF


def _simplified(proto: Any, folder: Path) -> Any:
    """The model with its constants and batch norms folded, in standard operators, and a unique name for each node."""
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "simplified.onnx")
    options.add_session_config_entry("session.disable_prepacking", "1")
    # MatMulAddFusion puts reshapes around a transformer's products, which hide them from later fusions.
    onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )
    result = onnx.load(options.optimized_model_filepath)
    # onnxruntime declares every domain that it knows, and writes the sizes that it inferred into the outputs.
    domains = {"", *(each.domain for each in proto.opset_import)}
    opsets = [each for each in result.opset_import if each.domain in domains]
    _replace(result.opset_import, sorted(opsets, key=lambda each: each.domain))
    _replace(result.graph.output, proto.graph.output)
    result.graph.initializer.sort(key=lambda tensor: tensor.name)
    result.graph.value_info.sort(key=lambda value: value.name)
    names = Counter(node.name for node in result.graph.node)
    for number, node in enumerate(result.graph.node):
        if not node.name or names[node.name] > 1:
            node.name = f"{node.name or node.op_type} {number}"
    return result


def _choose_nodes(graph: Any, form: Form) -> dict[str, str]:
    """The operator of each node to quantize, by the node's name."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [node for node in graph.node if not node.domain]
    products = [node for node in nodes if node.op_type in form.products and _has_plain_weights(node, weights)]
    if not products:
        kinds = f"{', '.join(form.products[:-1])} or {form.products[-1]}"
        raise KilnError(f"nothing to quantize: outside loops and branches, no {kinds} has constant weights", _ADVICE)
    between = _between_convolutions(graph, products, weights) if form.joins_layers else []
    _unshare_weights(graph, products, weights)
    return {node.name: node.op_type for node in (*products, *between)}


def _has_plain_weights(node: Any, weights: Mapping[str, Any]) -> bool:
    """Whether the node multiplies an activation by float32 weights, with at most one constant bias a channel."""
    data, weight, *bias = (weights.get(name) for name in node.input if name)
    if data is not None or weight is None or weight.data_type != _FLOAT or 0 in weight.dims:
        return False
    given = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type == "MatMul":
        return len(weight.dims) == 2
    if node.op_type == "ConvTranspose" and "group" in given and given["group"].i != 1:
        return False
    if "beta" in given and given["beta"].f != 1:  # The quantizer drops the factor.
        return False
    is_first = node.op_type == "Conv" or ("transB" in given and given["transB"].i)
    channels = weight.dims[0 if is_first else 1]
    return all(each is not None and list(each.dims) in ([channels], [1, channels]) for each in bias)


def _between_convolutions(graph: Any, products: Sequence[Any], weights: Mapping[str, Any]) -> list[Any]:
    """The adds, pools and activations that read only int8 from convolutions, and lead to another product."""

    def operands(node: Any) -> list[str]:
        return list(node.input if node.op_type in _JOINS else node.input[:1])

    convolutions = [node for node in products if node.op_type == "Conv"]
    available = {name for node in convolutions for name in (node.input[0], node.output[0])}
    # The quantizer clamps the input of a Relu or a Clip in that node's place, and overlooks these other readers.
    exposed = {port.name for port in graph.output}.union(*map(_inner_reads, graph.node))
    reached = []
    for node in graph.node:
        is_known = not node.domain and node.op_type in (*_JOINS, *_LINKS)
        if node.op_type in ("Relu", "Clip") and node.input[0] in exposed:
            continue
        if is_known and available.issuperset(operands(node)) and _keeps_zero(node, weights):
            reached.append(node)
            available.update(node.output)
    wanted, found = {node.input[0] for node in products}, []
    for node in reversed(reached):
        if wanted.intersection(node.output):
            found.append(node)
            wanted.update(operands(node))
    return found


def _keeps_zero(node: Any, weights: Mapping[str, Any]) -> bool:
    """False for a Clip whose bounds may exclude 0. The quantizer replaces a Clip by a range, which always holds 0."""
    from onnx.numpy_helper import to_array

    bounds = zip(node.input[1:] if node.op_type == "Clip" else (), (-1, 1), strict=False)
    return all(not name or (name in weights and sign * to_array(weights[name]).item() >= 0) for name, sign in bounds)


def _unshare_weights(graph: Any, products: Sequence[Any], weights: Mapping[str, Any]) -> None:
    """Give each product its own weights and a flat bias. The quantizer changes a tensor for all of its readers."""
    readers = Counter(name for node in graph.node for name in (*node.input, *_inner_reads(node)))
    readers.update(port.name for port in graph.output)
    for node in products:
        _replace(node.input, [name for name in node.input if name])
        for position, name in enumerate(node.input[1:], 1):
            tensor = weights[name]
            if readers[name] > 1:
                readers[name] -= 1
                tensor = graph.initializer.add()
                tensor.CopyFrom(weights[name])
                tensor.name = node.input[position] = f"{name} of {node.name}"
            if position == 2:
                _replace(tensor.dims, tensor.dims[-1:])
    _replace(graph.value_info, [value for value in graph.value_info if value.name not in weights])


def _calibrated(
    proto: Any, chosen: Mapping[str, str], feeds: Sequence[Mapping[str, Array]], form: Form, folder: Path
) -> Any:
    import onnx
    from onnxruntime import quantization

    remaining = ({port.name: feed[port.name] for port in proto.graph.input} for feed in feeds)

    class Reader:
        def get_next(self) -> dict[str, Array] | None:
            return next(remaining, None)

    onnx.save(proto, folder / "float.onnx")
    quantization.quantize_static(
        folder / "float.onnx",
        folder / "int8.onnx",
        Reader(),
        op_types_to_quantize=sorted(set(chosen.values())),
        nodes_to_quantize=list(chosen),
        per_channel=True,
        activation_type=quantization.QuantType[form.activation_type],
        weight_type=quantization.QuantType.QInt8,
        extra_options=dict(form.options),
    )
    result = onnx.load(folder / "int8.onnx")
    _replace(result.graph.output, proto.graph.output)
    del result.graph.value_info[:]
    return result


def _drop_needless_rounding(graph: Any, chosen: Mapping[str, str]) -> None:
    """Remove each QuantizeLinear and DequantizeLinear pair that no quantized node reads: the pair only adds error."""
    needed = {name for node in graph.node if node.name in chosen for name in node.input}
    sources = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    outputs = {port.name for port in graph.output}
    dropped: set[str] = set()
    names: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in sources and node.output[0] not in needed:
            source, result = sources[node.input[0]], node.output[0]
            dropped |= {node.input[0], result}
            names |= {source: result} if result in outputs else {result: source}
    _replace(graph.node, [node for node in graph.node if not dropped.intersection(node.output)])
    _rename(graph, names)
    read = outputs | {name for node in graph.node for name in (*node.input, *_inner_reads(node))}
    for number in reversed(range(len(graph.initializer))):
        if graph.initializer[number].name not in read:
            del graph.initializer[number]


def _sort_nodes(graph: Any) -> None:
    """Move each node after those that its subgraphs read. The quantizer's own sort sees only a node's inputs."""
    unwritten = {name for node in graph.node for name in node.output if name}
    ordered, waiting = [], list(graph.node)
    while waiting:
        ready = (n for n, node in enumerate(waiting) if unwritten.isdisjoint((*node.input, *_inner_reads(node))))
        ordered.append(waiting.pop(next(ready)))
        unwritten.difference_update(ordered[-1].output)
    _replace(graph.node, ordered)


def _check_scales(graph: Any) -> None:
    from onnx.numpy_helper import to_array

    scales = {node.input[1] for node in graph.node if node.op_type == "DequantizeLinear"}
    if not scales:
        raise KilnError("nothing was quantized, as onnx cannot infer the types of the model's tensors", _ADVICE)
    for tensor in graph.initializer:
        if tensor.name in scales and not np.isfinite(to_array(tensor)).all():
            name = tensor.name.removesuffix("_scale")
            raise KilnError(f'"{name}" is not finite on the samples, so it has no int8 range', "Give finite samples")


def _subgraphs(nodes: Sequence[Any]) -> Iterator[Any]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
                yield from _subgraphs(attribute.g.node)


def _inner_reads(node: Any) -> set[str]:
    """The names that a node's subgraphs take from outside."""
    read, own = set[str](), set[str]()
    for body in _subgraphs([node]):
        read.update((port.name for port in body.output), *(inner.input for inner in body.node))
        own.update((each.name for each in (*body.input, *body.initializer)), *(inner.output for inner in body.node))
    return read - own


def _rename(graph: Any, names: Mapping[str, str]) -> None:
    for body in (graph, *_subgraphs(graph.node)):
        for node in body.node:
            for listed in (node.input, node.output):
                _replace(listed, [names.get(name, name) for name in listed])


def _replace(field: Any, items: Any) -> None:
    """Set a repeated protobuf field."""
    items = list(items)
    del field[:]
    field.extend(items)
