"""Argmax and argmin. Of their two reductions, one finds a row's extreme and one its position."""

from collections.abc import Hashable

from doccc.ir.expr import Apply, Const, Expr, apply, where
from doccc.ir.nests import Nest
from doccc.ir.operations import Op, identity
from doccc.ir.transform import result_of
from doccc.ir.traversal import accesses

_EXTREMES = (Op.MAX, Op.MIN)


def matches(value: Expr, extreme: Expr) -> Expr:
    """Whether `value` is the one that MAX or MIN picked. Both pick NaN where there is one."""
    same = apply(Op.EQ, value, extreme)
    return apply(Op.OR, same, apply(Op.NOT, apply(Op.EQ, value, value))) if value.dtype.is_float else same


def if_extreme(value: Expr, extreme: Expr, position: Expr, pick: Op) -> Expr:
    """A term of the second reduction, whose combiner `pick` takes the first or the last position."""
    return where(matches(value, extreme), position, identity(pick, position.dtype))


def picked_position(extreme: Nest, nest: Nest) -> Expr | None:
    """If the two nests are an argmax or an argmin along one axis, the position of the term at hand."""
    if extreme.combiner not in _EXTREMES or nest.combiner not in _EXTREMES or len(nest.over) != 1:
        return None
    if (extreme.axes, extreme.over, extreme.guard) != (nest.axes, nest.over, nest.guard):
        return None
    match nest.value:
        case Apply(Op.WHERE, (_, position, Const())) if not accesses(position):
            expected = if_extreme(extreme.value, result_of(extreme), position, nest.combiner)
            return position if _in_any_order(nest.value) == _in_any_order(expected) else None
    return None


def _in_any_order(value: Expr) -> Hashable:
    """The canonical form sorts the operands of commutative operations."""
    match value:
        case Apply(Op.WHERE, (test, *choices)):
            return _in_any_order(test), *choices
        case Apply(Op.OR, tests):
            return Op.OR, frozenset(map(_in_any_order, tests))
        case Apply(Op.EQ, operands):
            return Op.EQ, frozenset(operands)
    return value
