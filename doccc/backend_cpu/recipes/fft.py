"""The recipe for Fourier transforms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, permutations
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.transposes import INTERLEAVE, with_transposes
from doccc.ir.addressing import guard_of, ravel, stride, volume
from doccc.ir.expr import Buffer, Expr, Load, Space
from doccc.ir.fourier import Fourier
from doccc.ir.index import Axis, Index, axes_of, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt, Tile
from doccc.ir.transform import result_of
from doccc.ir.traversal import replace_nodes
from doccc.ir.types import DType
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
    runs_transforms = True
    has_tiles = False
    radix: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> FourierProblem[Chip]:
        return FourierProblem.of(region, chip)

    @classmethod
    def default(cls, problem: FourierProblem[Chip]) -> Self:
        """Larger butterflies make fewer passes, but one that spills its registers loses more than that."""
        return cls(16 if problem.chip.registers > 16 else 4)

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
        order = (times.inner, row) if _lies_across(transform, across) else (row, times.inner)
        samples = passes.sample_stores([*rows, times], order)
        loading = _serial(chunk, _interleaved_samples(samples, times.inner, row), chip)

        chunk, frequencies = _in_chunks(transform.frequency_axes, "bin")
        nests = tiled(problem.region.nests, [frequencies, *(span for span in rows if span.axes)])
        assert frequencies.inner
        results = [passes.with_results(nest, row if across else 0) for nest in nests]
        storing = _serial(chunk, _interleaved_results(results, frequencies.inner, row, transform.dtype), chip)

        butterflies = (nest for nests in passes.passes() for nest in nests)
        return *passes.tables(), Loop(step, LoopKind.PARALLEL, (loading, *butterflies, storing))


def _lies_across(transform: Fourier, across: Sequence[Axis]) -> bool:
    """Whether the samples of neighbouring lanes lie together, as real numbers or as complex ones."""
    loads = (read for read in transform.nest.reads if isinstance(read, Load))
    samples = (read.address for read in loads if transform.time_axes[-1] in axes_of(read.address))
    return len(across) == 1 and any(stride(address, across[0]) in (1, 2) for address in samples)


def _are_interleaved(real: Load | Nest, imag: Load | Nest, axis: Axis) -> bool:
    """Whether two accesses are to the parts of complex numbers that lie one after the other along `axis`."""
    first, second = (ravel(access.indices, access.buffer.shape) for access in (real, imag))
    is_alike = real.buffer == imag.buffer and len(real.indices) == 1 and real.guard == imag.guard
    return is_alike and second == first + 1 and stride(first, axis) == 2


def _interleaved_samples(stores: list[Nest], time: Axis, row: Axis) -> list[Nest]:
    """Complex numbers in memory lie as the passes want them, so one plain transpose moves both parts.

    Samples that are computed from such numbers, as an inverse's conjugates are, then take them from a local.
    """
    loads = dict.fromkeys(
        read for nest in stores for read in nest.reads if isinstance(read, Load) and not read.guard
    )
    found = next((pair for pair in permutations(loads, 2) if _are_interleaved(*pair, time)), None)
    if found is None or len(stores) != 2:
        return stores
    if found == tuple(nest.value for nest in stores):
        return [_by_halves(stores[0], time)]
    pairs = Buffer("sample_pairs", (2 * time.extent, row.extent), found[0].dtype, Space.LOCAL)
    copy = replace(stores[0], buffer=pairs, indices=(2 * time, row), value=found[0])
    parts: dict[Expr, Expr] = {part: pairs[2 * time + n, row] for n, part in enumerate(found)}
    computed = (replace(nest, axes=(time, row), value=replace_nodes(nest.value, parts)) for nest in stores)
    return [_by_halves(copy, time), *computed]


def _interleaved_results(
    nests: list[Nest], frequency: Axis, row: Axis, dtype: DType
) -> Sequence[Nest | Tile]:
    """Two last nests that store complex numbers first gather them in a local, for one plain transpose.

    A plain spectrum is transposed from where the last pass left it.
    """
    if len(nests) < 2 or row not in nests[-1].axes:
        return nests
    if not _are_interleaved(nests[-2], nests[-1], frequency):
        return _interleaved_lanes(nests, frequency, row) if nests[-1].buffer.dtype is dtype else nests
    *earlier, real, imag = nests
    if _are_last_points(earlier, row) and [real.value, imag.value] == list(map(result_of, earlier)):
        return [_by_halves(replace(real, value=earlier[0].value), frequency)]
    pairs = Buffer("pairs", (2 * frequency.extent, row.extent), real.value.dtype, Space.LOCAL)
    parts = (
        replace(nest, buffer=pairs, indices=(2 * frequency + n, row)) for n, nest in enumerate((real, imag))
    )
    return [*earlier, *parts, _by_halves(replace(real, value=pairs[2 * frequency, row]), frequency)]


def _are_last_points(nests: Sequence[Nest], row: Axis) -> bool:
    """Whether the nests only take the two parts of the last pass's points, which already lie in turn."""
    match [nest.value for nest in nests if nest.buffer.is_private]:
        case [Load() as real, Load() as imag] if len(nests) == 2:
            return real.buffer == imag.buffer and imag.address == real.address + row.extent
    return False


def _interleaved_lanes(nests: list[Nest], frequency: Axis, row: Axis) -> Sequence[Nest | Tile]:
    """Where the numbers of a whole vector's lanes lie together, its two parts need only be interleaved."""
    *earlier, real, imag = nests
    is_plain = real.buffer.dtype is real.value.dtype and row not in axes_of(*real.guard)
    if not (is_plain and _are_interleaved(real, imag, row)):
        return nests
    part = Axis("part", 2)
    planes = Buffer("planes", (frequency.extent, 2, row.extent), real.value.dtype, Space.LOCAL)
    parts = (replace(nest, buffer=planes, indices=(frequency, n, row)) for n, nest in enumerate((real, imag)))
    both = replace(
        real,
        axes=(frequency, row, part),
        indices=(real.indices[0] + part,),
        value=planes[frequency, part, row],
    )
    return [*earlier, *parts, Tile(INTERLEAVE, both)]


def _by_halves(copy: Nest, axis: Axis) -> Nest:
    """A copy of real parts, in half steps of `axis`, so as to take the imaginary parts between them."""
    half, source = Axis("half", 2 * axis.extent), copy.value
    assert isinstance(source, Load)

    def halved(index: Index) -> Index:
        step = stride(index, axis)
        assert step is not None
        return substitute(index, {axis: 0}) + half * (step // 2)

    return replace(
        copy,
        axes=tuple(half if each is axis else each for each in copy.axes),
        indices=tuple(map(halved, copy.indices)),
        value=source.buffer[tuple(map(halved, source.indices))],
        guard=guard_of(halved(2 * condition + 1) for condition in copy.guard),
    )


def _in_chunks(axes: Sequence[Axis], name: str) -> tuple[Axis, Span]:
    size = min(upper(volume(axes)), _CHUNK)
    chunk = Axis("chunk", tile_count(axes, size))
    return chunk, Span.tile(axes, chunk, Axis(name, size))


def _serial(axis: Axis, statements: Iterable[Nest | Tile], chip: Chip) -> Loop:
    parts = (with_transposes([each], chip) if isinstance(each, Nest) else [each] for each in statements)
    return Loop(axis, LoopKind.SERIAL, tuple(chain.from_iterable(parts)))
