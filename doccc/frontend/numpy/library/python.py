"""Python's builtins, and its `math` and `cmath`."""

import cmath
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from doccc.frontend.numpy import indexing, views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.elementwise import (
    apply_operator,
    apply_ufunc,
    as_python,
    chosen,
    map_elements,
    single,
    truth_of,
)
from doccc.frontend.numpy.integers import fixed, index_of, step_of
from doccc.frontend.numpy.library import reductions, ufuncs
from doccc.frontend.numpy.library.registry import FOLDED, TRANSLATIONS, translates
from doccc.frontend.numpy.overflow import python_int
from doccc.frontend.numpy.series import Series, items_of, series_of
from doccc.frontend.numpy.slots import common_type
from doccc.frontend.numpy.values import (
    BOOL,
    COMPLEX,
    FLOAT,
    INT,
    Array,
    NumpyType,
    Scalar,
    Selection,
    Value,
    dtype_of,
    element_of,
    is_number,
    is_python_number,
    number_of,
    real_part,
)
from doccc.frontend.ops import special
from doccc.frontend.sizes import require
from doccc.ir.addressing import unravel
from doccc.ir.expr import Expr, apply
from doccc.ir.fourier import ComplexValue
from doccc.ir.index import Index, ceil_div, maximum, minimum, product
from doccc.ir.operations import Op

FOLDED.update(value for module in (math, cmath) for value in vars(module).values() if callable(value))
FOLDED.update(
    (
        str,
        sorted,
        int.bit_length,
        np.dtype,
        np.finfo,
        np.iinfo,
        np.issubdtype,
        np.promote_types,
        np.can_cast,
        np.broadcast_shapes,
    )
)


@translates(range, folds=True)
def _range(b: Builder, first: Value, stop: Value = None, step: Value = 1, /) -> Series:
    start, end = (index_of(b, each) for each in ((0, first) if stop is None else (first, stop)))
    sign, stride = step_of(b, step)

    def item(k: Index) -> Value:
        if not isinstance(stride, int):  # No proof gets from the count back to the end.
            b.take_for_granted(sign * (end - start) - 1 - stride * k)
        return b.integer(start + sign * stride * k)

    return Series(ceil_div(sign * (end - start), stride), item)


@translates(enumerate)
def _enumerate(b: Builder, iterable: Value, start: Value = 0) -> Series:
    series, first = series_of(b, iterable), index_of(b, start)
    return replace(series, item=lambda k: (b.integer(first + k), series.item(k)))


@translates(reversed)
def _reversed(b: Builder, sequence: Value, /) -> Series:
    series = series_of(b, sequence)
    return replace(series, item=lambda k: series.item(series.count - 1 - k))


@translates(zip)
def _zip(b: Builder, *iterables: Value, strict: Value = False) -> Series:
    each = [series_of(b, iterable) for iterable in iterables]
    shorter = partial(b.same_size, complaint="the lengths differ") if fixed(b, strict, "strict") else minimum
    count = b.facts.simplified(reduce(shorter, (maximum(series.count, 0) for series in each)))
    is_listed, lists = any(series.is_listed for series in each), sum((series.lists for series in each), ())
    return Series(count, lambda k: tuple(series.item(k) for series in each), is_listed, lists)


@translates(itertools.product)
def _product(b: Builder, *iterables: Value, repeat: Value = 1) -> Series:
    each = [series_of(b, iterable) for iterable in iterables] * fixed(b, repeat, "repeat")
    counts = [maximum(series.count, 0) for series in each]

    def item(k: Index) -> Value:
        point = unravel(k, [maximum(count, 1) for count in counts])
        return tuple(series.item(b.facts.simplified(n)) for series, n in zip(each, point, strict=True))

    return Series(product(counts), item, any(series.is_listed for series in each))


@translates(np.ndindex)
def _ndindex(b: Builder, *shape: Value) -> Series:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return _product(b, *(_range(b, size) for size in sizes))


@translates(len, folds=True)
def _len(b: Builder, x: Value, /) -> Value:
    if isinstance(x, Selection):
        return reductions.count_of(b, x)
    return b.integer(b.facts.simplified(maximum(series_of(b, x).count, 0)))


translates(tuple)(lambda b, items=(), /: tuple(items_of(b, items)))
translates(list)(lambda b, items=(), /: items_of(b, items))
translates(slice)(lambda b, *ends: slice(*ends))
translates(abs, folds=True)(lambda b, x, /: apply_operator(b, np.absolute, x))
translates(bool, folds=True)(lambda b, x, /: number_of(truth_of(b, x), BOOL, is_python=True))
translates(int, folds=True)(lambda b, x, /: _converted(b, x, INT))
translates(float, folds=True)(lambda b, x, /: _converted(b, x, FLOAT))


def _converted(b: Builder, x: Value, dtype: NumpyType) -> Value:
    number = single(b, x)
    require(dtype == COMPLEX or dtype_of(number).kind != "c", "it needs a real number, not a complex one")
    return python_int(b, number) if dtype == INT else as_python(number, dtype)


@translates(complex, folds=True)
def _complex(b: Builder, real: Value = 0, imag: Value = None) -> Value:
    if imag is None:
        return _converted(b, real, COMPLEX)
    parts = (real_part(element_of(_converted(b, part, FLOAT), FLOAT)) for part in (real, imag))
    return number_of(ComplexValue(*parts), COMPLEX, is_python=True)


@translates(isinstance)
def _isinstance(b: Builder, x: Value, kinds: Value, /) -> bool:
    if isinstance(x, Scalar):
        return isinstance(x.dtype.type(0).item() if x.is_python else x.dtype.type(0), kinds)
    return issubclass(np.ndarray, kinds) if isinstance(x, Array | Selection) else isinstance(x, kinds)


