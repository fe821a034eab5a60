"""The attributes and methods of arrays, numbers and ufuncs, and the items of things that are no arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.frontend.numpy import indexing, views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.elementwise import apply_operator, as_python, operand_of, single
from doccc.frontend.numpy.integers import fixed
from doccc.frontend.numpy.library import creation, reductions, searching, shapes, ufuncs
from doccc.frontend.numpy.library.registry import Method, intrinsic
from doccc.frontend.numpy.values import (
    Array,
    Flat,
    Scalar,
    Selection,
    Value,
    described,
    dtype_of,
    is_number,
    is_python_number,
    promoted,
)
from doccc.frontend.sizes import require
from doccc.ir.addressing import unravel
from doccc.ir.index import maximum


def _in_one(values: tuple[Value, ...]) -> Value:
    """A method takes sizes or axes one by one, or in a tuple."""
    return values[0] if len(values) == 1 else values


def _flat(b: Builder, x: Array) -> Array:
    """A view, even where no strides can describe it."""
    view = x.view([x.size], lambda i: unravel(i[0], [maximum(size, 1) for size in x.shape]))
    return Flat(view.storage, view.dtype, view.shape, view.planes, view.is_writable)


@intrinsic
def _conjugate(b: Builder, a: Value) -> Value:
    """Unlike the function, the method gives a real array itself."""
    if dtype_of(a).kind != "c":
        return a
    return apply_operator(b, np.conjugate, a)


_SAME_AS_FUNCTIONS = """all any argmax argmin argsort astype clip cumprod cumsum diagonal dot max mean min
    nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var"""

_METHODS: dict[str, Any] = {
    **{name: getattr(np, name) for name in _SAME_AS_FUNCTIONS.split()},
    "conj": _conjugate,
    "conjugate": _conjugate,
    "copy": intrinsic(lambda b, a, order="C": a if is_number(a) else creation.copied(b, a, order)),
    "reshape": intrinsic(lambda b, a, *shape, order="C": shapes.reshape(b, a, _in_one(shape), order)),
    "transpose": intrinsic(lambda b, a, *axes: shapes.transpose(b, a, _in_one(axes) if axes else None)),
    "flatten": intrinsic(lambda b, a, order="C": b.copy(shapes.ravel(b, a, order))),
    "fill": intrinsic(lambda b, a, value: views.assign(b, views.as_array(b, a), single(b, value))),
    "item": intrinsic(lambda b, a: as_python(single(b, a))),
    "sort": searching.sort_in_place,
}

_UFUNC_METHODS = {
    "outer": ufuncs.outer,
    "at": ufuncs.at,
    "reduce": reductions.reduce,
    "accumulate": reductions.accumulate,
}

_ATTRIBUTES: dict[str, Callable[[Builder, Value], Value]] = {
    "shape": lambda b, x: tuple(map(b.integer, views.as_array(b, x).shape)),
    "size": lambda b, x: (
        reductions.count_of(b, x) if isinstance(x, Selection) else b.integer(views.as_array(b, x).size)
    ),
    "ndim": lambda b, x: views.as_array(b, x).rank,
    "dtype": lambda b, x: dtype_of(x),
    "itemsize": lambda b, x: dtype_of(x).itemsize,
    "flat": lambda b, x: _flat(b, views.as_array(b, x)),
    "nbytes": lambda b, x: b.integer(views.as_array(b, x).size * dtype_of(x).itemsize),
    "T": shapes.transpose,
    "mT": lambda b, x: shapes.swapaxes(b, x, -2, -1),
    "real": ufuncs.real,
    "imag": ufuncs.imag,
}


def attribute_of(b: Builder, owner: Value, name: str) -> Value:
    if isinstance(owner, np.ufunc):
        if name in ("nin", "nout", "identity"):
            return getattr(owner, name)
        require(name in _UFUNC_METHODS, f"numpy.{owner.__name__}.{name} is not supported")
        return Method(_UFUNC_METHODS[name], owner)
    if name in _ATTRIBUTES:
        value = _ATTRIBUTES[name](b, owner)
        return as_python(value) if is_python_number(owner) and is_number(value) else value
    if name in _METHODS:
        return Method(_METHODS[name], owner)
    if isinstance(owner, int) and name == "bit_length":
        return Method(int.bit_length, owner)
    if isinstance(owner, Scalar) and name == "bit_length":
        b.need_known(owner, "a number whose bits are counted")
    raise InputError(f"the attribute {name!r} of {described(owner)} is not supported")


def item_of(b: Builder, owner: Value, key: Value) -> Value:
    if owner is np.mgrid or owner is np.ogrid:
        return creation.grid(b, key, is_sparse=owner is np.ogrid)
    if owner is np.r_ or owner is np.c_:
        parts = [creation.grid(b, x, False) if isinstance(x, slice) else x for x in indexing.items_of(key)]
        dtype = promoted(*(operand_of(b, part) for part in parts))
        arrays = [views.at_least(views.as_array(b, part, dtype), 1) for part in parts]
        return shapes.concatenate(b, arrays) if owner is np.r_ else shapes.column_stack(b, arrays)
    if owner is np.s_:
        return key
    require(isinstance(owner, tuple | list | dict | str | range), f"{described(owner)} cannot be indexed")
    is_table = (
        isinstance(key, Scalar) and isinstance(owner, tuple | list | range) and all(map(is_number, owner))
    )
    if is_table and len(kinds := {(dtype_of(x), is_python_number(x)) for x in owner}) == 1:
        found = indexing.get_item(b, views.as_array(b, owner), key)
        return as_python(found) if kinds.pop()[1] else found
    return owner[fixed(b, key, f"the position in {described(owner)}")]
