"""The operators that the compiler tree's own ONNX front end gets right, used as they are."""

from modelkiln.backends.tinygrad.internals.graphs import borrowed
from modelkiln.backends.tinygrad.worker.onnx.lowerings.plain import OPERATORS
from modelkiln.backends.tinygrad.worker.onnx.lowerings.registry import lowers

_EXACT = """
    BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Clip DepthToSpace Equal Greater Less Mul Neg Not Tile
    Transpose Where Xor
"""
_WIDENED = """
    Acos Acosh AffineGrid Asin Atanh Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid IsInf IsNaN LeakyRelu Log Mean
    PRelu Reciprocal Sigmoid Sin Sinh Softsign Sqrt Sum Swish Tan Tanh ThresholdedRelu
"""
_OTHER_DOMAINS = """
    ai.onnx.ml.ArrayFeatureExtractor ai.onnx.ml.Binarizer com.microsoft.BiasGelu com.microsoft.FastGelu
    com.microsoft.Gelu com.microsoft.SkipLayerNormalization
"""


for _kind in (_EXACT + _WIDENED + _OTHER_DOMAINS).split():
    if _function := borrowed(_kind) or OPERATORS.get(_kind):
        lowers(_kind, widen=_kind not in _EXACT.split())(_function)
