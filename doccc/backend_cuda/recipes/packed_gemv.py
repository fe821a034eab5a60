"""GEMV with quantized weights on Hopper, where a block's weights wait for their row in shared memory.

A language model's layer in four bits about fits the chip's shared memory. So its weights can arrive while the
kernels before it run, attention above all, and only the arithmetic is left for when the row comes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.constants import BUFFER_ALIGNMENT, PACKED_BARRIER_BYTES, PACKED_SLAB
from doccc.backend_cuda.instructions import PACKED_ROW
from doccc.backend_cuda.recipes.common import is_quick, round_up
from doccc.backend_cuda.recipes.packed import PackedTiles
from doccc.codegen.packed import choices_of
from doccc.ir.addressing import volume
from doccc.ir.index import ceil_div, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.program import Region, Stmt, Tile, tiles_in
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.types import DType
from doccc.schedule.legality import one_of, require
from doccc.schedule.packed_weights import PANEL, UNIT, PackedProblem

MOST_STAGED_BYTES = 186 << 10  # of one block, which leaves room for a row that it computes for itself
_WARPS, _RESIDENT_WARPS = 8, 32
_WIDTHS = ((1, 4), (1, 2), (1, 1), (2, 1), (4, 1), (8, 1))  # panels and slices, from the narrowest
_FEWEST_STEPS = 4  # of a warp
_BYTES_IN_WAVES = 37 << 10  # of a block, at which three blocks of a gated pair fit on a multiprocessor
_NEARLY_ALL = 0.9  # of the multiprocessors


@dataclass(frozen=True)
class PackedGemv(PackedTiles):
    """As for `packed`, with one row and eight or sixteen warps. The weights are always prefetched."""

    recipe = "packed_gemv"
    microkernel = PACKED_ROW

    @property
    def layout(self) -> ThreadLayout:
        """It is the same for any width, so that kernels can merge. Few registers leave room for others."""
        return ThreadLayout(self.warps * WARP, WARP, 2, resident=_RESIDENT_WARPS // self.warps)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> PackedProblem[Chip]:
        require(chip.is_hopper, "it needs sm_90a")
        problem = super().match(region, chip)
        require(not region.row_axes, "it cannot reduce its results")
        require(problem.packed.block % UNIT == 0, f"its scales must each serve a multiple of {UNIT} weights")
        return problem

    @classmethod
    def default(cls, problem: PackedProblem[Chip]) -> Self | None:  # type: ignore[override]
        """One block for each multiprocessor, with room for a gated pair. Larger layers go in waves."""
        if problem.row_count > 1:
            return None
        records = cls.candidates(problem)
        fitting = [each for each in records if each.shared_bytes(problem) <= MOST_STAGED_BYTES // 2]
        for record in fitting:
            has_work = record._steps(problem) >= _FEWEST_STEPS
            if has_work and record._blocks(problem) <= problem.chip.multiprocessors:
                return record
        small = [each for each in fitting if each.shared_bytes(problem) <= _BYTES_IN_WAVES]
        return small[-1] if small else next(iter(fitting), None)

    @classmethod
    def candidates(cls, problem: PackedProblem[Chip]) -> list[Self]:
        quick = is_quick(problem.region)
        records = (cls(1, panels, _WARPS // panels, True, slices, quick=quick) for panels, slices in _WIDTHS)
        return [record for record in records if not record.why_illegal(problem)]

    def check(self, problem: PackedProblem[Chip]) -> None:
        require(self.rows == 1 and self.prefetch, "rows must be 1, and prefetch true")
        one_of("panels times split", self.warps, (_WARPS, 2 * _WARPS))
        super().check(problem)
        is_aligned = all(size % BUFFER_ALIGNMENT == 0 for size in self._copied_bytes(problem))
        require(is_aligned, "its slices have too few zero points to copy: take fewer")
        needed = self.shared_bytes(problem)
        require(needed <= MOST_STAGED_BYTES, f"{needed:,} bytes of weights are too many for one block")

    def check_slices(self, problem: PackedProblem[Chip]) -> None:
        require(self.panels == 1, "slices must be 1, but for a tile of one panel")

    def column_tiles(self, problem: PackedProblem[Chip]) -> int:
        """Large blocks take every multiprocessor, or the next kernel's would crowd onto the few left."""
        count, multiprocessors = super().column_tiles(problem), problem.chip.multiprocessors
        is_large = self.shared_bytes(problem) > _BYTES_IN_WAVES
        return max(count, multiprocessors) if is_large and count >= _NEARLY_ALL * multiprocessors else count

    def shared_bytes(self, problem: PackedProblem[Chip]) -> int:
        """A barrier, each warp's partial sums, and the weights."""
        partial = self.warps * PANEL // self.slices * DType.F32.size
        parts = (PACKED_BARRIER_BYTES, partial, sum(self._copied_bytes(problem)))
        return sum(round_up(size, PACKED_BARRIER_BYTES) for size in parts)

    def own_arguments(self, problem: PackedProblem[Chip]) -> dict[str, int]:
        """Where the chip takes a large layer at once, a second product's copies wait for the first's."""
        is_one_wave = self._blocks(problem) <= problem.chip.multiprocessors
        return {"holds_back": int(is_one_wave and self.shared_bytes(problem) > _BYTES_IN_WAVES)}

    def _copied_bytes(self, problem: PackedProblem[Chip]) -> list[int]:
        packed = problem.packed
        slices = upper(volume(packed.batch)) * packed.panel_count * self.slices
        parts = filter(None, (packed.codes, packed.scales, packed.zeros))
        return [part.buffer.most_bytes // slices * self.panels for part in parts]

    def _blocks(self, problem: PackedProblem[Chip]) -> int:
        return upper(volume(problem.contraction.batch)) * self.column_tiles(problem)

    def _steps(self, problem: PackedProblem[Chip]) -> int:
        groups = ceil_div(problem.packed.padded_depth, UNIT * PACKED_SLAB)
        return ceil_div(groups, self.split) * PACKED_SLAB // self.slices


def stages_weights(statement: Stmt) -> bool:
    instruction = statement.instruction if isinstance(statement, Tile) else None
    return isinstance(instruction, MatrixInstruction) and instruction.microkernel == PACKED_ROW


def staged_bytes(body: Iterable[Stmt]) -> int:
    return sum(choices_of(tile)["shared_bytes"] for tile in filter(stages_weights, tiles_in(body)))
