"""Turns a size that was scaled in floating point and then rounded into integer arithmetic.

Exporters write `ceil(height / 7)` or `int(width * 0.3)` as they stand in Python. The formula in exact
fractions usually gives the same number, but not always, so it is tried at every size before it is used.
"""

import math
from fractions import Fraction

from doccc.ir.conditions import Condition
from doccc.ir.expr import Apply, Const, Expr, IndexValue, apply, cast, index_value
from doccc.ir.index import Index, ceil_div
from doccc.ir.operations import Op

_LARGEST_DENOMINATOR = 10_000

_Ratio = tuple[Index, int]


def rounded_size(node: Apply) -> Index | None:
    """The size that `node`, which rounds a float or casts it to an integer, gives at all dimensions."""
    ratio = _as_fraction(node.arguments[0])
    if ratio is None:
        return None
    size = ceil_div(*ratio) if node.op is Op.CEIL else ratio[0] // ratio[1]
    agrees = apply(Op.EQ, node, cast(index_value(size), node.dtype))
    return size if Condition(agrees, "").always_holds else None


def _as_fraction(value: Expr) -> _Ratio | None:
    match value:
        case IndexValue(index=index):
            return index, 1
        case Const(value=number) if math.isfinite(number):
            return Fraction(number).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
        case Apply(op=Op.CAST, arguments=(operand,)) if value.dtype.is_float:
            return _as_fraction(operand)
        case Apply(op=op, arguments=(a, b)) if (x := _as_fraction(a)) and (y := _as_fraction(b)):
            return _combined(op, x, y) if value.dtype.is_float else None
    return None


def _combined(op: Op, x: _Ratio, y: _Ratio) -> _Ratio | None:
    (a, b), (c, d) = x, y
    if op is Op.DIV:
        return (a * d, b * c) if isinstance(c, int) and c > 0 else None
    numerators = {Op.ADD: a * d + c * b, Op.SUB: a * d - c * b, Op.MUL: a * c}
    return (numerators[op], b * d) if op in numerators else None
