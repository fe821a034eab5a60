"""Asks L2 for what a persistent block's next epilogue will load, such as a residual.

TMA runs ahead for a product's factors, but the epilogue loads its own operands only when it needs them.
After a shallow product, nothing else would hide the latency of the device's memory. Only bytes are asked for:
wider types have enough loads in flight to be bound by its bandwidth.
"""

from collections.abc import Iterable
from dataclasses import replace

from doccc.backend_cuda.emit.nests import each_row, each_vector
from doccc.backend_cuda.emit.values import Context, Values
from doccc.ir.addressing import guard_of
from doccc.ir.expr import Load, Space
from doccc.ir.index import Axis, axes_of
from doccc.ir.nests import Nest

_LIKELY_IN_L2 = 8 << 20  # bytes


def prefetch_next_tile(context: Context, tile: Axis, epilogue: Iterable[Nest]) -> None:
    """`tile` is the axis along which the block goes on, by the number of blocks at a time."""
    loads = [
        replace(nest, value=read)
        for nest in epilogue
        if len(nest.axes) == 2 and not nest.over
        for read in nest.reads
        if isinstance(read, Load) and _comes_from_afar(read, nest)
    ]
    if not loads:
        return
    context.out.line(f"const {context.index_type} next_tile = {tile} + doccc::block_count();")
    with context.out.block(f"if (next_tile < {context.index(tile.extent)})"):
        context.bind(tile, "next_tile")
        for nest in loads:
            _prefetch(context, nest)


def _comes_from_afar(read: Load, nest: Nest) -> bool:
    is_large = read.buffer.space is Space.GLOBAL and read.buffer.most_bytes > _LIKELY_IN_L2
    return is_large and read.buffer.dtype.size == 1 and axes_of(read.address) >= set(nest.axes)


def _prefetch(context: Context, nest: Nest) -> None:
    with each_row(context, nest), each_vector(context, [nest]) as ((moved,), lane):
        read = moved.value
        if not isinstance(read, Load):
            return
        guard = guard_of(read.guard + moved.guard)
        values = Values(context, lane, guard)
        if values.is_whole(read.address, guard):
            address = f"{read.buffer.name} + ({values.first(read.address)})"
            context.out.line(f"if ({values.common_guard(guard)}) doccc::prefetch_to_l2({address});")
