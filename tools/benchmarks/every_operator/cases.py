"""One node for each operator. A case's name is its operator, perhaps followed by a word for its form."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

IMAGES, TOKENS, VOLUME = (1, 64, 56, 56), (1, 197, 768), (16, 8, 1024)
_DOMAINS = {"ms": "com.microsoft", "ml": "ai.onnx.ml"}
_random = np.random.default_rng(0)


@dataclass(frozen=True)
class Live:
    """An input of the model. Any other operand is stored in the file."""

    array: Any


@dataclass(frozen=True)
class Case:
    kind: str
    operands: tuple[Any, ...]
    attributes: dict[str, Any]
    outputs: int
    opset: int

    @property
    def inputs(self) -> dict[str, Any]:
        return {f"x{i}": each.array for i, each in enumerate(self.operands) if isinstance(each, Live)}

    def model(self) -> onnx.ModelProto:
        domain, _, op = self.kind.rpartition(".")
        names = ["" if each is None else f"x{i}" for i, each in enumerate(self.operands)]
        results = [f"y{i}" for i in range(self.outputs)]
        stored = [(n, each) for n, each in zip(names, self.operands, strict=True) if n and n not in self.inputs]
        graph = helper.make_graph(
            [helper.make_node(op, names, results, domain=domain, **self.attributes)],
            op,
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
                for name, array in self.inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [numpy_helper.from_array(np.asarray(each), name) for name, each in stored],
        )
        opsets = {"": self.opset} | (
            {domain: 5 if op == "TreeEnsemble" else 3 if "ml" in domain else 1} if domain else {}
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid(*o) for o in opsets.items()])


CASES: dict[str, Case] = {}
# These are resolved during the build, or only run other nodes.
UNTIMED = {
    "BlackmanWindow", "ConcatFromSequence", "ConstantOfShape", "EyeLike", "HammingWindow", "HannWindow", "If", "Loop",
    "MelWeightMatrix", "Optional", "OptionalGetElement", "OptionalHasElement", "Range", "Scan", "SequenceAt",
    "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength", "Shape", "Size",
    "SplitToSequence",
}  # fmt: skip


def case(names: str, *operands: Any, outputs: int = 1, opset: int = 22, form: str = "", **attributes: Any) -> None:
    for name in names.split():
        prefix, _, op = name.rpartition(".")
        kind = ".".join(filter(None, (_DOMAINS.get(prefix), op)))
        CASES[f"{name} {form}".strip()] = Case(kind, operands, attributes, outputs, opset)


def weights(*shape: int, gain: float = 0.05) -> Any:
    return _random.standard_normal(shape, np.float32) * np.float32(gain)


def floats(*shape: int, dtype: str = "float32") -> Live:
    return Live(weights(*shape, gain=1).astype(dtype))


def between(low: float, high: float, *shape: int, dtype: str = "float32") -> Any:
    return _random.uniform(low, high, shape).astype(dtype)


def integers(end: int, *shape: int, dtype: str = "int64") -> Live:
    return Live(between(0, end, *shape, dtype=dtype))


def flags(*shape: int) -> Live:
    return Live(between(0, 1, *shape) < 0.5)


def _elementwise() -> None:
    x, unit, above_one = floats(*IMAGES), Live(between(-0.9, 0.9, *IMAGES)), Live(between(1.1, 9, *IMAGES))
    case("Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf", x)
    case("IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh", x)
    case("ThresholdedRelu ms.FastGelu ms.Gelu ms.QuickGelu ml.Binarizer", x)
    case("Swish", x, opset=24)
    case("Acos Asin Atanh Tan", unit)
    case("Acosh Log Reciprocal Sqrt", above_one)
    case("Add Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum", x, floats(*IMAGES))
    case("Div", x, above_one)
    case("Mod", x, above_one, fmod=1)
    case("Div Mod", integers(1000, *IMAGES), Live(between(1, 9, *IMAGES, dtype="int64")), form="int64")
    case("Add Mul PRelu", x, weights(64, 1, 1), form="by channel")
    case("Add", floats(*IMAGES, dtype="float16"), floats(*IMAGES, dtype="float16"), form="float16")
    case("Sigmoid", floats(*IMAGES, dtype="float16"), form="float16")
    case("Pow", above_one, unit)
    case("Pow", x, np.float32(2), form="square")
    case("Clip", x, np.float32(0), np.float32(6))
    case("Cast", x, to=onnx.TensorProto.FLOAT16)
    case("Cast", x, to=onnx.TensorProto.INT32, form="int32")
    case("BitCast", x, to=onnx.TensorProto.INT32, opset=26)
    case("CastLike", integers(256, *IMAGES, dtype="uint8"), np.float32(0))
    case("Where", flags(*IMAGES), x, floats(*IMAGES))
    case("And Or Xor", flags(*IMAGES), flags(*IMAGES))
    case("Not", flags(*IMAGES))
    case("BitwiseAnd BitwiseOr BitwiseXor", *(integers(1 << 20, *IMAGES, dtype="int32") for _ in range(2)))
    case("BitwiseNot", integers(1 << 20, *IMAGES, dtype="int32"))
    case("BitShift", *(integers(16, *IMAGES, dtype="uint32") for _ in range(2)), direction="LEFT")
    case("ms.BiasGelu", floats(*TOKENS), weights(768))


def _reductions() -> None:
    x, rows, positive = floats(*IMAGES), floats(*TOKENS), Live(between(0.99, 1.01, *TOKENS))
    kinds = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare"
    case(kinds, rows, [-1])
    case("ReduceLogSum ReduceProd", positive, [-1])
    case("ReduceMax ReduceMean ReduceSum", x, [1], form="channels")
    case("ReduceMax ReduceSum", x, form="all")
    case("ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax", rows, axis=-1)
    case("ArgMax LogSoftmax LpNormalization Softmax", x, axis=1, form="channels")
    case("Softmax", floats(4, 50257), form="vocabulary")
    case("CumSum", floats(4, 32000), 1)
    case("CumSum", x, 2, form="columns")
    case("CumSum", integers(2, 8, 4096), 1, form="int64")
    case("CumProd", positive, 2, opset=26)
    case("TopK", floats(1, 24000), [300], outputs=2)
    case("GlobalAveragePool GlobalLpPool GlobalMaxPool MeanVarianceNormalization", x, opset=21)
    case("LayerNormalization", rows, weights(768), weights(768))
    case("LayerNormalization", rows, weights(768), form="no bias")
    case("RMSNormalization", rows, weights(768), opset=23)
    case("SimplifiedLayerNormalization", rows, weights(768))
    case("ms.SkipLayerNormalization", rows, floats(*TOKENS), weights(768), weights(768))
    case("ms.SkipSimplifiedLayerNormalization", rows, floats(*TOKENS), weights(768))
    case("BatchNormalization", x, *(between(0.5, 2, 64) for _ in range(4)))
    case("InstanceNormalization", x, weights(64), weights(64))
    case("InstanceNormalization", floats(1, 4, 131072, dtype="float16"), *[np.ones(4, "float16")] * 2, form="float16")
    case("GroupNormalization", x, weights(64), weights(64), num_groups=8)
    case("LRN", x, size=5)
    case("AveragePool LpPool MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    case("AveragePool MaxPool", floats(1, 64, 4000), kernel_shape=[4], strides=[4], form="signal")
    case("Det", floats(4096, 3, 3))
    case("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", floats(256, 1000), integers(1000, 256))


def _movement() -> None:
    x, rows = floats(*IMAGES), floats(*TOKENS)
    case("Flatten", x)
    case("Reshape", x, [64, -1])
    case("Squeeze Unsqueeze", x, [0])
    case("Transpose", x, perm=[0, 2, 3, 1])
    case("Transpose", floats(1, 197, 12, 64), perm=[0, 2, 1, 3], form="heads")
    case("Concat", x, floats(*IMAGES), axis=1)
    case("Concat", rows, floats(*TOKENS), axis=2, form="last")
    case("Split", rows, axis=2, num_outputs=3, outputs=3)
    case("Slice", x, [4, 4], [52, 52], [2, 3])
    case("Slice", x, [0, 0], [56, 56], [2, 3], [2, 2], form="strided")
    case("Expand", floats(1, 64, 1, 56), list(IMAGES))
    case("Tile", x, [1, 1, 2, 2])
    case("Pad", x, [0, 0, 1, 1] * 2)
    case("Pad", x, [0, 0, 3, 3] * 2, mode="reflect", form="reflect")
    case("CenterCropPad", x, [48, 64], axes=[2, 3])
    case("DepthToSpace SpaceToDepth", x, blocksize=2)
    case("Trilu", floats(512, 512))
    case("OneHot", integers(1000, 256), 1000, np.array([0, 1], "float32"))
    case("ReverseSequence", floats(200, 4, 256), integers(200, 4))
    case("Gather", weights(30000, 384), integers(30000, 1, 128))
    case("Gather", floats(64, 8400), integers(8400, 300), axis=1, form="columns")
    case("GatherElements", rows, integers(768, *TOKENS), axis=2)
    case("GatherND", floats(128, 128, 64), integers(128, 2048, 2))
    order = Live(np.argsort(weights(*TOKENS))[..., :64])
    case("ScatterElements", rows, order, floats(1, 197, 64), axis=2)
    case("Scatter", rows, order, floats(1, 197, 64), axis=2, opset=10)
    case("ScatterND", floats(8192, 64), Live(_random.permutation(8192)[:2048, None]), floats(2048, 64))
    case("TensorScatter", floats(1, 8, 512, 64), floats(1, 8, 1, 64), integers(512, 1), opset=24)
    case("Compress", floats(8400, 6), flags(8400), axis=0)
    case("NonZero", Live(between(0, 1, 480, 640) < 0.01))
    case("Unique", integers(1000, 20000), outputs=4)
    corners = between(0, 600, 1, 8400, 2)
    boxes, scores = Live(np.concatenate([corners, corners + 40], -1)), Live(between(0, 1, 1, 8, 8400) ** 8)
    case("NonMaxSuppression", boxes, scores, [100], np.array([0.5], "float32"), np.array([0.25], "float32"))


def _sampling() -> None:
    x, doubling = floats(*IMAGES), np.array([1, 1, 2, 2], "float32")
    case("Resize", x, None, doubling)
    case("Resize", x, None, doubling, mode="linear", form="linear")
    case("Resize", floats(1, 3, 480, 640), None, None, [1, 3, 224, 224], mode="cubic", form="cubic")
    case("Upsample", x, doubling, opset=9)
    case("GridSample", x, Live(between(-1, 1, 1, 56, 56, 2)))
    case("GridSample", floats(1, 3, 240, 320), Live(between(-1, 1, 1, 240, 320, 2)), form="picture")
    case("AffineGrid", floats(1, 2, 3), [1, 3, 240, 320])
    corners = between(0, 30, 100, 2)
    boxes = Live(np.concatenate([corners, corners + between(4, 24, 100, 2)], -1))
    case("RoiAlign", x, boxes, integers(1, 100), output_height=7, output_width=7, sampling_ratio=2, opset=16)
    case("RoiAlign", x, boxes, integers(1, 100), output_height=7, output_width=7, opset=16, form="adaptive")
    offsets, mask = floats(1, 18, 56, 56), Live(between(0, 1, 1, 9, 56, 56))
    case("DeformConv", x, weights(64, 64, 3, 3), offsets, weights(64), mask, pads=[1] * 4)
    places = Live(np.arange(64 * 112 * 112).reshape(1, 64, 112, 112)[..., ::2, ::2].copy())
    case("MaxUnpool", x, places, kernel_shape=[2, 2], strides=[2, 2], opset=21)
    case("Col2Im", floats(1, 16 * 9, 56 * 56), [56, 56], [3, 3], pads=[1] * 4)
    case("DFT", floats(100, 512, 1), onesided=1)
    case("STFT", floats(1, 48000, 1), 160, np.hanning(400).astype("float32"))


def _layers() -> None:
    x, rows, heads = floats(*IMAGES), floats(*TOKENS), [floats(1, 12, 197, 64) for _ in range(3)]
    case("Conv", x, weights(64, 64, 3, 3), pads=[1] * 4)
    case("Conv", x, weights(64, 1, 3, 3), pads=[1] * 4, group=64, form="depthwise")
    case("Conv", floats(1, 64, 4000), weights(64, 64, 7), form="signal")
    case("ms.FusedConv", x, weights(64, 64, 3, 3), pads=[1] * 4, activation="Relu")
    case("ConvTranspose", x, weights(64, 32, 4, 4), strides=[2, 2], pads=[1] * 4)
    case("MatMul ms.FusedMatMul", rows, weights(768, 768))
    case("MatMul", heads[0], floats(1, 12, 64, 197), form="heads")
    case("MatMul", floats(1, 768), weights(768, 768), form="one row")
    case("MatMul", weights(128, 64), floats(1, 64, 3136), form="weights first")
    case("Gemm", floats(197, 768), weights(768, 768), weights(768), transB=1)
    case("ms.FusedGemm", floats(197, 768), weights(768, 768), weights(768), activation="Relu")
    case("Einsum", *heads[:2], equation="bhqd,bhkd->bhqk")
    case("Attention", *heads, opset=23)
    case("ms.Attention", rows, weights(768, 2304), weights(2304), num_heads=12)
    case("ms.MultiHeadAttention", rows, floats(*TOKENS), floats(*TOKENS), num_heads=12)
    token, cache = [floats(1, 1, size) for size in (1024, 256, 256)], [floats(1, 4, 512, 64) for _ in range(2)]
    lengths = Live(np.array([511], "int32")), np.int32(512)
    case("ms.GroupQueryAttention", *token, *cache, *lengths, num_heads=16, kv_num_heads=4, outputs=3)
    tables, positions = [between(-1, 1, 512, 32) for _ in range(2)], integers(512, 1, 197)
    case("RotaryEmbedding", heads[0], *tables, positions, opset=23)
    case("ms.RotaryEmbedding", heads[0], positions, *tables)
    words = integers(30000, 1, 128, dtype="int32"), None, weights(30000, 384), weights(512, 384), None
    case("ms.EmbedLayerNormalization", *words, weights(384), weights(384), outputs=2)
    for kind, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        stored = weights(1, gates * 256, 128), weights(1, gates * 256, 256), weights(1, gates * 512)
        case(kind, floats(50, 1, 128), *stored, hidden_size=256)
    case(
        "LSTM", floats(50, 4, 128), *stored, Live(np.array([50, 40, 30, 20], "int32")), hidden_size=256, form="lengths"
    )
    case("LSTM", floats(50, 1, 128), *stored, None, None, None, weights(1, 768), hidden_size=256, form="peepholes")


def _quantized() -> None:
    def signed(*shape: int) -> Any:
        return between(-60, 60, *shape, dtype="int8")

    x, rows = integers(256, *IMAGES, dtype="uint8"), integers(256, 197, 768, dtype="uint8")
    coding, of_weights, wide = (np.float32(0.02), np.uint8(128)), (np.float32(0.01), np.int8(0)), np.float32(4)
    matrix, filters = signed(768, 768), signed(64, 64, 3, 3)
    case("QuantizeLinear ms.QuantizeLinear", floats(*IMAGES), *coding)
    case("DequantizeLinear ms.DequantizeLinear", x, *coding)
    case("DynamicQuantizeLinear", floats(*IMAGES), outputs=3)
    case("MatMulInteger", rows, matrix, coding[1])
    case("ConvInteger", x, filters, coding[1], pads=[1] * 4)
    case("QLinearMatMul", rows, *coding, matrix, *of_weights, wide, coding[1])
    case("QLinearConv", x, *coding, filters, *of_weights, wide, coding[1], pads=[1] * 4)
    case("ms.QGemm", rows, *coding, matrix, *of_weights, None, wide, coding[1])
    case("ms.MatMulIntegerToFloat", rows, matrix, coding[0], of_weights[0], coding[1])
    case("ms.DynamicQuantizeMatMul", floats(197, 768), matrix, of_weights[0])
    case("ms.QLinearAdd ms.QLinearMul", x, *coding, integers(256, *IMAGES, dtype="uint8"), *coding, *coding)
    case("ms.QLinearGlobalAveragePool ms.QLinearLeakyRelu ms.QLinearSigmoid", x, *coding, *coding)
    case("ms.QLinearAveragePool", x, *coding, *coding, kernel_shape=[2, 2], strides=[2, 2])
    case("ms.QLinearSoftmax", rows, *coding, np.float32(1 / 256), np.uint8(0))
    CASES["ms.QLinearSoftmax"].attributes["opset"] = 13
    case("ms.QLinearConcat", *coding, x, *coding, x, np.float32(0.03), coding[1], axis=1)
    blocks = between(0, 256, 2048, 32, 16, dtype="uint8"), between(0.01, 0.02, 2048, 32)
    case("ms.MatMulNBits", floats(1, 1024), *blocks, K=1024, N=2048, block_size=32)
    table = between(0, 256, 30000, 192, dtype="uint8"), integers(30000, 1, 128), between(0.01, 0.02, 30000, 12)
    case("ms.GatherBlockQuantized", *table, bits=4, block_size=32)
    codings = [np.array([0.002], "float32"), np.zeros(1, "int8")] * 2
    stored = signed(1, 128, 1024), signed(1, 256, 1024), weights(1, 2048), None, None, None, None
    case("ms.DynamicQuantizeLSTM", floats(50, 1, 128), *stored, *codings, hidden_size=256)


def _forest(trees: int, depth: int, features: int) -> tuple[dict[str, Any], Any, Any]:
    """The node attributes of whole binary trees, and the tree and the node of each leaf."""
    tree, node = np.divmod(np.arange(trees * (size := 2 ** (depth + 1) - 1)), size)
    is_leaf = node >= size // 2
    arrays = {
        "treeids": tree,
        "nodeids": node,
        "featureids": between(0, features, len(node), dtype="int64"),
        "values": weights(len(node), gain=1),
        "modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "truenodeids": np.where(is_leaf, 0, 2 * node + 1),
        "falsenodeids": np.where(is_leaf, 0, 2 * node + 2),
    }
    return {f"nodes_{name}": array.tolist() for name, array in arrays.items()}, tree[is_leaf], node[is_leaf]


def _classical() -> None:
    x, codes = floats(256, 64), integers(20, 256, 8)

    def listed(count: int) -> list[float]:
        return list(weights(count).tolist())

    case("ml.Normalizer", x, norm="L2")
    case("ml.Scaler", x, offset=listed(64), scale=listed(64))
    case("ml.Imputer", x, imputed_value_floats=listed(64), replaced_value_float=float("nan"))
    case("ml.ArrayFeatureExtractor", x, list(range(0, 64, 3)))
    case("ml.FeatureVectorizer", x, floats(256, 8), inputdimensions=[64, 8])
    case("ml.OneHotEncoder", codes, cats_int64s=list(range(20)))
    case("ml.LabelEncoder", codes, keys_int64s=list(range(20)), values_floats=listed(20))
    case("ml.LinearRegressor", x, coefficients=listed(64), intercepts=listed(1))
    labels: dict[str, Any] = {"classlabels_ints": list(range(10)), "post_transform": "SOFTMAX"}
    case("ml.LinearClassifier", x, coefficients=listed(640), intercepts=listed(10), outputs=2, **labels)
    machine: dict[str, Any] = {
        "kernel_type": "RBF",
        "kernel_params": [0.01, 0.0, 3.0],
        "support_vectors": listed(200 * 64),
    }
    case("ml.SVMRegressor", x, coefficients=listed(200), n_supports=200, rho=[0.1], **machine)
    classes: dict[str, Any] = {"classlabels_ints": [0, 1, 2], "vectors_per_class": [60, 70, 70]}
    case("ml.SVMClassifier", x, coefficients=listed(400), rho=listed(3), outputs=2, **classes, **machine)
    nodes, tree, node = _forest(100, 8, 64)
    leaves = {"treeids": tree.tolist(), "nodeids": node.tolist(), "weights": listed(len(tree))}
    targets: dict[str, Any] = {f"target_{name}": each for name, each in (leaves | {"ids": [0] * len(tree)}).items()}
    case("ml.TreeEnsembleRegressor", x, n_targets=1, **nodes, **targets)
    votes = {f"class_{name}": each for name, each in (leaves | {"ids": (tree % 3).tolist()}).items()}
    case("ml.TreeEnsembleClassifier", x, classlabels_int64s=[0, 1, 2], outputs=2, **nodes, **votes)
    case("ml.TreeEnsemble", x, n_targets=1, **_in_tensors(100, 8, 64))
    grams: dict[str, Any] = {"ngram_counts": [0, 100], "ngram_indexes": list(range(500))}
    grams["pool_int64s"] = [*range(100), *(word for pair in range(400) for word in divmod(pair, 20))]
    lengths: dict[str, Any] = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
    case("TfIdfVectorizer", integers(100, 16, 128), mode="TF", **grams, **lengths)


def _in_tensors(trees: int, depth: int, features: int) -> dict[str, Any]:
    """Full trees as `TreeEnsemble` lists them, with the leaves apart from the branches."""
    branches = 2**depth - 1
    tree, node = np.divmod(np.arange(trees * branches), branches)
    attributes = {
        "tree_roots": list(range(0, len(node), branches)),
        "nodes_featureids": between(0, features, len(node), dtype="int64").tolist(),
        "nodes_modes": numpy_helper.from_array(np.zeros(len(node), np.uint8)),
        "nodes_splits": numpy_helper.from_array(weights(len(node), gain=1)),
        "leaf_targetids": [0] * (trees << depth),
        "leaf_weights": numpy_helper.from_array(weights(trees << depth)),
    }
    for side, child in (("true", 2 * node + 1), ("false", 2 * node + 2)):
        is_leaf = child >= branches
        attributes[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
        places = np.where(is_leaf, (tree << depth) + child - branches, tree * branches + child)
        attributes[f"nodes_{side}nodeids"] = places.tolist()
    return attributes


for _add_cases in (_elementwise, _reductions, _movement, _sampling, _layers, _quantized, _classical):
    _add_cases()
