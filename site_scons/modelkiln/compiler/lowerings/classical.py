"""The ai.onnx.ml operators of scikit-learn's linear pipelines."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings.indexing import gather
from modelkiln.compiler.lowerings.reduction import arg_max
from modelkiln.compiler.lowerings.registry import Ints, lowers

Floats = Sequence[float]

_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": Tensor.sigmoid,
    "SOFTMAX": Tensor.softmax,
}


def _weights(numbers: Floats) -> Tensor:
    return tensors.buffer(np.array(numbers, np.float32))


def _scores(x: Tensor, coefficients: Floats, intercepts: Floats) -> Tensor:
    scores = x.float().reshape(-1, x.shape[-1]) @ _weights(coefficients).reshape(-1, x.shape[-1]).T
    return scores + _weights(intercepts) if intercepts else scores


def _transformed(scores: Tensor, name: str) -> Tensor:
    # onnxruntime and onnx's evaluator disagree about a single column.
    if name not in _TRANSFORMS or (name != "NONE" and scores.shape[1] == 1):
        raise NotImplementedError(f"post_transform {name} is not supported for {scores.shape[1]} scores")
    return _TRANSFORMS[name](scores)


@lowers("ai.onnx.ml.ArrayFeatureExtractor", peek=(1,), reduces=True)
def extract_features(x: Tensor, indices: Any) -> Tensor:
    """The indices are read as one list. A single row of features gives a result of shape (1, count)."""
    return gather(x if x.ndim > 1 else x.reshape(1, -1), indices.reshape(-1), axis=-1)


@lowers("ai.onnx.ml.Binarizer", widen=True)
def binarize(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return ((x if x.is_floating_point() else x.float()) > threshold).cast(x.dtype)


@lowers("ai.onnx.ml.Scaler")
def scaler(x: Tensor, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Tensor:
    return (x.float() - _weights(offset)) * _weights(scale)


@lowers("ai.onnx.ml.Normalizer", reduces=True)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.float()
    sizes = {"MAX": x.max(-1, True), "L1": x.abs().sum(-1, True), "L2": x.square().sum(-1, True).sqrt()}[norm]
    return (sizes == 0).where(x, x / sizes)


@lowers("ai.onnx.ml.LinearRegressor", reduces=True)
def linear_regressor(
    x: Tensor, *, coefficients: Floats, intercepts: Floats = (), post_transform: str = "NONE", targets: int = 1
) -> Tensor:
    return _transformed(_scores(x, coefficients, intercepts).reshape(-1, targets), post_transform)


@lowers("ai.onnx.ml.LinearClassifier", reduces=True)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    classlabels_ints: Ints,
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Tensor]:
    scores = _scores(x, coefficients, intercepts)
    if scores.shape[1] != len(classlabels_ints):
        raise NotImplementedError("it needs one row of coefficients for each class, as skl2onnx writes")
    labels = gather(tensors.buffer(np.array(classlabels_ints, np.int64)), arg_max(scores, axis=1, keepdims=0))
    return [labels.cast(dtypes.int64), _transformed(scores, post_transform)]
