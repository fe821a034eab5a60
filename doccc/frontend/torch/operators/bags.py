"""Embeddings that are combined in bags."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import indexing, reductions, scalar, views
from doccc.frontend.ops.checks import check
from doccc.frontend.sizes import or_empty
from doccc.frontend.torch.call import Call, translates
from doccc.ir.expr import Expr, cast, holds, index_value, where
from doccc.ir.index import Index
from doccc.ir.operations import Op, identity
from doccc.ir.types import DType

_SUM, _MEAN, _MAX = range(3)


@translates("embedding_bag embedding_bag.padding_idx _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    call: Call,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scales_gradient: bool,
    mode: int,
    _is_sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: Index | None = None,
) -> tuple[Tensor, None, None, None]:
    """Padding is left out of its bag, and an empty bag gives zeros."""
    bags, op = offsets.shape[0] - has_last_offset, Op.MAX if mode == _MAX else Op.ADD
    collect = _collector(call, indices, offsets, bags)
    is_in_bag = _before_end(indices, offsets, has_last_offset)
    rows = indexing.take(table, pointwise(where, is_in_bag, indices, 0), 0).widened()
    rows = rows * views.along(weights.widened(), 0, 2) if weights else rows
    if padding is not None and call.operator == "embedding_bag":  # the others have -1 for none
        padding %= table.shape[0]
    absent = call.tensor(-1 if padding is None else padding, indices.dtype)
    is_present = pointwise(scalar.both, is_in_bag, pointwise(scalar.not_equal, indices, absent))
    is_present = views.along(is_present, 0, 2)
    result = collect(op, pointwise(where, is_present, rows, identity(op, rows.dtype)))
    if mode != _SUM:
        counts = collect(Op.ADD, is_present.to(rows.dtype))
        result = pointwise(where, counts.to(DType.BOOL), result / counts if mode == _MEAN else result, 0)
    return result, None, None, None


def _before_end(indices: Tensor, offsets: Tensor, has_last_offset: bool) -> Tensor:
    """Which indices lie in a bag. A last offset ends the last bag, and may leave some over."""

    def value(i: Point) -> Expr:
        return scalar.less(index_value(i[0]), cast(offsets[offsets.shape[0] - 1], DType.I64))

    graph = indices.graph
    return graph.map(indices.shape, value, DType.BOOL) if has_last_offset else graph.full((), 1, DType.BOOL)


def _check_offsets(offsets: Tensor, count: Index) -> None:
    def is_in_order(i: Point) -> Expr:
        offset = cast(offsets[i], DType.I64)
        previous = cast(offsets.load([i[0] - 1], [i[0] - 1]), DType.I64)
        most = where(holds([i[0] - 1]), index_value(count), 0)
        return scalar.both(scalar.less_equal(previous, offset), scalar.less_equal(offset, most))

    complaint = "the offsets must start at 0, never fall, and not pass the number of indices"
    check(offsets.graph.map(offsets.shape, is_in_order, DType.BOOL), complaint)


def _collector(call: Call, indices: Tensor, offsets: Tensor, bags: Index) -> Callable[[Op, Tensor], Tensor]:
    """What combines, from a row for each index, the rows of each bag."""

    def has_begun(i: Point, r: Point) -> Expr:
        return cast(scalar.greater_equal(index_value(i[0]), cast(offsets[r[0] + 1], DType.I64)), DType.I64)

    def in_even_bags(op: Op, rows: Tensor) -> Tensor:
        return reductions.reduce(op, views.reshape(rows, (bags, -1, rows.shape[1])), [1], keep=False)

    def scattered(op: Op, rows: Tensor) -> Tensor:
        empty = call.graph.full((bags, rows.shape[1]), identity(op, rows.dtype), rows.dtype)
        return indexing.scatter(empty, views.along(owners, 0, 2), rows, 0, op)

    if bags == offsets.shape[0] != 0 and _are_even(*call.node.args[1:3]):
        return in_even_bags
    _check_offsets(offsets, indices.shape[0])
    owners = call.graph.reduce(Op.ADD, indices.shape, [or_empty(bags - 1)], has_begun, DType.I64)
    return scattered


def _are_even(indices: Any, offsets: Any) -> bool:
    """Whether these nodes are as PyTorch makes them for a matrix of indices."""
    if offsets.target is not torch.ops.aten.arange.start_step or offsets.args[0] != 0:
        return False
    step = torch.fx.map_arg((*offsets.args, 1)[2], lambda node: node.meta["val"])
    return bool(statically_known_true(step * offsets.meta["val"].shape[0] == indices.meta["val"].shape[0]))
