"""Ensembles of decision trees, in which every row takes the same steps, with no branch.

A row descends each tree through a table of nodes, for as many steps as the deepest tree has.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import scalar, views
from doccc.frontend.sizes import fixed, require
from doccc.ir.expr import Expr, cast, where
from doccc.ir.operations import Op
from doccc.ir.types import Array, DType

Comparison = Literal["<=", "<", ">=", ">", "==", "!="]

_DEEPEST = 256


@dataclass(frozen=True, eq=False)
class Split:
    """A row goes `below` if its feature is at most the threshold. A missing feature goes as it says."""

    feature: int
    threshold: float
    below: Tree
    above: Tree
    missing_goes_below: bool


Tree = Split | int
"""A leaf is its row in the table of values."""


def split(
    feature: int, comparison: Comparison, threshold: float, yes: Tree, no: Tree, if_missing: bool
) -> Split:
    """Any test of a feature, in terms of `Split`. `if_missing` is the test's result for a NaN."""
    just_under = math.nextafter(threshold, -math.inf) if threshold > -math.inf else math.nan
    match comparison:
        case "<=" | "<":
            return Split(feature, threshold if comparison == "<=" else just_under, yes, no, if_missing)
        case "==":
            return Split(feature, threshold, Split(feature, just_under, no, yes, False), no, if_missing)
    opposites: dict[Comparison, Comparison] = {">": "<=", ">=": "<", "!=": "=="}
    return split(feature, opposites[comparison], threshold, no, yes, not if_missing)


def membership(feature: int, members: Array, yes: Tree, no: Tree, if_missing: bool) -> Tree:
    """Whether the feature is one of `members`, by a binary search among them."""

    def among(values: Array) -> Tree:
        if len(values) == 1:
            return split(feature, "==", float(values[0]), yes, no, if_missing)
        middle = len(values) // 2
        return Split(
            feature, float(values[middle - 1]), among(values[:middle]), among(values[middle:]), False
        )

    require(len(members), "a node tests for membership of an empty set")
    return among(np.unique(members))


def _survey(trees: Sequence[Tree], features: int) -> tuple[int, bool]:
    """The height of the tallest tree, and whether any missing feature goes below."""
    heights: dict[Split, int] = {}

    def height(tree: Tree, level: int) -> int:
        if not isinstance(tree, Split):
            return 0
        if tree not in heights:
            require(level < _DEEPEST, f"a tree is deeper than the limit of {_DEEPEST}")
            require(0 <= tree.feature < features, f"a tree reads feature {tree.feature} of {features}")
            heights[tree] = 1 + max(height(tree.below, level + 1), height(tree.above, level + 1))
        return heights[tree]

    return max(height(tree, 0) for tree in trees), any(split.missing_goes_below for split in heights)


def ensemble(x: Tensor, trees: Sequence[Tree], values: Array, combiner: Op, dtype: DType) -> Tensor:
    """For each row of `x`, combines the rows of `values` that its leaves in all the trees name."""
    require(trees, "it has no trees")
    rows, features = x.shape[0], fixed(x.shape[1])
    height, needs_low_copy = _survey(trees, features)
    x = x.widened() if x.dtype.is_float else x.to(DType.F64)
    if needs_low_copy:
        x = views.concat([x, pointwise(lambda value: where(scalar.is_nan(value), -math.inf, value), x)], 1)
    places, leaves = _descended(x, trees, features, height)
    results = x.graph.constant(values[leaves], dtype)

    def value(i: Point, r: Point) -> Expr:
        return results.gather(i, 0, places[i[0], r[0]])

    return x.graph.reduce(combiner, [rows, values.shape[1]], [len(trees)], value, dtype)


def _column(split: Split, features: int) -> int:
    """A NaN is at most no threshold. The columns past the features repeat them with minus infinity for it."""
    return split.feature + features * split.missing_goes_below


def _thresholds(x: Tensor, exact: Any) -> Tensor:
    """Rounded down to the features' type, so that each test keeps its result."""
    with np.errstate(over="ignore"):
        nearest = np.array(exact).astype(x.dtype.numpy)
    lower = np.nextafter(nearest, nearest.dtype.type(-np.inf))
    return x.graph.constant(np.where(nearest > np.array(exact), lower, nearest))


def _descended(x: Tensor, trees: Sequence[Tree], features: int, height: int) -> tuple[Tensor, list[int]]:
    """Each row's place in each tree, and the leaf at each place.

    The table of nodes starts with the roots, and a split's children lie side by side. A leaf has a NaN for
    its threshold and is its own second child, so a row that has arrived stays there.
    """
    nodes, pairs = list(trees), dict[Split, int]()
    for node in nodes:  # It grows meanwhile.
        if isinstance(node, Split) and node not in pairs:
            pairs[node] = len(nodes)
            nodes += (node.below, node.above)
    records = [
        (_column(node, features), pairs[node], node.threshold, 0)
        if isinstance(node, Split)
        else (0, position - 1, math.nan, node)
        for position, node in enumerate(nodes)
    ]
    *integers, exact, leaves = zip(*records, strict=True)
    (columns, children), thresholds = (
        (x.graph.constant(each, DType.I32) for each in integers),
        _thresholds(x, exact),
    )

    def place(i: Point) -> Expr:
        node = scalar.number(i[1], DType.I32)
        for _ in range(height):
            feature = x.gather(i, 1, columns.gather((0,), 0, node))
            is_below = scalar.less_equal(feature, thresholds.gather((0,), 0, node))
            node = children.gather((0,), 0, node) + cast(scalar.invert(is_below), DType.I32)
        return node

    return x.graph.map([x.shape[0], len(trees)], place, DType.I32), list(leaves)
