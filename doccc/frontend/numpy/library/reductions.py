"""Reductions and running totals."""

from functools import partial

import numpy as np

from doccc.errors import InputError
from doccc.frontend.numpy import views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.elementwise import apply_ufunc, as_python, truth_of
from doccc.frontend.numpy.integers import axes_in, axis_in, fixed
from doccc.frontend.numpy.library import ufuncs
from doccc.frontend.numpy.library.registry import intrinsic, translates
from doccc.frontend.numpy.library.ufuncs import cast, delivered, type_named
from doccc.frontend.numpy.values import (
    BOOL,
    FLOAT,
    INT,
    Array,
    NumpyType,
    Selection,
    Value,
    dtype_of,
    part_type,
)
from doccc.frontend.ops import normalization, prefix, reductions
from doccc.frontend.sizes import require
from doccc.ir.index import product
from doccc.ir.operations import Op, identity

_COMBINERS = {**ufuncs.COMBINERS, np.logical_and: Op.MIN, np.logical_or: Op.MAX}


def _accumulator(ufunc: np.ufunc, given: NumpyType, wanted: Value) -> tuple[Op, NumpyType]:
    if ufunc not in _COMBINERS:
        raise InputError(f"a reduction by numpy.{ufunc.__name__} is not supported")
    dtype = type_named(wanted) or given
    if ufunc in (np.logical_and, np.logical_or):
        dtype = BOOL
    elif wanted is None and ufunc in (np.add, np.multiply) and given.kind in "biu":
        dtype = np.dtype(np.uint64) if given.kind == "u" else INT
    require(
        dtype.kind != "c" or ufunc is np.add,
        f"a reduction by numpy.{ufunc.__name__} is not supported on {dtype}",
    )
    combiner = _COMBINERS[ufunc]
    return {Op.ADD: Op.MAX, Op.MUL: Op.MIN}.get(combiner, combiner) if dtype == BOOL else combiner, dtype


def count_of(b: Builder, selection: Selection) -> Value:
    return as_python(reduced(np.add, b, selection.mask))


def reduced(
    ufunc: np.ufunc,
    b: Builder,
    a: Value,
    axis: Value = None,
    dtype: Value = None,
    out: Value = None,
    keepdims: Value = False,
    initial: Value = None,
    where: Value = True,
) -> Value:
    needs_items = ufunc in (np.maximum, np.minimum) and initial is None
    if isinstance(a, Selection) and axis is None and where is True and keepdims is False:
        if needs_items:
            b.check(truth_of(b, reduced(np.logical_or, b, a.mask)), "the array is empty")
        a, where, needs_items = a.whole, a.mask, False
    x = views.as_array(b, a)
    axes = axes_in(b, axis, x.rank)
    combiner, own = _accumulator(ufunc, x.dtype, dtype)
    if needs_items:
        require(where is True, "where needs an initial value")
        b.require(product(x.shape[n] for n in axes) - 1, "the array is empty")
    if where is not True:
        neutral = own.type(identity(combiner, part_type(own)))
        x = views.as_array(b, ufuncs.where(b, where, cast(b, x, own), neutral))
    keep = bool(fixed(b, keepdims, "keepdims"))
    planes = (reductions.reduce(combiner, plane, axes, keep) for plane in b.tensors(x, own))
    result = b.unwrapped(b.result(*planes))
    if initial is not None:
        result = apply_ufunc(b, ufunc, result, cast(b, initial, own))
    return delivered(b, result, out)


@intrinsic
def reduce(
    b: Builder, ufunc: np.ufunc, array: Value, /, axis: Value = 0, *others: Value, **options: Value
) -> Value:
    return reduced(ufunc, b, array, axis, *others, **options)


def _extreme(
    ufunc: np.ufunc,
    b: Builder,
    a: Value,
    axis: Value = None,
    out: Value = None,
    keepdims: Value = False,
    initial: Value = None,
    where: Value = True,
) -> Value:
    return reduced(ufunc, b, a, axis, None, out, keepdims, initial, where)


translates(np.sum, folds=True)(partial(reduced, np.add))
translates(np.prod, folds=True)(partial(reduced, np.multiply))
translates(np.max, np.amax, folds=True)(partial(_extreme, np.maximum))
translates(np.min, np.amin, folds=True)(partial(_extreme, np.minimum))
translates(np.any)(partial(_extreme, np.logical_or))
translates(np.all)(partial(_extreme, np.logical_and))


@translates(np.count_nonzero)
def _count_nonzero(b: Builder, a: Value, axis: Value = None, *, keepdims: Value = False) -> Value:
    return reduced(np.add, b, cast(b, a, BOOL), axis, keepdims=keepdims)


