"""Ufuncs with their keywords and methods, and the other functions that work element by element."""

from functools import partial

import numpy as np

from doccc.frontend.numpy import indexing, real_numbers, views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.elementwise import (
    apply_operator,
    apply_ufunc,
    chosen,
    map_elements,
    operand_of,
    store_result,
)
from doccc.frontend.numpy.integers import fixed_integer
from doccc.frontend.numpy.library.registry import TRANSLATIONS, intrinsic, translates
from doccc.frontend.numpy.values import (
    BOOL,
    INT,
    Array,
    NumpyType,
    Selection,
    Value,
    dtype_of,
    is_number,
    is_python_number,
    parts_of,
    promoted,
)
from doccc.frontend.sizes import require
from doccc.ir.operations import Op

COMBINERS: dict[np.ufunc, Op] = {np.add: Op.ADD, np.multiply: Op.MUL, np.maximum: Op.MAX, np.minimum: Op.MIN}


def type_named(dtype: Value) -> NumpyType | None:
    """Of a `dtype` argument."""
    return None if dtype is None else np.dtype(dtype)


def delivered(b: Builder, result: Value, out: Value) -> Value:
    """For a function that takes `out`."""
    out = out[0] if isinstance(out, tuple) else out
    return result if out is None else store_result(b, out, result)


def _call(
    ufunc: np.ufunc, b: Builder, *operands: Value, out: Value = None, where: Value = True, dtype: Value = None
) -> Value:
    require(len(operands) - ufunc.nin in (0, 1), f"numpy.{ufunc.__name__} takes {ufunc.nin} operands")
    out = operands[-1] if len(operands) > ufunc.nin else out
    result = apply_ufunc(b, ufunc, *operands[: ufunc.nin], dtype=type_named(dtype))
    if where is True or out is None:
        return delivered(b, result, out)
    target = views.as_array(b, out)
    indexing.write_where(b, target, views.as_array(b, where, BOOL), views.as_array(b, result))
    return target


TRANSLATIONS.update({ufunc: partial(_call, ufunc) for ufunc in real_numbers.FUNCTIONS})


@intrinsic
def outer(
    b: Builder, ufunc: np.ufunc, x: Value, y: Value, /, *, out: Value = None, dtype: Value = None
) -> Value:
    left, right = views.as_array(b, x), views.as_array(b, y)
    for _ in range(right.rank):
        left = views.with_axis(left, left.rank)
    return delivered(b, apply_ufunc(b, ufunc, left, right, dtype=type_named(dtype)), out)


@intrinsic
def at(b: Builder, ufunc: np.ufunc, x: Value, key: Value, values: Value, /) -> None:
    target = views.as_array(b, x)
    if ufunc is np.subtract:
        ufunc, values = np.add, apply_ufunc(b, np.negative, views.as_array(b, values, target.dtype))
    is_possible = ufunc in COMBINERS and (
        target.dtype.kind in "iuf" or (ufunc, target.dtype.kind) == (np.add, "c")
    )
    require(is_possible, f"numpy.{ufunc.__name__}.at is not supported on {target.dtype}")
    complaint = f"values of {dtype_of(operand_of(b, values))} cannot be combined into {target.dtype}"
    require(np.can_cast(promoted(target, operand_of(b, values)), target.dtype, "same_kind"), complaint)
    indexing.combine_at(b, target, key, values, COMBINERS[ufunc])


@translates(np.where)
def where(b: Builder, condition: Value, x: Value = None, y: Value = None, /) -> Value:
    if x is None and y is None:
        return tuple(map(b.copy, indexing.nonzero(b, views.as_array(b, condition))))
    x, y = operand_of(b, x), operand_of(b, y)
    dtype = promoted(x, y)
    return map_elements(b, chosen, [condition, x, y], [BOOL, dtype, dtype], dtype)


@translates(np.copyto)
def _copyto(b: Builder, dst: Value, src: Value, *, where: Value = True) -> None:
    if where is True:
        views.assign(b, views.as_array(b, dst), src)
    else:
        indexing.write_where(
            b, views.as_array(b, dst), views.as_array(b, where, BOOL), views.as_array(b, src)
        )


