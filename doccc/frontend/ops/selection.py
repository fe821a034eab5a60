"""Operators whose results have a size that the data decide. Each is bounded by the size of its operands."""

import numpy as np

from doccc.frontend.graph import Point, Tensor, combine, pointwise
from doccc.frontend.ops import control, indexing, prefix, reductions, scalar, sorting, views
from doccc.frontend.sizes import is_empty, replaced, require, require_equal, text
from doccc.ir.expr import Expr, holds, index_value, primitive, where
from doccc.ir.index import Index, minimum, product, upper
from doccc.ir.operations import Op
from doccc.ir.primitives import RowFunction
from doccc.ir.types import DType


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


def unique(x: Tensor, axis: int, is_sorted: bool = True) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct slices along `axis`, where each first occurs, which of them each slice is, and how many.

    They are in lexical order, or else in the order in which they first occur.
    """
    graph, length = x.graph, x.shape[axis]
    if is_empty(x.shape):
        require(is_empty([length]), "its slices are empty")
        nothing = graph.full([0], 0, DType.I64)
        return x, nothing, nothing, nothing
    others = [number for number in range(x.rank) if number != axis]
    columns = views.reshape(views.permute(x, [*others, axis]), (product(replaced(x.shape, axis)), length))
    places = _lexical_order(columns)
    keys = indexing.take(columns, places, 1)

    def differs(i: Point, r: Point) -> Expr:
        previous = keys.load((r[0], i[0] - 1), [i[0] - 1])
        return scalar.either(holds([-i[0]]), scalar.not_equal(previous, keys[r + i]))

    is_new = graph.reduce(Op.MAX, [length], keys.shape[:1], differs, DType.BOOL)
    starts = positions_of(is_new)

    def count(i: Point) -> Expr:
        has_next = [starts.shape[0] - 2 - i[0]]
        return where(holds(has_next), starts.load([i[0] + 1], has_next), index_value(length)) - starts[i]

    groups = prefix.cumulative(Op.ADD, is_new.to(DType.I64), 0) - 1
    inverse = indexing.take(groups, sorting.sort(places, 0)[1], 0)
    firsts, counts = indexing.take(places, starts, 0), graph.map(starts.shape, count, DType.I64)
    if not is_sorted:
        firsts, order = sorting.sort(firsts, 0)
        inverse, counts = (
            indexing.take(sorting.sort(order, 0)[1], inverse, 0),
            indexing.take(counts, order, 0),
        )
    return indexing.take(x, firsts, axis), firsts, inverse, counts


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

    `corners` holds the lowest y and x and the highest y and x of each box. Each iteration picks, for
    every class at once, the best box that is left, and drops those that overlap it too much.
    """
    graph, (batch, _, boxes) = scores.graph, scores.shape
    complaint = f"boxes of {text(corners.shape)} do not go with scores of {text(scores.shape)}"
    require_equal(corners.shape[0], batch, complaint)
    require_equal(corners.shape[1], boxes, complaint)
    known = graph.sizes(most)
    limit = boxes if known is None else minimum(known[0], boxes)
    if is_empty((*scores.shape, limit)):
        return [graph.full([0], 0, DType.I64)] * 3

    def is_wanted(alive: Tensor, count: Index) -> Tensor:
        has_room = pointwise(lambda n: scalar.less(index_value(count), n), views.reshape(most, ()))
        return combine(Op.AND, has_room, reductions.reduce(Op.MAX, alive, range(3), keep=False))

    def body(counter: Index, state: list[Tensor]) -> control.Iteration:
        (alive,) = state
        best = reductions.reduce(Op.MAX, pointwise(where, alive, scores, -np.inf), [2])

        def candidate(i: Point, r: Point) -> Expr:
            is_best = scalar.both(alive[i + r], scalar.equal(scores[i + r], best[(*i, 0)]))
            return where(is_best, index_value(r[0]), DType.I64.highest)

        picks = graph.reduce(Op.MIN, scores.shape[:2], [boxes], candidate, DType.I64)

        def survives(i: Point) -> Expr:
            pick = scalar.smaller(picks[i[:2]], index_value(boxes - 1))
            own = [corners[i[0], i[2], n] for n in range(4)]
            picked = [corners.gather((i[0], 0, n), 1, pick) for n in range(4)]
            covers = scalar.less(views.reshape(overlap, ())[()], _overlap(own, picked))
            return scalar.both(
                alive[i], scalar.invert(scalar.either(covers, scalar.equal(pick, index_value(i[2]))))
            )

        rest = graph.map(scores.shape, survives, DType.BOOL)
        return control.Iteration([rest], [picks], is_wanted(rest, counter + 1))

    # A NaN fails either comparison, so it is never picked.
    eligible = (
        combine(Op.LT, views.reshape(least_score, ()), scores)
        if least_score
        else combine(Op.EQ, scores, scores)
    )
    _, (stacked,) = control.loop(graph, limit, [eligible], body, is_wanted(eligible, 0))
    picks = views.permute(stacked, [1, 2, 0])
    positions = positions_of(combine(Op.LT, picks, DType.I64.highest))
    return [*_coordinates(positions, picks.shape)[:2], indexing.take(views.flatten(picks), positions, 0)]


def _overlap(a: list[Expr], b: list[Expr]) -> Expr:
    """The area that two boxes share, over the area that they cover."""
    height, width = (scalar.smaller(a[n + 2], b[n + 2]) - scalar.larger(a[n], b[n]) for n in (0, 1))
    shared = scalar.larger(height, 0) * scalar.larger(width, 0)
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return where(scalar.less(0, shared), shared / (first + second - shared), 0)
