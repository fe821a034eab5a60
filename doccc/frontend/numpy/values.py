"""What a variable holds while a function is traced, if it is not an ordinary Python object."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from doccc.errors import InputError
from doccc.frontend.graph import Point
from doccc.frontend.numpy.places import Place
from doccc.frontend.ops import scalar
from doccc.frontend.sizes import Shape, is_empty, text
from doccc.ir.addressing import dims_in
from doccc.ir.expr import Apply, Buffer, Const, Expr, IndexValue, cast, const
from doccc.ir.fourier import ComplexValue
from doccc.ir.index import Axis, Dim, Index, bounds, product, substitute
from doccc.ir.operations import Op
from doccc.ir.transform import axes_for
from doccc.ir.traversal import indices_in, postorder
from doccc.ir.types import DType

Value: TypeAlias = Any
Element: TypeAlias = Expr | ComplexValue
NumpyType: TypeAlias = np.dtype[Any]

BOOL, INT, FLOAT, COMPLEX = map(np.dtype, (np.bool_, np.int64, np.float64, np.complex128))
CONSTANT_NUMBERS = (bool, int, float, complex, np.bool_, np.number)
_IMMUTABLE = (*CONSTANT_NUMBERS, NoneType, EllipsisType, str, bytes, range, frozenset, Enum, type, np.dtype)


class Unknown:
    """The value of an expression that has been reported as an error. It causes no further report."""


UNKNOWN = Unknown()


@dataclass(frozen=True)
class Scalar:
    """A number that is found at run time. Its expression reads only buffers that nothing overwrites.

    One that `is_python` is a bool, an int, a float or a complex, and so takes the type of an array beside it.
    """

    element: Element
    dtype: NumpyType
    is_python: bool = False


@dataclass(eq=False)
class Storage:
    """The memory that several arrays may be views of. Times count the events of a trace.

    A copy can stand for its original until either is written. A write to those raises `on_write`.
    `order` has its buffer's dimensions as NumPy would lay them out, if that is not as they are. It decides
    only whether a reshape is a view.
    """

    created: int
    is_argument: bool = False
    written: int = 0
    on_write: Callable[[], Exception] | None = None
    order: Sequence[int] | None = None


class Plane(NamedTuple):
    """Where an array's real or imaginary parts lie. The indices are in terms of the array's `axes`."""

    buffer: Buffer
    indices: tuple[Index, ...]


@dataclass(frozen=True)
class Array:
    """A view of some storage. It has one plane, or two if it is complex."""

    storage: Storage
    dtype: NumpyType
    shape: Shape
    planes: tuple[Plane, ...]
    is_writable: bool = True

    @staticmethod
    def over(storage: Storage, dtype: NumpyType, buffers: Sequence[Buffer]) -> Array:
        """The array that has a whole buffer for each plane."""
        shape = buffers[0].shape
        return Array(storage, dtype, shape, tuple(Plane(each, axes_for(shape)) for each in buffers))

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return axes_for(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Index:
        return product(self.shape)

    def planes_at(self, point: Sequence[Index]) -> tuple[Plane, ...]:
        mapping = dict(zip(self.axes, point, strict=True))
        return tuple(
            Plane(buffer, tuple(substitute(index, mapping) for index in indices))
            for buffer, indices in self.planes
        )

    def at(self, point: Sequence[Index]) -> Element:
        if is_empty(self.shape):
            return element_of(0, self.dtype)
        return joined([buffer[indices] for buffer, indices in self.planes_at(point)])

    def stretched(self, point: Sequence[Index]) -> Element:
        """The element that broadcasting puts at `point`."""
        own = point[len(point) - self.rank :]
        return self.at([0 if size == 1 else i for i, size in zip(own, self.shape, strict=True)])

    def view(self, shape: Sequence[Index], source: Callable[[Point], Sequence[Index]]) -> Array:
        """The view whose element at a point is this array's element at `source(point)`."""
        point = [0] * self.rank if is_empty(shape) else source(axes_for(shape))
        return replace(self, shape=tuple(shape), planes=self.planes_at(point))


class Flat(Array):
    """`x.flat`. It can be written through, but a slice that is read from it is a copy."""


@dataclass(frozen=True)
class Selection:
    """`x[mask]`, before the chosen elements have been moved together. Most uses never need them to be.

    `whole` and `mask` are copies that nothing writes. Selections with equal keys have the same mask. Any use
    that needs the compacted array raises `on_compaction`.
    """

    whole: Array
    mask: Array
    key: object
    on_compaction: Callable[[], Exception]

    @property
    def dtype(self) -> NumpyType:
        return self.whole.dtype


@dataclass(frozen=True, eq=False)
class Either:
    """One of several values that no buffer could stand for, such as two arrays. `choice` is its position."""

    choice: Expr
    options: tuple[Value, ...]


class Container:
    """A list or a dict that the function has made. It may change only in the straight-line code that did."""

    home: Place
    created: int


class Items(list[Value], Container):
    pass


class Entries(dict[Value, Value], Container):
    pass


def parts_of(element: Element) -> tuple[Expr, ...]:
    return tuple(element) if isinstance(element, ComplexValue) else (element,)


def joined(parts: Sequence[Expr]) -> Element:
    return parts[0] if len(parts) == 1 else ComplexValue(*parts)


def real_part(element: Element) -> Expr:
    return parts_of(element)[0]


def part_type(dtype: NumpyType) -> DType:
    """How each of its planes is stored."""
    found = DType.of(np.finfo(dtype).dtype if dtype.kind == "c" else dtype)
    if found is None or dtype.kind not in "biufc" or not dtype.isnative:
        raise InputError(f"the element type {dtype} is not supported")
    return found


