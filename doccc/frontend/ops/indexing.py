"""Operators that take positions from data."""

import math
from collections.abc import Callable, Sequence

from doccc.frontend.graph import Point, Tensor, combine, pointwise
from doccc.frontend.ops import prefix, scalar, sorting, views
from doccc.frontend.sizes import axis_of, is_empty, replaced, require, same_shape, text
from doccc.ir.addressing import within
from doccc.ir.expr import Expr, const, holds, index_value, where
from doccc.ir.index import Index, bounds, is_nonnegative, product, upper
from doccc.ir.operations import Op, identity
from doccc.ir.types import DType

# A scatter compares every position with every index if either are this few, or the pairs are.
_FEW_TO_COMPARE = 32
_FEW_PAIRS = 1 << 14


def wrapped(indices: Tensor, size: Index) -> Tensor:
    """Counts negative indices from the end."""
    return pointwise(lambda j: where(scalar.less(j, 0), j + index_value(size), j), indices.to(DType.I64))


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Replaces `axis` by the axes of `indices`, none of which may be negative."""
    axis = axis_of(axis, x.rank)
    stop = axis + indices.rank
    return x.graph.map(
        replaced(x.shape, axis, *indices.shape),
        lambda i: x.gather((*i[:axis], 0, *i[stop:]), axis, indices[i[axis:stop]]),
        x.dtype,
    )


def _check_covers(x: Tensor, indices: Tensor, axis: int) -> None:
    sizes = zip(replaced(x.shape, axis), replaced(indices.shape, axis), strict=True)
    fits = all(is_nonnegative(size - wanted) for size, wanted in sizes)
    require(fits, f"indices of shape {text(indices.shape)} reach outside {text(x.shape)}")


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank)
    _check_covers(x, indices, axis)
    return x.graph.map(indices.shape, lambda i: x.gather(i, axis, indices[i]), x.dtype)


def flat_positions(coordinates: Sequence[Tensor], sizes: Sequence[Index]) -> Tensor:
    """Row-major positions of coordinates that may be negative. One outside its axis gives -1, a fault."""

    def position(*values: Expr) -> Expr:
        result: Expr = const(0, DType.I64)
        valid: Expr = const(True, DType.BOOL)
        for value, size in zip(values, map(index_value, sizes), strict=True):
            result = result * size + value
            valid = scalar.both(valid, scalar.both(scalar.less_equal(0, value), scalar.less(value, size)))
        return where(valid, result, -1) if len(values) > 1 else result

    return pointwise(position, *map(wrapped, coordinates, sizes))


def take_points(x: Tensor, coordinates: Sequence[Tensor], first: int = 0) -> Tensor:
    """NumPy's `x[:, a, b]`: the coordinates broadcast, and index the axes from `first` on."""
    stop = first + len(coordinates)
    return take(views.flatten(x, first, stop - 1), flat_positions(coordinates, x.shape[first:stop]), first)


def iota(like: Tensor, size: Index) -> Tensor:
    return like.graph.map([size], lambda i: index_value(i[0]), DType.I64)


def one_hot(indices: Tensor, depth: Index, axis: int) -> Tensor:
    """A new axis of bools, true at each index."""
    axis = axis_of(axis, indices.rank + 1)
    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    return indices.graph.map(
        shape, lambda i: scalar.equal(indices[replaced(i, axis)], index_value(i[axis])), DType.BOOL
    )


