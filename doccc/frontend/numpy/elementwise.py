"""Ufuncs and Python's operators, with broadcasting and NumPy 2's promotion."""

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.frontend.graph import Point
from doccc.frontend.numpy import complex_numbers, overflow, real_numbers, views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.values import (
    BOOL,
    FLOAT,
    INT,
    Array,
    Element,
    NumpyType,
    Scalar,
    Selection,
    Value,
    converted,
    described,
    dtype_of,
    element_of,
    fits,
    is_constant,
    is_number,
    is_python_number,
    joined,
    known_index,
    number_of,
    parts_of,
    promoted,
    real_part,
)
from doccc.frontend.ops import scalar
from doccc.frontend.sizes import require
from doccc.ir.addressing import dims_in
from doccc.ir.expr import Apply, Expr, Holds, apply, const, holds, index_value, where
from doccc.ir.index import Index, bounds, maximum, minimum
from doccc.ir.operations import Op
from doccc.ir.types import DType

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
_KEEP_BOOLS = (*_COMPARISONS, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_PYTHON_TYPES = {"i": int, "f": float, "c": complex}

OPERATORS: dict[type[ast.AST], tuple[Callable[..., Any], np.ufunc]] = {
    ast.Add: (operator.add, np.add),
    ast.Sub: (operator.sub, np.subtract),
    ast.Mult: (operator.mul, np.multiply),
    ast.Div: (operator.truediv, np.divide),
    ast.FloorDiv: (operator.floordiv, np.floor_divide),
    ast.Mod: (operator.mod, np.remainder),
    ast.Pow: (operator.pow, np.power),
    ast.MatMult: (operator.matmul, np.matmul),
    ast.LShift: (operator.lshift, np.left_shift),
    ast.RShift: (operator.rshift, np.right_shift),
    ast.BitAnd: (operator.and_, np.bitwise_and),
    ast.BitOr: (operator.or_, np.bitwise_or),
    ast.BitXor: (operator.xor, np.bitwise_xor),
    ast.USub: (operator.neg, np.negative),
    ast.UAdd: (operator.pos, np.positive),
    ast.Invert: (operator.invert, np.invert),
    ast.Eq: (operator.eq, np.equal),
    ast.NotEq: (operator.ne, np.not_equal),
    ast.Lt: (operator.lt, np.less),
    ast.LtE: (operator.le, np.less_equal),
    ast.Gt: (operator.gt, np.greater),
    ast.GtE: (operator.ge, np.greater_equal),
}

_ON_INDICES: dict[np.ufunc, Callable[..., Index]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.positive: lambda a: a,
    np.absolute: lambda a: maximum(a, -a),
    np.maximum: maximum,
    np.minimum: minimum,
}


def map_elements(
    b: Builder,
    function: Callable[..., Element],
    operands: Sequence[Value],
    dtypes: Sequence[NumpyType],
    result: NumpyType,
) -> Value:
    """`function` of the broadcast operands, each in its own one of `dtypes`. With no axes, it is a scalar."""
    operands = [operand_of(b, x) for x in operands]
    if selections := [x for x in operands if isinstance(x, Selection)]:
        return _map_selections(b, function, operands, dtypes, result, selections)
    arrays = [x for x in operands if isinstance(x, Array)]
    operands = [b.computed(x) for x in operands] if arrays else operands

    def value(i: Point) -> Element:
        elements = (
            converted(x.stretched(i), dtype) if isinstance(x, Array) else element_of(x, dtype)
            for x, dtype in zip(operands, dtypes, strict=True)
        )
        return converted(function(*elements), result)

    if not arrays:
        return number_of(value(()), result)
    shape = views.broadcast_shape(b, *(x.shape for x in arrays))
    return views.laid_out(b.array(shape, result, value), "K", *arrays)


def _map_selections(
    b: Builder,
    function: Callable[..., Element],
    operands: Sequence[Value],
    dtypes: Sequence[NumpyType],
    result: NumpyType,
    selections: Sequence[Selection],
) -> Selection:
    """No elementwise function can fault, so it may also be applied to the elements that were not chosen."""
    first = selections[0]
    if any(isinstance(x, Array) for x in operands) or any(x.key != first.key for x in selections):
        raise first.on_compaction()
    wholes = [x.whole if isinstance(x, Selection) else x for x in operands]
    return replace(first, whole=map_elements(b, function, wholes, dtypes, result))


def operand_of(b: Builder, value: Value) -> Value:
    """A number, a selection, or an array that has axes."""
    return (
        value if is_number(value) or isinstance(value, Selection) else b.unwrapped(views.as_array(b, value))
    )


def apply_ufunc(b: Builder, ufunc: np.ufunc, *operands: Value, dtype: NumpyType | None = None) -> Value:
    values = [operand_of(b, x) for x in operands]
    if dtype is None and is_constant(values):
        with np.errstate(all="ignore"):
            return ufunc(*values)
    *dtypes, result = _loop_types(ufunc, values, dtype)
    if (found := _of_indices(b, ufunc, values, result)) is not None:
        return found
    for value, own in zip(values, dtypes, strict=True):
        overflow.check_fit(b, value, own)
    if ufunc is np.power and result.kind == "i" and isinstance(known_index(values[1]), int):
        require(values[1] >= 0, "NumPy does not raise integers to negative powers")
    if ufunc in _COMPARISONS and dtypes[0] != dtypes[1]:
        return map_elements(b, _across_signs(ufunc), values, dtypes, result)
    function = (complex_numbers if dtypes[0].kind == "c" else real_numbers).FUNCTIONS.get(ufunc)
    if function is None:
        raise InputError(f"numpy.{ufunc.__name__} is not supported on {dtypes[0]}")
    return map_elements(b, function, values, dtypes, result)


def _loop_types(ufunc: np.ufunc, operands: Sequence[Value], dtype: NumpyType | None) -> Sequence[NumpyType]:
    """The types that NumPy converts the operands to, and then that of the result."""
    if ufunc in _LOGICAL:
        return [BOOL] * (len(operands) + 1)

    def kind(x: Value) -> Value:
        """A Python int is compared as it is, even if the other operand's type cannot hold it."""
        if ufunc in _COMPARISONS and dtype_of(x) == INT and promoted(*operands).kind in "iu":
            index = known_index(x)
            is_weak = index is not None and fits(index, promoted(*operands))
            return int if is_weak and is_python_number(x) else INT
        return _PYTHON_TYPES.get(dtype_of(x).kind, BOOL) if is_python_number(x) else dtype_of(x)

    kinds = [dtype_of(x) for x in operands] if all(map(is_python_number, operands)) else map(kind, operands)
    try:
        return ufunc.resolve_dtypes((*kinds, None), signature=(*[None] * ufunc.nin, dtype))
    except TypeError as error:
        given = " and ".join(str(dtype_of(x)) for x in operands)
        raise InputError(f"numpy.{ufunc.__name__} does not take {given}") from error


def _across_signs(ufunc: np.ufunc) -> Callable[[Expr, Expr], Expr]:
    """Compares an int64 with a uint64. A negative one is below the other, whatever their bits say."""

    def compared(x: Expr, y: Expr) -> Expr:
        signed = x if x.dtype is DType.I64 else y
        if_negative = bool(ufunc(-1, 0) if signed is x else ufunc(0, -1))
        unsigned = (converted(each, np.dtype(np.uint64)) for each in (x, y))
        return where(scalar.less(signed, 0), if_negative, real_numbers.FUNCTIONS[ufunc](*unsigned))

    return compared


def _of_indices(b: Builder, ufunc: np.ufunc, operands: Sequence[Value], dtype: NumpyType) -> Value | None:
    """Arithmetic on counters stays in the index algebra, where it can be reasoned about."""
    indices = [index for index in map(known_index, operands) if index is not None]
    if len(indices) < len(operands):
        return None
    if ufunc in _COMPARISONS:
        return number_of(_compared(b, ufunc, *indices), BOOL)
    result = _ON_INDICES[ufunc](*indices) if ufunc in _ON_INDICES else None
    left, right = indices[0], indices[-1]
    is_steady = all(dim in b.examples for dim in dims_in(right))  # A divisor must not follow a counter.
    if ufunc in (np.floor_divide, np.remainder) and dtype.kind in "iu" and is_steady and b.assume(right - 1):
        result = left // maximum(right, 1) if ufunc is np.floor_divide else left % maximum(right, 1)
    elif isinstance(right, int) and 0 <= right < 62:
        if ufunc in (np.left_shift, np.right_shift):
            result = left * 2**right if ufunc is np.left_shift else left // 2**right
        elif ufunc is np.power and right == 2:
            result = left * left
    if result is None or not fits(result, dtype) or not fits(result, INT):
        return None
    return number_of(converted(index_value(b.facts.simplified(result)), dtype), dtype)


def _compared(b: Builder, ufunc: np.ufunc, left: Index, right: Index) -> Expr:
    over = left - right
    margins: dict[np.ufunc, list[Index]] = {
        np.less: [-1 - over],
        np.less_equal: [-over],
        np.greater: [over - 1],
        np.greater_equal: [over],
    }
    conditions = margins.get(ufunc, [over, -over])
    if b.facts.allows(*conditions):
        test = holds(condition for condition in conditions if not b.facts.proves(condition))
    else:
        test = const(False, DType.BOOL)
    return negated(test) if ufunc is np.not_equal else test


def negated(test: Expr) -> Expr:
    match test:
        case Holds((condition,)):
            return holds([-1 - condition])
        case Apply(Op.NOT, (opposite,)):
            return opposite
    return scalar.invert(test)


def apply_operator(b: Builder, ufunc: np.ufunc, *operands: Value) -> Value:
    """As the ufunc, but Python's own numbers keep Python's rules."""
    for x in operands:
        is_taken = is_number(x) or isinstance(x, Array | Selection | tuple | list)
        require(is_taken, f"this operator does not take {described(x)}")
    if ufunc is np.power and _squares_bools(*operands):
        return apply_ufunc(b, np.square, operands[0])
    if not all(map(is_python_number, operands)):
        return apply_ufunc(b, ufunc, *operands)
    values = list(operands)
    if ufunc not in _KEEP_BOOLS:
        values = [as_python(x, INT) if dtype_of(x) == BOOL else x for x in values]
    if ufunc is np.power and promoted(*values) == INT:
        values[0] = _base_for(b, *values)
    if ufunc in (np.floor_divide, np.remainder) and promoted(*values) == INT:
        if (divisor := known_index(values[1])) is not None:
            b.assume(divisor - 1)
        b.check(truth_of(b, values[1]), "integer division by zero")
    result = as_python(apply_ufunc(b, ufunc, *values))
    overflow.check_result(b, ufunc, values, result)
    return result


def _squares_bools(base: Value, exponent: Value) -> bool:
    """NumPy takes an array's `** 2` for `np.square`, whose type differs from the power's only for bools."""
    is_two = type(exponent) is int and exponent == 2
    return is_two and isinstance(base, Array | Selection) and dtype_of(base) == BOOL


def _base_for(b: Builder, base: Value, exponent: Value) -> Value:
    """A negative power of a Python int is a float."""
    index = known_index(exponent)
    if index is not None and b.assume(index):
        return base
    if index is not None and (bounds(index)[1] <= 0 or b.assume(-index)):
        return as_python(base, FLOAT)
    is_whole = scalar.less_equal(0, real_part(element_of(exponent, INT)))
    b.check(is_whole, "an int has a negative exponent, so make the base a float")
    return base


def as_python(number: Value, dtype: NumpyType | None = None) -> Value:
    """The Python number of this kind, or else of the number's own."""
    dtype = dtype or np.dtype(type(dtype_of(number).type(0).item()))
    return number_of(element_of(number, dtype), dtype, is_python=True)


def single(b: Builder, value: Value) -> Value:
    """The number, or the only element of an array."""
    if is_number(value):
        return value
    x = views.as_array(b, value)
    require(x.size == 1, f"it needs one number, not {described(x)}")
    return b.read(x, [0] * x.rank)


def truth_of(b: Builder, value: Value) -> Expr:
    if isinstance(value, Array | Selection):
        complaint = "the truth of an array is ambiguous: use any() or all()"
        require(isinstance(value, Selection) or value.size == 1, complaint)
        value = single(b, value)
    if not isinstance(value, Scalar):
        decides_itself = hasattr(type(value), "__bool__") or hasattr(type(value), "__len__")
        is_known = is_constant(value) or isinstance(value, tuple | list | dict) or not decides_itself
        require(is_known, f"the truth of {described(value)} is not supported")
        return const(bool(value), DType.BOOL)
    index = known_index(value)
    return real_part(element_of(value, BOOL)) if index is None else _compared(b, np.not_equal, index, 0)


def chosen(condition: Element, a: Element, b: Element) -> Element:
    test = real_part(condition)
    return joined([apply(Op.WHERE, test, x, y) for x, y in zip(parts_of(a), parts_of(b), strict=True)])


def store_result(b: Builder, out: Value, result: Value) -> Array:
    """For `out=` and for `+=`, which convert only within a kind, or to a wider one."""
    target = views.as_array(b, out) if isinstance(out, Selection) else out
    require(isinstance(target, Array), f"the result cannot be stored in {described(out)}")
    complaint = f"a result of {dtype_of(result)} cannot be stored in {target.dtype}"
    require(np.can_cast(dtype_of(result), target.dtype, "same_kind"), complaint)
    views.assign(b, target, result)
    stored: Array = target
    return stored
