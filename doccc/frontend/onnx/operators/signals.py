"""Fourier transforms. A complex tensor has a last axis of 2, and a real one a last axis of 1."""

from __future__ import annotations

import math

from doccc.frontend.graph import Point, Tensor
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.ops import scalar, views
from doccc.frontend.sizes import axis_of, or_empty, replaced, require
from doccc.ir.expr import Expr, apply, holds, where
from doccc.ir.index import Index, minimum
from doccc.ir.operations import Op
from doccc.ir.types import DType


def _transform(x: Tensor, axis: int, length: Index, inverse: bool, onesided: bool) -> Tensor:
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


@translates("DFT")
def _dft(node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    number = axis_of(node.array(axis).item() if axis else node.get("axis", -2), x.rank)
    inverse, onesided = node.get("inverse"), node.get("onesided")
    natural = or_empty(2 * (x.shape[number] - 1)) if inverse and onesided else x.shape[number]
    return _transform(x, number, node.sizes(length)[0] if length else natural, inverse, onesided)


@translates("STFT")
def _stft(
    node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    (hop,), (batch, samples, parts) = node.sizes(step), x.shape
    size = node.sizes(length)[0] if length else window.shape[0] if window else samples
    shape = [batch, or_empty((samples - size) // hop + 1), size, parts]
    frames = node.graph.map(shape, lambda i: x[i[0], i[1] * hop + i[2], i[3]], x.dtype)
    return _transform(
        frames * views.along(window, 2, 4) if window else frames, 2, size, False, node.get("onesided")
    )
