"""Fourier transforms: sums whose terms say what they are, so that they stay whole until they are scheduled.

The real and the imaginary part of a transform are two nests. Each sums `fourier_real` or `fourier_imag` of
the same operands: a complex sample, its frequency and its time, and the transform's length. Written out, that
takes quadratic time, so the interpreter calls NumPy's FFT, and each target has a recipe.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from doccc.ir.addressing import stride, volume
from doccc.ir.expr import Apply, Const, Expr, IndexValue, apply, cast, const, index_value
from doccc.ir.index import Axis, Index, axes_of, maximum, minimum, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import FOURIER_PARTS, Op
from doccc.ir.types import DType

LARGEST_PRIME = 31
"""Of the factors of a transform's length."""

LARGEST_ROW_BYTES = 1 << 15
"""Of the samples that one transform reads. Twice that fits the shared memory of any GPU."""


@dataclass(frozen=True)
class ComplexValue:
    real: Expr
    imag: Expr

    def __iter__(self) -> Iterator[Expr]:
        return iter((self.real, self.imag))

    def __add__(self, other: ComplexValue) -> ComplexValue:
        return ComplexValue(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: ComplexValue) -> ComplexValue:
        return ComplexValue(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: ComplexValue) -> ComplexValue:
        real = self.real * other.real - self.imag * other.imag
        return ComplexValue(real, self.real * other.imag + self.imag * other.real)

    def scaled(self, factor: float) -> ComplexValue:
        return ComplexValue(self.real * factor, self.imag * factor)

    @property
    def conjugate(self) -> ComplexValue:
        return ComplexValue(self.real, -self.imag)

    @property
    def times_i(self) -> ComplexValue:
        return ComplexValue(-self.imag, self.real)


def root_of_unity(power: Index, order: Index, dtype: DType) -> ComplexValue:
    """exp(-2 pi i power / order), worked out in float64. It is exact at each quarter of a turn."""

    def sine(quarters: int) -> Expr:
        """Of the angle moved on by so many quarters of a turn, and then reflected into a half circle."""
        phase = (4 * power + quarters * order) % (4 * order)
        reflected = maximum(minimum(phase, 2 * order - phase), phase - 4 * order)
        share = cast(index_value(reflected), DType.F64) / cast(index_value(order), DType.F64)
        return cast(apply(Op.SIN, share * (math.pi / 2)), dtype)

    return ComplexValue(sine(1), sine(2))


def prime_factors(number: int) -> list[int]:
    factors, candidate = [], 2
    while candidate * candidate <= number:
        if number % candidate:
            candidate += 1
        else:
            factors.append(candidate)
            number //= candidate
    return factors + [number] * (number > 1)


def fourier_term(part: Op, sample: ComplexValue, frequency: Index, time: Index, length: int) -> Expr:
    """One part of `sample * root_of_unity(frequency * time, length)`."""
    return apply(part, *sample, index_value(frequency), index_value(time), const(length, DType.I64))


@dataclass(frozen=True)
class Fourier:
    """spectrum[rows, frequency] = sum(sample[rows, time] * exp(-2 pi i frequency time / length)).

    The time runs over the whole length, or only up to its middle. Then the length is even, and the real
    part alone is taken, as for the inverse of a real transform.
    """

    nest: Nest
    part: Op
    sample: ComplexValue
    frequency: Index
    time: Index
    length: int

    @property
    def dtype(self) -> DType:
        return self.nest.value.dtype

    @property
    def frequency_axes(self) -> tuple[Axis, ...]:
        return _digits(self.frequency)

    @property
    def time_axes(self) -> tuple[Axis, ...]:
        return _digits(self.time)

    @property
    def rows(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.nest.axes if axis not in axes_of(self.frequency))

    @property
    def has_real_samples(self) -> bool:
        return isinstance(self.sample.imag, Const) and self.sample.imag.value == 0

    @property
    def is_one_sided(self) -> bool:
        return upper(volume(self.nest.over)) < self.length


def as_fourier(nest: Nest) -> Fourier | None:
    match nest.value:
        case Apply(op, (real, imag, frequency, time, Const(length))) if op in FOURIER_PARTS:
            assert isinstance(frequency, IndexValue)
            assert isinstance(time, IndexValue)
            return Fourier(nest, op, ComplexValue(real, imag), frequency.index, time.index, int(length))
    return None


def are_one_transform(nests: Sequence[Nest]) -> bool:
    """Whether the nests are parts of the same transform."""
    return all(map(as_fourier, nests)) and len({(nest.axes, nest.value.operands) for nest in nests}) == 1


def _digits(index: Index) -> tuple[Axis, ...]:
    """The axes that an index is made of, the most significant first."""
    return tuple(sorted(axes_of(index), key=lambda axis: -upper(stride(index, axis) or 0)))
