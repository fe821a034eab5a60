"""Winograd's minimal filtering, which gives m outputs of a filter with r taps for m + r - 1 products.

The filter and the inputs are taken as polynomials, and multiplied at zero, at pairs of opposite points and at
infinity. A pair's two values share their even and odd parts.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from doccc.ir.expr import Expr, const, holds, where
from doccc.ir.index import Index
from doccc.ir.types import DType

# For each number of points, the pairs with about the least rounding error, among numbers of a few bits. For
# six, the textbook's 1 and 2 would give a square patch four times the error. Ten are too many for float32.
_PAIRS = {4: (1,), 6: (11 / 16, 23 / 16), 8: (1, 2, 1 / 2)}
POINTS = tuple(_PAIRS)


@dataclass(frozen=True)
class Filtering:
    size: int
    taps: int

    @property
    def points(self) -> int:
        return self.size + self.taps - 1

    @property
    def mixes_windows(self) -> bool:
        """Whether an output is made from inputs outside its window, which cancel only in exact arithmetic.

        The first input reaches only the first output, and the last only the last. Two outputs share the rest.
        """
        return self.size > 2

    @property
    def _pairs(self) -> Sequence[float]:
        return _PAIRS[self.points]

    def weight(self, point: Index, tap: Index) -> Expr:
        """What a tap counts for in the filter's value at a point."""
        finite = [0, *(sign * x for x in self._pairs for sign in (1, -1))]
        rows = [[x**k / math.prod(x - y for y in finite if y != x) for k in range(self.taps)] for x in finite]
        rows.append([k == self.taps - 1 for k in range(self.taps)])
        value: Expr = const(0, DType.F32)
        for i, row in enumerate(rows):
            for k, entry in enumerate(row):
                value = where(holds([point - i, i - point, tap - k, k - tap]), float(entry), value)
        return value

    def inputs(self, values: Sequence[Expr]) -> list[Expr]:
        """The value at each point, from as many neighbouring inputs."""
        paired = []
        for x in self._pairs:
            weights = _vanishing_at(y for y in self._pairs if y != x)
            even, odd = _weighted(weights, values[2:-1:2]), _weighted(weights, values[1:-1:2])
            paired += [_weighted([1, x], [even, odd]), _weighted([1, -x], [even, odd])]
        weights = _vanishing_at(self._pairs)
        return [_weighted(weights, values[::2]), *paired, _weighted(weights, values[1::2])]

    def outputs(self, products: Sequence[Expr]) -> list[Expr]:
        zero, *paired, infinity = products
        pairs = list(zip(paired[::2], paired[1::2], strict=True))
        parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
        ends = {0: [zero], self.size - 1: [infinity]}
        outputs = []
        for i in range(self.size):
            end = ends.get(i, [])
            outputs.append(_weighted([x**i for x in self._pairs] + [1] * len(end), parts[i % 2] + end))
        return outputs


def _vanishing_at(pairs: Iterable[float]) -> list[float]:
    """The coefficients of 1, x², x⁴ and so on, in the least polynomial that is zero at these pairs."""
    result = [1.0]
    for x in pairs:
        result = [lower - x * x * same for lower, same in zip([0, *result], [*result, 0], strict=True)]
    return result


def _weighted(weights: Sequence[float], values: Sequence[Expr]) -> Expr:
    """The terms that need no multiplication come first, so that every other is one fused multiply-add."""
    (weight, value), *others = sorted(zip(weights, values, strict=True), key=lambda term: term[0] != 1)
    total = value if weight == 1 else weight * value
    for weight, value in others:
        term = value if abs(weight) == 1 else abs(weight) * value
        total = total + term if weight > 0 else total - term
    return total
