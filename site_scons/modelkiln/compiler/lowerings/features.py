"""The operators with which scikit-learn's pipelines prepare their features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import own_kernels
from modelkiln.compiler.lowerings.floats import clip
from modelkiln.compiler.lowerings.indexing import gather, take
from modelkiln.compiler.lowerings.movement import concat
from modelkiln.compiler.lowerings.registry import Ints, lowers
from modelkiln.onnx.arrays import Array

Floats = Sequence[float]


def _like(numbers: Any, x: Tensor) -> Tensor:
    return tensors.buffer(np.array(numbers, tensors.dtype_of(x)))


def _is(x: Tensor, other: Tensor) -> Tensor:
    """Equality, in which NaN matches NaN."""
    return (x == other) | (x.isnan() & other.isnan()) if x.is_floating_point() else x == other


@lowers("ai.onnx.ml.ArrayFeatureExtractor", peek=(1,), reduces=True)
def extract_features(x: Tensor, indices: Any) -> Tensor:
    """The indices are read as one list. A single row of features gives a result of shape (1, count)."""
    return gather(x if x.ndim > 1 else x.reshape(1, -1), indices.reshape(-1), axis=-1)


@lowers("ai.onnx.ml.Binarizer", widen=True)
def binarize(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return ((x if x.is_floating_point() else x.float()) > threshold).cast(x.dtype)


@lowers("ai.onnx.ml.Scaler")
def scaler(x: Tensor, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Tensor:
    return (x.float() - _like(offset, x.float())) * _like(scale, x.float())


@lowers("ai.onnx.ml.Normalizer", reduces=True)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.float()
    sizes = {"MAX": x.max(-1, True), "L1": x.abs().sum(-1, True), "L2": x.square().sum(-1, True).sqrt()}[norm]
    return (sizes == 0).where(x, x / sizes)


@lowers("ai.onnx.ml.Imputer")
def impute(
    x: Tensor,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    missing = _like(replaced_value_float if x.is_floating_point() else replaced_value_int64, x)
    return _is(x, missing).where(_like(imputed_value_floats or imputed_value_int64s, x), x)


@lowers("ai.onnx.ml.FeatureVectorizer")
def join_features(*xs: Tensor, inputdimensions: Ints) -> Tensor:
    """Each input's rows are cut, or padded with zeros, to the stated length."""
    rows = (x.float().reshape(x.shape[0] if x.ndim > 1 else 1, -1) for x in xs)
    return concat(*(row.pad((0, size - row.shape[1])) for row, size in zip(rows, inputdimensions, strict=True)), axis=1)


@lowers("ai.onnx.ml.OneHotEncoder")
def encode_one_hot(x: Tensor, *, cats_int64s: Ints, zeros: int = 1) -> Tensor:
    """Without `zeros`, a call with an unknown category is refused."""
    codes, low, high = x.contiguous().cast("int64"), min(cats_int64s) - 1, max(cats_int64s) + 1
    if max(-low, high) < 2**31:  # twice as many fit a vector
        codes = clip(codes, low, high).int().contiguous()
    return (codes.unsqueeze(-1) == _like(cats_int64s, codes)).float()


@lowers("ai.onnx.ml.LabelEncoder", reduces=True)
def encode_labels(
    x: Tensor,
    *,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Array | None = None,
    default_string: str = "",
) -> Tensor:
    keys = _like(keys_floats or keys_int64s if keys_tensor is None else keys_tensor, x)
    listed = np.array(values_floats, np.float32) if values_floats else np.array(values_int64s, np.int64)
    values = listed if values_tensor is None else values_tensor
    default = default_float if values.dtype.kind == "f" else default_int64
    table = np.append(np.array(default if default_tensor is None else default_tensor, values.dtype), values)
    return gather(tensors.buffer(table), _is(x.unsqueeze(-1), keys).where(Tensor.arange(1, len(table)), 0).max(-1))


def _matches(runs: Tensor, grams: Array) -> Tensor:
    if own_kernels.are_available() and runs.numel():
        return own_kernels.count_matches(runs, grams)
    return (runs[:, :, None] == _like(grams, runs)).all(-1).sum(1).int()


@lowers("TfIdfVectorizer", reduces=True)
def count_ngrams(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Tensor:
    rows, counts = x.cast("int64").reshape(-1, x.shape[-1]), []
    for length, pool in enumerate(np.split(np.array(pool_int64s), ngram_counts[1:]), 1):
        grams = pool.reshape(-1, length)
        total = tensors.filled((rows.shape[0], len(grams)), 0, "int32")
        for gap in range(1, max_skip_count + 2 if length > 1 else 2):
            starts = rows.shape[1] - (length - 1) * gap
            if min_gram_length <= length <= max_gram_length and starts > 0 and pool.size:
                runs = Tensor.stack(*(rows[:, gap * at :][:, :starts] for at in range(length)), dim=-1)
                total = total + _matches(runs, grams)
        counts.append(total)
    # An index that no n-gram has takes a column of zeros.
    origins = np.full(max(ngram_indexes) + 1, len(ngram_indexes))
    origins[list(ngram_indexes)] = np.arange(len(ngram_indexes))
    found = take(concat(*counts, axis=1).pad((0, 1)).contiguous(), origins, 1).float()
    found = found.minimum(1) if mode == "IDF" else found
    return (found * _like(weights, found) if weights and mode != "TF" else found).reshape(*x.shape[:-1], -1)