@translates(divmod, np.divmod, folds=True)
def _divmod(b: Builder, x: Value, y: Value, /) -> Value:
    return apply_operator(b, np.floor_divide, x, y), apply_operator(b, np.remainder, x, y)


translates(pow, folds=True)(lambda b, base, exp: apply_operator(b, np.power, base, exp))


@translates(round, folds=True)
def _round(b: Builder, number: Value, ndigits: Value = None) -> Value:
    """Python's own floats round by their decimal digits, which no scaling gives."""
    require(
        ndigits is None or not is_python_number(number),
        "round with digits needs a NumPy number: use np.round",
    )
    rounded = ufuncs.rounded(b, number, ndigits or 0)
    return _converted(b, rounded, INT) if ndigits is None else rounded


def _extreme(ufunc: np.ufunc, b: Builder, *values: Value) -> Value:
    """Python keeps the first of two numbers unless the second beats it, which a NaN never does."""

    def better(x: Value, y: Value) -> Value:
        dtype = common_type([x, y])
        if dtype.kind in "iu":
            result = apply_ufunc(b, ufunc, *(number_of(element_of(each, dtype), dtype) for each in (x, y)))
        else:
            beats = truth_of(b, apply_ufunc(b, np.greater if ufunc is np.maximum else np.less, y, x))
            result = number_of(chosen(beats, element_of(y, dtype), element_of(x, dtype)), dtype)
        return as_python(result) if is_python_number(x) and is_python_number(y) else result

    if len(values) == 1 and isinstance(values[0], Array | Selection):
        return _extreme_element(ufunc, b, _vector(values[0]))
    return reduce(better, (single(b, x) for x in (values if len(values) > 1 else items_of(b, *values))))


def _extreme_element(ufunc: np.ufunc, b: Builder, x: Array | Selection) -> Value:
    """Only a NaN that comes first is kept."""
    if x.dtype.kind != "f":
        return reductions.reduced(ufunc, b, x)
    elements = views.as_array(b, x)
    first = indexing.get_item(b, elements, 0)
    return reductions.reduced(ufunc, b, ufuncs.where(b, apply_ufunc(b, np.isnan, elements), first, elements))


def _vector(x: Array | Selection) -> Value:
    require(isinstance(x, Selection) or x.rank == 1, "it needs an array with one axis: use NumPy's function")
    return x


translates(max, folds=True)(partial(_extreme, np.maximum))
translates(min, folds=True)(partial(_extreme, np.minimum))


@translates(sum, folds=True)
def _sum(b: Builder, items: Value, /, start: Value = 0) -> Value:
    if isinstance(items, Array | Selection):
        dtype = INT if items.dtype == BOOL else items.dtype
        items = [
            reductions.reduced(np.add, b, items, axis=0 if isinstance(items, Array) else None, dtype=dtype)
        ]
    return reduce(partial(apply_operator, b, np.add), items_of(b, items), start)


def _logical(ufunc: np.ufunc, b: Builder, items: Value, /) -> Value:
    x = _vector(items) if isinstance(items, Array | Selection) else views.as_array(b, items_of(b, items))
    return as_python(reductions.reduced(ufunc, b, x))


translates(any, folds=True)(partial(_logical, np.logical_or))
translates(all, folds=True)(partial(_logical, np.logical_and))
translates(math.prod)(
    lambda b, items, /: reduce(partial(apply_operator, b, np.multiply), items_of(b, items), 1)
)


def _on_numbers(ufunc: np.ufunc, dtype: NumpyType, b: Builder, *numbers: Value) -> Value:
    require(len(numbers) == ufunc.nin, f"it takes {ufunc.nin} numbers here, not {len(numbers)}")
    return as_python(apply_ufunc(b, ufunc, *(_converted(b, x, dtype) for x in numbers)))


def _to_integer(ufunc: np.ufunc, b: Builder, x: Value, /) -> Value:
    return _converted(b, apply_ufunc(b, ufunc, x) if is_number(x) else _on_numbers(ufunc, FLOAT, b, x), INT)


def _special(function: Callable[[Expr], Expr], b: Builder, x: Value, /) -> Value:
    return as_python(map_elements(b, function, [_converted(b, x, FLOAT)], [FLOAT], FLOAT))


_SHARED = "sqrt exp log10 sin cos tan sinh cosh tanh isnan isinf isfinite"
_REAL = """cbrt exp2 expm1 log1p log2 fabs fmod hypot copysign degrees radians asin acos atan atan2 asinh
    acosh atanh"""
for _module, _dtype, _names in ((math, FLOAT, f"{_SHARED} {_REAL}"), (cmath, COMPLEX, f"{_SHARED} log")):
    for _name in _names.split():
        TRANSLATIONS[getattr(_module, _name)] = partial(_on_numbers, getattr(np, _name), _dtype)
for _name in ("floor", "ceil", "trunc"):
    TRANSLATIONS[getattr(math, _name)] = partial(_to_integer, getattr(np, _name))
translates(math.pow)(partial(_on_numbers, np.power, FLOAT))
translates(math.erf)(partial(_special, partial(apply, Op.ERF)))
translates(math.erfc)(partial(_special, special.erfc))
translates(math.lgamma)(partial(_special, special.lgamma))
translates(cmath.phase)(lambda b, z, /: as_python(ufuncs.angle(b, _converted(b, z, COMPLEX))))


@translates(math.log)
def _log(b: Builder, x: Value, base: Value = None, /) -> Any:
    value = _on_numbers(np.log, FLOAT, b, x)
    return value if base is None else apply_operator(b, np.divide, value, _log(b, base))