@translates(np.clip)
def _clip(
    b: Builder,
    a: Value,
    a_min: Value = None,
    a_max: Value = None,
    out: Value = None,
    *,
    min: Value = None,
    max: Value = None,
) -> Value:
    """A bound that the type cannot hold is no bound."""
    result = apply_ufunc(b, np.positive, a) if dtype_of(operand_of(b, a)) != BOOL else a
    for ufunc, bound in (
        (np.maximum, min if a_min is None else a_min),
        (np.minimum, max if a_max is None else a_max),
    ):
        if bound is not None:
            result = apply_ufunc(b, ufunc, result, _nearest_in(b, bound, dtype_of(result)))
    return delivered(b, result, out)


def _nearest_in(b: Builder, bound: Value, dtype: NumpyType) -> Value:
    """A Python int within the range of an integer type. Any other bound stays as it is."""
    if not (is_python_number(bound) and dtype_of(bound) == INT and dtype.kind in "iu"):
        return bound
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if isinstance(bound, int):
        return min(max(bound, low), high)
    raised = apply_operator(b, np.maximum, bound, low)
    return apply_operator(b, np.minimum, raised, min(high, np.iinfo(np.int64).max))


@translates(np.round, np.around, folds=True)
def rounded(b: Builder, a: Value, decimals: Value = 0, out: Value = None) -> Value:
    digits, x = fixed_integer(b, decimals, "the number of decimals"), operand_of(b, a)
    if dtype_of(x).kind in "biu" and digits >= 0:
        return delivered(b, cast(b, x, dtype_of(x)), out)
    there, back = (np.multiply, np.divide) if digits >= 0 else (np.divide, np.multiply)
    scale = 10.0 ** abs(digits)
    whole = apply_ufunc(b, np.rint, apply_ufunc(b, there, x, scale))
    return delivered(b, cast(b, apply_ufunc(b, back, whole, scale), dtype_of(x)), out)


def cast(b: Builder, x: Value, dtype: NumpyType) -> Value:
    """A new array, a selection or a NumPy number, like `x`."""
    if isinstance(x, Array):
        return views.laid_out(b.copy(x, dtype), "K", x)
    return map_elements(b, lambda element: element, [x], [dtype], dtype)


for _kind in {np.dtype(code).type for code in "?bhilqBHILQefdFD"}:
    translates(_kind, folds=True)(lambda b, x, /, kind=_kind: cast(b, x, np.dtype(kind)))


def _part(which: int, b: Builder, val: Value) -> Value:
    x = val if isinstance(val, Array) else operand_of(b, val)
    dtype = dtype_of(x)
    if dtype.kind != "c":
        return x if which == 0 else map_elements(b, lambda _, zero: zero, [x, 0], [dtype, dtype], dtype)
    if isinstance(x, Array):
        return views.plane(x, which)
    return map_elements(b, lambda z: parts_of(z)[which], [x], [dtype], np.finfo(dtype).dtype)


real, imag = (
    translates(np.real, folds=True)(partial(_part, 0)),
    translates(np.imag, folds=True)(partial(_part, 1)),
)


@translates(np.angle, folds=True)
def angle(b: Builder, z: Value, deg: Value = False) -> Value:
    result = apply_ufunc(b, np.arctan2, imag(b, z), real(b, z))
    return apply_ufunc(b, np.degrees, result) if fixed_integer(b, deg, "deg") else result


translates(np.result_type)(lambda b, *given: np.result_type(*(_example(x) for x in given)))
translates(np.iscomplexobj)(lambda b, x: dtype_of(operand_of(b, x)).kind == "c")
translates(np.isrealobj)(lambda b, x: dtype_of(operand_of(b, x)).kind != "c")
translates(np.isscalar)(lambda b, x: is_number(x) or isinstance(x, str))


def _example(x: Value) -> Value:
    if is_python_number(x):
        return dtype_of(x).type(0).item()
    return dtype_of(x) if is_number(x) or isinstance(x, Array | Selection) else x
