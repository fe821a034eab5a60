"""The recipe for Fourier transforms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.transposes import with_transposes
from doccc.ir.addressing import volume
from doccc.ir.expr import Space
from doccc.ir.index import Axis, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.schedule.recipe import Schedule
from doccc.schedule.stockham import FourierProblem, Stockham
from doccc.schedule.tiling import Span, grid, tile_count, tiled

_CHUNK = 64  # points that are transposed together, so that they stay in the first-level cache


@dataclass(frozen=True)
class Fft(Schedule[FourierProblem[Chip]]):
    """Each step transforms one row in each lane of a vector, in butterflies of up to `radix` points.

    No butterfly then mixes lanes, whatever the length. Rows that lie along memory are transposed on their way
    in and out.
    """

    recipe = "fft"
    has_tiles = False
    radix: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> FourierProblem[Chip]:
        return FourierProblem.of(region, chip)

    @classmethod
    def default(cls, problem: FourierProblem[Chip]) -> Self:
        return cls(16)

    def check(self, problem: FourierProblem[Chip]) -> None:
        problem.check_radix(self.radix)

    def apply(self, problem: FourierProblem[Chip]) -> tuple[Stmt, ...]:
        transform, chip = problem.transform, problem.chip
        lanes = chip.lanes(transform.dtype)
        row = Axis("row", lanes)
        passes = Stockham(transform, self.radix, row, Space.LOCAL)

        # Lanes are loaded or stored together only if they follow one axis.
        contiguous = (axis for axis in (problem.loaded_along, problem.stored_along) if axis)
        across = next(((a,) for a in contiguous if 2 * upper(a.extent) >= lanes), transform.rows)
        outer = tuple(axis for axis in transform.rows if axis not in across)
        step, (outer_number, number) = grid("step", volume(outer), tile_count(across, lanes))
        rows = [Span(outer, outer_number), Span.tile(across, number, row)]

        chunk, times = _in_chunks(transform.time_axes, "time")
        assert times.inner
        order = (times.inner, row) if (problem.loaded_along,) == across else (row, times.inner)
        loading = _serial(chunk, passes.sample_stores([*rows, times], order), chip)

        chunk, frequencies = _in_chunks(transform.frequency_axes, "bin")
        nests = tiled(problem.region.nests, [frequencies, *(span for span in rows if span.axes)])
        storing = _serial(chunk, [passes.with_results(nest, row if across else 0) for nest in nests], chip)

        butterflies = (nest for nests in passes.passes() for nest in nests)
        return *passes.tables(), Loop(step, LoopKind.PARALLEL, (loading, *butterflies, storing))


def _in_chunks(axes: Sequence[Axis], name: str) -> tuple[Axis, Span]:
    size = min(upper(volume(axes)), _CHUNK)
    chunk = Axis("chunk", tile_count(axes, size))
    return chunk, Span.tile(axes, chunk, Axis(name, size))


def _serial(axis: Axis, nests: Iterable[Nest], chip: Chip) -> Loop:
    return Loop(axis, LoopKind.SERIAL, tuple(with_transposes(nests, chip)))
