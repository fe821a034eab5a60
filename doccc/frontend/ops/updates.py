"""Operators whose result is a tensor with some of its elements replaced or added to."""

from collections.abc import Callable

import numpy as np

from doccc.frontend.graph import Point, Tensor, combine, pointwise
from doccc.frontend.ops import indexing, scalar, views
from doccc.frontend.sizes import Shape, axis_of, broadcast, is_empty, replaced, require, same_shape, text
from doccc.ir.addressing import ravel
from doccc.ir.expr import Collisions, Expr, Gather, Update, cast, update
from doccc.ir.index import Index, product, upper
from doccc.ir.operations import Op
from doccc.ir.transform import axes_for
from doccc.ir.types import DType

# A 16-bit tensor is widened for more terms than this, so that each of its sums is rounded only once.
_MOST_ROUNDED_TERMS = 32


def place(x: Tensor, part: Tensor, axis: int, start: Index, step: int = 1) -> Tensor:
    """`x` with `part` in place of a slice."""
    if start == 0 and step == 1 and same_shape(x.shape, part.shape):
        return part
    return _assign(x, part, lambda i: replaced(i, axis, start + i[axis] * step))


def place_at(x: Tensor, part: Tensor, axis: int, position: Index) -> Tensor:
    """`x` with `part` at one position of `axis`, which the part itself lacks."""
    return _assign(x, part, lambda i: (*i[:axis], position, *i[axis:]))


def _assign(x: Tensor, part: Tensor, where_in_x: Callable[[Point], Point]) -> Tensor:
    """PyTorch spells `x[a, b] = v` as an update of a view, and assigns that back. They become one update."""
    graph, points = x.graph, axes_for(part.shape)
    if is_empty(part.shape):
        return x
    inner = graph.definition(graph.before_reshaping(part).buffer.name)
    if inner and inner.update and inner.destination and inner.destination.shape == part.shape:
        elements = inner.destination[points], x[where_in_x(points)]
        if len(set(map(graph.seen_through_views, elements))) == 1:
            return graph.update(inner.axes, _moved(inner.update, x, where_in_x))
    return graph.update(points, update(x[where_in_x(points)], part[points]))


def _moved(inner: Update, x: Tensor, where_in_x: Callable[[Point], Point]) -> Update:
    old = inner.old
    assert old
    indices = where_in_x(old.indices)
    element = x[indices]
    if isinstance(old, Gather):
        further = where_in_x(replaced(old.indices, old.dimension, old.indices[old.dimension] + old.step))
        dimension, step = next(
            (n, b - a) for n, (a, b) in enumerate(zip(indices, further, strict=True)) if a != b
        )
        element = Gather(x.buffer, indices, dimension, step, old.limit, old.position)
    return update(element, inner.new, inner.mask, inner.combiner, inner.collisions)


def scatter(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int,
    combiner: Op | None,
    collisions: Collisions = Collisions.ANY,
    wraps: bool = False,
) -> Tensor:
    """Writes `updates` at `indices` along `axis`. The last write wins, unless they are combined.

    `indices` broadcasts to the shape of `updates`. If it `wraps`, a negative index counts from the end.
    """
    if is_empty(updates.shape):
        return x
    indexing.check_covers(x, updates, axis)
    has_own_positions = indices.rank == x.rank and indices.shape[axis] == updates.shape[axis]
    if collisions is not Collisions.NONE and has_own_positions:
        positions = indexing.wrapped(indices, x.shape[axis])
        collisions = Collisions.NONE if _are_distinct(positions, axis) else collisions

    def element(table: Tensor, i: Point) -> Expr:
        index = cast(indices.stretched(i), DType.I64)
        return table.gather(i, axis, indexing.from_end(index, x.shape[axis]) if wraps else index)

    return _scattered(x, updates, element, updates.shape[axis], combiner, collisions)


