"""Maps whose tensors lie in different orders: transposes, and changes of layout.

Threads that run along one tensor would touch the other one element to each sector. So a block takes a tile
that is contiguous in both, and passes it through shared memory to turn it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import flat_copy, is_quick, power_of_two, power_of_two_within, round_up
from doccc.backend_cuda.recipes.limits import check_shared_memory, tiles_bytes, words
from doccc.backend_cuda.recipes.threads import spread
from doccc.backend_cuda.schedule import CudaSchedule
from doccc.ir.addressing import guard_of, mean_stride, ravel, volume
from doccc.ir.expr import Buffer, Load, Space
from doccc.ir.index import Axis, axes_of, ceil_div, upper
from doccc.ir.kinds import Kind
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.transform import map_loads, reindex, result_of
from doccc.schedule.delegation import delegated
from doccc.schedule.legality import Illegal, one_of, require, within
from doccc.schedule.problems import Problem
from doccc.schedule.tiling import Span, element_axes, grid, mapping_of, tile_count

_THREADS = 256
_SIDE = 64
_MOST_POINTS = 16  # of each thread
_FEWEST_POINTS = 256  # of a tile. The cache does as well for a smaller one.
_FEWEST_ELEMENTS = 1 << 17  # below which the kernel's time is all latency


@dataclass(frozen=True)
class TransposeProblem(Problem[Chip]):
    """The region runs `along` its last axes. Its `crossing` loads and stores run `across` some others."""

    along: tuple[Axis, ...]
    across: tuple[Axis, ...]
    crossing: tuple[Load | Nest, ...]


@dataclass(frozen=True)
class Transposes(CudaSchedule[TransposeProblem]):
    """A tile has `rows` by `columns` elements, where a row runs along the region's last axes."""

    recipe = "transposes"
    has_tiles = False

    rows: int
    columns: int
    vector: int

    @property
    def layout(self) -> ThreadLayout:
        threads = min(round_up(ceil_div(self.rows * self.columns, self.vector), WARP), _THREADS)
        return ThreadLayout(threads, threads, self.vector)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> TransposeProblem:
        is_plain = region.kind is Kind.MAP and not any(nest.update for nest in region.nests)
        axes = [axis for axis in element_axes(region) if upper(axis.extent) != 1]
        require(is_plain and len(axes) > 1 and upper(volume(axes)), "it needs a map over several axes")
        require(len({nest.axes for nest in region.nests}) == 1, "its nests must range over the same axes")
        accesses = dict.fromkeys(access for nest in region.nests for access in (*nest.reads, nest))
        orders = {
            access: _contiguous_axes(access, axes) for access in accesses if isinstance(access, Load | Nest)
        }
        crossing = [access for access, order in orders.items() if order and order[-1] is not axes[-1]]
        require(crossing, "it needs a tensor that is contiguous along another axis than the last")
        along, across = _sides(axes, orders[max(crossing, key=lambda access: upper(access.buffer.size))])
        alike = tuple(access for access in crossing if orders[access][-1] is across[-1])
        return TransposeProblem(region, chip, along, across, alike)

    @classmethod
    def default(cls, problem: TransposeProblem) -> Self | None:
        fitted = cls._fitted(problem)
        is_large = upper(volume(element_axes(problem.region))) >= _FEWEST_ELEMENTS
        fits = not fitted.why_illegal(problem)
        return fitted if is_large and fits and fitted.rows * fitted.columns >= _FEWEST_POINTS else None

    @classmethod
    def candidates(cls, problem: TransposeProblem) -> list[Self]:
        fitted = cls._fitted(problem)
        return [fitted, replace(fitted, rows=min(fitted.rows, 16), columns=min(fitted.columns, 16), vector=1)]

    @classmethod
    def _fitted(cls, problem: TransposeProblem) -> Self:
        """A square, unless one side is short: that is then taken whole, and the other makes up for it."""
        height, width = upper(volume(problem.across)), upper(volume(problem.along))
        count = upper(volume(element_axes(problem.region)))
        points = _THREADS * _MOST_POINTS // power_of_two(len(problem.crossing) * words(problem.region))
        while points > 4 * _THREADS and count < 4 * problem.chip.multiprocessors * points:
            points //= 2

        def side(size: int, room: int) -> int:
            return size if size <= room else power_of_two_within(room)

        columns = side(width, max(_SIDE if points > 4 * _THREADS else WARP, points // height))
        rows = side(height, max(points // columns, 1))
        vector = next(n for n in (4, 2, 1) if rows * columns % n == 0)
        return cls(rows, columns, vector, quick=is_quick(problem.region))

    def check(self, problem: TransposeProblem) -> None:
        super().check(problem)
        within("rows", self.rows, 1, _THREADS * _MOST_POINTS)
        within("columns", self.columns, 1, _THREADS * _MOST_POINTS // self.rows)
        one_of("vector", self.vector, (1, 2, 4, 8))
        check_shared_memory(tiles_bytes(tile.most_bytes for tile in self._tiles(problem)), problem.chip)

    def registers_needed(self, problem: TransposeProblem) -> int:
        return 24 + 2 * ceil_div(self.rows * self.columns, self.layout.threads) * words(problem.region)

    @property
    def _pitch(self) -> int:
        """Odd, so that a row and a column of the tile both spread over the banks of shared memory."""
        return self.columns | 1

    def _tiles(self, problem: TransposeProblem) -> Iterator[Buffer]:
        for number, access in enumerate(problem.crossing):
            dtype = access.buffer.dtype.value_type
            yield Buffer(f"tile{number}", (self.rows * self._pitch,), dtype, Space.SHARED)

    def apply(self, problem: TransposeProblem) -> tuple[Stmt, ...]:
        along, across, nests = problem.along, problem.across, problem.region.nests
        others = tuple(axis for axis in element_axes(problem.region) if axis not in along + across)
        counts = volume(others), tile_count(across, self.rows), tile_count(along, self.columns)
        block, (rest, tile_row, tile_column) = grid("block", *counts)
        row, column = Axis("row", self.rows), Axis("column", self.columns)
        spans = [Span(others, rest), Span.tile(across, tile_row, row), Span.tile(along, tile_column, column)]
        inside = guard_of(condition for span in spans for condition in span.guard)
        at_once = self.layout.threads * self.vector

        def dealt(nests: Sequence[Nest], order: Sequence[Axis]) -> list[Stmt]:
            """Neighbouring threads go along the last of `order`."""
            in_tile = (reindex(nest, mapping_of(spans), order, ()) for nest in nests)
            guarded = [replace(nest, guard=guard_of((*nest.guard, *inside))) for nest in in_tile]
            return spread(guarded, order, at_once, most_turns=self.rows * self.columns)

        place = (row * self._pitch + column,)
        tiles = dict(zip(problem.crossing, self._tiles(problem), strict=True))
        loads, maps, stores = [], [], []
        for access, tile in tiles.items():
            if isinstance(access, Load):
                loads.append(Nest(nests[0].axes, tile, place, access))
            else:
                stores.append(replace(access, value=tile[place]))
        for nest in nests:
            staged = map_loads(nest, lambda read: tiles[read][place] if read in tiles else read)
            maps.append(replace(staged, buffer=tiles[nest], indices=place) if nest in tiles else staged)

        body = (*dealt(loads, (column, row)), *dealt(maps, (row, column)), *dealt(stores, (column, row)))
        layout = self.bind(rows=[], columns=[Axis("j", at_once)])
        return (Loop(block, LoopKind.PARALLEL, body, layout=layout),)


def without_transposed_stores(
    region: Region, along: Axis, chip: Chip, max_registers: int
) -> tuple[Region, tuple[Stmt, ...]]:
    """Splits a region whose threads run `along` an axis from the kernels that transpose its large results.

    Its blocks would fill only a part of each sector, which takes longer than a second kernel.
    """
    nests: list[Nest] = []
    transposes: list[Region] = []
    for nest in region.nests:
        if along in nest.axes and not (nest.buffer.is_private or nest.over or nest.update or nest.guard):
            order = (*(axis for axis in nest.axes if axis != along), along)
            copy = flat_copy(f"in_order{len(transposes)}", order, nest.value, nest.buffer.dtype)
            transpose = Region((replace(nest, axes=order, value=result_of(copy)),))
            if _repays(transpose, chip):
                nests.append(replace(copy, axes=nest.axes))
                transposes.append(transpose)
                continue
        nests.append(nest)
    return Region(tuple(nests)), delegated(transposes, [Transposes], chip, max_registers)


def _repays(region: Region, chip: Chip) -> bool:
    try:
        return Transposes.default(Transposes.match(region, chip)) is not None
    except Illegal:
        return False


def _contiguous_axes(access: Load | Nest, axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The axes along which a tensor that has an element for most points lies together, from the outermost.

    Strides are taken on average, since an index may be reflected or clamped at the edges.
    """
    address = ravel(access.indices, access.buffer.shape)
    if access.buffer.space is Space.LOCAL or not set(axes) <= axes_of(address):
        return ()
    strides = {axis: mean_stride(address, axis) for axis in axes}
    found: list[Axis] = []
    for axis in sorted(axes, key=strides.__getitem__):
        if not 0.5 <= strides[axis] / upper(volume(found)) <= 1.5:
            break
        found.insert(0, axis)
    return tuple(found)


def _sides(own: Sequence[Axis], other: Sequence[Axis]) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """The last axes of each of two orders, taken in turn until they fill a tile."""
    orders = list(own), list(other)
    sides: tuple[list[Axis], list[Axis]] = [], []
    while True:
        lengths = [upper(volume(side)) for side in sides]
        can_grow = [n for n, order in enumerate(orders) if order and order[-1] not in sides[1 - n]]
        short = [n for n in can_grow if lengths[n] * min(lengths[1 - n], _SIDE) < _SIDE * _SIDE]
        if not short:
            return tuple(sides[0]), tuple(sides[1])
        shortest = min(short, key=lengths.__getitem__)
        sides[shortest].insert(0, orders[shortest].pop())
