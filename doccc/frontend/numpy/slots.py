"""Slots: the buffers through which a variable passes, where paths that give it different values meet."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import TypeAlias

from doccc.frontend.numpy import views
from doccc.frontend.numpy.assumptions import Cause
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.places import OpenIf
from doccc.frontend.numpy.values import (
    INT,
    UNKNOWN,
    Array,
    Either,
    NumpyType,
    Scalar,
    Selection,
    Value,
    are_same,
    dims_of,
    dtype_of,
    element_of,
    fits,
    is_number,
    is_python_number,
    known_index,
    promoted,
    real_part,
)
from doccc.frontend.ops import scalar
from doccc.ir.addressing import dims_in
from doccc.ir.index import Dim, Index, upper


class Undefined:
    """What a path gives a variable that it has not assigned."""


UNDEFINED = Undefined()


@dataclass(frozen=True)
class NumberForm:
    dtype: NumpyType
    is_python: bool


@dataclass(frozen=True)
class Varying:
    """A size that differs between paths."""

    most: int


@dataclass(frozen=True)
class ArrayForm:
    dtype: NumpyType
    shape: tuple[Index | Varying, ...]


@dataclass(frozen=True, eq=False)
class Kept:
    """A value that needs no slot, since every path has it."""

    value: Value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kept) and are_same(self.value, other.value)

    def store(self, b: Builder, value: Value) -> None:
        """There is nothing to store."""

    def load(self, b: Builder) -> Value:
        return self.value


Form: TypeAlias = "NumberForm | ArrayForm | Kept | tuple[Form, ...]"


def options_of(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)


def are_like_tuples(values: Sequence[Value]) -> bool:
    return all(type(value) is tuple for value in values) and len(set(map(len, values))) == 1


def form_of(values: Sequence[Value], dims: Set[Dim], keeps_numbers: bool = True) -> Form | None:
    """What a slot for all the values must be like, if there can be one. Only `dims` have values there."""
    given = [value for value in values if value is not UNDEFINED and value is not UNKNOWN]
    if not given:
        return Kept(UNKNOWN if any(value is UNKNOWN for value in values) else UNDEFINED)
    first = given[0]
    if are_like_tuples(given):
        forms = [form_of(column, dims, keeps_numbers) for column in zip(*given, strict=True)]
        return None if None in forms else tuple(form for form in forms if form is not None)
    is_kept = all(are_same(value, first) for value in given) and dims_of(first) <= dims
    if is_kept and (keeps_numbers or not is_number(first)):
        return Kept(first)
    options = [option for value in given for option in options_of(value)]
    for selection in (option for option in options if isinstance(option, Selection)):
        raise selection.on_compaction()
    if all(map(is_number, options)):
        return NumberForm(common_type(options), all(map(is_python_number, options)))
    if all(isinstance(x, Array) for x in options) and len({(x.dtype, x.rank) for x in options}) == 1:
        sizes = zip(*(x.shape for x in options), strict=True)
        return ArrayForm(options[0].dtype, tuple(_common_size(each, dims) for each in sizes))
    return None


def common_type(numbers: Sequence[Value]) -> NumpyType:
    """As NumPy promotes them, unless that type might not hold a Python int among them."""
    dtype = promoted(*numbers)
    for number in (x for x in numbers if is_python_number(x) and dtype_of(x) == INT and dtype.kind in "iu"):
        index = known_index(number)
        if not (dtype.itemsize >= 4 if index is None else fits(index, dtype)):
            return INT
    return dtype


def _common_size(sizes: Sequence[Index], dims: Set[Dim]) -> Index | Varying:
    is_common = len(set(sizes)) == 1 and set(dims_in(sizes[0])) <= dims
    return sizes[0] if is_common else Varying(max(map(upper, sizes)))


def store_each(b: Builder, value: Value, store: Callable[[Value], None]) -> None:
    """Runs `store` on whichever option the value has at run time."""
    if not isinstance(value, Either):
        store(value)
        return
    start = b.place
    for number, option in enumerate(value.options):
        b.place = arm = start.arm()
        store(option)
        if arm.statements:
            start.statements.append(OpenIf(scalar.equal(value.choice, number), arm.statements, [], b.source))
    b.place = start


class NumberSlot:
    """`holding` is a value that it is known to hold, and which therefore need not be stored."""

    def __init__(self, b: Builder, form: NumberForm, causes: Set[Cause] | None = None) -> None:
        self.form = form
        self.holding: Value = None
        self._array = b.uninitialized((), form.dtype)
        if causes:
            b.causes |= {buffer.name: frozenset(causes) for buffer, _ in self._array.planes}

    @property
    def contents(self) -> Scalar:
        """Unlike other scalars, this one changes with the next store."""
        return Scalar(self._array.at(()), self.form.dtype, self.form.is_python)

    def store(self, b: Builder, value: Value) -> None:
        def store_number(number: Value) -> None:
            b.fill(self._array, lambda _: element_of(number if is_number(number) else 0, self.form.dtype))

        if not (are_same(value, self.holding) or are_same(value, self.contents)):
            self.holding = None
            store_each(b, value, store_number)

    def load(self, b: Builder) -> Value:
        self.holding = Scalar(b.held(self._array.at(())), self.form.dtype, self.form.is_python)
        return self.holding


class ArraySlot:
    """It has room for the largest sizes, and a slot for each size that varies."""

    def __init__(self, b: Builder, form: ArrayForm) -> None:
        room = [size.most if isinstance(size, Varying) else size for size in form.shape]
        self.array = b.uninitialized(room, form.dtype)
        self.loaded = self.array
        varying = (axis for axis, size in enumerate(form.shape) if isinstance(size, Varying))
        self._sizes = {axis: NumberSlot(b, NumberForm(INT, True)) for axis in varying}

    def store(self, b: Builder, value: Value) -> None:
        store_each(b, value, lambda x: self._store(b, x))

    def _store(self, b: Builder, x: Value) -> None:
        for axis, slot in self._sizes.items():
            slot.store(b, b.integer(x.shape[axis]) if isinstance(x, Array) else 0)
        if isinstance(x, Array) and x != (target := views.corner(self.array, x.shape)):
            storage = self.array.storage
            storage.on_write = storage.on_write or x.storage.on_write
            b.fill(target, x.at)

    def load(self, b: Builder) -> Value:
        shape = list(self.array.shape)
        for axis, slot in self._sizes.items():
            shape[axis] = b.let(real_part(b.held(slot.contents.element)), 0, upper(shape[axis]))
        self.loaded = views.corner(self.array, shape)
        return self.loaded


class TupleSlot:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots

    def store(self, b: Builder, value: Value) -> None:
        def store_parts(whole: Value) -> None:
            for slot, part in single_slots(self, whole):
                slot.store(b, part)

        store_each(b, value, store_parts)

    def load(self, b: Builder) -> Value:
        return tuple(slot.load(b) for slot in self.slots)


Slot: TypeAlias = NumberSlot | ArraySlot | TupleSlot | Kept


def slot_for(b: Builder, form: Form, causes: Set[Cause] | None = None) -> Slot:
    if isinstance(form, tuple):
        return TupleSlot([slot_for(b, part, causes) for part in form])
    if isinstance(form, NumberForm):
        return NumberSlot(b, form, causes)
    return ArraySlot(b, form) if isinstance(form, ArrayForm) else form


def single_slots(slot: Slot, value: Value) -> list[tuple[Slot, Value]]:
    """The slots that are no tuples, each with its part of the value."""
    if not isinstance(slot, TupleSlot):
        return [(slot, value)]
    parts = value if isinstance(value, tuple) else [value] * len(slot.slots)
    return [single for pair in zip(slot.slots, parts, strict=True) for single in single_slots(*pair)]


def copies_in(slot: Slot, value: Value) -> list[tuple[ArraySlot, Array]]:
    """The arrays that storing the value would copy, each with the slot that it goes to."""
    pairs = ((own, x) for own, part in single_slots(slot, value) for x in options_of(part))
    return [
        (own, x)
        for own, x in pairs
        if isinstance(own, ArraySlot) and isinstance(x, Array) and x != own.loaded
    ]
