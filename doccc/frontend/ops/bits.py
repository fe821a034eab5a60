"""Reading the bytes of a tensor as another type."""

from functools import reduce

from doccc.frontend.graph import Point, Tensor, combine
from doccc.frontend.ops import scalar
from doccc.frontend.sizes import equal, require, text
from doccc.ir.expr import Expr, apply, cast
from doccc.ir.operations import REINTERPRETED, Op
from doccc.ir.types import DType

_UNSIGNED = {dtype.size: dtype for dtype in (DType.U8, DType.U16, DType.U32, DType.U64)}


def reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    """Where the widths differ, the last axis grows or shrinks. The lowest byte comes first."""
    if dtype is x.dtype:
        return x
    if (known := x.graph.known(x)) is not None and x.dtype.bits >= 8 and dtype.bits >= 8:
        return x.graph.constant(known.copy(order="C").view(dtype.numpy))
    for each in (x.dtype, dtype):
        has_bits = each in REINTERPRETED or (each.value_type is each and not each.is_float)
        require(
            has_bits, f"the bits of {each} cannot be read at run time, since it is carried in a wider type"
        )
    words = (combine(Op.REINTERPRET, x) if x.dtype.is_float else x).to(_UNSIGNED[x.dtype.size])
    regrouped = words if dtype.size == x.dtype.size else _regrouped(words, _UNSIGNED[dtype.size])
    return (
        combine(Op.REINTERPRET, regrouped.to(REINTERPRETED[dtype])) if dtype.is_float else regrouped.to(dtype)
    )


def _regrouped(x: Tensor, dtype: DType) -> Tensor:
    complaint = f"the rows of {text(x.shape)} do not hold a whole number of elements of {dtype.size} bytes"
    require(x.rank, complaint)
    length = x.shape[-1] * x.dtype.size // dtype.size
    require(equal(length * dtype.size, x.shape[-1] * x.dtype.size), complaint)
    count = max(dtype.size, x.dtype.size) // min(dtype.size, x.dtype.size)

    def joined(i: Point) -> Expr:
        parts = (cast(x[(*i[:-1], i[-1] * count + n)], dtype) for n in range(count))
        return reduce(scalar.either, (apply(Op.SHL, part, n * x.dtype.bits) for n, part in enumerate(parts)))

    def part(i: Point) -> Expr:
        shift = scalar.number(i[-1] % count * dtype.bits, x.dtype)
        return cast(apply(Op.SHR, x[(*i[:-1], i[-1] // count)], shift), dtype)

    return x.graph.map([*x.shape[:-1], length], joined if dtype.size > x.dtype.size else part, dtype)
