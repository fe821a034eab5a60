"""Stages the rows that packed weights multiply: as they are, or as int8 with a scale for each block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.ir.addressing import Guard
from doccc.ir.expr import Expr, apply, cast
from doccc.ir.index import Axis, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import define, result_of
from doccc.ir.types import DType
from doccc.schedule.packed_weights import Weight

_HIGHEST = 127  # The microkernels count on never meeting -128.
_LEAST_PEAK = 1e-36  # _HIGHEST over this is still finite.


@dataclass(frozen=True)
class StagedRows:
    """Bytes come with their block's scale and mean, and floats with neither."""

    nests: tuple[Nest, ...]
    value: Expr
    scale: Expr | None = None
    mean: Expr | None = None

    def times(self, weight: Weight) -> Expr:
        """A term whose sum over a block is that of the row's elements times the weights."""
        if self.scale is None or self.mean is None:
            return self.value * (weight.level - weight.zero) * weight.scale
        return (self.value * weight.level - self.mean * weight.zero) * self.scale * weight.scale


def float_rows(value: Expr, axes: Sequence[Axis], guard: Guard) -> StagedRows:
    copy = replace(define("row_values", axes, value), guard=guard)
    return StagedRows((copy,), result_of(copy))


def byte_rows(value: Expr, axes: Sequence[Axis], guard: Guard) -> StagedRows:
    """The last axis is a block's. A NaN or an infinity stays in its scale, and so reaches its own row."""
    *blocks, inner = axes
    peaks = define("row_peaks", blocks, apply(Op.ABS, value), over=[inner], combiner=Op.MAX)
    scales = define("row_scales", blocks, result_of(peaks) / _HIGHEST)
    inverses = define("row_inverses", blocks, _HIGHEST / apply(Op.MAX, result_of(peaks), _LEAST_PEAK))
    values = define("row_values", axes, cast(apply(Op.RINT, value * result_of(inverses)), DType.I8))
    sums = define("row_sums", blocks, cast(result_of(values), DType.I32), over=[inner], combiner=Op.ADD)
    return StagedRows(
        tuple(replace(nest, guard=guard) for nest in (peaks, scales, inverses, values, sums)),
        value=cast(result_of(values), DType.F32),
        scale=result_of(scales),
        mean=cast(result_of(sums), DType.F32) / upper(inner.extent),
    )
