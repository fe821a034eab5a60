"""Embeddings that are combined in bags."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import indexing, reductions, scalar, views
from doccc.frontend.sizes import or_empty
from doccc.frontend.torch.call import Call, translates
from doccc.ir.expr import Expr, cast, index_value, where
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
    rows = indexing.take(table, indices, 0).widened()
    rows = rows * views.along(weights.widened(), 0, 2) if weights else rows
    if padding is not None and call.operator == "embedding_bag":  # the others have -1 for none
        padding %= table.shape[0]
    absent = call.tensor(-1 if padding is None else padding, indices.dtype)
    is_padding = pointwise(scalar.equal, views.along(indices, 0, 2), absent)
    result = collect(op, pointwise(where, is_padding, identity(op, rows.dtype), rows))
    if mode != _SUM:
        counts = collect(Op.ADD, pointwise(scalar.invert, is_padding).to(rows.dtype))
        result = pointwise(where, counts.to(DType.BOOL), result / counts if mode == _MEAN else result, 0)
    return result, None, None, None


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
    owners = call.graph.reduce(Op.ADD, indices.shape, [or_empty(bags - 1)], has_begun, DType.I64)
    return scattered


def _are_even(indices: Any, offsets: Any) -> bool:
    """Whether these nodes are as PyTorch makes them for a matrix of indices."""
    if offsets.target is not torch.ops.aten.arange.start_step or offsets.args[0] != 0:
        return False
    step = torch.fx.map_arg((*offsets.args, 1)[2], lambda node: node.meta["val"])
    return bool(statically_known_true(step * offsets.meta["val"].shape[0] == indices.meta["val"].shape[0]))
