"""Running totals along an axis."""

from doccc.frontend.graph import Point, Tensor
from doccc.frontend.ops import reductions, scalar, views
from doccc.frontend.sizes import axis_of, is_empty, replaced
from doccc.ir.expr import Expr, primitive, where
from doccc.ir.extremes import matches
from doccc.ir.index import product, upper
from doccc.ir.operations import Op, identity
from doccc.ir.primitives import SCANS_BY_COMBINER, RowFunction
from doccc.ir.types import DType


def scan(function: RowFunction, x: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank)
    if is_empty(x.shape) or upper(x.shape[axis]) == 1:
        return x
    if x.dtype.bits < 8 or x.dtype.is_float8:
        return scan(function, x.widened(), axis).to(x.dtype)
    if x.dtype is DType.BOOL:
        return scan(function, x.to(DType.I64 if function is RowFunction.CUMSUM else DType.U8), axis).to(
            x.dtype
        )
    rows = views.reshape(x, (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))
    totals = x.graph.map(rows.shape, lambda i: primitive(function, rows.buffer, i), x.dtype)
    return views.reshape(totals, x.shape)


def cumulative(combiner: Op, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    axis = axis_of(axis, x.rank)
    if reverse:
        return views.flip(cumulative(combiner, views.flip(x, axis), axis, exclusive), axis)
    totals = scan(SCANS_BY_COMBINER[combiner], x, axis)

    def before(i: Point) -> Expr:
        return totals.load(replaced(i, axis, i[axis] - 1), [i[axis] - 1], identity(combiner, x.dtype))

    return x.graph.map(x.shape, before, x.dtype) if exclusive else totals


def cumulative_extreme(combiner: Op, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The largest (MAX) or smallest (MIN) element so far, and the last position at which it occurred."""
    axis, extremes = axis_of(axis, x.rank), cumulative(combiner, x, axis)

    def position(i: Point) -> Expr:
        return where(matches(x[i], extremes[i]), scalar.number(i[axis], dtype), 0)

    dtype = reductions.position_type(x.shape[axis])
    return extremes, cumulative(Op.MAX, x.graph.map(x.shape, position, dtype), axis).to(DType.I64)
