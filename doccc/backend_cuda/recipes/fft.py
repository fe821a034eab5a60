"""Fourier transforms: a block takes some rows through all their passes in shared memory."""

from dataclasses import dataclass
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.limits import check_shared_memory, tiles_bytes, words
from doccc.backend_cuda.recipes.threads import spread
from doccc.backend_cuda.schedule import SECTOR_BYTES, CudaSchedule
from doccc.ir.addressing import volume
from doccc.ir.expr import Space
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.threads import WARP, ThreadLayout
from doccc.schedule.legality import within
from doccc.schedule.stockham import FourierProblem, Stockham, radices_of
from doccc.schedule.tiling import Span, tile_count, tiled

_MOST_ROWS = 256
_MOST_WARPS = 16
_USUAL_THREADS = 128
_FEW_BLOCKS = 4  # for each multiprocessor
_LOADS_IN_FLIGHT = 16
_STORES_IN_FLIGHT = 4


@dataclass(frozen=True)
class Fft(CudaSchedule[FourierProblem[Chip]]):
    """A block of so many `warps` transforms so many `rows`, in butterflies of up to `radix` points."""

    recipe = "fft"
    runs_transforms = True
    has_tiles = False

    radix: int
    rows: int
    warps: int

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(self.warps * WARP, self.warps * WARP, 1)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> FourierProblem[Chip]:
        return FourierProblem.of(region, chip)

    @classmethod
    def default(cls, problem: FourierProblem[Chip]) -> Self:
        chip, transform = problem.chip, problem.transform
        radix, count = 16 // words(problem.region), max(upper(volume(transform.rows)), 1)
        butterflies = problem.points // radices_of(problem.points, radix)[0]
        rows = min(ceil_div(_USUAL_THREADS, butterflies), ceil_div(count, chip.multiprocessors))
        if problem.loaded_along or problem.stored_along:
            rows = max(rows, min(SECTOR_BYTES // transform.dtype.size, count))
        while rows > 1 and _shared_bytes(problem, radix, rows) > chip.shared_bytes_for(1):
            rows //= 2
        warps = ceil_div(rows * butterflies, WARP)
        if ceil_div(count, rows) < _FEW_BLOCKS * chip.multiprocessors:
            # The further warps idle during the passes, but hide the time that loads and stores take.
            return cls(radix, rows, min(2 * warps, _MOST_WARPS), quick=False)
        return cls(radix, rows, min(warps, _MOST_WARPS // 2), quick=False)  # so that blocks overlap

    def check(self, problem: FourierProblem[Chip]) -> None:
        super().check(problem)
        problem.check_radix(self.radix)
        within("rows", self.rows, 1, _MOST_ROWS)
        within("warps", self.warps, 1, _MOST_WARPS)
        check_shared_memory(_shared_bytes(problem, self.radix, self.rows), problem.chip)

    def registers_needed(self, problem: FourierProblem[Chip]) -> int:
        return 24 + 3 * radices_of(problem.points, self.radix)[0] * words(problem.region)

    def apply(self, problem: FourierProblem[Chip]) -> tuple[Stmt, ...]:
        transform, threads = problem.transform, self.layout.threads
        row, block = Axis("row", self.rows), Axis("block", tile_count(transform.rows, self.rows))
        passes = Stockham(transform, self.radix, row, Space.SHARED)
        rows = Span.tile(transform.rows, block, row)

        time = Axis("time", volume(transform.time_axes))
        order = (time, row) if problem.loaded_along else (row, time)
        stores = passes.sample_stores([rows, Span(transform.time_axes, 0, time)], order)
        body = spread(stores, order, threads, _LOADS_IN_FLIGHT // len(stores))

        for nests in passes.passes():
            body += spread(nests, (row, *nests[0].axes[:-1]), threads, 1)

        frequency = Axis("bin", volume(transform.frequency_axes))
        order = (frequency, row) if problem.stored_along else (row, frequency)
        spans = [Span(transform.frequency_axes, 0, frequency), *([rows] if transform.rows else [])]
        nests = [
            passes.with_results(nest, row if transform.rows else 0)
            for nest in tiled(problem.region.nests, spans)
        ]
        body += spread(nests, order if transform.rows else (frequency,), threads, _STORES_IN_FLIGHT)

        layout = self.bind(rows=[], columns=[Axis("j", threads)])
        return *passes.tables(), Loop(block, LoopKind.PARALLEL, tuple(body), layout=layout)


def _shared_bytes(problem: FourierProblem[Chip], radix: int, rows: int) -> int:
    passes = Stockham(problem.transform, radix, Axis("row", rows), Space.SHARED)
    return tiles_bytes(buffer.most_bytes for buffer in passes.buffers)
