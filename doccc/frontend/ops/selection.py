"""Operators whose results have a size that the data decide. Each is bounded by the size of its operands."""

import numpy as np

from doccc.frontend.graph import Point, Tensor, combine, pointwise
from doccc.frontend.ops import control, indexing, prefix, reductions, scalar, sorting, updates, views
from doccc.frontend.sizes import is_empty, replaced, require, require_equal, text
from doccc.ir.expr import Collisions, Expr, holds, index_value, primitive, where
from doccc.ir.index import Index, minimum, product, upper
from doccc.ir.operations import Op
from doccc.ir.primitives import RowFunction
from doccc.ir.types import DType

_NONE = DType.I64.highest  # the pick of a class that has no box left


def positions_of(mask: Tensor) -> Tensor:
    """Where the flattened `mask` is not zero, in order. One mask is searched once."""
    found = mask.graph.scopes.current.positions
    if mask.buffer.name not in found:
        found[mask.buffer.name] = _positions_of(mask).buffer
    return Tensor(mask.graph, found[mask.buffer.name])


def _positions_of(mask: Tensor) -> Tensor:
    graph, flags = mask.graph, views.flatten(mask.to(DType.BOOL))
    if is_empty(flags.shape):
        return graph.full([0], 0, DType.I64)
    if (known := graph.known(flags)) is not None:
        return graph.constant(np.flatnonzero(known), DType.I64)
    (length,) = flags.shape
    row = views.reshape(flags, (1, length, 1))
    found = graph.map((1, length + 1, 1), lambda i: primitive(RowFunction.NONZERO, row.buffer, i), DType.I64)
    count = control.size_from(graph.map((), lambda _: found[0, 0, 0], DType.I64), upper(length))
    return graph.map([count], lambda i: found.load((0, i[0] + 1, 0), [length - 1 - i[0]]), DType.I64)


def nonzero(x: Tensor) -> list[Tensor]:
    """For each axis, the coordinates of the elements that are not zero."""
    return _coordinates(positions_of(x), x.shape)


def _coordinates(positions: Tensor, shape: tuple[Index, ...]) -> list[Tensor]:
    def coordinate(position: Expr, axis: int) -> Expr:
        whole = position / index_value(product(shape[axis + 1 :]))
        return scalar.modulo(whole, index_value(shape[axis])) if axis else whole

    return [pointwise(coordinate, positions, axis) for axis in range(len(shape))]


def masked(x: Tensor, mask: Tensor) -> Tensor:
    """The elements that the mask picks, once both are broadcast."""
    flat = views.flatten(views.expand(x, mask.shape))
    return indexing.take(flat, positions_of(views.expand(mask, x.shape)), 0)


