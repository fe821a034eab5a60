"""Small steps that several recipes take."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from doccc.backend_cuda.constants import BUFFER_ALIGNMENT
from doccc.backend_cuda.instructions import LOAD_ONCE
from doccc.backend_cuda.schedule import QUICK_FUNCTIONS, is_inexact
from doccc.ir.addressing import extents, guard_of, ravel, stride, volume
from doccc.ir.expr import Apply, Buffer, Expr, Load, Space, const
from doccc.ir.index import Axis, Index, axes_of, ceil_div
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Stmt, Tile
from doccc.ir.threads import ThreadLayout
from doccc.ir.transform import define, map_accesses, map_loads, result_of
from doccc.ir.traversal import accesses, indices_in, postorder
from doccc.ir.types import DType

VECTOR_BYTES = BUFFER_ALIGNMENT  # of the widest load or store
_WORD = 4  # the bytes of a register


def is_quick(region: Region) -> bool:
    """Whether the region rounds factors, and applies the quick functions only to values with that error."""
    rounded: set[Buffer] = set()
    for nest in region.nests:
        calls = (n for n in postorder(nest.value) if isinstance(n, Apply) and n.op in QUICK_FUNCTIONS)
        if not all(any(read.buffer in rounded for read in accesses(call)) for call in calls):
            return False
        if is_inexact(nest, region) or any(read.buffer in rounded for read in nest.reads):
            rounded.add(nest.buffer)
    return bool(rounded)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def power_of_two_within(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


def with_some(axes: Sequence[Axis], nests: Iterable[Nest]) -> tuple[tuple[Axis, ...], list[Nest]]:
    """`axes` and `nests`; or, if there are no axes, one of extent one that every nest ranges over."""
    if axes:
        return tuple(axes), list(nests)
    unit = Axis("unit", 1)

    def extend(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if not buffer.is_private:
            return buffer, indices
        return replace(buffer, shape=(1, *buffer.shape)), (unit, *indices)

    return (unit,), [replace(map_accesses(nest, extend), axes=(unit, *nest.axes)) for nest in nests]


def filled(buffer: Buffer, axes: Sequence[Axis], value: float) -> Nest:
    return Nest(tuple(axes), buffer, tuple(axes), const(value, buffer.dtype))


def shared_copy(name: str, axes: Sequence[Axis], value: Expr, dtype: DType) -> Nest:
    return define(name, axes, value, Space.SHARED, dtype)


def flat_copy(name: str, axes: Sequence[Axis], value: Expr, dtype: DType | None = None) -> Nest:
    """The nest that fills a new global buffer of one dimension, for a later kernel."""
    buffer = Buffer(name, (volume(axes),), dtype or value.dtype)
    return Nest(tuple(axes), buffer, (ravel(axes, extents(axes)),), value)


def contiguous_types(nests: Iterable[Nest], axis: Axis, stores_only: bool = False) -> list[DType]:
    """The types of the global accesses that run along `axis` element by element."""
    touched = (a for nest in nests for a in ((nest,) if stores_only else (nest, *nest.reads)))
    return [
        access.buffer.dtype
        for access in touched
        if access.buffer.space is Space.GLOBAL
        and stride(ravel(access.indices, access.buffer.shape), axis) == 1
    ]


def widest_vector(extent: Index, dtypes: Iterable[DType]) -> int:
    """The most lanes that divide `extent`, and fill no more than one instruction of the narrowest type."""
    most = VECTOR_BYTES // max(min((dtype.size for dtype in dtypes), default=VECTOR_BYTES), 2)
    return next(width for width in (8, 4, 2, 1) if width <= most and extent % width == 0)


def preloaded(
    nests: Sequence[Nest], layout: ThreadLayout, registers: int, spaces: Sequence[Space]
) -> tuple[list[Nest], list[Nest]]:
    """Nests that load from `spaces` into at most `registers`, and `nests` reading those instead.

    Run ahead of the work that `nests` wait for, they take the loads' latency off the kernel's critical path.
    """
    loads = (load for space in spaces for load in _tile_loads(nests, layout, space))
    return _loaded_early(nests, loads, registers, partial(_registers, layout))


def preloaded_in_vectors(
    nests: Sequence[Nest], layout: ThreadLayout, registers: int, spaces: Sequence[Space]
) -> tuple[list[Stmt], list[Nest]]:
    """The same, but a whole tile of bytes or halves, such as a residual, stays as narrow as it lies."""

    def stays_narrow(load: Nest) -> bool:
        read, dtype = load.value, _stored_type(load)
        keeps_fill = isinstance(read, Load) and const(read.fill.value, dtype) is read.fill
        return keeps_fill and len(load.axes) == 2 and dtype.size < _WORD <= dtype.size * layout.vector

    def needed(load: Nest) -> int:
        return _registers(layout, load) // (_WORD // _stored_type(load).size if stays_narrow(load) else 1)

    loads = (load for space in spaces for load in _tile_loads(nests, layout, space))
    early, rest = _loaded_early(nests, loads, registers, needed)
    return [Tile(LOAD_ONCE, load) if stays_narrow(load) else load for load in early], rest


def _tile_loads(nests: Sequence[Nest], layout: ThreadLayout, space: Space) -> Iterator[Nest]:
    """A copy to registers for each load from `space` that depends on no other axes than the tile's."""
    for nest in nests:
        tile_axes = [axis for axis in nest.all_axes if layout.is_row(axis) or layout.is_column(axis)]
        for read in nest.reads:
            if not isinstance(read, Load) or read.buffer.space is not space:
                continue
            unused = set(nest.all_axes) - axes_of(*indices_in(read))
            if set(nest.all_axes) - set(tile_axes) <= unused:
                axes = [axis for axis in tile_axes if axis not in unused]
                guard = guard_of(c for c in nest.guard if not axes_of(c) & unused)
                yield replace(define("early", axes, read), guard=guard)


def _loaded_early(
    nests: Sequence[Nest], loads: Iterable[Nest], registers: int, needed: Callable[[Nest], int]
) -> tuple[list[Nest], list[Nest]]:
    early: dict[Expr, Nest] = {}
    for load in loads:
        if load.value not in early and needed(load) <= registers:
            registers -= needed(load)
            early[load.value] = replace(load, buffer=replace(load.buffer, name=f"early{len(early)}"))
    rest = [map_loads(nest, lambda read: result_of(early[read]) if read in early else read) for nest in nests]
    return list(early.values()), rest


def _registers(layout: ThreadLayout, load: Nest) -> int:
    return max(load.value.dtype.size // _WORD, 1) * math.prod(map(layout.elements, load.axes))


def _stored_type(load: Nest) -> DType:
    return load.reads[0].buffer.dtype


def local(name: str, axes: Sequence[Axis], dtype: DType) -> Buffer:
    return Buffer(name, extents(axes), dtype, Space.LOCAL)
