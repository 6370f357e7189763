"""The operators that the compiler tree's own ONNX front end gets right, used as they are."""

from modelkiln.backends.tinygrad.internals.graphs import borrowed
from modelkiln.backends.tinygrad.worker.onnx.lowerings.plain import OPERATORS
from modelkiln.backends.tinygrad.worker.onnx.lowerings.registry import lowers

_EXACT = """
    BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad DepthToSpace Equal Greater Less Not Tile Transpose Where
    Xor
"""
_WIDENED = """
    AffineGrid IsInf IsNaN ai.onnx.ml.ArrayFeatureExtractor ai.onnx.ml.Binarizer com.microsoft.SkipLayerNormalization
"""


for _kind in (_EXACT + _WIDENED).split():
    if _function := borrowed(_kind) or OPERATORS.get(_kind):
        lowers(_kind, widen=_kind not in _EXACT.split())(_function)
