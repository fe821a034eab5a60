"""Asks early for memory that is walked in an order which the processor's own prefetcher does not follow."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.scalars import scalar
from doccc.backend_cpu.emit.scope import Scope
from doccc.backend_cpu.lanes import lane_stride
from doccc.ir.addressing import guard_of, ravel, stride, volume
from doccc.ir.expr import Buffer, Expr, Gather, Load, load
from doccc.ir.index import Axis, Index, axes_of, minimum, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.products import unwidened
from doccc.ir.transform import define, may_fault
from doccc.ir.traversal import accesses, axes_in, rewrite
from doccc.schedule.windows import find_windows

Place = tuple[Buffer, Index]

_LONGEST_STRIDE = 2
_POSITIONS_AHEAD = 24  # a whole number of points, if each has up to four coordinates
_MOST_ROW_BYTES = 1024  # the processor follows a longer row by itself


def new_places(nests: Iterable[Nest], pixel: Axis, chip: Chip) -> Iterator[Place]:
    """The vectors that a point of a stencil is the first to touch, in buffers too large for the cache."""
    for nest in nests:
        places = [(nest.buffer, ravel(nest.indices, nest.buffer.shape))]
        for read in (read for read in nest.reads if isinstance(read, Load)):
            places += [(read.buffer, address) for address in _newly_read(read, nest, pixel)]
        yield from (place for place in places if _is_streamed(place, pixel, nest.axes[-1], chip))


def _newly_read(read: Load, nest: Nest, pixel: Axis) -> Iterator[Index]:
    """Earlier windows have read all but the last taps, if they move alike along each axis."""
    _, windows = find_windows(read, [pixel], nest.over[-1:])
    count = min(windows[0].stride, _LONGEST_STRIDE) if windows else 1
    for taps in product(*([tap.extent - 1 - back for back in range(count)] for tap in nest.over)):
        yield substitute(read.address, dict(zip(nest.over, taps, strict=True)))


def print_result_prefetches(scope: Scope, matmul: Nest, later: Sequence[Nest], chip: Chip) -> None:
    """What the `later` nests read and write along one row of a microkernel's panel."""
    row, column = matmul.axes
    readers = (nest for nest in later if any(read.buffer.name == matmul.buffer.name for read in nest.reads))
    axes = next((nest.all_axes for nest in readers), ())
    if len(axes) != 2 or axes[0] is not row:
        return
    places = []
    for nest in (nest for nest in later if nest.all_axes == axes):
        places.append((nest.buffer, ravel(nest.indices, nest.buffer.shape)))
        places += [(read.buffer, read.address) for read in nest.reads if isinstance(read, Load)]
    start = {axes[1]: _first_column(matmul)}
    chosen = (place for place in places if _is_streamed(place, row, axes[1], chip))
    print_prefetches(scope, ((buffer, substitute(at, start)) for buffer, at in chosen), upper(column.extent))


def print_left_prefetch(scope: Scope, matmul: Nest, start: Index, depth: Sequence[Axis], chip: Chip) -> None:
    """The row of a microkernel's left operand at `start`. Panels after the first find it in the cache."""
    left = unwidened(matmul.value.operands[0])
    assert isinstance(left, Load)
    count = upper(volume(matmul.over))
    is_dense = len(depth) == 1 and stride(left.address, depth[0]) == volume(matmul.over[1:])
    if is_dense and count * left.buffer.dtype.size <= _MOST_ROW_BYTES and _is_large(left.buffer, chip):
        with scope.provided(guard_of([-_first_column(matmul)])) as body:
            print_prefetches(body, [(left.buffer, start)], count)


def next_rows_prefetch(
    scope: Scope, matmul: Nest, right: Load, blocks: Index, earlier: Sequence[Nest], chip: Chip
) -> str | None:
    """If one of the `earlier` nests copied the panel from a large matrix, what fetches the rows below it."""
    copy = next((nest for nest in earlier if nest.buffer == right.buffer), None)
    if copy is None or len(matmul.over) != 1 or len(copy.reads) != 1:
        return None
    (source,), (depth,), column = copy.reads, matmul.over, matmul.axes[-1]
    if (
        not isinstance(source, Load)
        or copy.indices != right.indices
        or not _is_streamed((source.buffer, source.address), depth, column, chip)
    ):
        return None
    if (pitch := stride(source.address, depth)) is None:
        return None
    size, below = source.buffer.dtype.size, substitute(source.address, {depth: depth.extent, column: 0})
    kind = f"doccc::PrefetchRows<{upper(column.extent) * size}, {upper(blocks)}>"
    start = f"uintptr_t({source.buffer.name}) + ({scope.index(below * size)})"
    return f"{kind}{{{start}, {scope.index(pitch * size)}}}"


def print_gather_prefetches(scope: Scope, nest: Nest, lane: Axis, chip: Chip, count: int = 1) -> None:
    """For each short row that the nest gathers from a large table, `count` elements of a row to come.

    Positions are used in about the order in which they lie, so those a little further on name such rows.
    A strip of a reduction goes through its whole tile, so it looks as far as the next tile.
    """

    def further_on(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        flat = replace(node.buffer, shape=(node.buffer.size,))
        spans = [
            upper((stride(node.address, axis) or 0) * axis.extent) for axis in nest.axes if nest.accumulates
        ]
        ahead = max([_POSITIONS_AHEAD, *spans])
        return load(flat, [minimum(node.address + ahead, flat.size - 1)], node.guard)

    for gather in (read for read in nest.reads if isinstance(read, Gather)):
        table, position = gather.buffer, gather.position
        address, step = ravel(gather.indices, table.shape), gather.step
        is_short_row = stride(address, lane) == 1 and upper(step) * table.dtype.size <= _MOST_ROW_BYTES
        is_wanted = is_short_row and _is_large(table, chip)
        if is_wanted and lane not in axes_in(position) and _can_look_ahead(position):
            ahead = scalar(scope, rewrite(position, further_on))
            offset = f"{scope.index(address)} + uint64_t({ahead}) * ({scope.index(step)})"
            scope.line(f"doccc::prefetch({table.name}, {offset}, {count});")


def _can_look_ahead(position: Expr) -> bool:
    """Whether it comes from memory, and can be worked out for other data with no risk of a fault."""
    reads = accesses(position)
    is_safe = not may_fault(define("position", (), position))
    return is_safe and bool(reads) and not any(read.buffer.is_private for read in reads)


def print_prefetches(scope: Scope, places: Iterable[Place], count: int = 1) -> None:
    for buffer, address in dict.fromkeys(places):
        scope.line(f"doccc::prefetch({buffer.name}, {scope.index(address)}, {count});")


def _first_column(matmul: Nest) -> Index:
    return substitute(matmul.indices[-1], {matmul.axes[-1]: 0})


def _is_streamed(place: Place, outer: Axis, last: Axis, chip: Chip) -> bool:
    """Whether each point of `outer` has vectors of its own along `last`, which are not in the cache."""
    buffer, address = place
    is_vector = lane_stride(address, last, chip.lanes(buffer.dtype)) == 1
    return _is_large(buffer, chip) and is_vector and outer in axes_of(address)


def _is_large(buffer: Buffer, chip: Chip) -> bool:
    return not buffer.is_private and buffer.most_bytes > chip.l2 // 2