def place(x: Tensor, part: Tensor, axis: int, start: Index, step: int = 1) -> Tensor:
    """`x` with `part` in place of a slice."""

    def value(i: Point) -> Expr:
        offset = i[axis] - start
        inside = (*within([offset // step], [part.shape[axis]]), -(offset % step))
        return where(holds(inside), part.load(replaced(i, axis, offset // step), inside), x[i])

    return x.graph.map(x.shape, value, x.dtype)


def scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int, combiner: Op | None) -> Tensor:
    """Writes `updates` at `indices` along `axis`. The last write wins, unless they are combined.

    `indices` broadcasts to the shape of `updates`. Each element looks for the updates aimed at it, so
    the result never depends on the order in which threads run.
    """
    graph, count = x.graph, updates.shape[axis]
    if is_empty(updates.shape):
        return x
    _check_covers(x, updates, axis)
    for other in sorted(graph.repeated_axes(indices) - {axis}):  # so that a row's one index is sought once
        if bounds(indices.shape[other])[0] > 1:
            indices = views.strided(indices, other, 0, 1)
    # Through a gather, which faults on an index outside the axis.
    targets = take(iota(x, x.shape[axis]), indices, 0)
    if not same_shape(replaced(updates.shape, axis), replaced(x.shape, axis)):
        excess = replaced([a - b for a, b in zip(x.shape, updates.shape, strict=True)], axis, 0)
        targets = views.pad(views.expand(targets, updates.shape), [0] * x.rank, excess, -1)
        updates = views.pad(updates, [0] * x.rank, excess)

    if bounds(count)[0] == 0:  # An update that is aimed at nothing, since no table may be empty.
        zeros, one = [0] * x.rank, replaced([0] * x.rank, axis, 1)
        targets = views.pad(views.expand(targets, replaced(targets.shape, axis, count)), zeros, one, -1)
        updates, count = views.pad(updates, zeros, one), count + 1
    lengths = upper(count), upper(x.shape[axis])
    if min(lengths) > _FEW_TO_COMPARE and math.prod(lengths) > _FEW_PAIRS:
        return _scatter_sorted(
            x, views.expand(targets, replaced(targets.shape, axis, count)), updates, axis, combiner
        )

    def if_aimed(i: Point, r: Point, value: Expr, otherwise: float) -> Expr:
        target = targets.stretched(replaced(i, axis, r[0]))
        return where(scalar.equal(target, index_value(i[axis])), value, otherwise)

    if combiner is not None:
        neutral = identity(combiner, x.dtype)

        def update(i: Point, r: Point) -> Expr:
            return if_aimed(i, r, updates[replaced(i, axis, r[0])], neutral)

        return combine(combiner, x, graph.reduce(combiner, x.shape, [count], update, x.dtype.value_type)).to(
            x.dtype
        )
    shape = replaced(targets.shape, axis, x.shape[axis])
    writers = graph.reduce(
        Op.MAX, shape, [count], lambda i, r: if_aimed(i, r, index_value(r[0]), -1), DType.I64
    )
    return _written(x, writers, updates, axis)


def _scatter_sorted(x: Tensor, targets: Tensor, updates: Tensor, axis: int, combiner: Op | None) -> Tensor:
    """Once the targets are sorted, those of one element lie together, and a binary search finds the last."""
    keys, places = sorting.sort(views.swap(targets, axis, -1), -1)

    def last_aimed(i: Point) -> Expr:
        own = index_value(i[-1])
        last = sorting.count_leading(keys, i, lambda key: scalar.less_equal(key, own)) - 1
        found = last if combiner else sorting.at(places, i, last)
        return where(scalar.equal(sorting.at(keys, i, last), own), found, -1)

    writers = views.swap(x.graph.map((*keys.shape[:-1], x.shape[axis]), last_aimed, DType.I64), axis, -1)
    if combiner is None:
        return _written(x, writers, updates, axis)
    order = views.expand(views.swap(places, axis, -1), updates.shape)
    totals = prefix.within_groups(
        combiner, take_along(updates, order, axis).widened(), views.swap(keys, axis, -1), axis
    )
    neutral = x.graph.full(x.shape, identity(combiner, x.dtype), totals.dtype)
    return combine(combiner, x, _written(neutral, writers, totals, axis)).to(x.dtype)


def _written(x: Tensor, writers: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`x`, but the update at each element's writer where that is not negative."""

    def value(i: Point) -> Expr:
        writer = writers.stretched(i)
        return where(scalar.less(writer, 0), x[i], updates.gather(i, axis, scalar.larger(writer, 0)))

    return x.graph.map(x.shape, value, x.dtype)


def put_points(
    x: Tensor, coordinates: Sequence[Tensor], updates: Tensor, combiner: Op | None, first: int = 0
) -> Tensor:
    """NumPy's `x[:, a, b] = updates`, the inverse of `take_points`."""
    stop = first + len(coordinates)
    positions = flat_positions(coordinates, x.shape[first:stop])
    before, count, after = x.shape[:first], product(positions.shape), x.shape[stop:]
    rows = views.reshape(views.expand(updates, before + positions.shape + after), (*before, count, *after))
    indices = views.reshape(positions, (*[1] * first, count, *[1] * len(after)))
    return views.reshape(scatter(views.flatten(x, first, stop - 1), indices, rows, first, combiner), x.shape)


def scattered_mean(
    x: Tensor, updates: Tensor, add: Callable[[Tensor, Tensor], Tensor], counts_own: bool
) -> Tensor:
    """The mean of what `add(x, updates)` adds up at each element. Integers round down."""
    wide = x.dtype.value_type if x.dtype.is_float else DType.I64
    counts = add(x.graph.full(x.shape, counts_own, wide), x.graph.full(updates.shape, 1, wide))
    sums, divisors = add(x.to(wide), updates.to(wide)), combine(Op.MAX, counts, 1)
    return (sums / divisors if wide.is_float else pointwise(scalar.floor_divide, sums, divisors)).to(x.dtype)
