"""Operators that sort, or whose results have a size that the data decide."""

import numpy as np

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import indexing, reductions, scalar, selection, sorting, views
from doccc.frontend.sizes import axis_of
from doccc.frontend.torch.call import Call, Scalar, translates
from doccc.ir.expr import where
from doccc.ir.index import Index
from doccc.ir.operations import Op
from doccc.ir.types import DType


def _sorted(x: Tensor, dim: int, descending: bool, count: Index | None = None) -> tuple[Tensor, Tensor]:
    if not x.rank:
        return x, x.graph.size(0)
    return sorting.sort(x, dim, descending, count)


@translates("sort sort.stable")
def _sort(
    call: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True
) -> tuple[Tensor, Tensor]:
    return _sorted(x, dim, descending)


translates("argsort argsort.stable")(lambda *arguments, **options: _sort(*arguments, **options)[1])
translates("topk")(lambda call, x, k, dim, largest, is_sorted: _sorted(x, dim, largest, k))


@translates("kthvalue")
def _kth_value(call: Call, x: Tensor, k: Index, dim: int, keep: bool) -> list[Tensor]:
    if not x.rank:
        return list(_sorted(x, dim, False))
    picked = [views.strided(y, axis_of(dim, x.rank), k - 1, 1) for y in _sorted(x, dim, False, k)]
    return picked if keep else [views.squeeze(y, [dim]) for y in picked]


@translates("median.dim")
def _median(call: Call, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    """The lower of two middle elements; or the first NaN, if there is one."""
    x = views.never_empty(x, dim) if x.rank else x
    value, place = _kth_value(call, x, (x.shape[dim] + 1) // 2 if x.rank else 1, dim, keep)
    if not (x.rank and x.dtype.is_float):
        return [value, place]
    has_nan = pointwise(scalar.is_nan, reductions.reduce(Op.MAX, x, [dim], keep))
    first_nan = reductions.arg_extreme(Op.MAX, x, dim, keep)
    return [pointwise(where, has_nan, np.nan, value), pointwise(where, has_nan, first_nan, place)]


@translates("nanmedian.dim mode")
def _typical(call: Call, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    if not x.rank:
        return list(_sorted(x, dim, False))
    find = sorting.mode if call.operator == "mode" else sorting.median_of_numbers
    return [y if keep else views.squeeze(y, [dim]) for y in find(views.never_empty(x, dim), dim)]


@translates("searchsorted.Tensor searchsorted.Scalar")
def _search(
    call: Call,
    table: Tensor,
    values: Tensor | Scalar,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    table = indexing.take_along(table, sorter, table.rank - 1) if sorter else table
    keys, sought = (call.tensor(x, call.common_type) for x in (table, values))
    return sorting.search(keys, sought, after_equals=right or side == "right").to(call.dtype)


translates("bucketize.Tensor")(lambda call, x, table, **options: _search(call, table, x, **options))
translates("nanmedian")(lambda call, x: _typical(call, views.flatten(x), 0, False)[0])
translates("median")(lambda call, x: _median(call, views.flatten(x), 0, False)[0])
translates("masked_select")(lambda call, x, mask: selection.masked(x, mask))
translates("where nonzero_numpy")(lambda call, x: selection.nonzero(x if x.rank else views.flatten(x)))


@translates("nonzero")
def _nonzero(call: Call, x: Tensor) -> Tensor:
    if x.rank:
        return views.stack(selection.nonzero(x), 1)
    return call.graph.full((*selection.positions_of(x).shape, 0), 0, DType.I64)


@translates("_unique2")
def _unique(call: Call, x: Tensor, is_sorted: bool, wants_inverse: bool, wants_counts: bool) -> list[Tensor]:
    return _distinct(call, x, wants_inverse, wants_counts, None)


@translates("unique_dim")
def _unique_slices(call: Call, x: Tensor, dim: int, is_sorted: bool, *wants: bool) -> list[Tensor]:
    return _distinct(call, x, True, True, dim)


@translates("unique_consecutive")
def _distinct(
    call: Call, x: Tensor, wants_inverse: bool, wants_counts: bool, dim: int | None
) -> list[Tensor]:
    """The inverse and the counts are empty unless they are asked for. Along a `dim` they always are given."""
    find = selection.runs if call.operator == "unique_consecutive" else selection.unique
    if dim is not None:
        values, _, inverse, counts = find(x, axis_of(dim, x.rank))
        return [values, inverse, counts]
    values, _, inverse, counts = find(views.flatten(x), 0)
    nothing = call.graph.full([0], 0, DType.I64)
    return [
        values,
        views.reshape(inverse, x.shape) if wants_inverse else nothing,
        counts if wants_counts else nothing,
    ]
