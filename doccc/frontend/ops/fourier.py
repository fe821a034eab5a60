"""Discrete Fourier transforms of any length, in n log n time. None of them divides by the length.

The IR's own transform takes rows that fit one kernel, of a fixed length with no large prime factor. A longer
row is folded into a matrix, and transformed along both sides in turn (the four-step algorithm). Any other
length becomes a convolution of a length that suits (Bluestein's algorithm).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from doccc.frontend.graph import Graph, Point, Tensor, combine
from doccc.frontend.ops import scalar
from doccc.frontend.sizes import Shape, replaced
from doccc.ir.addressing import within
from doccc.ir.expr import Expr, holds, where
from doccc.ir.folding import LARGEST_GROWN_CONSTANT
from doccc.ir.fourier import (
    LARGEST_PRIME,
    LARGEST_ROW_BYTES,
    ComplexValue,
    fourier_term,
    prime_factors,
    root_of_unity,
)
from doccc.ir.index import Index, maximum, minimum, product, upper
from doccc.ir.operations import Op
from doccc.ir.types import DType

# A kernel shares out whole rows, so a few long ones are folded too.
_FEW_ROWS = 8
_LONG_ROW = 2048
_QUICK_ODD_FACTORS = (1, 3, 5, 9, 15, 45)


@dataclass(frozen=True)
class Complex:
    """A complex tensor, as a pair of real ones."""

    real: Tensor
    imag: Tensor

    @staticmethod
    def of_real(x: Tensor) -> "Complex":
        return Complex(x, x.graph.full(x.shape, 0, x.dtype))

    @staticmethod
    def map(
        graph: Graph, shape: Sequence[Index], value: Callable[[Point], ComplexValue], dtype: DType
    ) -> "Complex":
        real = graph.map(shape, lambda i: value(i).real, dtype)
        return Complex(real, graph.map(shape, lambda i: value(i).imag, dtype))

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def conjugate(self) -> "Complex":
        return Complex(self.real, combine(Op.NEG, self.imag))

    def load(self, point: Sequence[Index], guard: Sequence[Index] = ()) -> ComplexValue:
        return ComplexValue(self.real.load(point, guard), self.imag.load(point, guard))

    def to(self, dtype: DType) -> "Complex":
        """With parts of this type."""
        return Complex(self.real.to(dtype), self.imag.to(dtype))


def transform(
    x: Tensor | Complex, axis: int, length: Index, inverse: bool, onesided: bool = False
) -> Complex:
    """Of `x` cut or padded to `length`. A one-sided result ends at the middle frequency."""
    dtype = x.dtype if isinstance(x, Tensor) else x.real.dtype
    count = length // 2 + 1 if onesided else length
    z = _resized((Complex.of_real(x) if isinstance(x, Tensor) else x).to(dtype.value_type), axis, length)
    spectrum = _spectrum(z.conjugate if inverse else z, axis, count, is_real=isinstance(x, Tensor))
    return (spectrum.conjugate if inverse else spectrum).to(dtype)


def real_inverse(z: Complex, axis: int, length: Index) -> Tensor:
    """The inverse transform of the Hermitian spectrum that `z` is one side of."""
    side = _resized(z.to(z.real.dtype.value_type), axis, length // 2 + 1)
    return _real_spectrum(side.conjugate, axis, length).to(z.real.dtype)


def _spectrum(z: Complex, axis: int, count: Index, is_real: bool = False) -> Complex:
    """The first `count` frequencies of the forward transform."""
    length = z.shape[axis]
    if upper(length) <= 1:
        return _resized(z, axis, count)
    if not _has_small_factors(length):
        return _by_convolution(z, axis, count)
    assert isinstance(length, int)
    if height := _fold(z, axis, length, is_real):
        return _in_four_steps(z, axis, count, height, is_real)
    return Complex(*(_sums(part, z, axis, count, length) for part in (Op.FOURIER_REAL, Op.FOURIER_IMAG)))


def _real_spectrum(side: Complex, axis: int, length: Index) -> Tensor:
    """The forward transform of the Hermitian signal that `side` is one side of."""

    def without_stray_parts(i: Point) -> ComplexValue:
        """The samples that are their own mirror images must be real."""
        return ComplexValue(side.real[i], side.imag.load(i, _is_paired(i[axis], length)))

    side = _like(side, side.shape, without_stray_parts)
    if not (isinstance(length, int) and length > 0 and length % 2 == 0 and _has_small_factors(length)):
        whole = _like(side, replaced(side.shape, axis, length), lambda i: _mirrored(side, i, axis, length))
        return _spectrum(whole, axis, length).real
    if width := _fold(side, axis, length, is_real=True):
        return _real_in_four_steps(side, axis, length, width)

    def weighted(i: Point) -> ComplexValue:
        """The other samples also stand for their mirror images."""
        sample = side.load(i)
        real = where(holds(_is_paired(i[axis], length)), sample.real * 2, sample.real)
        return ComplexValue(real, sample.imag * 2)

    return _sums(Op.FOURIER_REAL, _like(side, side.shape, weighted), axis, length, length)


def _sums(part: Op, z: Complex, axis: int, count: Index, length: int) -> Tensor:
    def term(i: Point, r: Point) -> Expr:
        return fourier_term(part, z.load(replaced(i, axis, r[0])), i[axis], r[0], length)

    return z.real.graph.reduce(Op.ADD, replaced(z.shape, axis, count), [z.shape[axis]], term, z.real.dtype)


def _has_small_factors(length: Index) -> bool:
    return isinstance(length, int) and max(prime_factors(length)) <= LARGEST_PRIME


def _fold(z: Complex, axis: int, length: int, is_real: bool) -> int | None:
    """One side of the matrix that a row is folded into, if it should be. It is even if the length is."""
    numbers = length if is_real and length % 2 == 0 else 2 * length
    is_few = upper(product(replaced(z.shape, axis))) < _FEW_ROWS and length >= _LONG_ROW
    if numbers * z.real.dtype.size <= LARGEST_ROW_BYTES and not is_few:
        return None
    short = [side for side in range(2, math.isqrt(length) + 1) if length % side == 0]
    sides = [*(length // side for side in short), *short]
    return min(sides, key=lambda side: (side % 2, side + length // side))


def _in_four_steps(z: Complex, axis: int, count: Index, height: int, is_real: bool) -> Complex:
    """Down the columns, and then along the rows. For real samples, half of the rows give the others."""
    length = z.shape[axis]
    width, kept = length // height, height // 2 + 1 if is_real else height
    matrix = _like(
        z,
        replaced(z.shape, axis, height, width),
        lambda i: z.load(_joined(i, axis, i[axis] * width + i[axis + 1])),
    )
    columns = _spectrum(matrix, axis, kept, is_real)
    result = _spectrum(_twiddled(columns, axis, length), axis + 1, width)

    def frequency(i: Point) -> ComplexValue:
        row, column = i[axis] % height, i[axis] // height
        is_kept = [kept - 1 - row]
        own = result.load(replaced(i, axis, row, column), is_kept)
        image = result.load(replaced(i, axis, height - row, width - 1 - column), [row - kept])
        return _chosen(is_kept, own, image.conjugate)

    return _like(z, replaced(z.shape, axis, count), frequency)


def _real_in_four_steps(side: Complex, axis: int, length: int, width: int) -> Tensor:
    """As `_in_four_steps`, but only half of the columns are needed, since each row of theirs is Hermitian."""
    height = length // width

    def sample(i: Point) -> ComplexValue:
        return _mirrored(side, _joined(i, axis, i[axis] * width + i[axis + 1]), axis, length)

    matrix = _like(side, replaced(side.shape, axis, height, width // 2 + 1), sample)
    columns = _spectrum(matrix, axis, height)
    result = _real_spectrum(_twiddled(columns, axis, length), axis + 1, width)
    return result.graph.map(
        replaced(side.shape, axis, length),
        lambda i: result[replaced(i, axis, i[axis] % height, i[axis] // height)],
        result.dtype,
    )


def _twiddled(z: Complex, axis: int, length: Index) -> Complex:
    """Each element of the matrix at `axis` and the next one, turned by its row times its column."""
    dtype = z.real.dtype
    twiddles = _table(z, z.shape[axis : axis + 2], lambda i: root_of_unity(i[0] * i[1], length, dtype), dtype)
    return _like(z, z.shape, lambda i: z.load(i) * twiddles.load(i[axis : axis + 2]))


def _by_convolution(z: Complex, axis: int, count: Index) -> Complex:
    """2 k n is k^2 + n^2 - (k - n)^2, so a transform is a convolution with a chirp, between two products."""
    length, dtype = z.shape[axis], z.real.dtype
    padded, order = _padded_length(2 * upper(length) - 1), 2 * maximum(length, 1)
    if not isinstance(length, int):
        message = (
            f"the length of this Fourier transform is open, so it always takes the time of {upper(length)}"
        )
        z.real.graph.remark(message)
    chirp = _table(z, [upper(length)], lambda i: root_of_unity(i[0] * i[0], order, dtype), dtype)

    # The response is a constant if the length is, and then precision costs nothing.
    exact = DType.F64 if isinstance(length, int) else dtype

    def tap(i: Point) -> ComplexValue:
        lag = minimum(i[0], padded - i[0])
        value = root_of_unity(-lag * lag, order, exact).scaled(1 / padded)
        return ComplexValue(*(where(holds([length - 1 - lag]), part, 0) for part in value))

    response = _spectrum(_table(z, [padded], tap, exact), 0, padded).to(dtype)

    def modulated(i: Point) -> ComplexValue:
        inside = within([i[axis]], [length])
        return z.load(i, inside) * chirp.load([i[axis]], inside)

    shape = replaced(z.shape, axis, padded)
    spectrum = _spectrum(_like(z, shape, modulated), axis, padded)
    filtered = _like(z, shape, lambda i: (spectrum.load(i) * response.load([i[axis]])).conjugate)
    result = _spectrum(filtered, axis, max(upper(count), 2))
    return _like(
        z, replaced(z.shape, axis, count), lambda i: result.load(i).conjugate * chirp.load([i[axis]])
    )


def _padded_length(least: int) -> int:
    """The shortest length from `least` on that is quick to transform."""
    return min(odd << max(math.ceil(math.log2(least / odd)), 4) for odd in _QUICK_ODD_FACTORS)


def _table(
    z: Complex, shape: Sequence[Index], value: Callable[[Point], ComplexValue], dtype: DType
) -> Complex:
    """Values that depend on no data, worked out now unless they are open or too many."""
    graph = z.real.graph
    table = Complex.map(graph, shape, value, dtype)
    if upper(product(shape)) > LARGEST_GROWN_CONSTANT:
        return table
    real, imag = graph.known(table.real), graph.known(table.imag)
    return table if real is None or imag is None else Complex(graph.constant(real), graph.constant(imag))


def _like(z: Complex, shape: Sequence[Index], value: Callable[[Point], ComplexValue]) -> Complex:
    return Complex.map(z.real.graph, shape, value, z.real.dtype)


def _resized(z: Complex, axis: int, length: Index) -> Complex:
    if z.shape[axis] == length:
        return z
    return _like(z, replaced(z.shape, axis, length), lambda i: z.load(i, [z.shape[axis] - 1 - i[axis]]))


def _joined(point: Point, axis: int, position: Index) -> Point:
    """The point with one position in place of those at `axis` and the next one."""
    return (*point[:axis], position, *point[axis + 2 :])


def _is_paired(time: Index, length: Index) -> list[Index]:
    """The guard that a sample of one side has a mirror image on the other."""
    return [time - 1, (length - 1) // 2 - time]


def _mirrored(side: Complex, point: Point, axis: int, length: Index) -> ComplexValue:
    """A sample of a Hermitian signal, on either side."""
    time, middle = point[axis], length // 2
    own = side.load(point, [middle - time])
    image = side.load(replaced(point, axis, length - time), [time - middle - 1])
    return _chosen([middle - time], own, image.conjugate)


def _chosen(guard: Sequence[Index], chosen: ComplexValue, otherwise: ComplexValue) -> ComplexValue:
    return ComplexValue(*(where(holds(guard), a, b) for a, b in zip(chosen, otherwise, strict=True)))


def scaled_by_length(x: Tensor, length: Index, exponent: float) -> Tensor:
    """`x` times a power of the length."""
    if not exponent:
        return x
    factor = scalar.constant_power(scalar.number(length, x.dtype), exponent)
    return x.graph.map(x.shape, lambda i: x[i] * factor, x.dtype)
