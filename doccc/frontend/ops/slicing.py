"""Slices whose ends may come from the data."""

from doccc.frontend.found_sizes import sizes_in
from doccc.frontend.graph import Point, Tensor
from doccc.frontend.ops import scalar, views
from doccc.frontend.sizes import axis_of, replaced, require
from doccc.ir.expr import Expr, cast, index_value, where
from doccc.ir.index import Index, ceil_div, is_nonnegative, upper
from doccc.ir.types import DType


def sliced(x: Tensor, axis: int, start: Index | Tensor, stop: Index | Tensor, step: int = 1) -> Tensor:
    """As `views.sliced`, but an end may be a scalar tensor. The operand then bounds the result's size."""
    if not (isinstance(start, Tensor) or isinstance(stop, Tensor)) and _has_sign(start) and _has_sign(stop):
        return views.sliced(x, axis, start, stop, step)
    require(step != 0, "a slice's step is zero")
    graph, axis = x.graph, axis_of(axis, x.rank)
    size = index_value(x.shape[axis])

    def position(end: Index | Tensor, least: int) -> Expr:
        given = cast(end[()], DType.I64) if isinstance(end, Tensor) else index_value(end)
        from_front = where(scalar.less(given, 0), given + size, given)
        return scalar.smaller(scalar.larger(from_front, least), size if step > 0 else size - 1)

    first, last = position(start, 0), position(stop, 0 if step > 0 else -1)
    length = graph.map((), lambda _: scalar.steps_in(last - first, step), DType.I64)
    (count,) = sizes_in(length, most=ceil_div(upper(x.shape[axis]), abs(step)))
    if start == 0 and step == 1 and is_nonnegative(x.shape[axis] - count):
        return views.strided(x, axis, 0, count)
    origin = graph.map((), lambda _: first, DType.I64)

    def value(i: Point) -> Expr:
        return x.gather(i, axis, origin[()] + index_value(i[axis] * step))

    return graph.map(replaced(x.shape, axis, count), value, x.dtype)


def _has_sign(end: Index) -> bool:
    """Whether it counts from the same end of its axis at every size."""
    return is_nonnegative(end) or is_nonnegative(-1 - end)