def put_points(
    x: Tensor,
    coordinates: dict[int, Tensor],
    updates: Tensor,
    combiner: Op | None,
    collisions: Collisions = Collisions.ANY,
) -> Tensor:
    """NumPy's `x[:, a, b] = updates`, with the coordinates by their axes.

    As in NumPy, the coordinates' own axes come first in `updates` if the indexed axes lie apart.
    """
    first, stop = min(coordinates), max(coordinates) + 1
    others = [axis for axis in range(x.rank) if axis not in coordinates]
    points = broadcast(*(coordinate.shape for coordinate in coordinates.values()))
    start = first if stop - first == len(coordinates) else 0
    sizes = [x.shape[axis] for axis in others]
    updates = views.expand(updates, (*sizes[:start], *points, *sizes[start:]))
    if is_empty(updates.shape):
        return x

    require(not is_empty(x.shape), f"nothing can be written into the shape {text(x.shape)}")

    # The axes from the first coordinate to the last are seen as one, in which the others take strides too.
    span: Shape = x.shape[first:stop]
    strides = [product(x.shape[axis + 1 : stop]) for axis in coordinates]
    ends = [x.shape[axis] for axis in coordinates]
    between = [0 if axis in coordinates else x.shape[axis] - 1 for axis in range(first, stop)]
    limit = product(span) - ravel(between, span)

    def position(*values: Expr) -> Expr:
        return indexing.flat_position(values, ends, strides)

    def element(table: Tensor, i: Point) -> Expr:
        own = i[start : start + len(points)]
        at = dict(zip(others, i[:start] + i[start + len(points) :], strict=True))
        corner = [at.get(axis, 0) for axis in range(x.rank)]
        indices = (*corner[:first], ravel(corner[first:stop], span), *corner[stop:])
        found = position(*(coordinate.stretched(own) for coordinate in coordinates.values()))
        return Gather(table.buffer, indices, first, 1, limit, found)

    positions = views.flatten(pointwise(position, *coordinates.values(), dtype=DType.I64))
    collisions = Collisions.NONE if _are_distinct(positions, 0) else collisions
    flat = views.flatten(x, first, stop - 1)
    return views.reshape(_scattered(flat, updates, element, product(points), combiner, collisions), x.shape)


def _scattered(
    x: Tensor,
    updates: Tensor,
    element: Callable[[Tensor, Point], Expr],
    count: Index,
    combiner: Op | None,
    collisions: Collisions,
) -> Tensor:
    """`element` says where in a tensor like `x` each update goes. Up to `count` of them may meet there."""
    is_long = upper(count) > _MOST_ROUNDED_TERMS and collisions is not Collisions.NONE
    table = x.widened() if combiner in (Op.ADD, Op.MUL) and is_long else x
    points = axes_for(updates.shape)
    stores = update(element(table, points), updates[points], None, combiner, collisions)
    return x.graph.update(points, stores).to(x.dtype)


def _are_distinct(positions: Tensor, axis: int) -> bool:
    """Whether they are constants that differ all along `axis`."""
    known = positions.graph.known(positions)
    return known is not None and bool(np.diff(np.sort(known, axis), axis=axis).all())


def place_diagonal(x: Tensor, part: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    """The inverse of `views.diagonal`."""
    pair = axis_of(rows, x.rank), axis_of(columns, x.rank)
    others = [axis for axis in range(x.rank) if axis not in pair]
    if is_empty(part.shape):
        return x
    points = axes_for(part.shape)
    at: dict[int, Index] = dict(zip(others, points[:-1], strict=True))
    at |= {pair[0]: points[-1] + max(-offset, 0), pair[1]: points[-1] + max(offset, 0)}
    return x.graph.update(points, update(x[[at[axis] for axis in range(x.rank)]], part[points]))


def scattered_mean(
    x: Tensor, updates: Tensor, add: Callable[[Tensor, Tensor], Tensor], counts_own: bool
) -> Tensor:
    """The mean of what `add(x, updates)` adds up at each element. Integers round down."""
    wide = x.dtype.value_type if x.dtype.is_float else DType.I64
    counts = add(x.graph.full(x.shape, counts_own, DType.I64), x.graph.full(updates.shape, 1, DType.I64))
    sums, divisors = add(x.to(wide), updates.to(wide)), combine(Op.MAX, counts, 1).to(wide)
    return (sums / divisors if wide.is_float else pointwise(scalar.floor_divide, sums, divisors)).to(x.dtype)
