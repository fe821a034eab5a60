"""The tree ensembles of `ai.onnx.ml`, as scikit-learn, XGBoost and LightGBM export them."""

import graphlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from doccc.errors import InputError
from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.onnx.operators.ml import (
    DOMAIN,
    TRANSFORMS,
    as_rows,
    best_labels,
    for_two_classes,
    labels_of,
    post_transform,
    post_transformed,
)
from doccc.frontend.ops import indexing, scalar, trees, views
from doccc.frontend.ops.trees import Comparison, Tree
from doccc.frontend.sizes import require
from doccc.ir.expr import where
from doccc.ir.operations import Op, identity
from doccc.ir.types import Array, DType

_COMPARISONS: dict[str, Comparison] = {
    "LEQ": "<=",
    "LT": "<",
    "GTE": ">=",
    "GT": ">",
    "EQ": "==",
    "NEQ": "!=",
}
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MEMBERSHIP = 6  # the mode that follows the comparisons

_Key = TypeVar("_Key", bound=Hashable)


def _numbers(node: Node, name: str) -> Array:
    """An attribute that may also be given as a tensor, to hold doubles."""
    return np.array(node.get(f"{name}_as_tensor", node.get(name, ())), np.float64)


def _lists(node: Node, subject: str, fields: str) -> list[Any]:
    """The attributes `SUBJECT_FIELD`, which have an entry for each node or leaf."""
    names = [f"{subject}_{field}" for field in fields.split()]
    lists = [_numbers(node, n) if n.endswith(("values", "weights")) else node.get(n, ()) for n in names]
    require(len(set(map(len, lists))) == 1, f"its attributes {', '.join(names)} differ in length")
    return lists


def _built(children: Mapping[_Key, Sequence[_Key]], build: Callable[..., Tree]) -> dict[_Key, Tree]:
    """Each node's tree, from its key and the trees of its children."""
    built: dict[_Key, Tree] = {}
    try:
        for key in graphlib.TopologicalSorter(children).static_order():
            require(key in children, f"a tree leads to the node {key}, which it lacks")
            built[key] = build(key, *(built[child] for child in children[key]))
    except graphlib.CycleError as error:
        raise InputError("a tree has a cycle") from error
    return built


def _test(
    feature: int, comparison: Comparison, threshold: float, arms: Sequence[Tree], tracks_true: int
) -> Tree:
    yes, no = arms
    return trees.split(feature, comparison, threshold, yes, no, bool(tracks_true) or comparison == "!=")


def _aggregated(x: Tensor, roots: Sequence[Tree], values: Array, function: str, dtype: DType) -> Tensor:
    """`values` has a NaN wherever a leaf gives a target nothing."""
    combiner = {"MIN": Op.MIN, "MAX": Op.MAX}.get(function, Op.ADD)
    neutral = identity(combiner, dtype)
    totals = trees.ensemble(as_rows(x), roots, np.where(np.isnan(values), neutral, values), combiner, dtype)
    if combiner is not Op.ADD:
        return pointwise(lambda total: where(scalar.equal(total, neutral), 0, total), totals)
    return totals / len(roots) if function == "AVERAGE" else totals


def _scores(node: Node, x: Tensor, role: str, targets: Sequence[int], count: int) -> Tensor:
    """For the two older operators, which name a node by its tree and its number there."""
    fields = "treeids nodeids modes featureids values truenodeids falsenodeids"
    tree_ids, node_ids, modes, features, thresholds, yes, no = _lists(node, "nodes", fields)
    tracks_true = node.get("nodes_missing_value_tracks_true") or [0] * len(modes)
    positions = {key: n for n, key in enumerate(zip(tree_ids, node_ids, strict=True))}
    tests = [mode.decode().removeprefix("BRANCH_") for mode in modes]
    require(set(tests) <= {*_COMPARISONS, "LEAF"}, f"its nodes have the modes {sorted(set(tests))}")

    def build(key: tuple[int, int], *arms: Tree) -> Tree:
        n = positions[key]
        return _test(features[n], _COMPARISONS[tests[n]], thresholds[n], arms, tracks_true[n]) if arms else n

    children = {
        key: [] if tests[n] == "LEAF" else [(key[0], yes[n]), (key[0], no[n])] for key, n in positions.items()
    }
    built = _built(children, build)
    roots = {tree: built[tree, number] for tree, number in reversed(positions)}  # Each tree's first node.

    values = np.full((len(modes), count), np.nan)
    *keys, weights = _lists(node, role, "treeids nodeids weights")
    for *key, target, weight in zip(*keys, targets, weights, strict=True):
        require(
            tuple(key) in positions and 0 <= target < count, "a weight names a leaf or a target that it lacks"
        )
        place = positions[tuple(key)], target
        values[place] = weight if np.isnan(values[place]) else values[place] + weight
    function = node.choice("aggregate_function", "SUM", *_AGGREGATES)
    return _aggregated(
        x, list(roots.values()), values, function, DType.F64 if x.dtype is DType.F64 else DType.F32
    )