def _operand(b: Builder, a: Value, axis: Value) -> tuple[Array | Selection, Value]:
    """It, and how many of its elements go into each result."""
    if isinstance(a, Selection) and axis is None:
        return a, count_of(b, a)
    x = views.as_array(b, a)
    return x, b.integer(product(x.shape[n] for n in axes_in(b, axis, x.rank)))


def _inexact(x: Array | Selection, dtype: Value) -> tuple[NumpyType, NumpyType]:
    """The type of a mean, and the one in which it is worked out."""
    own = type_named(dtype) or (FLOAT if x.dtype.kind in "biu" else x.dtype)
    return own, np.dtype(np.float32) if own == np.float16 else own


@translates(np.mean)
def mean(
    b: Builder, a: Value, axis: Value = None, dtype: Value = None, out: Value = None, keepdims: Value = False
) -> Value:
    x, count = _operand(b, a, axis)
    own, wide = _inexact(x, dtype)
    result = apply_ufunc(b, np.divide, reduced(np.add, b, x, axis, wide, keepdims=keepdims), count)
    return delivered(b, result if dtype_of(result) == own else cast(b, result, own), out)


@translates(np.var)
def _var(
    b: Builder,
    a: Value,
    axis: Value = None,
    dtype: Value = None,
    out: Value = None,
    ddof: Value = 0,
    keepdims: Value = False,
) -> Value:
    x, count = _operand(b, a, axis)
    own, wide = _inexact(x, dtype)
    if isinstance(x, Selection) or wide.kind == "c" or x.size == 0:
        centre = mean(b, x, axis, wide, keepdims=isinstance(x, Array))
        distances = apply_ufunc(b, np.absolute, apply_ufunc(b, np.subtract, x, centre))
        squares = reduced(np.add, b, apply_ufunc(b, np.square, distances), axis, keepdims=keepdims)
    else:
        axes = axes_in(b, axis, x.rank)
        sums = b.result(normalization.squared_deviations(b.tensors(x, wide)[0], axes))
        squares = sums if fixed(b, keepdims, "keepdims") else b.unwrapped(views.without_axes(sums, axes))
    freedom = as_python(apply_ufunc(b, np.maximum, apply_ufunc(b, np.subtract, count, ddof), 0))
    return delivered(b, cast(b, apply_ufunc(b, np.divide, squares, freedom), np.finfo(own).dtype), out)


@translates(np.std)
def _std(
    b: Builder,
    a: Value,
    axis: Value = None,
    dtype: Value = None,
    out: Value = None,
    ddof: Value = 0,
    keepdims: Value = False,
) -> Value:
    return delivered(b, apply_ufunc(b, np.sqrt, _var(b, a, axis, dtype, None, ddof, keepdims)), out)


def along(b: Builder, a: Value, axis: Value) -> tuple[Array, int]:
    """With no axis, a function works along the flattened array."""
    x = views.as_array(b, a)
    return (views.flattened(b, x), 0) if axis is None else (x, axis_in(b, axis, x.rank))


def _position(
    combiner: Op, b: Builder, a: Value, axis: Value = None, out: Value = None, *, keepdims: Value = False
) -> Value:
    x, own = along(b, a, axis)
    require(x.dtype.kind != "c", "complex numbers have no largest or smallest")
    b.require(x.shape[own] - 1, "the array is empty")
    keep = bool(fixed(b, keepdims, "keepdims"))
    (values,) = b.tensors(x, np.dtype(np.uint8) if x.dtype == BOOL else None)
    found = b.result(reductions.arg_extreme(combiner, values, own, keep))
    return delivered(b, b.unwrapped(views.at_least(found, views.as_array(b, a).rank * keep)), out)


translates(np.argmax)(partial(_position, Op.MAX))
translates(np.argmin)(partial(_position, Op.MIN))


@intrinsic
def accumulate(
    b: Builder, ufunc: np.ufunc, array: Value, /, axis: Value = 0, dtype: Value = None, out: Value = None
) -> Value:
    x, own = along(b, array, axis)
    combiner, accumulator = _accumulator(ufunc, x.dtype, dtype)
    return delivered(
        b, b.result(*(prefix.cumulative(combiner, plane, own) for plane in b.tensors(x, accumulator))), out
    )


translates(np.cumsum)(
    lambda b, a, axis=None, dtype=None, out=None: accumulate(b, np.add, a, axis, dtype, out)
)
translates(np.cumprod)(
    lambda b, a, axis=None, dtype=None, out=None: accumulate(b, np.multiply, a, axis, dtype, out)
)
