"""Describes a region by a vector, so that regions which want the same schedule lie close together."""

import math
from collections.abc import Iterable

from msgspec import Struct

from doccc.ir.addressing import mean_stride, volume
from doccc.ir.expr import Expr, Load
from doccc.ir.index import Axis, upper
from doccc.ir.kinds import Kind
from doccc.ir.traversal import accesses, axes_in
from doccc.report import work
from doccc.runtime.formulas import value_of
from doccc.schedule.tiling import element_axes
from doccc.tuner.workload import Workload


class Features(Struct, frozen=True):
    """Regions of different families are never neighbours. A unit of the vector is about a doubling."""

    family: str
    vector: tuple[float, ...]

    def distance(self, other: "Features") -> float:
        return math.dist(self.vector, other.vector) if self.family == other.family else math.inf


def features_of(workload: Workload) -> Features:
    region, kind = workload.region, workload.region.kind
    anchor, attention = region.nests[0], region.attention
    contraction = attention.scores if attention else region.contraction
    if contraction:
        groups = (contraction.batch, contraction.rows, contraction.columns, contraction.depth)
        operand = contraction.left
    else:
        axes = element_axes(region)
        groups, operand = (axes[:-2], axes[-2:-1], axes[-1:], anchor.over), anchor.value
    batch, rows, columns, depth = map(_size, groups)
    flops, traffic = (value_of(f, {}) for f in (work.operations(region, ()), work.traffic(region, kind, ())))
    vector = (
        batch / 2,
        rows,
        columns,
        depth,
        _reuse(operand),
        _stride(operand, groups[3][-1:] or groups[2][-1:]) / 2,
        math.log2((flops + 1) / (traffic + 1)) / 2,
        math.log2(len(region.buffers)) / 2,
    )
    traits = (
        kind.value,
        work.arithmetic(region, kind) if kind is not Kind.MAP else region.outputs[0].dtype,
        "rows" if region.row_axes else "elements",
        f"{len(workload.signature.all_dims)} ranges",
    )
    return Features(" ".join(map(str, traits)), vector)


def _size(axes: Iterable[Axis]) -> float:
    return math.log2(max(upper(volume(axes)), 1))


def _reuse(value: Expr) -> float:
    """How often a window reads each element: its taps, over the area of its stride."""
    loads = [read for read in accesses(value) if not read.buffer.is_private]
    return max(
        (_size(axes_in(read)) - math.log2(max(upper(read.buffer.size), 1)) for read in loads), default=0
    )


def _stride(value: Expr, axes: Iterable[Axis]) -> float:
    loads = [read for read in accesses(value) if isinstance(read, Load)]
    strides = (mean_stride(read.address, axis) for read in loads for axis in axes)
    return math.log2(max([1, *strides]))
