"""Python's ints have no limit, and the compiled code holds them in 64 bits. These checks tell the two apart.

A result that has wrapped around is a multiple of 2^64 away from the true one. So a rough estimate in float64
is enough to show it.
"""

from collections.abc import Sequence

import numpy as np

from doccc.frontend.numpy import real_numbers
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.values import (
    INT,
    NumpyType,
    Scalar,
    Value,
    dtype_of,
    element_of,
    is_python_number,
    known_index,
    number_of,
    real_part,
)
from doccc.frontend.ops import scalar
from doccc.ir.expr import Apply, Const, Expr, IndexValue, apply, cast
from doccc.ir.index import bounds
from doccc.ir.operations import Op
from doccc.ir.types import DType

_TOO_LARGE = "a Python int needs more than 64 bits: use a float, or np.int64 to wrap around"
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


def is_python_int(value: Value) -> bool:
    return is_python_number(value) and dtype_of(value).kind in "bi"


def check_result(b: Builder, ufunc: np.ufunc, operands: Sequence[Value], result: Value) -> None:
    """A fault if this operator on Python ints has wrapped around."""
    if not is_python_int(result) or (isinstance(result, Scalar) and known_index(result) is not None):
        return
    first, second = operands[0], operands[-1]
    left, right = _wide(first), _wide(second)
    match ufunc:
        case np.add | np.subtract if magnitude(first) + magnitude(second) > _HIGHEST:
            b.check(_has_room(ufunc, left, right), _TOO_LARGE)
        case np.multiply if magnitude(first) * magnitude(second) > _HIGHEST:
            check_near(b, result, _rough(left) * _rough(right))
        case np.negative | np.absolute if magnitude(first) > _HIGHEST:
            b.check(scalar.not_equal(left, _LOWEST), _TOO_LARGE)
        case np.power:
            check_near(b, result, real_numbers.power(_rough(left), _rough(right)))
        case np.left_shift:
            b.check(scalar.equal(apply(Op.SHR, _wide(result), right), left), _TOO_LARGE)


def check_near(b: Builder, result: Value, estimate: Expr) -> None:
    b.check(scalar.less(scalar.absolute(_rough(_wide(result)) - estimate), 2.0**63), _TOO_LARGE)


def magnitude(number: Value) -> int:
    """The most that an int's absolute value can be, going by how it was made."""
    return abs(number) if isinstance(number, int) else _magnitude(_wide(number))


def python_int(b: Builder, number: Value) -> Value:
    """`int(number)`, and a fault unless that exists and has 64 bits."""
    if dtype_of(number) == np.uint64:
        b.check(scalar.less_equal(0, _wide(number)), _TOO_LARGE)
    elif dtype_of(number).kind == "f":
        is_held = scalar.not_equal(_wide(number), _LOWEST)  # A cast gives that for all other floats.
        b.check(is_held, "a float that becomes an int is a NaN, or needs more than 64 bits")
    return number_of(_wide(number), INT, is_python=True)


def check_fit(b: Builder, value: Value, dtype: NumpyType) -> None:
    """NumPy refuses a Python int that an integer type cannot hold."""
    if not (isinstance(value, Scalar) and value.is_python and value.dtype == INT and dtype.kind in "iu"):
        return
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, _HIGHEST)
    complaint = f"a Python int is out of bounds for {dtype}"
    x, index = _wide(value), known_index(value)
    if dtype != INT and (index is None or not b.assume(index - low, high - index)):
        b.check(_is_between(x, low, high), complaint)


def _has_room(ufunc: np.ufunc, left: Expr, right: Expr) -> Expr:
    """Whether the sum or the difference fits. The test's own arithmetic always does."""
    below, above = scalar.smaller(right, 0), scalar.larger(right, 0)
    if ufunc is np.add:
        return _is_between(left, _LOWEST - below, _HIGHEST - above)
    return _is_between(left, _LOWEST + above, _HIGHEST + below)


def _is_between(x: Expr, low: Expr | int, high: Expr | int) -> Expr:
    return scalar.both(scalar.less_equal(low, x), scalar.less_equal(x, high))


def _magnitude(x: Expr) -> int:
    match x:
        case Const(value):
            return abs(int(value))
        case IndexValue(index):
            return max(map(abs, bounds(index)))
        case Apply(Op.CAST, (narrow,)) if not narrow.dtype.is_float:
            return int(narrow.dtype.highest) + 1
        case Apply(Op.WHERE, (_, *arms)):
            return max(map(_magnitude, arms))
        case Apply(Op.AND, (_, Const(mask))) if mask >= 0:
            return int(mask)
    return 1 << 63


def _wide(number: Value) -> Expr:
    return real_part(element_of(number, INT))


def _rough(x: Expr) -> Expr:
    return cast(x, DType.F64)
