"""Embeddings that are combined in bags."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import indexing, prefix, reductions, scalar, updates, views
from doccc.frontend.ops.checks import check
from doccc.frontend.sizes import or_empty
from doccc.frontend.torch.call import Call, translates
from doccc.ir.expr import Collisions, Expr, cast, holds, index_value, where
from doccc.ir.index import Index, maximum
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
    is_even = bags == offsets.shape[0] != 0 and _are_even(*call.node.args[1:3])
    collect = partial(_in_even_bags, bags) if is_even else _collector(offsets, bags, indices.shape[0])
    is_present = None  # as long as all the indices are
    if has_last_offset:
        is_present = _before_end(indices, offsets)
        indices = pointwise(where, is_present, indices, 0)
    rows = indexing.take(table, indices, 0).widened()
    rows = rows * views.along(weights.widened(), 0, 2) if weights else rows
    if padding is not None and call.operator == "embedding_bag":  # the others have -1 for none
        padding %= table.shape[0]
    has_padding = padding not in (None, -1)
    if padding is not None and has_padding:
        differs = pointwise(scalar.not_equal, indices, call.tensor(padding, indices.dtype))
        is_present = pointwise(scalar.both, is_present, differs) if is_present else differs
    if is_present:
        rows = pointwise(where, views.along(is_present, 0, 2), rows, identity(op, rows.dtype))
    result = collect(op, rows)
    if mode != _SUM:
        if is_present and has_padding:
            counts = collect(Op.ADD, views.along(is_present.to(DType.I32), 0, 2))
        elif is_even:
            counts = call.graph.size(indices.shape[0] // maximum(bags, 1))
        else:
            counts = views.along(_lengths(offsets, bags, indices.shape[0]), 0, 2)
        result = result / counts.to(result.dtype) if mode == _MEAN else result
        result = pointwise(where, counts.to(DType.BOOL), result, 0)
    return result, None, None, None


def _before_end(indices: Tensor, offsets: Tensor) -> Tensor:
    """Which indices lie in a bag. A last offset ends the last bag, and may leave some over."""

    def value(i: Point) -> Expr:
        return scalar.less(index_value(i[0]), cast(offsets[offsets.shape[0] - 1], DType.I64))

    return indices.graph.map(indices.shape, value, DType.BOOL)


def _check_offsets(offsets: Tensor, count: Index) -> None:
    def is_in_order(i: Point) -> Expr:
        offset = cast(offsets[i], DType.I64)
        previous = cast(offsets.load([i[0] - 1], [i[0] - 1]), DType.I64)
        most = where(holds([i[0] - 1]), index_value(count), 0)
        return scalar.both(scalar.less_equal(previous, offset), scalar.less_equal(offset, most))

    complaint = "the offsets must start at 0, never fall, and not pass the number of indices"
    check(offsets.graph.map(offsets.shape, is_in_order, DType.BOOL), complaint)


def _lengths(offsets: Tensor, bags: Index, count: Index) -> Tensor:
    def length(i: Point) -> Expr:
        has_end = [offsets.shape[0] - 2 - i[0]]
        end = where(holds(has_end), cast(offsets.load([i[0] + 1], has_end), DType.I64), index_value(count))
        return end - cast(offsets[i], DType.I64)

    return offsets.graph.map([bags], length, DType.I64)


def _in_even_bags(bags: Index, op: Op, rows: Tensor) -> Tensor:
    return reductions.reduce(op, views.reshape(rows, (bags, -1, rows.shape[1])), [1], keep=False)


def _collector(offsets: Tensor, bags: Index, count: Index) -> Callable[[Op, Tensor], Tensor]:
    """What combines, from a row for each index, the rows of each bag."""
    _check_offsets(offsets, count)
    owners = views.along(_owners(offsets, bags, count), 0, 2)

    def scattered(op: Op, rows: Tensor) -> Tensor:
        empty = rows.graph.full((bags, rows.shape[1]), identity(op, rows.dtype), rows.dtype)
        return updates.scatter(empty, owners, rows, 0, op, Collisions.ADJACENT) if bags != 0 else empty

    return scattered


def _owners(offsets: Tensor, bags: Index, count: Index) -> Tensor:
    """Each index's bag is the number of bags, after the first, that begin at it or before it."""
    graph, later = offsets.graph, or_empty(bags - 1)
    starts = graph.map([later], lambda i: offsets[i[0] + 1], offsets.dtype)
    zeros, ones = graph.full([count + 1], 0, DType.I32), graph.full([later], 1, DType.I32)
    beginning = updates.scatter(zeros, starts, ones, 0, Op.ADD)
    return prefix.cumulative(Op.ADD, views.strided(beginning, 0, 0, count), 0)


def _are_even(indices: Any, offsets: Any) -> bool:
    """Whether these nodes are as PyTorch makes them for a matrix of indices."""
    if offsets.target is not torch.ops.aten.arange.start_step or offsets.args[0] != 0:
        return False
    step = torch.fx.map_arg((*offsets.args, 1)[2], lambda node: node.meta["val"])
    return bool(statically_known_true(step * offsets.meta["val"].shape[0] == indices.meta["val"].shape[0]))
