"""Turns Python's arithmetic on sizes, as `torch.export` prints its guards, into the IR's expressions."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, TypeAlias

from doccc.errors import InputError
from doccc.frontend.ops import scalar
from doccc.ir.expr import Expr, apply, cast, const, holds, index_value, where
from doccc.ir.index import Index, is_nonnegative, maximum, minimum, product
from doccc.ir.operations import Op
from doccc.ir.types import DType

Value: TypeAlias = Index | Expr
"""An index wherever the index algebra can say it. Other numbers are float64, which cannot fault."""

_ON_INDICES: dict[Any, Callable[..., Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    "max": maximum,
    "min": minimum,
}
_DIVISIONS: dict[Any, Callable[..., Index]] = {ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod}
_FUNCTIONS = "floor ceil trunc sqrt log2 sin cos tan asin acos atan sinh cosh tanh"
_ON_FLOATS: dict[Any, Callable[..., Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: scalar.floor_divide,
    ast.Mod: scalar.modulo,
    ast.Pow: scalar.power,
    ast.USub: operator.neg,
    "max": scalar.larger,
    "min": scalar.smaller,
    "abs": scalar.absolute,
    "round": scalar.rint,
    "torch._sym_sqrt": scalar.sqrt,
    **{f"math.{name}": partial(apply, Op(name)) for name in _FUNCTIONS.split()},
}
_CONVERSIONS = ("float", "torch.sym_float", "cast_symbool_to_symint_guardless")
_ON_BITS = {ast.BitAnd: Op.AND, ast.BitOr: Op.OR, ast.BitXor: Op.XOR}
_ON_TRUTHS = {ast.And: scalar.both, ast.Or: scalar.either}
_FLOAT_COMPARISONS: dict[Any, Callable[..., Expr]] = {
    ast.Eq: scalar.equal,
    ast.Lt: scalar.less,
    ast.LtE: scalar.less_equal,
    ast.Gt: scalar.greater,
    ast.GtE: scalar.greater_equal,
}
_CONSTANTS = {"math.inf": math.inf, "math.nan": math.nan}
_HIGHEST_POWER = 4


def truth(formula: ast.expr, sizes: Mapping[str, Index]) -> Expr:
    """Whether the formula holds. `sizes` gives its variables."""
    value = _value(formula, sizes)
    return cast(value if isinstance(value, Expr) else index_value(value), DType.BOOL)


def _value(formula: ast.expr, sizes: Mapping[str, Index]) -> Value:
    def of(*operands: ast.expr) -> list[Value]:
        return [_value(operand, sizes) for operand in operands]

    match formula:
        case ast.Name(name) if name in sizes:
            return sizes[name]
        case ast.Constant(int(number)):
            return int(number)
        case ast.Constant(float(number)):
            return const(number, DType.F64)
        case ast.Attribute() if ast.unparse(formula) in _CONSTANTS:
            return const(_CONSTANTS[ast.unparse(formula)], DType.F64)
        case ast.UnaryOp(ast.Not(), operand):
            return scalar.invert(truth(operand, sizes))
        case ast.BoolOp(connective, operands):
            return reduce(_ON_TRUTHS[type(connective)], (truth(operand, sizes) for operand in operands))
        case ast.IfExp(test, chosen, otherwise):
            return where(truth(test, sizes), *map(_as_float, of(chosen, otherwise)))
        case ast.Compare(left, [comparison], [right]):
            return _compared(type(comparison), *of(left, right))
        case ast.UnaryOp(ast.USub(), operand):
            return _computed(ast.USub, *of(operand))
        case ast.BinOp(left, op, right) if type(op) in _ON_FLOATS or type(op) in _ON_BITS:
            return _computed(type(op), *of(left, right))
        case ast.Call(ast.Name("max" | "min" as name), operands):
            return reduce(partial(_computed, name), of(*operands))
        case ast.Call(function, [operand]) if ast.unparse(function) in _CONVERSIONS:
            return _as_float(*of(operand))
        case ast.Call(function, [operand]) if ast.unparse(function) in _ON_FLOATS:
            return _computed(ast.unparse(function), *of(operand))
    raise InputError(f"a call cannot check {ast.unparse(formula)}")


def _computed(operation: Any, *operands: Value) -> Value:
    indices = [operand for operand in operands if not isinstance(operand, Expr)]
    if len(indices) == len(operands):
        last = indices[-1]
        if operation in _ON_INDICES:
            return _ON_INDICES[operation](*indices)
        if operation in _DIVISIONS and is_nonnegative(last - 1):
            return _DIVISIONS[operation](*indices)
        if operation is ast.Pow and isinstance(last, int) and 0 <= last <= _HIGHEST_POWER:
            return product([indices[0]] * last)
    floats = [_as_float(operand) for operand in operands]
    if operation in _ON_BITS:
        return cast(apply(_ON_BITS[operation], *(cast(x, DType.I64) for x in floats)), DType.F64)
    return _ON_FLOATS[operation](*floats)


def _compared(comparison: Any, a: Value, b: Value) -> Expr:
    if comparison is ast.NotEq:
        return scalar.invert(_compared(ast.Eq, a, b))
    if isinstance(a, Expr) or isinstance(b, Expr):
        return _FLOAT_COMPARISONS[comparison](_as_float(a), _as_float(b))
    margins = {
        ast.Eq: [a - b, b - a],
        ast.Lt: [b - a - 1],
        ast.LtE: [b - a],
        ast.Gt: [a - b - 1],
        ast.GtE: [a - b],
    }
    return holds(margins[comparison])


def _as_float(value: Value) -> Expr:
    return cast(value if isinstance(value, Expr) else index_value(value), DType.F64)
