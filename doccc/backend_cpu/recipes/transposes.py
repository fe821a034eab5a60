"""Transposes the accesses of a tile that run across its vectors, with the transposing microkernel."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.lanes import HELD_TYPES, is_rectangle, lane_stride, lane_type
from doccc.ir.addressing import ravel, stride
from doccc.ir.expr import Expr, Load
from doccc.ir.index import Axis, Index, axes_of, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Stmt, Tile
from doccc.ir.transform import define, reindex, result_of
from doccc.ir.traversal import replace_nodes
from doccc.ir.types import DType

TRANSPOSE, INTERLEAVE = "transpose", "interleave"


def with_transposes(nests: Iterable[Nest], chip: Chip) -> list[Stmt]:
    return [
        statement for nest in nests for statement in _transposed(nest, f"transposed_{nest.buffer.name}", chip)
    ]


def transposed_lanes(dtype: DType) -> DType:
    """The type that sets the width of the lanes in which `dtype` is transposed. Bytes are widened for it."""
    return DType.F64 if dtype.size == DType.F64.size else DType.F32


def _transposed(nest: Nest, name: str, chip: Chip) -> Iterator[Stmt]:
    if nest.combiner or len(nest.axes) < 2 or not lane_type(nest) or nest.value.dtype is DType.BOOL:
        yield nest
        return
    width = transposed_lanes(nest.value.dtype)
    last, lanes = nest.axes[-1], chip.lanes(width)
    nest = _with_long_runs(nest, lanes)
    replacements: dict[Expr, Expr] = {}
    for read in nest.reads:
        if not isinstance(read, Load) or read.dtype not in HELD_TYPES[width] - {DType.BOOL}:
            continue
        if along := _crosses(read.address, nest, lanes):
            axes = [axis for axis in nest.axes if axis in axes_of(read.address, *read.guard, *nest.guard)]
            transposed = replace(define(f"{name}_{len(replacements)}", axes, read), guard=nest.guard)
            if nest.value is read and _is_plain_store(nest, last, lanes):
                yield from _copy(nest, name, along, last, lanes)
                return
            yield from _copy(transposed, f"{transposed.buffer.name}_read", along, last, lanes)
            replacements[read] = result_of(transposed)
    nest = replace(nest, value=replace_nodes(nest.value, replacements))

    address = ravel(nest.indices, nest.buffer.shape)
    along = _crosses(address, nest, lanes) or _crosses(address, nest, lanes, step=2)
    if along is None:
        yield nest
    elif _is_plain_store(nest, along, lanes):
        yield from _copy(nest, name, last, along, lanes)
    else:
        transposed = replace(define(f"{name}_stored", _ending(nest, along), nest.value), guard=nest.guard)
        yield from _copy(transposed, name, last, along, lanes)
        yield replace(nest, axes=transposed.axes, value=result_of(transposed))


def _with_long_runs(nest: Nest, lanes: int) -> Nest:
    """Joins a short axis along which the store is contiguous with the axis that continues it.

    A pixel shuffle has such a pair: a pixel's phase, and its cell.
    """
    address, guarded = ravel(nest.indices, nest.buffer.shape), axes_of(*nest.guard)
    free = [axis for axis in nest.axes[:-1] if isinstance(axis.extent, int) and axis not in guarded]
    for low, high in itertools.permutations(free, 2):
        is_run = stride(address, low) == 1 and stride(address, high) == low.extent
        if is_run and 1 < upper(low.extent) < lanes // 2 and not nest.buffer.is_private:
            both = Axis(f"{high.name}_{low.name}", high.extent * low.extent)
            axes = (both if axis is high else axis for axis in nest.axes if axis is not low)
            joined = reindex(nest, {high: both // low.extent, low: both % low.extent}, axes, ())
            return joined if _crosses(ravel(joined.indices, nest.buffer.shape), joined, lanes) else nest
    return nest


def _crosses(address: Index, nest: Nest, lanes: int, step: int = 1) -> Axis | None:
    """The axis along which `address` moves by `step`, if it jumps along the nest's last one."""
    last = nest.axes[-1]
    if lane_stride(address, last, lanes) in (0, 1):
        return None
    for axis in nest.axes[:-1]:
        is_worth = 2 * min(upper(axis.extent), lanes) * min(upper(last.extent), lanes) >= lanes * lanes // 2
        if lane_stride(address, axis, lanes) == step and is_worth and is_rectangle(nest.guard, axis, last):
            return axis
    return None


def _is_plain_store(nest: Nest, axis: Axis, lanes: int) -> bool:
    address = ravel(nest.indices, nest.buffer.shape)
    return nest.buffer.dtype is nest.value.dtype and lane_stride(address, axis, lanes) == 1


def _copy(nest: Nest, name: str, source: Axis, target: Axis, lanes: int) -> Iterator[Stmt]:
    """Computes the nest's value along `source`, and stores it along `target`."""
    value = nest.value
    is_plain = isinstance(value, Load) and not value.guard and value.buffer.dtype is value.dtype
    if not (is_plain and isinstance(value, Load) and lane_stride(value.address, source, lanes) == 1):
        computed = replace(define(name, _ending(nest, source), value), guard=nest.guard)
        yield computed
        value = result_of(computed)
    yield Tile(TRANSPOSE, replace(nest, axes=_ending(nest, source, target), value=value))


def _ending(nest: Nest, *last: Axis) -> tuple[Axis, ...]:
    return (*(axis for axis in nest.axes if axis not in last), *last)