def _with_base(scores: Tensor, base: Array) -> Tensor:
    return (scores + scores.graph.constant(base, scores.dtype) if len(base) else scores).to(DType.F32)


@translates(f"{DOMAIN}.TreeEnsembleRegressor")
def _regressor(node: Node, x: Tensor) -> Tensor:
    scores = _scores(node, x, "target", node.get("target_ids", ()), node.get("n_targets", 1))
    return post_transformed(post_transform(node), _with_base(scores, _numbers(node, "base_values")))


@translates(f"{DOMAIN}.TreeEnsembleClassifier")
def _classifier(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    labels, kind = labels_of(node, "classlabels_int64s"), post_transform(node)
    classes, base = node.get("class_ids", ()), _numbers(node, "base_values")
    count = len(node.get("classlabels_int64s", ()))
    if count != 2 or len(set(classes)) > 1:
        scores = _with_base(_scores(node, x, "class", classes, count), base)
        return best_labels(labels, scores), post_transformed(kind, scores)

    # The leaves score only the second class: by its probability, or else by a margin.
    second = _with_base(_scores(node, x, "class", [0] * len(classes), 1), base[-1:])
    is_probability = (_numbers(node, "class_weights") >= 0).all() and kind == "NONE"
    is_second = pointwise(scalar.less, 0.5 if is_probability else 0.0, views.select(second, 1, 0))
    scores = for_two_classes(second, bool(is_probability))
    return indexing.take(labels, is_second.to(DType.I64), 0), post_transformed(kind, scores)


@translates(f"{DOMAIN}.TreeEnsemble")
def _tree_ensemble(node: Node, x: Tensor) -> Tensor:
    """Its leaves are numbered apart from its splits."""
    fields = "modes featureids splits trueleafs truenodeids falseleafs falsenodeids"
    modes, features, thresholds, *arms = _lists(node, "nodes", fields)
    tracks_true = node.get("nodes_missing_value_tracks_true") or [0] * len(modes)
    listed = np.array(node.get("membership_values", ()), np.float64)
    sets = iter(np.split(listed, np.flatnonzero(np.isnan(listed)) + 1))  # A NaN ends each.
    members = {n: next(sets, listed[:0]) for n, mode in enumerate(modes) if mode == _MEMBERSHIP}
    require(all(0 <= mode <= _MEMBERSHIP for mode in modes), "a node has a mode that does not exist")

    def build(key: tuple[int, int], *own: Tree) -> Tree:
        is_leaf, n = key
        if is_leaf:
            return n
        if n not in members:
            return _test(
                features[n], list(_COMPARISONS.values())[modes[n]], float(thresholds[n]), own, tracks_true[n]
            )
        yes, no = own
        return trees.membership(features[n], members[n][~np.isnan(members[n])], yes, no, bool(tracks_true[n]))

    targets, weights = _lists(node, "leaf", "targetids weights")
    children: dict[tuple[int, int], list[tuple[int, int]]] = {(1, n): [] for n in range(len(targets))}
    children |= {(0, n): [(a, b), (c, d)] for n, (a, b, c, d) in enumerate(zip(*arms, strict=True))}
    built, values = _built(children, build), np.full((len(targets), node.get("n_targets", 1)), np.nan)
    values[np.arange(len(targets)), targets] = weights
    roots = [built[0, n] for n in node.get("tree_roots")]
    scores = _aggregated(x, roots, values, _AGGREGATES[node.get("aggregate_function")], x.dtype.value_type)
    return post_transformed(TRANSFORMS[node.get("post_transform")], scores).to(x.dtype)
