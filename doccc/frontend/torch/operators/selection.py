"""Operators that sort, or whose results have a size that the data decide."""

import numpy as np

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import reductions, scalar, selection, sorting, views
from doccc.frontend.sizes import axis_of
from doccc.frontend.torch.call import Call, translates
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
    values, _, inverse, counts = selection.unique(views.flatten(x), 0)
    nothing = call.graph.full([0], 0, DType.I64)
    return [
        values,
        views.reshape(inverse, x.shape) if wants_inverse else nothing,
        counts if wants_counts else nothing,
    ]
