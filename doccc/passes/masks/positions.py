"""Restates integer arithmetic on positions in the index algebra, and comparisons of positions as guards."""

import operator
from collections.abc import Callable

from doccc.ir.expr import Apply, Const, Expr, IndexValue, apply, holds, index_value
from doccc.ir.index import Index, Maximum, Minimum, bounds, is_nonnegative, maximum, minimum, terms_of
from doccc.ir.operations import COMPARISONS, Op
from doccc.ir.types import DType

LARGEST_POSITION = 1 << 30  # so that kernels can keep their indices in 32 bits

_ARITHMETIC: dict[Op, Callable[..., Index]] = {
    Op.NEG: operator.neg,
    Op.ABS: lambda index: maximum(index, -index),
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.MIN: minimum,
    Op.MAX: maximum,
}
_DIVISIONS: dict[Op, Callable[..., Index]] = {Op.DIV: operator.floordiv, Op.REM: operator.mod}


def without_known_truths(node: Expr) -> Expr:
    """Decides a conjunction or a disjunction that has a constant operand."""
    match node:
        case Apply(Op.AND | Op.OR, (Const() as known, other) | (other, Const() as known), DType.BOOL):
            return known if bool(known.value) == (node.op is Op.OR) else other
    return node


def restated(node: Expr) -> Expr:
    """One operation, whose operands have been restated."""
    if not isinstance(node, Apply):
        return node
    operands = [index for index in map(_as_index, node.operands) if index is not None]
    if len(operands) < len(node.operands):
        return without_known_truths(node)
    if node.op in COMPARISONS:
        left, right = operands
        if node.op is Op.EQ:
            return holds([right - left, left - right])
        return _is_at_least_zero(right - left - int(node.op is Op.LT))
    if node.op in _ARITHMETIC:
        result = _ARITHMETIC[node.op](*operands)
    elif node.op in _DIVISIONS and _rounds_down(*operands):
        result = _DIVISIONS[node.op](*operands)
    else:
        return node
    is_small = max(map(abs, bounds(result))) <= LARGEST_POSITION
    return index_value(result) if is_small and node.dtype is DType.I64 else node


def _as_index(value: Expr) -> Index | None:
    match value:
        case IndexValue(index):
            return index
        case Const(number, DType.I64 | DType.I32) if abs(number) <= LARGEST_POSITION:
            return int(number)
        case Apply(Op.CAST, (IndexValue(index),), DType.I32) if (
            max(map(abs, bounds(index))) <= LARGEST_POSITION
        ):
            return index
    return None


def _rounds_down(dividend: Index, divisor: Index) -> bool:
    """Integers truncate and indices round down, which is the same where nothing is negative."""
    return is_nonnegative(dividend) and isinstance(divisor, int) and divisor > 0


def _is_at_least_zero(index: Index) -> Expr:
    """A minimum or a maximum becomes one condition for each of its operands, as |d| <= w does."""
    for monomial, coefficient in terms_of(index).items():
        match monomial:
            case (Minimum() | Maximum() as extreme,) if extreme.axes:
                rest = index - extreme * coefficient
                cases = (_is_at_least_zero(rest + operand * coefficient) for operand in extreme.operands)
                needs_both = isinstance(extreme, Minimum) == (coefficient > 0)
                return without_known_truths(apply(Op.AND if needs_both else Op.OR, *cases))
    return holds([index])
