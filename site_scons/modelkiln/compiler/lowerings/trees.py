"""Ensembles of decision trees, as scikit-learn, XGBoost and LightGBM export them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import own_kernels, totals
from modelkiln.compiler.lowerings.classical import labels_of, transformed
from modelkiln.compiler.lowerings.floats import quotient
from modelkiln.compiler.lowerings.indexing import gather, gather_elements
from modelkiln.compiler.lowerings.reduction import arg_max
from modelkiln.compiler.lowerings.registry import lowers
from modelkiln.onnx.arrays import Array

# When a test holds: a bit each for a feature that is less than the threshold, equal to it, greater, and NaN.
_LESS, _EQUAL, _GREATER, _NAN = 1, 2, 4, 8
_TESTS = {
    "BRANCH_LEQ": _LESS | _EQUAL,
    "BRANCH_LT": _LESS,
    "BRANCH_GTE": _GREATER | _EQUAL,
    "BRANCH_GT": _GREATER,
    "BRANCH_EQ": _EQUAL,
    "BRANCH_NEQ": _LESS | _GREATER | _NAN,
    "BRANCH_MEMBER": _EQUAL,
    "LEAF": 0,
}
_AGGREGATES, _TRANSFORMS = ("AVERAGE", "SUM", "MIN", "MAX"), ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


class Forest(NamedTuple):
    # For each node: its feature, the bits of its test, and the next node if that fails and if it holds.
    # A leaf has no bits, and leads to itself.
    nodes: Array
    thresholds: Array
    # For each node and target. NaN where a leaf has none.
    weights: Array
    roots: Array

    @property
    def depth(self) -> int:
        reached = self.roots
        for depth in range(len(self.nodes) + 1):
            if not self.nodes[reached, 1].any():
                return depth
            reached = np.unique(self.nodes[reached, 2:])
        raise ValueError("its nodes form a cycle")


def _scores(x: Tensor, forest: Forest, aggregate: str) -> Tensor:
    x, depth = x.reshape(-1, x.shape[-1]), forest.depth
    x = x if tensors.dtype_of(x) == "float64" else x.float()
    if forest.nodes[:, 0].min() < 0 or forest.nodes[:, 0].max() >= x.shape[1]:
        raise IndexError(f"it tests a feature beyond the {x.shape[1]} that it is given")
    is_sum, dtype = aggregate in ("AVERAGE", "SUM"), tensors.dtype_of(x)
    absent = 0 if is_sum else np.inf if aggregate == "MIN" else -np.inf
    nodes, roots = (tensors.buffer(each.astype(np.int32)) for each in (forest.nodes, forest.roots))
    thresholds = tensors.buffer(forest.thresholds.astype(dtype))
    weights = tensors.buffer(np.where(np.isnan(forest.weights), absent, forest.weights).astype(dtype))
    if is_sum and own_kernels.suits(x, least=1):
        total = own_kernels.sum_leaves(x, nodes, thresholds, weights, roots)
    else:
        at = roots.expand(x.shape[0], -1)
        for _ in range(depth):
            node, threshold = gather(nodes, at), gather(thresholds, at)
            value = gather_elements(x, node[..., 0], axis=1)
            outcome = (value < threshold).where(_LESS, (value > threshold).where(_GREATER, _EQUAL))
            at = ((value.isnan().where(_NAN, outcome) & node[..., 1]) != 0).where(node[..., 3], node[..., 2])
        reduce: Any = totals.total if is_sum else totals.smallest if aggregate == "MIN" else totals.largest
        total = reduce(gather(weights, at), [1]).squeeze(1)
        total = total if is_sum else (total == absent).where(0, total)
    return quotient(total, len(forest.roots)) if aggregate == "AVERAGE" else total


def _listed(given: dict[str, Any], name: str) -> Array:
    """Take a list of numbers out of the attributes. One of doubles is stored as a tensor."""
    return np.asarray(given.pop(f"{name}_as_tensor", given.pop(name, ())), np.float64)


def _forest(given: dict[str, Any], prefix: str, targets: int) -> Forest:
    """For the two older operators, which number each tree's nodes apart. `prefix` starts the leaves' attributes."""
    trees, numbers = given.pop("nodes_treeids"), given.pop("nodes_nodeids")
    places = {key: place for place, key in enumerate(zip(trees, numbers, strict=True))}
    tests = np.array([_TESTS[mode] for mode in given.pop("nodes_modes")])
    children = [
        [places[tree, child] if tests[at] else at for at, (tree, child) in enumerate(zip(trees, ids, strict=True))]
        for ids in (given.pop("nodes_falsenodeids"), given.pop("nodes_truenodeids"))
    ]
    features = np.where(tests > 0, given.pop("nodes_featureids"), 0)
    tests |= _NAN * (tests > 0) * np.array(given.pop("nodes_missing_value_tracks_true", None) or 0)
    leaves = [places[key] for key in zip(given.pop(f"{prefix}_treeids"), given.pop(f"{prefix}_nodeids"), strict=True)]
    weights, cells = np.full((len(trees), targets), np.nan), (leaves, list(given.pop(f"{prefix}_ids")))
    weights[cells] = 0
    np.add.at(weights, cells, _listed(given, f"{prefix}_weights"))
    roots = np.sort(np.unique(trees, return_index=True)[1])
    forest = Forest(np.stack([features, tests, *children], 1), _listed(given, "nodes_values"), weights, roots)
    _require_known(given)
    return forest


def _require_known(rest: Mapping[str, Any]) -> None:
    if unknown := [name for name in rest if not name.startswith("nodes_hitrates")]:  # those are only hints
        raise NotImplementedError(f"its attribute {', '.join(unknown)} is not supported")


def _with_base(scores: Tensor, base: Array) -> Tensor:
    return scores + tensors.buffer(base.astype(tensors.dtype_of(scores))) if base.size else scores


@lowers("ai.onnx.ml.TreeEnsembleRegressor", reduces=True)
def regressor(
    x: Tensor, *, n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", **given: Any
) -> Tensor:
    base = _listed(given, "base_values")
    scores = _with_base(_scores(x, _forest(given, "target", n_targets), aggregate_function), base)
    return transformed(scores.float(), post_transform)


@lowers("ai.onnx.ml.TreeEnsembleClassifier", reduces=True)
def classifier(
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **given: Any,
) -> list[Tensor | None]:
    classes, base = len(classlabels_int64s or classlabels_strings), _listed(given, "base_values")
    if classes != 2:
        scores = _with_base(_scores(x, _forest(given, "class", classes), "SUM"), base).float().contiguous()
        return [labels_of(classlabels_int64s, arg_max(scores, axis=1, keepdims=0)), transformed(scores, post_transform)]
    if any(given["class_ids"]) or base.size > 1:
        raise NotImplementedError("with two classes, it needs one score for each leaf, as skl2onnx writes")
    forest = _forest(given, "class", 1)
    score = _with_base(_scores(x, forest, "SUM"), base).float().contiguous()
    # As in onnxruntime, a score is a probability if no weight is negative, and otherwise a margin.
    is_share = not (forest.weights < 0).any()
    if post_transform not in ("NONE", *["LOGISTIC"] * (not is_share)):
        raise NotImplementedError(f"post_transform {post_transform} is not supported for these two classes")
    label = labels_of(classlabels_int64s, (score[:, 0] > 0.5 * is_share).int())
    return [label, transformed((1 - score if is_share else -score).cat(score, dim=1), post_transform)]


@lowers("ai.onnx.ml.TreeEnsemble", reduces=True)
def ensemble(
    x: Tensor, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **given: Any
) -> Tensor:
    """The newer operator, which lists the leaves apart from the other nodes."""
    modes, targets = given.pop("nodes_modes"), given.pop("leaf_targetids")
    count, tests = len(modes), np.array(list(_TESTS.values()))[modes]
    tests |= _NAN * np.array(given.pop("nodes_missing_value_tracks_true", None) or 0)
    children = [
        np.array(given.pop(f"nodes_{side}nodeids")) + count * np.array(given.pop(f"nodes_{side}leafs"))
        for side in ("false", "true")
    ]
    nodes = np.stack([given.pop("nodes_featureids"), tests, *children], 1).tolist()
    nodes += [[0, 0, leaf, leaf] for leaf in range(count, count + len(targets))]
    thresholds = [*given.pop("nodes_splits").tolist(), *[0] * len(targets)]
    # A test for membership becomes a chain of tests for equality. NaN ends each list of members.
    members = iter(np.asarray(given.pop("membership_values", ())).tolist())
    for at in np.flatnonzero(modes == list(_TESTS).index("BRANCH_MEMBER")):
        thresholds[at] = next(members)
        while not np.isnan(member := next(members)):
            nodes.append(list(nodes[at]))
            thresholds.append(member)
            nodes[at][2] = len(nodes) - 1
    weights = np.full((len(nodes), n_targets), np.nan)
    weights[count + np.arange(len(targets)), list(targets)] = given.pop("leaf_weights")
    forest = Forest(np.array(nodes), np.array(thresholds), weights, np.array(given.pop("tree_roots")))
    _require_known(given)
    return transformed(_scores(x, forest, _AGGREGATES[aggregate_function]), _TRANSFORMS[post_transform]).cast(x.dtype)
