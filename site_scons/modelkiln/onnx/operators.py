"""The table of ONNX operators: how each one is compiled, and its properties. The preflight reads it too."""

from dataclasses import dataclass, replace
from typing import Literal

# The most steps of a loop or a recurrent layer: where it is unrolled, and where it stays a loop.
MAX_STEPS, MAX_LOOP_STEPS = 2048, 1 << 24


@dataclass(frozen=True)
class Operator:
    # "lowered": the compiler has code for it. "expanded": it is compiled from the function by which the standard
    # defines it. "folded": it compiles only when its inputs are constants. None: it is refused.
    support: Literal["lowered", "expanded", "folded"] | None = "lowered"
    # The positions of the inputs that decide a shape or the graph's structure, and so must be constants.
    static_inputs: tuple[int, ...] = ()
    # It broadcasts its inputs and computes each element separately.
    is_elementwise: bool = False
    # It computes long sums of products. These operators take most of a network's time.
    is_layer: bool = False
    # It computes such sums inside a quantized or fused form.
    contains_layer: bool = False
    # It keeps the elements in their order and changes only the shape.
    is_reshape: bool = False
    # It reads its input's shape or type, and not the values.
    reads_no_values: bool = False
    # Its output's size depends on values. The output is padded to a bound, and carries a count.
    has_padded_output: bool = False
    # Its output's size depends on values, and has no bound.
    has_unbounded_size: bool = False
    is_random: bool = False
    # It is slow enough that a constant result is stored, and not computed again in each call.
    is_costly: bool = False
    # The length of its expression in generated code, as a multiple of an addition's.
    length: int = 1


# Each operator stands in one row. "Slice:1,2" gives the positions of its static inputs.
# "ms." is com.microsoft, and "ml." ai.onnx.ml.
_TABLE = {
    Operator(is_elementwise=True): """
        Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip Cosh Div Dropout:2 Elu Equal
        Expm1 Floor Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log1p Max Mean
        Min Mul Neg Not Or PRelu Reciprocal Relu Round Selu Sign Sinh Softsign Sqrt Sub Sum Swish ThresholdedRelu Where
        Xor org.tinygrad.Contiguous""",
    Operator(is_elementwise=True, is_costly=True): "Erf Exp Gelu Log Sigmoid Tanh ms.Gelu",
    Operator(is_elementwise=True, length=3): "Acos Acosh Asin Asinh Atan Atanh Mish",
    Operator(is_elementwise=True, length=3, is_costly=True): "Pow Softplus",
    Operator(is_elementwise=True, length=12): "Mod Tan",
    Operator(is_elementwise=True, length=12, is_costly=True): "Cos Sin",
    Operator(is_layer=True): "Conv ConvTranspose Einsum GRU Gemm LSTM MatMul RNN ms.Attention",
    Operator(contains_layer=True): """
        ConvInteger DeformConv MatMulInteger QLinearConv QLinearMatMul ms.DynamicQuantizeLSTM ms.DynamicQuantizeMatMul
        ms.FusedConv ms.FusedGemm ms.FusedMatMul ms.GroupQueryAttention:6 ms.MatMulIntegerToFloat ms.MatMulNBits
        ms.MultiHeadAttention ms.QGemm""",
    Operator(is_reshape=True): "Flatten Reshape:1 Squeeze:1 Unsqueeze:1",
    Operator(reads_no_values=True): "EyeLike OptionalHasElement SequenceLength Shape Size",
    Operator(has_padded_output=True): "Compress:1 NonMaxSuppression:2 NonZero Unique",
    Operator(): """
        AffineGrid:1 ArgMax ArgMin AveragePool BatchNormalization BitCast CastLike CenterCropPad:1 Col2Im:1,2 Concat
        ConcatFromSequence Constant ConstantOfShape:0 CumProd:1 CumSum:1 DFT:1,2 DepthToSpace DequantizeLinear Det
        DynamicQuantizeLinear Expand:1 Gather GatherElements GatherND GlobalAveragePool GlobalLpPool GlobalMaxPool
        GridSample GroupNormalization Hardmax Identity If InstanceNormalization LRN LayerNormalization LogSoftmax Loop
        LpNormalization LpPool MaxPool MaxUnpool:2 MeanVarianceNormalization OneHot:1 Optional OptionalGetElement
        Pad:1,3 QuantizeLinear RMSNormalization Range:0,1,2 ReduceL1:1 ReduceL2:1 ReduceLogSum:1 ReduceLogSumExp:1
        ReduceMax:1 ReduceMean:1 ReduceMin:1 ReduceProd:1 ReduceSum:1 ReduceSumSquare:1 Resize:1,2,3 ReverseSequence
        RoiAlign STFT:1,3 Scan Scatter ScatterElements ScatterND SequenceAt SequenceConstruct SequenceEmpty
        SequenceErase SequenceInsert SimplifiedLayerNormalization Slice:1,2,3,4 Softmax SpaceToDepth Split:1
        SplitToSequence TensorScatter Tile:1 TopK:1 Transpose Trilu Upsample:1
        DequantizePacked TfIdfVectorizer
        ml.ArrayFeatureExtractor ml.Binarizer ml.FeatureVectorizer ml.Imputer ml.LabelEncoder ml.LinearClassifier
        ml.LinearRegressor ml.Normalizer ml.OneHotEncoder ml.SVMClassifier ml.SVMRegressor ml.Scaler ml.TreeEnsemble
        ml.TreeEnsembleClassifier ml.TreeEnsembleRegressor
        ms.BiasGelu ms.DequantizeLinear ms.EmbedLayerNormalization ms.FastGelu ms.GatherBlockQuantized
        ms.QLinearAdd ms.QLinearAveragePool
        ms.QLinearConcat ms.QLinearGlobalAveragePool ms.QLinearLeakyRelu ms.QLinearMul ms.QLinearSigmoid
        ms.QLinearSoftmax ms.QuantizeLinear ms.QuickGelu ms.RotaryEmbedding ms.SkipLayerNormalization
        ms.SkipSimplifiedLayerNormalization""",
    Operator("expanded", is_layer=True): "Attention",
    Operator("expanded"): """
        BlackmanWindow:0 CausalConvWithState GeGLU GroupedMatMul HammingWindow:0 HannWindow:0 LinearAttention
        LogCumSumExp NegativeLogLikelihoodLoss Pack RotaryEmbedding Shrink SoftmaxCrossEntropyLoss SwiGLU Unpack:1
        ai.onnx.preview.FlexAttention""",
    Operator("folded"): "MelWeightMatrix:0,1,2,3,4",
    Operator("folded", has_unbounded_size=True): "ImageDecoder",
    Operator(
        None, is_random=True
    ): "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
}

OPERATORS = {
    kind: replace(row, static_inputs=tuple(map(int, positions.split(","))) if positions else ())
    for row, kinds in _TABLE.items()
    for kind, _, positions in (
        entry.partition(":") for entry in kinds.replace("ms.", "com.microsoft.").replace("ml.", "ai.onnx.ml.").split()
    )
}
LAYERS = frozenset(kind for kind, operator in OPERATORS.items() if operator.is_layer)
RANDOM = frozenset(kind for kind, operator in OPERATORS.items() if operator.is_random)
_UNKNOWN = Operator(None)


def properties_of(kind: str) -> Operator:
    return OPERATORS.get(kind, _UNKNOWN)
