"""Which operators compile, and what to say about those that do not. Light enough for the preflight."""

from collections.abc import Collection

from modelkiln.onnx.graph import Node
from modelkiln.onnx.noise import RANDOM
from modelkiln.onnx.shapes import quoted

# Loops and recurrent layers are unrolled.
MAX_STEPS = 2048


def _names(text: str, domain: str = "") -> frozenset[str]:
    return frozenset(domain + name for name in text.split())


_REDUCTIONS = _names("L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare", "Reduce")

# Traced by `structure`, `control` or a lowering. A test keeps this list equal to theirs.
LOWERED = (
    _REDUCTIONS
    | _names("""
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization BitCast
    BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu CenterCropPad Clip Col2Im Compress
    Concat ConcatFromSequence Constant ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumProd CumSum DFT
    DeformConv DepthToSpace DequantizeLinear Det Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand Expm1
    EyeLike Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool
    Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Hardmax Identity If
    InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log Log1p LogSoftmax Loop
    LpNormalization LpPool MatMul MatMulInteger Max MaxPool MaxUnpool Mean MeanVarianceNormalization Min Mish Mod Mul
    Neg Not OneHot Optional
    OptionalGetElement OptionalHasElement Or PRelu Pad Pow QLinearConv QLinearMatMul QuantizeLinear RMSNormalization
    RNN Range Reciprocal Relu Reshape Resize ReverseSequence RoiAlign Round STFT Scan Scatter ScatterElements ScatterND
    Selu SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Sigmoid Sign
    SimplifiedLayerNormalization Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split SplitToSequence Sqrt
    Squeeze Sub Sum Swish Tan Tanh TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
    """)
    | _names("ArrayFeatureExtractor Binarizer LinearClassifier LinearRegressor Normalizer Scaler", "ai.onnx.ml.")
    | _names("Contiguous", "org.tinygrad.")
    | _names(
        """
        Attention BiasGelu DequantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul EmbedLayerNormalization FastGelu
        FusedConv FusedGemm FusedMatMul Gelu GroupQueryAttention MatMulIntegerToFloat MatMulNBits MultiHeadAttention
        QGemm QLinearAdd
        QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid
        QLinearSoftmax QuantizeLinear QuickGelu RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization
        """,
        "com.microsoft.",
    )
)

# Traced through the function by which the standard defines them.
EXPANDED = _names("""
    Attention BlackmanWindow CausalConvWithState GeGLU GroupedMatMul HammingWindow HannWindow LinearAttention
    LogCumSumExp NegativeLogLikelihoodLoss Pack RotaryEmbedding Shrink
    SoftmaxCrossEntropyLoss SwiGLU Unpack ai.onnx.preview.FlexAttention
""")

# Their results are padded to a bound, and carry a live count.
BOUNDED = _names("Compress NonMaxSuppression NonZero Unique")
DATA_DEPENDENT = _names("ImageDecoder")
# These compile only where their inputs are constants.
FOLDED = DATA_DEPENDENT | _names("MelWeightMatrix")
# The results of these depend on their input's shape or type, not on its values.
SHAPE_ONLY = _names("EyeLike OptionalHasElement SequenceLength Shape Size")

# The inputs that decide a shape or the graph's structure, and so must be known when compiling.
STATIC_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_REDUCTIONS, (1,)),
    **dict.fromkeys(_names("BlackmanWindow ConstantOfShape HammingWindow HannWindow"), (0,)),
    **dict.fromkeys(_names("AffineGrid CenterCropPad Compress CumProd CumSum Expand OneHot Reshape Split"), (1,)),
    **dict.fromkeys(_names("Squeeze Tile TopK Unpack Unsqueeze Upsample"), (1,)),
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "Dropout": (2,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "NonMaxSuppression": (2,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "com.microsoft.GroupQueryAttention": (6,),
}


def frozen_message(node: Node, sources: Collection[str]) -> str:
    names = sorted(sources)
    subject = f"input {quoted(names)}" if len(names) == 1 else f"inputs {quoted(names)}"
    example = ", ".join(f'"{name}": ...' for name in names)
    return (
        f"{node.label} takes a shape or a setting from the values of {subject}, and shapes must be static. "
        f"Freeze what never changes, with constants={{{example}}} or --constant {names[0]}=VALUE, "
        "or cut the model in two at this node (onnx.utils.extract_model)"
    )


def predicted_message(node: Node, sources: Collection[str]) -> str:
    """The refusal of a size that the model predicts from all its inputs, so that freezing is no cure."""
    return (
        f"{node.label} takes a size that the model predicts from {quoted(sorted(sources))}, as a speech model does "
        "its length, and shapes must be static. Export it with a fixed length, or compile the parts before and after "
        "this step as two models (onnx.utils.extract_model) and pad to one length in the caller"
    )


def padded_message(node: Node, sources: Collection[str]) -> str:
    return (
        f"{node.label} reads a value whose size depends on the values of {quoted(sorted(sources))}, which this "
        "operator cannot. Leave out the outputs that need it with outputs= (--output-name), or pad the value to a "
        "fixed size before this node"
    )


def refusal(node: Node, sources: Collection[str]) -> str:
    if node.kind in DATA_DEPENDENT:
        return (
            f"{node.label} has an output whose shape depends on the values of {quoted(sorted(sources))}, "
            "and shapes must be static. Export the model without this step and do it in the caller"
        )
    return unsupported_message([node])


def unsupported_message(nodes: Collection[Node], unaffected: Collection[str] = ()) -> str:
    """`unaffected` are the outputs that need none of the nodes."""
    kinds: dict[str, list[Node]] = {}
    for node in nodes:
        kinds.setdefault(node.kind, []).append(node)
    listed = ", ".join(
        f"{kind} ({len(found)} nodes)" if found[1:] else f"{kind} ({found[0].label.rpartition(' (')[0]})"
        for kind, found in sorted(kinds.items())
    )
    fixes = []
    if unaffected:
        flags = " ".join(f"--output-name {name}" for name in unaffected)
        fixes.append(f"keep only what does not need them, with outputs=[{quoted(unaffected)}] ({flags})")
    if kinds.keys() & RANDOM:
        fixes.append("make the main graph's random numbers inputs, with random_inputs=True (--random-inputs)")
    fix = ", or ".join([*fixes, "export the model without them"])
    return f"unsupported operators: {listed}. {fix[0].upper()}{fix[1:]}"
