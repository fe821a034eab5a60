"""Moves a map into the product before it, where the map combines results in pairs, a fixed distance apart.

A rotary embedding is such a map. A block of the merged kernel computes one of the product's tiles and that
of its partners, so each thread has both results of a pair in its registers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from doccc.backend_cuda.merging.kernels import (
    Kernel,
    Temporaries,
    in_registers,
    is_one_row_product,
    last_store,
    split_preloads,
    with_suffix,
)
from doccc.backend_cuda.recipes.common import preloaded
from doccc.backend_cuda.recipes.packed_gemv import MOST_STAGED_BYTES, staged_bytes
from doccc.ir.addressing import extents, guard_of, ravel, volume
from doccc.ir.expr import Buffer, Expr, Load, Space
from doccc.ir.index import Axis, Index, axes_of, upper
from doccc.ir.kinds import Kind
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Stmt
from doccc.ir.transform import guarded, map_accesses, map_loads, may_fault, reindex, result_of, substitute_in
from doccc.schedule.tiling import Span

_LOOK_BACK = 4  # kernels
_PRELOAD_REGISTERS = 16


def paired(kernels: Sequence[Kernel], temporaries: Temporaries) -> list[Kernel]:
    result: list[Kernel] = []
    for kernel in kernels:
        conflicts = [n for n in range(len(result))[-_LOOK_BACK:] if kernel.conflicts_with(result[n])]
        if conflicts and (both := _pair(result[conflicts[-1]], kernel, temporaries)):
            result[conflicts[-1]] = both
        else:
            result.append(kernel)
    return result


def _pair(product: Kernel, user: Kernel, temporaries: Temporaries) -> Kernel | None:
    loop, store = product.loop, last_store(product, user, temporaries)
    if not (loop and loop.layout and store and user.loop and is_one_row_product(product.region)):
        return None
    count = upper(volume(product.region.nests[0].axes))
    distance = _distance_of_pairs(user.region, store.buffer, count)
    width, rest = divmod(count, upper(loop.axis.extent))
    offset = ravel(store.indices, store.buffer.shape) - loop.axis * width
    has_whole_tiles = distance and not (rest or distance % width) and loop.axis not in axes_of(offset)
    if not has_whole_tiles or product.guests or 2 * staged_bytes(loop.body) > MOST_STAGED_BYTES:
        return None

    block, apart = Axis(loop.axis.name, loop.axis.extent // 2), distance // width
    first = block // apart * 2 * apart + block % apart
    early: list[Stmt] = []
    work: list[Stmt] = []
    results: dict[Index, Nest] = {}  # by the position in the product that each thread holds
    for tile, suffix in ((first, "_first"), (first + apart, "_second")):
        body = with_suffix((*loop.body[:-1], in_registers(store)), suffix)
        own_early, own_work = split_preloads(substitute_in(body, {loop.axis: tile}))
        early += own_early
        work += own_work
        held = work[-1]
        assert isinstance(held, Nest)
        results[tile * width + offset % width] = held

    uses = list(_uses(user.region, store.buffer, results))
    if any(read.buffer.name == store.buffer.name for nest in uses for read in nest.reads):
        return None
    loads, uses = preloaded(uses, loop.layout, _PRELOAD_REGISTERS, [Space.GLOBAL])
    body = (*early, *loads, *work, *uses)
    return product.with_guest(user, replace(loop, axis=block, body=body), frozenset({store.buffer.name}))


def _distance_of_pairs(region: Region, results: Buffer, count: int) -> int:
    """How far from its own element the region reads the `count` results. Zero unless it is a map of them."""
    axes = region.nests[0].axes
    is_plain = all(nest.all_axes == axes and not may_fault(nest) for nest in region.nests)
    if region.kind is not Kind.MAP or not is_plain or volume(axes) != count:
        return 0
    reads = (read for nest in region.nests for read in nest.reads if read.buffer.name == results.name)
    steps = [read.address - ravel(axes, extents(axes)) for read in reads if isinstance(read, Load)]
    distance = max((abs(step) for step in steps if isinstance(step, int)), default=0)
    return distance if distance and count % (2 * distance) == 0 else 0


def _uses(region: Region, stored: Buffer, results: dict[Index, Nest]) -> Iterator[Nest]:
    """The region's nests for each result of a pair. They read from registers what those hold of `stored`."""

    def from_registers(read: Load) -> Expr:
        held = results.get(read.address) if read.buffer.name == stored.name else None
        return guarded(result_of(held), read.guard, read.fill.value) if held else read

    for number, (position, held) in enumerate(results.items()):
        mapping = Span(region.nests[0].axes, position).mapping
        for nest in region.nests:
            moved = map_accesses(reindex(nest, mapping, held.axes, ()), partial(_for_tile, held.axes, number))
            yield replace(map_loads(moved, from_registers), guard=guard_of((*moved.guard, *held.guard)))


def _for_tile(
    axes: tuple[Axis, ...], number: int, buffer: Buffer, at: tuple[Index, ...]
) -> tuple[Buffer, tuple[Index, ...]]:
    """Each tile of a pair has its own locals, which lie as the product's results do."""
    if not buffer.is_private:
        return buffer, at
    return replace(buffer, name=f"{buffer.name}_pair{number}", shape=extents(axes)), axes