def plane_count(dtype: NumpyType) -> int:
    return 2 if dtype.kind == "c" else 1


def converted(element: Element, dtype: NumpyType) -> Element:
    """As `astype` converts it."""
    stored, parts = part_type(dtype), parts_of(element)
    if dtype.kind == "c":
        imag = cast(parts[1], stored) if len(parts) == 2 else const(0, stored)
        return ComplexValue(cast(parts[0], stored), imag)
    if dtype.kind == "b" and len(parts) == 2:
        return scalar.either(*(cast(part, stored) for part in parts))
    return cast(parts[0], stored)


def element_of(number: Value, dtype: NumpyType) -> Element:
    """A scalar or a constant in this type."""
    if isinstance(number, Scalar):
        return number.element if number.dtype == dtype else converted(number.element, dtype)
    if isinstance(number, complex | np.complexfloating) and dtype.kind not in "bc":
        raise InputError(f"a complex number cannot become {dtype}")
    with np.errstate(all="ignore"):
        value = np.array(number, dtype)
    parts: Sequence[Any] = (value.real, value.imag) if dtype.kind == "c" else (value,)
    return joined([const(part, part_type(dtype)) for part in parts])


def number_of(element: Element, dtype: NumpyType, is_python: bool = False) -> Value:
    """A constant if the element is one, and otherwise a scalar."""
    values = [part.value for part in parts_of(element) if isinstance(part, Const)]
    if len(values) < plane_count(dtype):
        return Scalar(element, dtype, is_python)
    known = dtype.type(complex(*values) if dtype.kind == "c" else values[0])
    return known.item() if is_python else known


def is_number(value: Value) -> bool:
    return isinstance(value, (Scalar, *CONSTANT_NUMBERS))


def is_python_number(value: Value) -> bool:
    if isinstance(value, Scalar):
        return value.is_python
    return isinstance(value, bool | int | float | complex) and not isinstance(value, np.generic)


def dtype_of(value: Value) -> NumpyType:
    if isinstance(value, Scalar | Array | Selection | np.generic):
        return value.dtype
    for kind, dtype in ((bool, BOOL), (int, INT), (float, FLOAT), (complex, COMPLEX)):
        if isinstance(value, kind):
            return dtype
    raise InputError(f"it needs a number or an array, not {described(value)}")


def promoted(*values: Value) -> NumpyType:
    """NumPy's `result_type`, in which a Python number only decides the kind."""
    return np.result_type(
        *(dtype_of(x).type(0).item() if is_python_number(x) else dtype_of(x) for x in values)
    )


def known_index(value: Value) -> Index | None:
    """The integer in terms of counters and dimensions, if it depends on nothing else."""
    if isinstance(value, int | np.integer):
        return int(value)
    match value:
        case Scalar(IndexValue(index)):
            return index
        case Scalar(Apply(Op.CAST, (IndexValue(index),)), dtype) if fits(index, dtype):
            return index
    return None


def fits(index: Index, dtype: NumpyType) -> bool:
    low, high = bounds(index)
    return dtype.kind in "iu" and np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max


def leaves(value: Value) -> Iterator[Value]:
    """The value, or else all that it holds."""
    if isinstance(value, tuple | list | dict | Either | slice):
        for item in _items(value):
            yield from leaves(item)
    else:
        yield value


def _items(value: tuple[Value, ...] | list[Value] | dict[Value, Value] | Either | slice) -> Sequence[Value]:
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, Either):
        return Scalar(value.choice, INT), *value.options
    return list(value.values()) if isinstance(value, dict) else value


def is_constant(value: Value) -> bool:
    """Whether Python may compute with it at build time. Other objects could change without notice."""
    return all(isinstance(leaf, _IMMUTABLE) for leaf in leaves(value))


def is_unknown(value: Value) -> bool:
    return any(leaf is UNKNOWN for leaf in leaves(value))


def dims_of(value: Value) -> set[Dim]:
    """The counters and other dimensions without which the value has no meaning."""
    indices: list[Index] = []
    for leaf in leaves(value):
        if isinstance(leaf, Scalar):
            indices += (index for node in postorder(*parts_of(leaf.element)) for index in indices_in(node))
        elif isinstance(leaf, Array | Selection):
            array = leaf.whole if isinstance(leaf, Selection) else leaf
            indices += array.shape
            indices += (index for buffer, own in array.planes for index in (*buffer.shape, *own))
    return set(dims_in(*indices))


def are_same(a: Value, b: Value) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(are_same, a, b))
    if isinstance(a, CONSTANT_NUMBERS):
        return repr(a) == repr(b)  # since 0.0 equals -0.0, and NaN equals nothing
    return isinstance(a, Scalar | Array | str | range | slice | np.dtype) and a == b


def described(value: Value) -> str:
    """For a message."""
    if isinstance(value, Array):
        return f"an array of {value.dtype}{text(value.shape)}"
    if isinstance(value, Selection):
        return f"an array of {value.dtype}"
    if isinstance(value, Either):
        return " or ".join(dict.fromkeys(map(described, value.options)))
    if is_number(value):
        kind = type(dtype_of(value).type(0).item()).__name__ if is_python_number(value) else dtype_of(value)
        return f"a number of type {kind}"
    kind = (
        "list" if isinstance(value, Items) else "dict" if isinstance(value, Entries) else type(value).__name__
    )
    return "None" if value is None else f"an object of type {kind}"
