"""Sorting and searching along the last axis, as maps and gathers.

Short runs are sorted by counting, and then merged in pairs. Each element of a merge finds its own source by a
binary search, so a merge is one kernel with no order among its points.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import scalar, views
from doccc.frontend.sizes import axis_of, equal, is_empty, replaced, require, text
from doccc.ir.expr import Expr, cast, const, holds, index_value, where
from doccc.ir.index import Index, ceil_div, is_nonnegative, minimum, upper
from doccc.ir.operations import Op
from doccc.ir.types import DType

_LONGEST_COUNTED = 128
_FIRST_RUN = 32
_SHORTEST_PRESELECTED = 512
_LEAST_PRESELECTION_BLOCK = 4

Order: TypeAlias = Callable[[Expr, Expr], Expr]
"""Whether the first value goes strictly before the second."""


def ascending(a: Expr, b: Expr) -> Expr:
    """NaN is larger than any number."""
    if a.dtype is DType.BOOL:
        return scalar.both(scalar.invert(a), b)
    if not a.dtype.is_float:
        return scalar.less(a, b)
    return scalar.both(scalar.equal(a, a), scalar.invert(scalar.less_equal(b, a)))


def descending(a: Expr, b: Expr) -> Expr:
    return ascending(b, a)


def last_true(holds_at: Callable[[Expr], Expr], low: Expr, high: Expr, span: int) -> Expr:
    """The last position from `low` to `high`, at most `span` apart, up to which `holds_at` is true.

    It is taken to hold at `low`. It is asked only about positions in that range.
    """
    found = low
    for bit in reversed(range(span.bit_length())):
        tried = scalar.smaller(found + (1 << bit), high)
        found = where(holds_at(tried), tried, found)
    return found


def at(x: Tensor, point: Point, position: Expr) -> Expr:
    """The element at the nearest position along the last axis. `x` broadcasts along the others."""
    row = [0 if size == 1 else i for i, size in zip(point[:-1], x.shape[:-1], strict=True)]
    return x.gather((*row, 0), x.rank - 1, scalar.clamp(position, 0, index_value(x.shape[-1] - 1)))


def count_leading(table: Tensor, point: Point, holds_for: Callable[[Expr], Expr]) -> Expr:
    """For how many elements of a row `holds_for` is true. They must come before all the others."""
    length = table.shape[-1]
    return last_true(
        lambda count: holds_for(at(table, point, count - 1)),
        const(0, DType.I64),
        index_value(length),
        upper(length),
    )


def sort(x: Tensor, axis: int, order: Order = ascending, count: Index | None = None) -> tuple[Tensor, Tensor]:
    """The first `count` elements in order, and where they were. Equal ones stay in the order they had."""
    axis = axis_of(axis, x.rank)
    length = x.shape[axis]
    count = length if count is None else count
    is_possible = is_nonnegative(count) and equal(minimum(count, length), count)
    require(is_possible, f"it cannot take {text(count)} of {text(length)} elements")
    if is_empty(shape := replaced(x.shape, axis, count)):
        return x.graph.full(shape, 0, x.dtype), x.graph.full(shape, 0, DType.I64)
    last = views.swap(x, axis, -1)
    # Without axes of size one, a merge's search and its gathers are one kernel.
    rows = views.reshape(last, [*(size for size in last.shape[:-1] if size != 1), length])
    is_few = upper(length) >= max(_SHORTEST_PRESELECTED, upper(count) * _LEAST_PRESELECTION_BLOCK**2)
    results = (_preselected if is_few else _merged)(rows, order, count)
    keys, places = (views.swap(views.reshape(y, (*last.shape[:-1], count)), axis, -1) for y in results)
    return keys, places


def _merged(x: Tensor, order: Order, count: Index) -> tuple[Tensor, Tensor]:
    length = x.shape[-1]
    runs = _counted(x, length if upper(length) <= _LONGEST_COUNTED else _FIRST_RUN, count, order)
    while upper(runs.run) < upper(length):
        runs = runs.merged(order)
    return views.strided(runs.keys, x.rank - 1, 0, count), views.strided(runs.places, x.rank - 1, 0, count)


def _preselected(x: Tensor, order: Order, count: Index) -> tuple[Tensor, Tensor]:
    """The best `count` elements lie in the `count` blocks with the best leaders, so only those are sorted."""
    graph, (*rows, length) = x.graph, x.shape
    size = 1 << (upper(length) // upper(count)).bit_length() // 2
    blocks = ceil_div(length, size)
    worst = x.dtype.lowest if order is descending else math.nan if x.dtype.is_float else x.dtype.highest

    def over_blocks(combiner: Op, value: Callable[[Expr], Expr], dtype: DType) -> Tensor:
        def element(i: Point, r: Point) -> Expr:
            position = i[-1] * size + r[0]
            return value(x.load((*i[:-1], position), [length - 1 - position], worst))

        return graph.reduce(combiner, (*rows, blocks), [size], element, dtype)

    if order is descending or not x.dtype.is_float:
        leaders = over_blocks(Op.MAX if order is descending else Op.MIN, lambda value: value, x.dtype)
    else:  # MIN would pick a NaN, which leads only where there is nothing else.
        least = over_blocks(Op.MIN, lambda value: where(scalar.is_nan(value), math.inf, value), x.dtype)
        leaders = pointwise(where, over_blocks(Op.MIN, scalar.is_nan, DType.BOOL), math.nan, least)
    # Back in their own order, so that equal elements keep theirs, and what pads the last block comes last.
    kept = minimum(count, blocks)
    chosen, _ = _merged(_merged(leaders, order, kept)[1], ascending, kept)
    origins = graph.map((*rows, kept, size), lambda i: chosen[i[:-1]] * size + index_value(i[-1]), DType.I64)
    origins = views.flatten(origins, -2)

    def candidate(i: Point) -> Expr:
        return where(scalar.less(origins[i], index_value(length)), at(x, i, origins[i]), worst)

    keys, places = _merged(graph.map(origins.shape, candidate, x.dtype), order, count)
    return keys, _taken(origins, places)


@dataclass(frozen=True)
class _Runs:
    """The first `wanted` of each `run` elements, sorted, side by side. What the last run lacks is junk."""

    keys: Tensor
    places: Tensor
    length: Index
    run: Index
    wanted: Index

    def merged(self, order: Order) -> "_Runs":
        graph, run = self.keys.graph, self.run * 2
        old, new = minimum(self.run, self.wanted), minimum(run, self.wanted)
        pairs = 1 if upper(run) >= upper(self.length) else ceil_div(self.length, run)

        def source(i: Point) -> Expr:
            pair, row, rank = i[-2], i[:-1], index_value(i[-1])
            left, right = index_value(2 * pair * old), index_value((2 * pair + 1) * old)
            left_count, right_count = (
                scalar.clamp(index_value(self.length - pair * run - start), 0, index_value(old))
                for start in (0, self.run)
            )

            def right_leads(from_right: Expr, from_left: Expr) -> Expr:
                return order(at(self.keys, row, right + from_right), at(self.keys, row, left + from_left))

            # Of the elements that go before this one, so many come from the left run.
            most = scalar.smaller(rank, left_count)
            fewest = scalar.smaller(scalar.larger(rank - right_count, 0), most)
            taken = last_true(lambda n: scalar.invert(right_leads(rank - n, n - 1)), fewest, most, upper(old))
            other = rank - taken
            is_right = scalar.both(scalar.less(other, right_count), right_leads(other, taken))
            return where(
                scalar.either(scalar.less_equal(left_count, taken), is_right), right + other, left + taken
            )

        sources = views.flatten(graph.map((*self.keys.shape[:-1], pairs, new), source, DType.I64), -2)
        keys, places = (_taken(x, sources) for x in (self.keys, self.places))
        return _Runs(keys, places, self.length, run, self.wanted)


def _taken(x: Tensor, sources: Tensor) -> Tensor:
    return x.graph.map(sources.shape, lambda i: at(x, i, sources[i]), x.dtype)


def _counted(x: Tensor, run: Index, wanted: Index, order: Order) -> _Runs:
    """An element's rank in its run is the number that go before it."""
    graph, (*rows, length) = x.graph, x.shape
    runs = 1 if run == length else ceil_div(length, run)

    def key(i: Point, position: Index) -> Expr:
        return x.load((*i[:-2], i[-2] * run + position), [length - 1 - i[-2] * run - position])

    def precedes(i: Point, r: Point) -> Expr:
        own, other = key(i, i[-1]), key(i, r[0])
        is_before = where(holds([i[-1] - 1 - r[0]]), scalar.invert(order(own, other)), order(other, own))
        return cast(scalar.both(is_before, holds([length - 1 - i[-2] * run - r[0]])), DType.I32)

    ranks = graph.reduce(Op.ADD, (*rows, runs, run), [run], precedes, DType.I32)

    def position(i: Point, r: Point) -> Expr:
        """Junk comes last in its run, so where it shares a rank with an element, it is not the least."""
        is_here = scalar.equal(ranks[(*i[:-1], r[0])], scalar.number(i[-1], DType.I32))
        return where(is_here, scalar.number(r[0], DType.I32), scalar.number(run, DType.I32))

    found = graph.reduce(Op.MIN, (*rows, runs, minimum(run, wanted)), [run], position, DType.I32)
    places = graph.map(found.shape, lambda i: cast(found[i], DType.I64) + index_value(i[-2] * run), DType.I64)
    places = views.flatten(places, -2)
    return _Runs(_taken(x, places), places, length, run, wanted)
