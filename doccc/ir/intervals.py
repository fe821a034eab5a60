"""Interval arithmetic on values: the least and the most that an operation can give.

An interval may be wider than the truth. Where nothing is known, it is the whole range of the value's type.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from doccc.ir.expr import Apply
from doccc.ir.operations import Op
from doccc.ir.types import DType


class Interval(NamedTuple):
    """Both ends are included. A bool is 0 or 1."""

    low: float
    high: float

    @staticmethod
    def of(dtype: DType) -> "Interval":
        return Interval(dtype.lowest, dtype.highest)

    def holds(self, other: "Interval") -> bool:
        return self.low <= other.low and other.high <= self.high

    def joined(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def stored_in(self, dtype: DType) -> "Interval":
        """An integer that overflows wraps, and may then be anything."""
        return self if Interval.of(dtype).holds(self) else Interval.of(dtype)


FALSE, TRUE, EITHER = Interval(0, 0), Interval(1, 1), Interval(0, 1)

# These have their extremes where each operand is at one of its ends.
_MONOTONIC: dict[Op, Callable[..., float]] = {
    Op.NEG: operator.neg,
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.MAX: max,
    Op.MIN: min,
    Op.FLOOR: math.floor,
    Op.CEIL: math.ceil,
    Op.TRUNC: math.trunc,
    Op.RINT: round,
    Op.LT: operator.lt,
    Op.LE: operator.le,
}
_LOGICAL: dict[Op, Callable[..., float]] = {
    Op.NOT: operator.not_,
    Op.AND: min,
    Op.OR: max,
    Op.XOR: operator.ne,
}


def interval_of(node: Apply, operands: Sequence[Interval]) -> Interval:
    if node.op is Op.WHERE:
        condition, chosen, otherwise = operands
        return chosen if condition == TRUE else otherwise if condition == FALSE else chosen.joined(otherwise)
    if node.op in (Op.MAX, Op.MIN):  # These alone can make an infinite interval finite.
        return _at_ends(_MONOTONIC[node.op], operands)
    if not all(math.isfinite(end) for operand in operands for end in operand):
        return Interval.of(node.dtype)
    return _of_finite(node, operands).stored_in(node.dtype)


def _of_finite(node: Apply, operands: Sequence[Interval]) -> Interval:
    first, last = operands[0], operands[-1]
    rounded: Callable[[float], float] = float if node.dtype.is_float else math.trunc
    match node.op:
        case op if op in _MONOTONIC:
            return _at_ends(_MONOTONIC[op], operands)
        case op if op in _LOGICAL and node.dtype is DType.BOOL:
            return _at_ends(_LOGICAL[op], operands)
        case Op.CAST if node.dtype is DType.BOOL:
            return FALSE if first == FALSE else EITHER if first.holds(FALSE) else TRUE
        case Op.CAST:
            return _at_ends(rounded, operands)
        case Op.CHECK | Op.SAME_SIZE | Op.AT_MOST | Op.INDEX:
            return first
        case Op.ABS:
            return Interval(max(first.low, -first.high, 0), max(-first.low, first.high))
        case Op.EQ if first.high < last.low or last.high < first.low:
            return FALSE
        case Op.EQ if first.low == first.high and first == last:
            return TRUE
        case Op.DIV if not last.holds(FALSE):
            return _at_ends(lambda dividend, divisor: rounded(dividend / divisor), operands)
        case Op.REM if node.dtype.is_integer and first.low >= 0 and last.low > 0:
            return first if first.high < last.low else Interval(0, last.high - 1)
    return Interval.of(node.dtype)


def _at_ends(function: Callable[..., float], operands: Sequence[Interval]) -> Interval:
    results = [function(*ends) for ends in product(*operands)]
    return Interval(min(results), max(results))
