"""The functions of whole rows that stay in one piece until they are scheduled, and their meaning in NumPy."""

from enum import Enum

import numpy as np

from doccc.ir.operations import Op
from doccc.ir.types import Array, DType


class RowFunction(Enum):
    """A scan gives the running totals of a row. The others give positions in it.

    A sort is stable. It takes -0.0 and 0.0 as equal, and every NaN as larger than any number.
    NONZERO gives the number of elements that are true, and then where they lie. What follows those is
    unspecified, and must not be read.
    """

    CUMSUM = "cumsum"
    CUMPROD = "cumprod"
    CUMMAX = "cummax"  # CUMMAX and CUMMIN propagate NaN
    CUMMIN = "cummin"
    LOGCUMSUMEXP = "logcumsumexp"
    ARGSORT = "argsort"
    ARGSORT_DESCENDING = "argsort_descending"
    NONZERO = "nonzero"

    @property
    def is_scan(self) -> bool:
        return self in _SCANS

    @property
    def is_sort(self) -> bool:
        return self in (RowFunction.ARGSORT, RowFunction.ARGSORT_DESCENDING)


LONGEST_SORTED_ROW = (1 << 31) - 1  # so that a position and a 32-bit key share one word

SCANS_BY_COMBINER = {
    Op.ADD: RowFunction.CUMSUM,
    Op.MUL: RowFunction.CUMPROD,
    Op.MAX: RowFunction.CUMMAX,
    Op.MIN: RowFunction.CUMMIN,
}

_SCANS: dict[RowFunction, np.ufunc] = {
    RowFunction.CUMSUM: np.add,
    RowFunction.CUMPROD: np.multiply,
    RowFunction.CUMMAX: np.maximum,
    RowFunction.CUMMIN: np.minimum,
    RowFunction.LOGCUMSUMEXP: np.logaddexp,
}


def compute_rows(function: RowFunction, rows: Array, dtype: DType) -> Array:
    """The function of each row along the last axis. A scan of floats keeps its totals in float64."""
    if function.is_scan:
        totals = np.float64 if dtype.is_float else dtype.numpy
        with np.errstate(all="ignore"):
            return dtype.round(_SCANS[function].accumulate(rows, -1, totals))
    if function is RowFunction.ARGSORT:
        return np.argsort(rows, kind="stable")
    if function is RowFunction.ARGSORT_DESCENDING:
        # Both reversals together keep equal elements in their order.
        from_end = np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
        return np.asarray(rows.shape[-1] - 1 - from_end)
    counts = np.count_nonzero(rows, -1, keepdims=True)
    return np.concatenate([counts, np.argsort(rows == 0, kind="stable")], -1)
