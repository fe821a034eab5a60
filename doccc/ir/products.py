"""The term of a sum of products: two floats, or two bytes that are each widened to int32."""

from doccc.ir.expr import Apply, Expr, cast
from doccc.ir.operations import Op
from doccc.ir.types import DType

BYTES = (DType.U8, DType.I8)


def multiplied(left: Expr, right: Expr) -> Expr:
    """The term with these factors."""
    if left.dtype in BYTES:
        return cast(left, DType.I32) * cast(right, DType.I32)
    return left * right


def factors_of(term: Expr) -> tuple[Expr, Expr] | None:
    """The inverse of `multiplied`, so bytes come without their casts. None if `term` is no such product."""
    if not (isinstance(term, Apply) and term.op is Op.MUL):
        return None
    first, second = term.arguments
    if term.dtype.is_float:
        return first, second
    left, right = _widened_byte(first), _widened_byte(second)
    return (left, right) if left and right else None


def _widened_byte(value: Expr) -> Expr | None:
    match value:
        case Apply(op=Op.CAST, arguments=(byte,), dtype=DType.I32) if byte.dtype in BYTES:
            return byte
    return None
