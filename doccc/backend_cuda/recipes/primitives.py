"""What the recipes for sorts, scans and compactions share: kernels around microkernels, and cleared flags."""

from dataclasses import dataclass, replace
from typing import TypeAlias

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import filled
from doccc.backend_cuda.schedule import CudaSchedule
from doccc.ir.expr import Buffer, Space
from doccc.ir.index import Axis, Index
from doccc.ir.program import Loop, LoopKind, Tile
from doccc.ir.threads import ThreadLayout
from doccc.ir.types import DType
from doccc.schedule.primitives import PrimitiveProblem, in_steps, words
from doccc.schedule.tiling import Span, tile_count, tiled

Matched: TypeAlias = PrimitiveProblem[Chip]

THREADS = 256
_BOOKKEEPING_BYTES = 512  # for the totals of a block's warps, its ticket and the like


@dataclass(frozen=True)
class PrimitiveSchedule(CudaSchedule[Matched]):
    has_tiles = False

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(THREADS, THREADS, 1)

    def kernel(self, blocks: Index, tile: Tile, threads: int = THREADS) -> Loop:
        """The microkernel shares out the work itself, so no axis is bound to the threads."""
        layout = replace(self.bind(rows=[], columns=[]), threads=threads, per_row=1)
        return in_steps(Axis("block", blocks), tile, layout)

    def clearing(self, flags: Buffer) -> Loop:
        """Blocks wait for each other's flags, and the workspace holds whatever was there before.

        A kernel of its own clears them, so that every call and every replay of a graph starts afresh.
        """
        axes = [Axis("flag", flags.size)]
        block, element = Axis("block", tile_count(axes, THREADS)), Axis("element", THREADS)
        body = tiled([filled(flags, axes, 0)], [Span.tile(axes, block, element)])
        return Loop(block, LoopKind.PARALLEL, tuple(body), layout=self.bind(rows=[], columns=[element]))


def shared_room(name: str, size: int = 0) -> Buffer:
    """A microkernel's shared memory, with `size` bytes for its arrays. It asserts that this is enough."""
    return words(name, size + _BOOKKEEPING_BYTES, Space.SHARED, DType.U8)
