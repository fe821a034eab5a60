"""Has each block of a product compute the product's row for itself, in place of the kernel that stored it.

That is usually a normalization. The block's threads share its work, and leave the row in shared memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from doccc.backend_cuda.merging.kernels import (
    Kernel,
    Temporaries,
    is_one_row_product,
    readers_of,
    split_preloads,
    with_suffix,
)
from doccc.backend_cuda.recipes.common import preloaded, round_up
from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Buffer, Load, Space
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.kinds import Kind
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, Region, Stmt
from doccc.ir.threads import ThreadLayout
from doccc.ir.transform import define, map_accesses, map_nests, may_fault, restate, result_of
from doccc.ir.traversal import postorder
from doccc.schedule.tiling import Span, element_axes

_MOST_ELEMENTS = 64  # of the row, for each thread
_MOST_SHARED_BYTES = 32 << 10
_MOST_WEIGHT_BYTES = 96 << 20  # A longer kernel hides the wait behind its first loads.
_MOST_OPERATIONS = 3  # for each weight that a block reads, which takes about as many
_PRELOAD_REGISTERS = 16


def with_prologues(kernels: Sequence[Kernel], temporaries: Temporaries) -> list[Kernel]:
    result: list[Kernel] = []
    for kernel in kernels:
        if result and (both := _with_prologue(result[-1], kernel, temporaries)):
            result[-1] = both
        else:
            result.append(kernel)
    return result


def _with_prologue(producer: Kernel, product: Kernel, temporaries: Temporaries) -> Kernel | None:
    region, loop = producer.region, product.loop
    if not (producer.loop and loop and loop.layout and not producer.guests and _is_one_row(region)):
        return None
    (row,) = region.outputs
    if not (temporaries.get(row.name, {-1}) <= product.positions and is_one_row_product(product.region)):
        return None
    uses = (read for nest in readers_of(loop.body, row) for read in nest.reads)
    if not all(isinstance(read, Load) for read in uses if read.buffer.name == row.name):
        return None
    if producer.reads & product.writes or not _pays(region, loop, loop.layout):
        return None

    shared = Buffer("row", (volume(element_axes(region)),), row.dtype, Space.SHARED)
    early, prologue = preloaded(
        list(_shared_out(region, loop.layout)), loop.layout, _PRELOAD_REGISTERS, [Space.CONSTANT]
    )
    nests = with_suffix([*early, *prologue], "_row")

    def in_shared_memory(nest: Nest) -> Nest:
        return map_accesses(nest, lambda buffer, at: (shared if buffer.name == row.name else buffer, at))

    body = map_nests(_before_readers(loop.body, row, nests), in_shared_memory)
    return product.with_guest(producer, replace(loop, body=body), frozenset({row.name}))


def _is_one_row(region: Region) -> bool:
    """Whether it fills one buffer in order, and any reduction in it takes that whole row."""
    axes = element_axes(region)
    if region.kind not in (Kind.MAP, Kind.REDUCTION) or len(axes) != 1 or len(region.outputs) != 1:
        return False
    is_whole = all(nest.all_axes in (axes, ()) for nest in region.nests)
    stores = [nest for nest in region.nests if not nest.buffer.is_private]
    is_in_order = all(nest.indices == axes and not nest.guard for nest in stores)
    return is_whole and is_in_order and not any(map(may_fault, region.nests))


def _pays(region: Region, product: Loop, layout: ThreadLayout) -> bool:
    width, (row,) = upper(volume(element_axes(region))), region.outputs
    fits = width <= _MOST_ELEMENTS * layout.threads and width * row.dtype.size <= _MOST_SHARED_BYTES
    weights = [buffer for buffer in Region((product,)).inputs if buffer.space is Space.CONSTANT]
    values = (nest.value for nest in region.nests if nest.all_axes)
    operations = width * sum(isinstance(node, Apply) for node in postorder(*values))
    for_each_block = sum(upper(buffer.size) for buffer in weights) // upper(product.axis.extent)
    is_short = sum(buffer.most_bytes for buffer in weights) <= _MOST_WEIGHT_BYTES
    return fits and is_short and operations <= _MOST_OPERATIONS * for_each_block


def _shared_out(region: Region, layout: ThreadLayout) -> Iterator[Nest]:
    """The region's nests, with each row of the block's threads at a piece of the region's row."""
    axes, pieces = element_axes(region), layout.threads // layout.per_row
    length = round_up(ceil_div(upper(volume(axes)), pieces), layout.per_row * layout.vector)
    piece, column = Axis(layout.rows[0], pieces), Axis(layout.columns[0], length)
    span = Span(axes, piece * length, column)
    for nest in region.nests:
        tile = replace(restate(nest, span.mapping, (piece, column)), guard=span.guard * bool(nest.all_axes))
        if not nest.over:
            yield tile
            continue
        name, other = nest.buffer.name, Axis("other", pieces)
        partial = define(f"{name}_piece", (piece,), tile.value, over=(column,), combiner=nest.combiner)
        exchanged = define(f"{name}_pieces", (piece,), result_of(partial), Space.SHARED)
        yield replace(partial, guard=tile.guard, sources=nest.sources)
        yield exchanged
        yield replace(nest, value=exchanged.buffer[other], over=(other,), multiply=None)


def _before_readers(body: Sequence[Stmt], row: Buffer, prologue: Sequence[Stmt]) -> Sequence[Stmt]:
    """Kernels that lie side by side each get a prologue, after the loads of their own weights."""
    if not readers_of(body, row):
        return body
    if not any(isinstance(statement, Loop) and statement.only_if for statement in body):
        early, rest = split_preloads(body)
        return (*early, *prologue, *rest)

    def with_own(part: Loop) -> Loop:
        return replace(part, body=tuple(_before_readers(part.body, row, prologue)))

    return [with_own(statement) if isinstance(statement, Loop) else statement for statement in body]
