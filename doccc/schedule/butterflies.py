"""Short Fourier transforms as straight-line arithmetic, for one thread or one lane to do in registers."""

import math
from collections.abc import Sequence

from doccc.ir.expr import const
from doccc.ir.fourier import ComplexValue, prime_factors


def butterfly(samples: Sequence[ComplexValue]) -> list[ComplexValue]:
    """The forward transform of the samples. The results share their subexpressions."""
    length = len(samples)
    if length == 2:
        return [samples[0] + samples[1], samples[0] - samples[1]]
    radix = 4 if length % 4 == 0 and length > 4 else prime_factors(length)[0]
    if radix == length:
        return _odd_butterfly(samples)
    parts = [butterfly(samples[first::radix]) for first in range(radix)]
    columns = [
        butterfly([_turned(part[low], first * low, length) for first, part in enumerate(parts)])
        for low in range(length // radix)
    ]
    return [column[high] for high in range(radix) for column in columns]


def _odd_butterfly(samples: Sequence[ComplexValue]) -> list[ComplexValue]:
    """Opposite times share their cosines, as do opposite frequencies. That saves three products in four."""
    length, first = len(samples), samples[0]
    times = range(1, length // 2 + 1)
    sums = [samples[time] + samples[-time] for time in times]
    differences = [samples[time] - samples[-time] for time in times]
    results = [sum(sums, first)] * length
    for frequency in times:
        angles = [2 * math.pi * (frequency * time % length) / length for time in times]
        even = sum((value.scaled(math.cos(angle)) for value, angle in zip(sums, angles, strict=True)), first)
        odd, *others = (
            value.scaled(math.sin(angle)) for value, angle in zip(differences, angles, strict=True)
        )
        odd = sum(others, odd).times_i
        results[frequency], results[-frequency] = even - odd, even + odd
    return results


def _turned(value: ComplexValue, power: int, order: int) -> ComplexValue:
    """`value` times exp(-2 pi i power / order). A quarter of a turn is free, and an eighth is cheap."""
    eighths, rest = divmod(8 * power, order)
    if rest:
        angle, dtype = -2 * math.pi * power / order, value.real.dtype
        return value * ComplexValue(const(math.cos(angle), dtype), const(math.sin(angle), dtype))
    if eighths % 2:
        value = (value - value.times_i).scaled(math.sqrt(0.5))
    for _ in range(eighths // 2 % 4):
        value = ComplexValue(value.imag, -value.real)
    return value
