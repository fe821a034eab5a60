"""GEMV and GEMM with quantized weights, which each warp unpacks in its registers for the tensor cores."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.constants import PACKED_ROW_PADDING, PACKED_SLAB, PACKED_STRIP
from doccc.backend_cuda.instructions import MMA_BF16, MMA_F16, PACKED_BLOCK
from doccc.backend_cuda.recipes.common import (
    is_quick,
    power_of_two,
    power_of_two_within,
    preloaded,
    round_up,
    with_some,
)
from doccc.backend_cuda.recipes.limits import check_matrix_registers, check_shared_memory
from doccc.backend_cuda.schedule import CudaSchedule
from doccc.ir.addressing import guard_of, volume
from doccc.ir.expr import Space
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Region, Stmt, Tile
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.transform import guarded
from doccc.ir.types import DType
from doccc.schedule.legality import one_of, require, within
from doccc.schedule.packed_weights import PANEL, UNIT, PackedProblem
from doccc.schedule.tiling import Span, grid, tile_count, tiled, tiled_operand

_POWERS = (1, 2, 4, 8, 16)
_MOST_ROWS, _MOST_PANELS, _MOST_WARPS = 32, 8, 16
_SLICES = (1, 2, 4)
_UNITS_AT_ONCE = 4  # that a warp loads for one row
_FEWEST_WARPS = 4
_MOST_RESIDENT = 16  # blocks, on any GPU
_FEWEST_UNITS = 2  # of one warp
_WARPS_TO_FILL = 24  # one multiprocessor; twice as many for one row, whose warps have less to do
_MOST_PREFETCHED_BYTES = 24 << 20  # about half of an H100's L2
_MOST_PREFETCHING_TILES = 4  # of rows. Among more, most find their weights in L2 anyway.
_PRELOAD_REGISTERS = 8
# How many bfloat16 parts give a row's element the accuracy of the type that it is multiplied in.
_PARTS = {DType.F16: 1, DType.BF16: 1, DType.TF32: 2, None: 3}


@dataclass(frozen=True)
class PackedTiles(CudaSchedule[PackedProblem[Chip]]):
    """A block multiplies `rows` rows by `panels` panels, and `split` warps share out each panel's depth.

    With `prefetch`, on Hopper, it brings its weights into L2 while the kernels before it still run. For one
    row, `slices` blocks share out a panel's columns, so that few panels still reach every multiprocessor.
    """

    recipe = "packed"
    keeps_weights_packed = True
    microkernel: ClassVar[str] = PACKED_BLOCK

    rows: int
    panels: int
    split: int
    prefetch: bool
    slices: int = 1

    @property
    def warps(self) -> int:
        return self.panels * self.split

    @property
    def _columns_of_threads(self) -> int:
        return round_up(self.panels * PANEL, WARP * self.layout.vector)

    @property
    def layout(self) -> ThreadLayout:
        """Few rows wait on memory, so they trade registers for warps, their own or the next kernel's."""
        resident_warps = _MOST_WARPS * (2 if self.rows <= PACKED_SLAB else 1)
        resident = min(resident_warps // self.warps, _MOST_RESIDENT)
        return ThreadLayout(self.warps * WARP, WARP, min(self.panels, 2), resident=resident)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> PackedProblem[Chip]:
        problem = PackedProblem.of(region, chip, PACKED_STRIP)
        is_narrow = problem.packed.panel_count <= _MOST_PANELS
        require(is_narrow or not region.row_axes, f"it holds rows of up to {_MOST_PANELS * PANEL} columns")
        return problem

    @classmethod
    def default(cls, problem: PackedProblem[Chip]) -> Self:
        contraction, packed, chip = problem.contraction, problem.packed, problem.chip
        rows = next((n for n in (1, PACKED_SLAB, 2 * PACKED_SLAB) if problem.row_count <= n), _MOST_ROWS)
        row_tiles = upper(volume(contraction.batch)) * ceil_div(problem.row_count, rows)

        # Panels in one block share the loads of their rows, but only many tiles leave blocks to spare.
        spare_panels = row_tiles * packed.panel_count // chip.multiprocessors if rows > 1 else 1
        panels = power_of_two_within(min(spare_panels, packed.panel_count, _FEWEST_WARPS))
        if problem.region.row_axes:
            panels = power_of_two(packed.panel_count)
        warps = chip.multiprocessors * _WARPS_TO_FILL * (2 if rows == 1 else 1)
        to_fill = warps // (row_tiles * packed.panel_count)
        most = min(_MOST_WARPS // panels, _most_split(problem))
        split = power_of_two_within(min(max(to_fill, _FEWEST_WARPS // panels), most))

        fits_cache = packed.codes.buffer.most_bytes <= _MOST_PREFETCHED_BYTES
        prefetch = chip.is_hopper and fits_cache and problem.row_count <= _MOST_PREFETCHING_TILES * rows
        whole = cls(rows, panels, split, prefetch, quick=is_quick(problem.region))
        for slices in _SLICES[:0:-1]:
            is_deep = packed.padded_depth // UNIT // (split * slices) >= _UNITS_AT_ONCE
            has_room = row_tiles * packed.panel_count * slices <= chip.multiprocessors * whole.layout.resident
            if is_deep and has_room and not (sliced := replace(whole, slices=slices)).why_illegal(problem):
                return sliced
        return whole

    @classmethod
    def candidates(cls, problem: PackedProblem[Chip]) -> list[Self]:
        default = cls.default(problem)
        splits = (n for n in _POWERS if n <= _most_split(problem) and n * default.panels <= _MOST_WARPS)
        others = [replace(default, split=split, slices=1) for split in splits if split != default.split]
        return [default, *others, replace(default, rows=min(default.rows, PACKED_SLAB), prefetch=False)]

    def check(self, problem: PackedProblem[Chip]) -> None:
        super().check(problem)
        within("rows", self.rows, 1, _MOST_ROWS)
        one_of("panels", self.panels, [n for n in _POWERS if n <= _MOST_PANELS])
        one_of("split", self.split, [n for n in _POWERS if n * self.panels <= _MOST_WARPS])
        count = problem.packed.panel_count
        is_whole = self.panels >= count
        require(
            is_whole or not problem.region.row_axes, f"it reduces whole rows, so panels must cover {count}"
        )
        one_of("slices", self.slices, _SLICES)
        if self.slices > 1:
            self.check_slices(problem)
        check_matrix_registers(MMA_F16, self.max_registers)
        check_shared_memory(self.shared_bytes(problem), problem.chip)

    def check_slices(self, problem: PackedProblem[Chip]) -> None:
        is_one_panel = self.rows == self.panels == 1 and not problem.region.row_axes
        require(is_one_panel, "slices must be 1, but for a tile of one row and one panel")
        units = problem.packed.padded_depth // UNIT
        require(units % (self.split * self.slices) == 0, f"split times slices must divide {units}")

    def registers_needed(self, problem: PackedProblem[Chip]) -> int:
        return 48 + 16 * ceil_div(self.rows, PACKED_SLAB) * _PARTS[problem.contraction.nest.multiply]

    def column_tiles(self, problem: PackedProblem[Chip]) -> int:
        """The blocks that share out the columns."""
        return ceil_div(problem.packed.panel_count, self.panels) * self.slices

    def shared_bytes(self, problem: PackedProblem[Chip]) -> int:
        """For each warp's partial sums."""
        parts = self.split * self.slices
        return parts * self.rows * (self.panels * PANEL + PACKED_ROW_PADDING) * DType.F32.size

    def own_arguments(self, problem: PackedProblem[Chip]) -> dict[str, int]:
        """What else the emitter needs to know to call the microkernel."""
        return {"prefetch": int(self.prefetch)}

    def apply(self, problem: PackedProblem[Chip]) -> tuple[Stmt, ...]:
        contraction, packed, multiply = problem.contraction, problem.packed, problem.contraction.nest.multiply
        row_axes, nests = with_some(contraction.rows, problem.region.nests)
        counts = (tile_count(row_axes, self.rows), self.column_tiles(problem))
        block, (item, row_tile, column_tile) = grid("block", volume(contraction.batch), *counts)

        # The threads' layout, and the instruction's, may have more rows than the tile.
        i, j = (
            Axis("i", round_up(self.rows, max(self.warps, PACKED_SLAB))),
            Axis("j", self._columns_of_threads),
        )
        width = self.panels * PANEL // self.slices
        in_tile, in_slice = guard_of([self.rows - 1 - i]), guard_of([width - 1 - j])
        batch, rows = Span(contraction.batch, item), Span(row_axes, row_tile * self.rows, i)
        columns = Span(contraction.columns, column_tile * width, j)
        anchor, *epilogue = (
            replace(nest, guard=guard_of((*nest.guard, *in_tile, *in_slice)))
            for nest in tiled(nests, [batch, rows, columns])
        )

        size = math.gcd(packed.block, UNIT)
        number, inner = Axis("number", packed.padded_depth // size), Axis("inner", size)
        depth = Span.tile(contraction.depth, number, inner)
        left = guarded(tiled_operand(contraction.left, [batch, rows, depth]), in_tile, 0)
        weight = packed.at(batch, columns.position, depth.position).value
        product = Nest(
            (i, j), anchor.buffer, (i, j), left * weight, (number, inner), Op.ADD, guard=anchor.guard
        )
        arguments = packed.tile_arguments(
            size,
            rows=self.rows,
            panels=self.panels,
            split=self.split,
            parts=_PARTS[multiply],
            slices=self.slices,
            slice=column_tile % self.slices,
            panels_left=packed.panel_count - column_tile // self.slices * self.panels,
            shared_bytes=self.shared_bytes(problem),
            **self.own_arguments(problem),
        )

        layout = self.bind(rows=[i], columns=[j])
        spare = self.spare_registers(problem, _PRELOAD_REGISTERS)
        early, epilogue = preloaded(epilogue, layout, spare, [Space.CONSTANT, Space.GLOBAL])
        mma = MMA_F16 if multiply is DType.F16 else MMA_BF16
        tile = Tile(replace(mma, right=packed.dtype, microkernel=self.microkernel), product, arguments)
        body: tuple[Stmt, ...] = (*early, tile, *epilogue)
        return (*packed.nests, Loop(block, LoopKind.PARALLEL, body, layout=layout))


def _most_split(problem: PackedProblem[Chip]) -> int:
    return max(problem.packed.padded_depth // UNIT // _FEWEST_UNITS, 1)