def unique(
    x: Tensor, axis: int, is_sorted: bool = True, joins_nans: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct slices along `axis`, where each first occurs, which of them each slice is, and how many.

    They are in lexical order, or else in the order in which they first occur. In NumPy all NaNs count as one.
    """
    if is_empty(x.shape):
        return runs(x, axis)
    places = _lexical_order(_as_columns(x, axis))
    _, starts, groups, counts = runs(indexing.take(x, places, axis), axis, joins_nans)
    firsts, inverse = indexing.take(places, starts, 0), indexing.take(groups, _inverted(places), 0)
    if not is_sorted:
        firsts, order = sorting.sort(firsts, 0)
        inverse, counts = indexing.take(_inverted(order), inverse, 0), indexing.take(counts, order, 0)
    return indexing.take(x, firsts, axis), firsts, inverse, counts


def runs(x: Tensor, axis: int, joins_nans: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Like `unique`, but only equal slices that follow each other count as one."""
    graph, length = x.graph, x.shape[axis]
    if is_empty(x.shape):
        require(is_empty([length]), "its slices are empty")
        nothing = graph.full([0], 0, DType.I64)
        return x, nothing, nothing, nothing
    columns = _as_columns(x, axis)

    def differs(i: Point, r: Point) -> Expr:
        previous = columns.load((r[0], i[0] - 1), [i[0] - 1])
        is_other = scalar.not_equal(previous, columns[r + i])
        if joins_nans:
            is_other = where(scalar.is_nan(previous), scalar.equal(columns[r + i], columns[r + i]), is_other)
        return scalar.either(holds([-i[0]]), is_other)

    is_new = graph.reduce(Op.MAX, [length], columns.shape[:1], differs, DType.BOOL)
    starts = positions_of(is_new)

    def count(i: Point) -> Expr:
        has_next = [starts.shape[0] - 2 - i[0]]
        return where(holds(has_next), starts.load([i[0] + 1], has_next), index_value(length)) - starts[i]

    groups = prefix.cumulative(Op.ADD, is_new.to(DType.I64), 0) - 1
    return indexing.take(x, starts, axis), starts, groups, graph.map(starts.shape, count, DType.I64)


def _as_columns(x: Tensor, axis: int) -> Tensor:
    others = [number for number in range(x.rank) if number != axis]
    return views.reshape(views.permute(x, [*others, axis]), (product(replaced(x.shape, axis)), x.shape[axis]))


def _inverted(permutation: Tensor) -> Tensor:
    numbers = indexing.iota(permutation, *permutation.shape)
    return updates.scatter(numbers, permutation, numbers, 0, None, Collisions.NONE)


def _lexical_order(columns: Tensor) -> Tensor:
    """The order of a matrix's columns: a stable sort by each row in turn, from the last."""
    rows, length = columns.shape
    if rows == 1:
        return sorting.sort(views.select(columns, 0, 0), 0)[1]

    def body(counter: Index, state: list[Tensor]) -> control.Iteration:
        row = indexing.take(views.select(columns, 0, rows - 1 - counter), state[0], 0)
        return control.Iteration([indexing.take(state[0], sorting.sort(row, 0)[1], 0)])

    return control.loop(columns.graph, rows, [indexing.iota(columns, length)], body)[0][0]


def suppress(
    corners: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, least_score: Tensor | None
) -> list[Tensor]:
    """Greedy non-maximum suppression: the batch, the class and the box of each pick, in that order.

    `corners` holds the lowest y and x and the highest y and x of each box. Each class's eligible boxes are
    sorted by score. Each iteration then picks, for every class at once, the first box that is left, and
    drops those that overlap it too much.
    """
    graph, (batch, _, boxes) = scores.graph, scores.shape
    complaint = f"boxes of {text(corners.shape)} do not go with scores of {text(scores.shape)}"
    require_equal(corners.shape[0], batch, complaint)
    require_equal(corners.shape[1], boxes, complaint)
    known = graph.sizes(most)
    limit = boxes if known is None else minimum(known[0], boxes)
    # A NaN fails either comparison, so it is never picked.
    eligible = (
        combine(Op.LT, views.reshape(least_score, ()), scores)
        if least_score
        else combine(Op.EQ, scores, scores)
    )
    counts = reductions.reduce(Op.ADD, eligible.to(DType.I64), [2])
    largest = reductions.reduce(Op.MAX, counts, range(3), keep=False)
    width = minimum(control.size_from(largest, upper(boxes)), boxes)
    if is_empty((*scores.shape, limit, width)):
        return [graph.full([0], 0, DType.I64)] * 3
    _, order = sorting.sort(pointwise(where, eligible, combine(Op.NEG, scores), np.nan), 2, count=width)

    def corner(i: Point) -> Expr:
        return corners.gather((i[1], 0, i[0]), 1, order[i[1:]])

    candidates = graph.map((4, *order.shape), corner, corners.dtype)

    def is_wanted(alive: Tensor, count: Index) -> Tensor:
        has_room = pointwise(lambda n: scalar.less(index_value(count), n), views.reshape(most, ()))
        return combine(Op.AND, has_room, reductions.reduce(Op.MAX, alive, range(3), keep=False))

    def body(counter: Index, state: list[Tensor]) -> control.Iteration:
        (alive,) = state
        ranks = graph.reduce(
            Op.MIN,
            order.shape[:2],
            [width],
            lambda i, r: where(alive[i + r], index_value(r[0]), _NONE),
            DType.I64,
        )

        def rank(i: Point) -> Expr:
            return scalar.smaller(ranks[i[:2]], index_value(width - 1))

        def survives(i: Point) -> Expr:
            own = [candidates[(n, *i)] for n in range(4)]
            picked = [candidates.gather((n, *i), 3, rank(i)) for n in range(4)]
            covers = scalar.less(views.reshape(overlap, ())[()], _overlap(own, picked))
            is_later = scalar.less(rank(i), index_value(i[2]))
            return scalar.both(scalar.both(alive[i], is_later), scalar.invert(covers))

        def pick(i: Point) -> Expr:
            return where(scalar.less(ranks[i], _NONE), order.gather((*i, 0), 2, rank(i)), _NONE)

        rest = graph.map(order.shape, survives, DType.BOOL)
        return control.Iteration(
            [rest], [graph.map(ranks.shape, pick, DType.I64)], is_wanted(rest, counter + 1)
        )

    alive = graph.map(order.shape, lambda i: scalar.less(index_value(i[2]), counts.stretched(i)), DType.BOOL)
    _, (stacked,) = control.loop(graph, limit, [alive], body, is_wanted(alive, 0))
    picks = views.permute(stacked, [1, 2, 0])
    positions = positions_of(combine(Op.LT, picks, _NONE))
    return [*_coordinates(positions, picks.shape)[:2], indexing.take(views.flatten(picks), positions, 0)]


def _overlap(a: list[Expr], b: list[Expr]) -> Expr:
    """The area that two boxes share, over the area that they cover."""
    height, width = (scalar.smaller(a[n + 2], b[n + 2]) - scalar.larger(a[n], b[n]) for n in (0, 1))
    shared = scalar.larger(height, 0) * scalar.larger(width, 0)
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return where(scalar.less(0, shared), shared / (first + second - shared), 0)
