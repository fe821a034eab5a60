"""The discrete Fourier transform. A complex tensor has a last axis of 2, and a real one a last axis of 1."""

import math

from doccc.frontend.graph import Point, Tensor
from doccc.frontend.ops import scalar
from doccc.frontend.sizes import replaced, require
from doccc.ir.expr import Expr, apply, holds, where
from doccc.ir.index import Index, minimum
from doccc.ir.operations import Op
from doccc.ir.types import DType


def transform(x: Tensor, axis: int, length: Index, inverse: bool, onesided: bool) -> Tensor:
    """A contraction with the Fourier basis, in double precision because its terms cancel."""
    require(x.shape[-1] in (1, 2) and axis < x.rank - 1, "the last axis must hold real and imaginary parts")
    x.graph.remark("this Fourier transform is a matrix product, in time quadratic in its length")
    half, gives_real = length // 2 + 1, inverse and onesided
    given = minimum(x.shape[axis], half if gives_real else length)
    count, parts = half if onesided and not inverse else length, 1 if gives_real else 2

    def coefficient(i: Point) -> Expr:
        k, part, n, source_part = i
        turn = scalar.number(k * n % length, DType.F64) / scalar.number(length, DType.F64)
        angle = turn * (2 * math.pi if inverse else -2 * math.pi)
        sine = apply(Op.SIN, angle) * scalar.number(part - source_part, DType.F64)
        value = where(holds([part - source_part, source_part - part]), apply(Op.COS, angle), sine)
        if gives_real:
            # Every bin but the first and the middle one also stands for its mirror image.
            value = where(holds([n - 1, length - 1 - 2 * n]), value * 2, value)
        return value / scalar.number(length, DType.F64) if inverse else value

    basis, wide = x.graph.map([count, parts, given, x.shape[-1]], coefficient, DType.F64), x.to(DType.F64)

    def product(i: Point, r: Point) -> Expr:
        return wide[(*replaced(i[:-1], axis, r[0]), r[1])] * basis[(i[axis], i[-1], *r)]

    shape = (*replaced(x.shape[:-1], axis, count), parts)
    return x.graph.reduce(Op.ADD, shape, basis.shape[2:], product, DType.F64).to(x.dtype)
