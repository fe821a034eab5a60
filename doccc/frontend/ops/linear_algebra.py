"""Factorizations of small dense matrices, a column at a time, for a whole batch at once and in float64."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import control, reductions, scalar, views
from doccc.frontend.sizes import broadcast, require, require_equal, text
from doccc.ir.expr import Expr, holds, index_value, where
from doccc.ir.index import Index
from doccc.ir.operations import Op
from doccc.ir.types import DType

_MOST_UNROLLED = 4  # columns, as of a pose or a homography


class Elimination(NamedTuple):
    """The determinant is the product of the `pivots` and the `sign`. A zero pivot spoils the `solution`."""

    pivots: Tensor
    sign: Tensor
    solution: Tensor


def _order(matrices: Tensor) -> Index:
    complaint = f"it needs square matrices, not {text(matrices.shape)}"
    require(matrices.rank >= 2, complaint)
    require_equal(matrices.shape[-2], matrices.shape[-1], complaint)
    return matrices.shape[-1]


def _for_each_column(
    order: Index, state: Sequence[Tensor], step: Callable[[Index, Sequence[Tensor]], Sequence[Tensor]]
) -> Sequence[Tensor]:
    if not isinstance(order, int) or order > _MOST_UNROLLED:
        return control.loop(state[0].graph, order, state, lambda k, old: control.Iteration(step(k, old)))[0]
    for column in range(order):
        state = step(column, state)
    return state


def _are_equal(a: Index, b: Index) -> Expr:
    return holds([a - b, b - a])


def identity_like(matrices: Tensor) -> Tensor:
    shape, dtype = [_order(matrices)] * 2, matrices.dtype
    return matrices.graph.map(shape, lambda i: where(_are_equal(*i), scalar.number(1, dtype), 0), dtype)


def eliminate(matrices: Tensor, right: Tensor | None = None) -> Elimination:
    """Gauss-Jordan elimination with partial pivoting, which solves `matrices @ solution = right`."""
    graph, order = matrices.graph, _order(matrices)
    right = right or graph.full([order, 0], 0, DType.F64)
    batch = broadcast(matrices.shape[:-2], right.shape[:-2])
    parts = [views.expand(x.to(DType.F64), (*batch, *x.shape[-2:])) for x in (matrices, right)]
    start = views.concat(parts, -1), graph.full(batch, 1, DType.F64)
    reduced, sign = _for_each_column(order, start, _eliminate_column)
    pivots = views.diagonal(reduced, 0, -2, -1)
    pivots = views.strided(pivots, pivots.rank - 1, 0, order)
    solution = views.strided(reduced, reduced.rank - 1, order, right.shape[-1]) / views.unsqueeze(
        pivots, [-1]
    )
    return Elimination(pivots, sign, solution)


def _eliminate_column(k: Index, state: Sequence[Tensor]) -> Sequence[Tensor]:
    system, sign = state
    graph, rows = system.graph, system.rank - 2
    sizes = graph.map(
        system.shape[:-1],
        lambda i: where(holds([i[-1] - k]), scalar.absolute(system[(*i, k)]), -1),
        DType.F64,
    )
    largest = reductions.arg_extreme(Op.MAX, sizes, -1, keep=False)

    def swapped_element(i: Point) -> Expr:
        row, pivot_row = index_value(i[-2]), largest[i[:-2]]
        other = where(scalar.equal(row, pivot_row), index_value(k), row)
        return system.gather(i, rows, where(_are_equal(i[-2], k), pivot_row, other))

    def reduced_element(i: Point) -> Expr:
        *batch, row, column = i
        pivot = swapped[(*batch, k, k)]
        less = swapped[i] - swapped[(*batch, row, k)] / pivot * swapped[(*batch, k, column)]
        is_kept = scalar.either(_are_equal(row, k), scalar.equal(pivot, 0))
        return where(is_kept, swapped[i], where(_are_equal(column, k), 0, less))

    swapped = graph.map(system.shape, swapped_element, DType.F64)
    sign = pointwise(lambda old, row: where(scalar.equal(row, index_value(k)), old, -old), sign, largest)
    return graph.map(system.shape, reduced_element, DType.F64), sign


def determinant(matrices: Tensor) -> Tensor:
    pivots, sign, _ = eliminate(matrices)
    return (reductions.reduce(Op.MUL, pivots, [-1], keep=False) * sign).to(matrices.dtype)


def cholesky(matrices: Tensor) -> Tensor:
    """The lower factor, from the lower triangle. Positive definiteness makes its diagonal positive."""

    def step(k: Index, state: Sequence[Tensor]) -> Sequence[Tensor]:
        (rest,) = state
        own = rest.graph.map(
            rest.shape[:-1], lambda i: rest[(*i, k)] / scalar.sqrt(rest[(*i[:-1], k, k)]), DType.F64
        )

        def element(i: Point) -> Expr:
            *batch, row, column = i
            later = rest[i] - own[(*batch, row)] * own[(*batch, column)]
            return where(
                holds([column - k - 1]), later, where(_are_equal(column, k), own[(*batch, row)], rest[i])
            )

        return [rest.graph.map(rest.shape, element, DType.F64)]

    (factor,) = _for_each_column(_order(matrices), [matrices.to(DType.F64)], step)
    return views.triangle(factor, 0, upper=False).to(matrices.dtype)
