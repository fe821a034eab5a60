"""Grouped matrix products, of which mixtures of experts are made.

`ends` cuts one axis into consecutive groups, and says where each one ends. What lies past the last end
belongs to no group, and gives zeros.
"""

from dataclasses import replace

from doccc.frontend.graph import Point, Tensor
from doccc.frontend.ops import scalar, views
from doccc.frontend.sizes import require, require_equal, text
from doccc.ir.addressing import extents
from doccc.ir.expr import Expr, Load, cast, index_value, where
from doccc.ir.index import Index
from doccc.ir.operations import Op
from doccc.ir.transform import axes_for
from doccc.ir.types import DType


def matmul_by_rows(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each group of the rows of `x` times its own matrix.

    A row gathers its matrix inside the sum, so no other is read. `schedule/grouped.py` makes tiles of that.
    """
    (rows, depth), (count, own_depth, columns) = x.shape, matrices.shape
    require_equal(depth, own_depth, f"cannot multiply {text(x.shape)} by {text(matrices.shape)}")
    groups = _groups(ends, rows)
    require_equal(ends.shape[0], count, f"it has {text(ends.shape[0])} groups for {text(count)} matrices")

    graph, weights = x.graph, _with_depth_last(matrices)
    chosen = graph.map([rows], lambda i: scalar.smaller(groups[i], index_value(count - 1)), DType.I64)

    def term(i: Point, r: Point) -> Expr:
        return x[i[0], r[0]] * weights.gather((0, i[1], r[0]), 0, chosen[i[0]])

    sums = graph.reduce(Op.ADD, (rows, columns), [depth], term, x.dtype.value_type)
    return graph.map(
        sums.shape, lambda i: where(scalar.less(groups[i[0]], index_value(count)), sums[i], 0), x.dtype
    )


def matmul_by_depth(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """One product for each group of the depth, as the gradients of the experts' weights are."""
    (rows, depth), (own_depth, columns) = a.shape, b.shape
    require_equal(depth, own_depth, f"cannot multiply {text(a.shape)} by {text(b.shape)}")
    groups = _groups(ends, depth)

    def term(i: Point, r: Point) -> Expr:
        is_own = scalar.equal(groups[r], index_value(i[0]))
        return where(is_own, a[i[1], r[0]], 0) * where(is_own, b[r[0], i[2]], 0)

    return a.graph.reduce(Op.ADD, (ends.shape[0], rows, columns), [depth], term, a.dtype)


def _with_depth_last(matrices: Tensor) -> Tensor:
    """Linear layers' weights arrive as a transposed view. Undoing that spares two copies of them all."""
    matrix, depth, column = axes_for(matrices.shape)
    source, turned = (
        matrices.graph.seen_through_views(matrices[matrix, depth, column]),
        (matrix, column, depth),
    )
    if isinstance(source, Load) and source is replace(source.buffer, shape=extents(turned))[turned]:
        return Tensor(matrices.graph, source.buffer)
    return views.swap(matrices, 1, 2)


def _groups(ends: Tensor, length: Index) -> Tensor:
    """For each position, the number of groups that end at or before it."""
    require(ends.rank == 1 and ends.dtype.is_integer, "its offsets must be a vector of integers")

    def has_ended(i: Point, r: Point) -> Expr:
        return cast(scalar.less_equal(cast(ends[r], DType.I64), index_value(i[0])), DType.I64)

    return ends.graph.reduce(Op.ADD, [length], ends.shape, has_ended, DType.I64)
