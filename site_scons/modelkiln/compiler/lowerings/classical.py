"""scikit-learn's linear models and support vector machines."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import own_kernels
from modelkiln.compiler.lowerings.exponentials import exp, sigmoid, tanh
from modelkiln.compiler.lowerings.indexing import gather
from modelkiln.compiler.lowerings.reduction import arg_max
from modelkiln.compiler.lowerings.registry import Ints, lowers

Floats = Sequence[float]

_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": sigmoid,
    "SOFTMAX": lambda scores: own_kernels.softmax(scores, 1),
}


def _weights(numbers: Any) -> Tensor:
    return tensors.buffer(np.array(numbers, np.float32))


def _scores(x: Tensor, coefficients: Floats, intercepts: Floats) -> Tensor:
    scores = own_kernels.matmul(x.float().reshape(-1, x.shape[-1]), _weights(coefficients).reshape(-1, x.shape[-1]).T)
    return scores + _weights(intercepts) if intercepts else scores


def transformed(scores: Tensor, name: str) -> Tensor:
    # onnxruntime and onnx's evaluator disagree about a single column.
    if name not in _TRANSFORMS or (name != "NONE" and scores.shape[1] == 1):
        raise NotImplementedError(f"post_transform {name} is not supported for {scores.shape[1]} scores")
    return _TRANSFORMS[name](scores)


def labels_of(classes: Ints, chosen: Tensor) -> Tensor | None:
    """None if the classes are strings. Such a model compiles without its labels."""
    return gather(tensors.buffer(np.array(classes, np.int64)), chosen) if classes else None


@lowers("ai.onnx.ml.LinearRegressor", reduces=True)
def linear_regressor(
    x: Tensor, *, coefficients: Floats, intercepts: Floats = (), post_transform: str = "NONE", targets: int = 1
) -> Tensor:
    return transformed(_scores(x, coefficients, intercepts).reshape(-1, targets), post_transform)


@lowers("ai.onnx.ml.LinearClassifier", reduces=True)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Tensor | None]:
    scores = _scores(x, coefficients, intercepts)
    if scores.shape[1] != len(classlabels_ints or classlabels_strings):
        raise NotImplementedError("it needs one row of coefficients for each class, as skl2onnx writes")
    return [labels_of(classlabels_ints, arg_max(scores, axis=1, keepdims=0)), transformed(scores, post_transform)]


def _similarities(
    x: Tensor, *, support_vectors: Floats, kernel_type: str = "LINEAR", kernel_params: Floats = (0, 0, 0)
) -> Tensor:
    """The machine's kernel, between each row and each support vector."""
    rows, vectors = x.float().reshape(-1, x.shape[-1]), _weights(support_vectors).reshape(-1, x.shape[-1])
    gamma, constant, degree = kernel_params
    if kernel_type == "RBF":
        return exp((rows[:, None] - vectors).square().sum(-1).contiguous() * -gamma).contiguous()
    products = own_kernels.matmul(rows, vectors.T)
    inner = gamma * products + constant
    return {"LINEAR": products, "POLY": inner**degree, "SIGMOID": tanh(inner)}[kernel_type].contiguous()


@lowers("ai.onnx.ml.SVMRegressor", reduces=True)
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    **kernel: Any,
) -> Tensor:
    scores = transformed(_scores(_similarities(x, **kernel) if n_supports else x, coefficients, rho), post_transform)
    return (scores > 0).where(tensors.filled_like(scores, 1), -1) if one_class else scores


@lowers("ai.onnx.ml.SVMClassifier", reduces=True)
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    vectors_per_class: Ints,
    classlabels_ints: Ints = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    **kernel: Any,
) -> list[Tensor | None]:
    """Each pair of classes has a score, whose sign casts a vote for one of the two."""
    if prob_a or prob_b:
        raise NotImplementedError("its probabilities are not supported; fit it with probability=False")
    owners = np.repeat(np.arange(len(vectors_per_class)), vectors_per_class)
    rows, pairs = np.reshape(coefficients, (-1, len(owners))), [*itertools.combinations(range(owners.max() + 1), 2)]
    mixed = np.array([np.where(owners == i, rows[j - 1], 0) + np.where(owners == j, rows[i], 0) for i, j in pairs])
    scores = _scores(_similarities(x, **kernel), mixed.ravel().tolist(), rho).contiguous()
    first, second = (tensors.buffer(np.array(side, np.int32)) for side in zip(*pairs, strict=True))
    votes = ((scores > 0).where(first, second)[..., None] == Tensor.arange(len(vectors_per_class))).sum(1)
    scores = scores if pairs[1:] else (-scores).cat(scores, dim=1)
    return [labels_of(classlabels_ints, arg_max(votes, axis=1, keepdims=0)), transformed(scores, post_transform)]
