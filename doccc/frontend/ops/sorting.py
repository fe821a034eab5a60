"""Sorting, and searching in sorted rows."""

from collections.abc import Callable

from doccc.frontend.graph import Point, Tensor, combine
from doccc.frontend.ops import prefix, reductions, scalar, views
from doccc.frontend.sizes import axis_of, equal, is_empty, replaced, require, text
from doccc.ir.expr import Expr, const, index_value, primitive, where
from doccc.ir.index import Index, is_nonnegative, minimum, product, upper
from doccc.ir.operations import Op
from doccc.ir.primitives import LONGEST_SORTED_ROW, RowFunction
from doccc.ir.types import DType


def sort(x: Tensor, axis: int, descending: bool = False, count: Index | None = None) -> tuple[Tensor, Tensor]:
    """The first `count` elements in order, and where they were. Equal ones stay in the order they had."""
    graph, axis = x.graph, axis_of(axis, x.rank)
    length = x.shape[axis]
    count = length if count is None else count
    is_possible = is_nonnegative(count) and equal(minimum(count, length), count)
    require(is_possible, f"it cannot take {text(count)} of {text(length)} elements")
    require(upper(length) <= LONGEST_SORTED_ROW, f"it sorts rows of up to {LONGEST_SORTED_ROW:,} elements")
    if is_empty(shape := replaced(x.shape, axis, count)):
        return graph.full(shape, 0, x.dtype), graph.full(shape, 0, DType.I64)

    last = views.swap(x.widened() if x.dtype.bits < 8 or x.dtype.is_float8 else x, axis, -1)
    batch = last.shape[:-1]
    rows = views.reshape(last, (product(batch), length, 1))
    function = RowFunction.ARGSORT_DESCENDING if descending else RowFunction.ARGSORT
    places = graph.map((product(batch), count, 1), lambda i: primitive(function, rows.buffer, i), DType.I64)
    keys = graph.map(places.shape, lambda i: rows.gather(i, 1, places[i]), rows.dtype).to(x.dtype)
    keys, places = (views.swap(views.reshape(y, (*batch, count)), axis, -1) for y in (keys, places))
    return keys, places


def median_of_numbers(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The lower of the middle elements that are not NaN, and its position. The axis stays, with size one."""
    numbers = reductions.reduce(Op.ADD, combine(Op.EQ, x, x).to(DType.I64), [axis])
    return _picked(*sort(x, axis), (numbers - 1) / 2, axis)


def mode(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The smallest of the most frequent values, and its last position. The axis stays, with size one."""
    graph, axis = x.graph, axis_of(axis, x.rank)
    keys, places = sort(x, axis)

    def start(i: Point) -> Expr:
        previous = keys.load(replaced(i, axis, i[axis] - 1), [i[axis] - 1])
        return where(scalar.equal(previous, keys[i]), 0, index_value(i[axis]))

    starts = prefix.cumulative(Op.MAX, graph.map(x.shape, start, DType.I64), axis)
    repeats = graph.map(x.shape, lambda i: index_value(i[axis]) - starts[i], DType.I64)
    return _picked(keys, places, reductions.arg_extreme(Op.MAX, repeats, axis), axis)


def _picked(keys: Tensor, places: Tensor, ranks: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    def pick(x: Tensor) -> Tensor:
        return x.graph.map(ranks.shape, lambda i: x.gather(i, axis_of(axis, x.rank), ranks[i]), x.dtype)

    return pick(keys), pick(places)


def search(table: Tensor, values: Tensor, after_equals: bool, nan_is_largest: bool = False) -> Tensor:
    """Where each value belongs in a sorted row. That is the only row, or the one beside its own.

    NumPy takes a NaN for the largest number. PyTorch's search goes on past one.
    """
    require(table.rank == 1 or table.rank == values.rank > 1, "the table needs one row, or the values' rank")
    if is_empty(table.shape):
        return values.graph.full(values.shape, 0, DType.I64)

    def goes_before(value: Expr, key: Expr) -> Expr:
        is_before = scalar.less(value, key) if after_equals else scalar.less_equal(value, key)
        if not (nan_is_largest and key.dtype.is_float):
            return is_before
        is_nan = scalar.is_nan(key)
        return scalar.either(
            is_before, scalar.both(is_nan, scalar.equal(value, value)) if after_equals else is_nan
        )

    def place(i: Point) -> Expr:
        row = i[-table.rank :] or (0,)
        return _count_leading(table, row, lambda key: scalar.invert(goes_before(values[i], key)))

    return values.graph.map(values.shape, place, DType.I64)


def _last_true(holds_at: Callable[[Expr], Expr], low: Expr, high: Expr, span: int) -> Expr:
    """The last position from `low` to `high`, at most `span` apart, up to which `holds_at` is true.

    It is taken to hold at `low`. It is asked only about positions in that range.
    """
    found = low
    for bit in reversed(range(span.bit_length())):
        tried = scalar.smaller(found + (1 << bit), high)
        found = where(holds_at(tried), tried, found)
    return found


def _at(x: Tensor, point: Point, position: Expr) -> Expr:
    """The element at the nearest position along the last axis. `x` broadcasts along the others."""
    row = [0 if size == 1 else i for i, size in zip(point[:-1], x.shape[:-1], strict=True)]
    return x.gather((*row, 0), x.rank - 1, scalar.clamp(position, 0, index_value(x.shape[-1] - 1)))


def _count_leading(table: Tensor, point: Point, holds_for: Callable[[Expr], Expr]) -> Expr:
    """For how many elements of a row `holds_for` is true. They must come before all the others."""
    length = table.shape[-1]
    return _last_true(
        lambda count: holds_for(_at(table, point, count - 1)),
        const(0, DType.I64),
        index_value(length),
        upper(length),
    )
