"""The term of a sum of products: two floats, or two bytes that are each widened to int32."""

from doccc.ir.expr import Apply, Expr, cast
from doccc.ir.operations import Op
from doccc.ir.types import DType

BYTES = (DType.U8, DType.I8)


def multiplied(left: Expr, right: Expr) -> Expr:
    """The term with these factors."""
    if left.dtype.is_integer:
        return cast(left, DType.I32) * cast(right, DType.I32)
    return left * right


def factors_of(term: Expr) -> tuple[Expr, Expr] | None:
    """The inverse of `multiplied`, so bytes come without their casts. None if `term` is no such product."""
    if not (isinstance(term, Apply) and term.op is Op.MUL):
        return None
    first, second = term.arguments
    if term.dtype.is_float:
        return first, second
    left, right = unwidened(first), unwidened(second)
    are_bytes = term.dtype is DType.I32 and left.dtype in BYTES and right.dtype in BYTES
    return (left, right) if are_bytes else None


def unwidened(operand: Expr) -> Expr:
    """An operand of a term, without the cast that widens an integer."""
    match operand:
        case Apply(op=Op.CAST, arguments=(narrow,), dtype=DType.I32) if narrow.dtype.is_integer:
            return narrow
    return operand
