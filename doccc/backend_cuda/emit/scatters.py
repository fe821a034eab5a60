"""Prints a thread's share of a scatter: plain stores at positions from data, or atomic updates."""

from doccc.backend_cuda.emit.nests import each_row, each_vector
from doccc.backend_cuda.emit.values import Context, Values
from doccc.codegen.c_text import C_TYPES
from doccc.ir.addressing import guard_of
from doccc.ir.expr import Gather, Update
from doccc.ir.index import Axis
from doccc.ir.nests import Nest


def emit_scatter(context: Context, nest: Nest) -> None:
    """The recipe has seen to it that the order of the threads cannot show."""
    with each_row(context, nest), each_vector(context, [nest]) as ((moved,), lane):
        stores = moved.scatter
        assert stores
        target = stores.old
        assert isinstance(target, Gather)
        values = Values(context, lane, moved.guard)
        values.prepare(target.position, stores.mask)
        if values.is_whole_row(target) and values.is_shared(stores.mask) and not stores.combiner:
            _store_row(context, values, stores, target, moved, lane)
            return
        values.prepare(stores.new)
        with context.loop(lane):
            position, mask, new = map(values.value, (target.position, stores.mask, stores.new))
            with context.out.block(f"if ({context.guard(moved.guard)})"):
                address = context.index(target.indices[0])
                place = _place(context, values, target, address, position)
                if stores.combiner:
                    store = (
                        f"doccc::atomic::{stores.combiner.value}({place}, {C_TYPES[stores.dtype]}({new}));"
                    )
                else:
                    context.out.line(f"const {C_TYPES[stores.dtype]} value = {new};")
                    store = f"doccc::store<1>({place}, &value);"
                context.out.line(f"if ({_wanted(context, target, mask)}) {store}")


def _store_row(
    context: Context, values: Values, stores: Update, target: Gather, nest: Nest, lane: Axis
) -> None:
    """Where the mask fails, the new values are not even loaded."""
    out = context.out
    with out.block(f"if ({values.common_guard(nest.guard)})"):
        place = _place(
            context, values, target, values.first(target.indices[0]), values.value(target.position)
        )
        with out.block(f"if ({_wanted(context, target, values.value(stores.mask))})"):
            values.declare_lanes(stores.new)
            out.line(f"doccc::store<{lane.extent}>({place}, lanes);")


def _place(context: Context, values: Values, target: Gather, address: str, position: str) -> str:
    """Prints the test of the position, which is made whatever the mask, and gives the element's address."""
    context.out.line(f"const int64_t offset = {address} + {values.checked_offset(target, position)};")
    return f"{target.buffer.name} + offset"


def _wanted(context: Context, target: Gather, mask: str) -> str:
    """An empty table has no element to stand in for a bad position."""
    has_rows = guard_of([target.limit - 1])
    return f"{mask} && {context.guard(has_rows)}" if has_rows else mask
