"""Integers in the roles that need more than their value: positions, bounds, sizes and axes."""

import math
from collections.abc import Sequence

from doccc.frontend.numpy.builder import Builder, PathEndsError
from doccc.frontend.numpy.values import (
    INT,
    Array,
    Value,
    described,
    dtype_of,
    element_of,
    is_constant,
    is_number,
    known_index,
    real_part,
)
from doccc.frontend.ops import indexing, scalar
from doccc.frontend.sizes import Shape, axis_of, require
from doccc.ir.expr import Expr, const
from doccc.ir.imperative import LARGEST_INDEX, check_index
from doccc.ir.index import Index, ceil_div, maximum, minimum, upper
from doccc.ir.types import DType

_USUAL_ROOM = 1 << 20
_LARGEST_BOUND = 1 << 30  # past which the range of an index says nothing of use


def integer_of(b: Builder, value: Value) -> Value:
    """The number that `operator.index` would give."""
    value = b.read(value) if isinstance(value, Array) and not value.rank else value
    require(
        is_number(value) and dtype_of(value).kind in "biu", f"it needs an integer, not {described(value)}"
    )
    return value


def _wide(value: Value) -> Expr:
    return real_part(element_of(value, INT))


def index_of(b: Builder, value: Value) -> Index:
    value = integer_of(b, value)
    index = known_index(value)
    return b.let(_wide(value), -LARGEST_INDEX, LARGEST_INDEX) if index is None else index


def fixed(b: Builder, value: Value, what: str) -> Value:
    """A value that must be known at build time."""
    if not is_constant(value):
        require(not isinstance(value, Array), f"{what} must be a constant, not {described(value)}")
        b.need_known(value, what)
    return value


def fixed_integer(b: Builder, value: Value, what: str) -> int:
    return int(fixed(b, integer_of(b, value), what))


def fixed_size(b: Builder, size: Index) -> int:
    return fixed_integer(b, b.integer(size), "this size")


def axis_in(b: Builder, axis: Value, rank: int) -> int:
    return axis_of(fixed_integer(b, axis, "an axis"), rank)


def axes_in(b: Builder, axes: Value, rank: int) -> list[int]:
    """None stands for all of them."""
    if axes is None:
        return list(range(rank))
    found = [axis_in(b, axis, rank) for axis in as_sequence(axes)]
    require(len(set(found)) == len(found), f"the axes {found} repeat")
    return found


def as_sequence(value: Value) -> Sequence[Value]:
    return value if isinstance(value, tuple | list | range) else (value,)


def size_of(b: Builder, value: Value) -> Index:
    return shape_of(b, [value])[0]


def shape_of(b: Builder, value: Value, least_room: int = 0) -> Shape:
    """Of a new array. Storage is set aside for the largest that it can be.

    So an argument that decides a size is fixed, and a size from the data has a bound. Unless the user gives
    one, the array has room for as many elements as the largest argument, and at least `_USUAL_ROOM`.
    """
    values = [integer_of(b, each) for each in as_sequence(value)]
    sizes = [_bounded_size(b, each) for each in values]
    if None not in sizes:
        return tuple(size for size in sizes if size is not None)
    room = max(_USUAL_ROOM, least_room, b.largest_operand)
    room //= max(math.prod(upper(size) for size in sizes if size is not None), 1)
    most = b.graph.given_bound() or max(round(room ** (1 / sizes.count(None))), 1)

    def found(each: Value) -> Index:
        is_allowed = scalar.both(scalar.less_equal(0, _wide(each)), scalar.less_equal(_wide(each), most))
        b.check(is_allowed, f"a size is negative, or past its bound of {most} (see bounds=)")
        return b.let(_wide(each), 0, most)

    return tuple(found(each) if size is None else size for each, size in zip(values, sizes, strict=True))


def _bounded_size(b: Builder, value: Value) -> Index | None:
    size = known_index(value)
    is_bounded = size is not None and upper(size) <= _LARGEST_BOUND
    b.assumptions.make_known(
        cause for cause in b.causes_of(value) if isinstance(cause, str) or not is_bounded
    )
    if size is None or not (is_bounded or isinstance(size, int)):
        return None
    require(upper(size) >= 0, "a size is negative")
    b.require(size, "a size is negative")
    return b.facts.simplified(maximum(size, 0))


def position_in(b: Builder, value: Value, size: Index) -> Index:
    """Where an index points along an axis. One that is out of range is a fault, and points inside."""
    index = index_of(b, value)
    if b.facts.proves(-1 - index, index + size):
        return index + size
    if b.assume(index, size - 1 - index):
        return index
    if b.assume(-1 - index, index + size):
        return index + size
    if upper(size) <= 0:
        b.check(const(False, DType.BOOL), "an index is out of range")
        raise PathEndsError
    if not b.facts.proves(index + size, size - 1 - index):
        name = b.graph.buffer((), DType.I64).name
        b.once(("checked", index, size), lambda: b.add(check_index(name, index, size, b.source)))
    b.take_for_granted(size - 1)  # An empty axis has no position to point to instead.
    return index % maximum(size, 1)


def step_of(b: Builder, value: Value) -> tuple[int, Index]:
    """The sign and the magnitude of a range's or a slice's step. One from the data must be positive."""
    step = index_of(b, value)
    require(step != 0, "a step is zero")
    if b.assume(step - 1):
        return 1, maximum(step, 1)
    if b.assume(-1 - step):
        return -1, maximum(-step, 1)
    b.require(step - 1, "a step that the data decide must be positive")
    return 1, maximum(step, 1)


def slice_in(b: Builder, part: slice, size: Index) -> tuple[Index, Index, Index]:
    """The first position, the length and the step of a slice."""
    sign, stride = step_of(b, 1 if part.step is None else part.step)
    low, high = (0, size) if sign > 0 else (-1, size - 1)
    start = (low if sign > 0 else high) if part.start is None else _end(b, part.start, size, low, high)
    stop = (high if sign > 0 else low) if part.stop is None else _end(b, part.stop, size, low, high)
    count = maximum(ceil_div(sign * (stop - start), stride), 0)
    return start, b.facts.simplified_size(count, upper(size)), sign * stride


def _end(b: Builder, value: Value, size: Index, low: int, high: Index) -> Index:
    value = integer_of(b, value)
    if (index := known_index(value)) is not None:
        for end, is_meant in ((index, index), (index + size, -1 - index)):
            if b.assume(is_meant, end - low, high - end) or b.assume(is_meant):
                return b.facts.simplified(minimum(maximum(end, low), high))
    found = b.let(indexing.from_end(_wide(value), size), low, upper(high))
    return b.facts.simplified(minimum(found, high))
