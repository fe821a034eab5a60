"""A Fourier transform as Stockham's passes, which alternate between two buffers and need no reordering.

Before a pass, a row holds `done` frequencies of each of `points / done` interleaved subsequences. The pass
joins `radix` of those subsequences into one. A real signal is read as a complex one of half the length, and
the two halves of its spectrum are then told apart. A real result takes the same steps backwards.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from doccc.ir.addressing import Guard, guard_of, ravel, stride, volume
from doccc.ir.expr import Buffer, Expr, Load, Space, holds, where
from doccc.ir.fourier import LARGEST_PRIME, ComplexValue, Fourier, as_fourier, prime_factors, root_of_unity
from doccc.ir.index import Axis, Index, axes_of, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Region
from doccc.ir.transform import define, reindex, result_of
from doccc.ir.traversal import substitute_axes
from doccc.schedule.butterflies import butterfly
from doccc.schedule.legality import Illegal, require, within
from doccc.schedule.problems import Chip, Problem
from doccc.schedule.tiling import Span, mapping_of

LARGEST_RADIX = 32
_BANKS = 16  # of shared memory, in complex numbers


@dataclass(frozen=True)
class FourierProblem(Problem[Chip]):
    transform: Fourier

    @classmethod
    def of(cls, region: Region, chip: Chip) -> Self:
        if not region.fourier:
            raise Illegal("it needs a Fourier transform")
        length, samples = region.fourier.length, volume(region.fourier.time_axes)
        is_whole = samples == length or (length % 2 == 0 and samples == length // 2 + 1)
        require(is_whole and length > 1, "its samples must cover its length, or one side of an even length")
        nests = (part for nest in region.nests for part in _parts_apart(nest, region.fourier))
        return cls(Region(tuple(nests)), chip, region.fourier)

    @property
    def points(self) -> int:
        return _points(self.transform)

    @property
    def loaded_along(self) -> Axis | None:
        """The axis of the rows along which the samples lie together in memory, if there is one."""
        loads = (read for read in self.transform.nest.reads if isinstance(read, Load))
        return self._contiguous(
            read.address for read in loads if self.transform.time_axes[-1] in axes_of(read.address)
        )

    @property
    def stored_along(self) -> Axis | None:
        """The same for the results."""
        stores = (nest for nest in self.region.nests if not nest.buffer.is_private)
        return self._contiguous(ravel(nest.indices, nest.buffer.shape) for nest in stores)

    def _contiguous(self, addresses: Iterable[Index]) -> Axis | None:
        rows = self.transform.rows
        return next((axis for address in addresses for axis in rows if stride(address, axis) == 1), None)

    def check_radix(self, radix: int) -> None:
        within("radix", radix, 2, LARGEST_RADIX)
        require(max(prime_factors(self.transform.length)) <= LARGEST_PRIME, "its length has a large factor")


def _parts_apart(nest: Nest, transform: Fourier) -> list[Nest]:
    """A nest that stores real and imaginary parts side by side becomes one for each."""
    part = next((axis for axis in nest.axes if axis not in transform.nest.axes), None)
    if part is None:
        return [nest]
    axes = [axis for axis in nest.axes if axis is not part]
    return [reindex(nest, {part: number}, axes, ()) for number in range(upper(part.extent))]


def _points(transform: Fourier) -> int:
    """The length of the complex transform that is carried out."""
    is_packed = transform.is_one_sided or (transform.has_real_samples and transform.length % 2 == 0)
    return transform.length // 2 if is_packed and transform.length > 2 else transform.length


def radices_of(points: int, largest: int) -> tuple[int, ...]:
    """The fewest factors of at most `largest`, as even as they can be. A larger prime stands by itself."""
    primes = sorted(prime_factors(points), reverse=True)
    for count in range(1, len(primes)):
        radices = [1] * count
        for prime in primes:
            radices[radices.index(min(radices))] *= prime
        if all(radix <= largest or radix in primes for radix in radices):
            return tuple(sorted(radices, reverse=True))
    return tuple(primes)


@dataclass(frozen=True)
class Stockham:
    """The passes over a tile of rows, which `row` runs over.

    On the CPU the rows lie in the lanes of vectors. In a GPU's shared memory each row lies together, with
    gaps that keep a warp's threads in different banks.
    """

    transform: Fourier
    largest_radix: int
    row: Axis
    space: Space

    @cached_property
    def radices(self) -> tuple[int, ...]:
        return radices_of(self._points, self.largest_radix)

    @cached_property
    def buffers(self) -> tuple[Buffer, Buffer]:
        even = Buffer("even", (self._row_size * self.row.extent,), self.transform.dtype, self.space)
        return even, replace(even, name="odd")

    def tables(self) -> list[Nest]:
        """The nests that work out the twiddle factors at build time."""
        passes = (self._twiddles(number) for number in range(1, len(self.radices)))
        tables = [*passes, self._half_turn] if self._is_packed else list(passes)
        return [nest for table in tables for nest in table]

    def sample_stores(self, spans: Sequence[Span], axes: Sequence[Axis]) -> list[Nest]:
        """The nests over `axes` that fill the first buffer with the spans' samples."""
        transform, mapping = self.transform, mapping_of(spans)
        time = substitute(transform.time, mapping)
        sample = ComplexValue(*(substitute_axes(part, mapping) for part in transform.sample))
        if transform.is_one_sided:
            # Every other sample is shared with its mirror image, which halves it.
            is_paired = holds([time - 1, self._points - 1 - time])
            sample = ComplexValue(
                where(is_paired, sample.real, sample.real * 2), where(is_paired, sample.imag, 0)
            )
        is_real = self._is_packed and not transform.is_one_sided
        places = [(time, sample.real)] if is_real else zip((2 * time, 2 * time + 1), sample, strict=True)
        guard = guard_of(condition for span in spans for condition in span.guard)
        return [self._store(0, tuple(axes), position, value, guard) for position, value in places]

    def passes(self) -> Iterator[list[Nest]]:
        """For each pass, the stores of its butterflies' results, over (subsequence, frequency, row)."""
        for number, radix in enumerate(self.radices):
            done = self._done(number)
            remaining = self._points // (done * radix)
            sequence, frequency = Axis("sequence", remaining), Axis("frequency", done)
            inputs = [self._input(number, sequence + n * remaining, frequency) for n in range(radix)]
            if number:
                twiddles = self._twiddles(number)
                inputs[1:] = (value * _entry(twiddles, frequency, n) for n, value in enumerate(inputs[1:]))
            axes, start = (sequence, frequency, self.row), sequence * self._pitch(number + 1) + frequency
            turned: list[Nest] = []
            if number and self.space is Space.LOCAL:
                # Left to itself, g++ would turn all the real parts first, and spill what the others need.
                inputs[1:], turned = _in_locals(f"turned{number}", axes, inputs[1:])
            yield turned + [
                self._store(number + 1, axes, 2 * (start + n * done) + part, value)
                for n, result in enumerate(butterfly(inputs))
                for part, value in enumerate(result)
            ]

    def with_results(self, nest: Nest, row: Index) -> Nest:
        """A tile's nest, which takes its value from the last pass if it is a part of the transform."""
        if not (own := as_fourier(nest)):
            return nest
        spectrum = self._spectrum(own.frequency)
        value = spectrum.real if own.part is Op.FOURIER_REAL else spectrum.imag
        return replace(nest, value=substitute_axes(value, {self.row: row}), over=(), combiner=None)

    @property
    def _points(self) -> int:
        return _points(self.transform)

    @property
    def _is_packed(self) -> bool:
        return self._points < self.transform.length

    def _done(self, passes: int) -> int:
        return math.prod(self.radices[:passes])

    def _pitch(self, passes: int) -> int:
        """From one subsequence to the next after so many passes, in complex numbers."""
        done, before = self._done(passes), self._done(max(passes - 1, 0))
        is_padded = self.space is Space.SHARED and 0 < passes < len(self.radices) and before < _BANKS
        if not is_padded or done < _BANKS // 2:
            return done
        return done + (before if done < _BANKS else (before - done) % _BANKS)

    @cached_property
    def _row_size(self) -> int:
        sizes = (self._points // self._done(n) * self._pitch(n) for n in range(len(self.radices) + 1))
        points = max(self._points + self.transform.is_one_sided, *sizes)
        if self.space is Space.SHARED and self.row.extent != 1:
            points |= 1  # so that the same point of neighbouring rows lies in different banks
        return 2 * points

    def _address(self, position: Index) -> Index:
        if self.space is Space.SHARED:
            return self.row * self._row_size + position
        return position * self.row.extent + self.row

    def _store(
        self, passes: int, axes: tuple[Axis, ...], position: Index, value: Expr, guard: Guard = ()
    ) -> Nest:
        return Nest(axes, self.buffers[passes % 2], (self._address(position),), value, guard=guard)

    def _number(self, passes: int, position: Index) -> Expr:
        return self.buffers[passes % 2][self._address(position)]

    def _point(self, passes: int, point: Index) -> ComplexValue:
        return ComplexValue(self._number(passes, 2 * point), self._number(passes, 2 * point + 1))

    def _input(self, passes: int, sequence: Index, frequency: Index) -> ComplexValue:
        if passes or not self.transform.is_one_sided:
            return self._point(passes, sequence * self._pitch(passes) + frequency)
        early, late = self._point(0, sequence), self._point(0, self._points - sequence).conjugate
        return early + late + ((early - late) * _entry(self._half_turn, sequence)).times_i

    def _spectrum(self, frequency: Index) -> ComplexValue:
        passes, points = len(self.radices), self._points
        if self.transform.is_one_sided:
            result = self._number(passes, frequency) * 0.5
            return ComplexValue(result, result * 0)
        if not self._is_packed:
            return self._point(passes, frequency)
        own, image = (
            self._point(passes, frequency % points),
            self._point(passes, -frequency % points).conjugate,
        )
        return (own + image - ((own - image) * _entry(self._half_turn, frequency)).times_i).scaled(0.5)

    def _twiddles(self, passes: int) -> list[Nest]:
        """What the next pass turns each frequency of each subsequence but its first by."""
        done, radix = self._done(passes), self.radices[passes]
        sequence, frequency = Axis("sequence", radix - 1), Axis("frequency", done)
        root = root_of_unity((sequence + 1) * frequency, done * radix, self.transform.dtype)
        return _parts(f"twiddles{passes}", (sequence, frequency), root, Space.CONSTANT)

    @cached_property
    def _half_turn(self) -> list[Nest]:
        """The roots that join the spectra of a real signal's even and odd samples."""
        transform = self.transform
        count = self._points if transform.is_one_sided else upper(transform.frequency) + 1
        power = Axis("power", count)
        root = root_of_unity(power, transform.length, transform.dtype)
        return _parts("roots", (power,), root, Space.CONSTANT)


def _in_locals(
    name: str, axes: Sequence[Axis], values: Sequence[ComplexValue]
) -> tuple[list[ComplexValue], list[Nest]]:
    """Loads of the values, and the nests that compute them one after the other."""
    pairs = [_parts(f"{name}_{n}", axes, value, Space.LOCAL) for n, value in enumerate(values)]
    return [ComplexValue(*map(result_of, pair)) for pair in pairs], [nest for pair in pairs for nest in pair]


def _parts(name: str, axes: Sequence[Axis], number: ComplexValue, space: Space) -> list[Nest]:
    return [
        define(f"{name}_{part}", axes, value, space)
        for part, value in zip(("real", "imag"), number, strict=True)
    ]


def _entry(table: Sequence[Nest], column: Index, *row: Index) -> ComplexValue:
    return ComplexValue(*(nest.buffer[(*row, column)] for nest in table))
