"""Where several paths meet, gives each variable one value.

Numbers pass through a slot. So does an array, if nothing else can see that it has been copied. Otherwise the
variable becomes an `Either`, and the statements that use it are traced once for each option.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from doccc.errors import InputError
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.places import Place
from doccc.frontend.numpy.slots import (
    UNDEFINED,
    ArraySlot,
    Kept,
    NumberForm,
    NumberSlot,
    Slot,
    are_like_tuples,
    copies_in,
    form_of,
    options_of,
    slot_for,
)
from doccc.frontend.numpy.values import (
    INT,
    UNKNOWN,
    Array,
    Either,
    Scalar,
    Storage,
    Value,
    are_same,
    described,
    leaves,
    real_part,
)
from doccc.frontend.ops import scalar
from doccc.ir.expr import Expr, const, where
from doccc.ir.types import DType

Loader = Callable[[], Value]


@dataclass
class Edge:
    """The end of one path, with the variables that are needed after it."""

    place: Place
    variables: dict[str, Value]


class References:
    """Counts the ways in which the function can still reach each storage."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._counts: Counter[Storage] = Counter()
        for value in values:
            self._add(value)

    def _add(self, value: Value) -> None:
        if isinstance(value, Either):
            self._counts.update({x.storage for x in leaves(value) if isinstance(x, Array)})
        elif isinstance(value, tuple | list | dict):
            for item in value.values() if isinstance(value, dict) else value:
                self._add(item)
        elif isinstance(value, Array):
            self._counts[value.storage] += 1

    def is_only(self, x: Array) -> bool:
        """Whether `x`, which is among the values, may be replaced by a copy."""
        return not x.storage.is_argument and self._counts[x.storage] <= 1


def ambiguous_write() -> Exception:
    return InputError(
        "it writes to an array that may or may not be the same as another, depending on a loop or a branch. "
        "Copy the array where it gets its second name"
    )


def freeze(slot: ArraySlot, original: Array, on_write: Callable[[], Exception] = ambiguous_write) -> None:
    for storage in (slot.array.storage, original.storage):
        storage.on_write = storage.on_write or on_write


def resolved(value: Value, choice: Expr, number: int) -> Value:
    """The value where `choice` is known to be `number`."""
    if isinstance(value, Either) and value.choice is choice:
        return value.options[number]
    return tuple(resolved(item, choice, number) for item in value) if type(value) is tuple else value


def eithers_in(value: Value) -> list[Either]:
    if type(value) is tuple:
        return [either for item in value for either in eithers_in(item)]
    return [value] if isinstance(value, Either) else []


def settled(b: Builder, value: Value) -> Value:
    """The value with a copy in place of each `Either`, for use in the middle of an expression."""
    if not eithers_in(value):
        return value
    if isinstance(value, tuple):
        return tuple(settled(b, item) for item in value)
    form = form_of(value.options, b.place.dims)
    if form is None:
        raise InputError(f"this may be {described(value)}: assign it to a variable first")
    slot = slot_for(b, form)
    for copy in copies_in(slot, value):
        freeze(*copy)
    slot.store(b, value)
    return slot.load(b)


class Join:
    """Of `edges` at `target`. `outer` has the callers' values, and `homes` the slots of carried numbers."""

    def __init__(
        self,
        b: Builder,
        edges: Sequence[Edge],
        target: Place,
        outer: Sequence[Value],
        homes: Mapping[str, NumberSlot],
    ) -> None:
        self._b, self._edges, self._target, self._homes = b, edges, target, homes
        self._choices: dict[tuple[Expr, ...], Callable[[], Expr]] = {}
        self._references = [References([*edge.variables.values(), *outer]) for edge in edges]

    def variables(self, before: Mapping[str, Value]) -> Callable[[], dict[str, Value]]:
        """Adds the stores to each edge. The result adds the loads, and is to be called at the target."""
        leaves_loop = any(edge.place.loops != self._target.loops for edge in self._edges)
        loaders = {}
        for name in dict.fromkeys(name for edge in self._edges for name in edge.variables):
            values = [edge.variables.get(name, UNDEFINED) for edge in self._edges]
            is_from_loop = leaves_loop and isinstance(values[0], Scalar) and values[0] is not before.get(name)
            loaders[name] = self._merged(values, self._homes.get(name), keeps_numbers=not is_from_loop)
        self._b.place = self._target
        return lambda: {name: load() for name, load in loaders.items()}

    def _merged(
        self, values: Sequence[Value], home: NumberSlot | None = None, keeps_numbers: bool = True
    ) -> Loader:
        given = [value for value in values if value is not UNDEFINED and value is not UNKNOWN]
        if given and are_like_tuples(given):
            columns = ([x[n] if isinstance(x, tuple) else x for x in values] for n in range(len(given[0])))
            loaders = [self._merged(column) for column in columns]
            return lambda: tuple(load() for load in loaders)
        form = form_of(values, self._target.dims, keeps_numbers)
        if form is None:
            return self._either(values)
        slot = home if home and home.form == form else slot_for(self._b, form)
        pairs = zip(values, self._references, strict=True)
        if not all(references.is_only(x) for value, references in pairs for _, x in copies_in(slot, value)):
            return self._either(values)
        self._store(slot, values)
        return partial(slot.load, self._b)

    def _store(self, slot: Slot, values: Sequence[Value]) -> None:
        holding = slot.holding if isinstance(slot, NumberSlot) else UNDEFINED
        for edge, value in zip(self._edges, values, strict=True):
            if not (isinstance(value, Scalar) and value == holding):
                self._b.place = edge.place
                slot.store(self._b, value)

    def _either(self, values: Sequence[Value]) -> Loader:
        """The arrays that may be copied become one option between them."""
        options: list[Value] = []
        for option in (x for value in values for x in options_of(value)):
            if option is not UNDEFINED and option is not UNKNOWN and not _is_among(option, options):
                options.append(option)
        private = [x for x in options if isinstance(x, Array) and self._is_private(x, values)]
        if not (private and form_of(private, self._target.dims)):
            private = []
        groups = [[x] for x in options if not _is_among(x, private)] + [private] * bool(private)
        loaders = [self._carried(group, values) for group in groups]
        if len(groups) == 1:
            return loaders[0]
        choice = self._choice(tuple(_choice_among(groups, value) for value in values))
        return lambda: Either(choice(), tuple(load() for load in loaders))

    def _is_private(self, x: Array, values: Sequence[Value]) -> bool:
        pairs = zip(self._references, values, strict=True)
        return all(references.is_only(x) for references, value in pairs if _is_among(x, options_of(value)))

    def _choice(self, on_each_edge: tuple[Expr, ...]) -> Callable[[], Expr]:
        """Variables that change together share one, so that no trace covers a mixture that cannot occur."""
        if on_each_edge not in self._choices:
            slot = NumberSlot(self._b, NumberForm(INT, True))
            self._store(slot, [Scalar(choice, INT) for choice in on_each_edge])
            self._choices[on_each_edge] = cache(lambda: real_part(slot.load(self._b).element))
        return self._choices[on_each_edge]

    def _carried(self, group: Sequence[Value], values: Sequence[Value]) -> Loader:
        """Even a lone option is copied, if its size or its place has no meaning at the target."""
        form = form_of(group, self._target.dims, keeps_numbers=not isinstance(group[0], Scalar))
        if form is None:
            raise InputError(f"{described(group[0])} cannot leave the loop or the branch that it depends on")
        slot = slot_for(self._b, form)
        for copy, original in copies_in(slot, group[0]):
            if not (original is group[0] and self._is_private(original, values)):
                freeze(copy, original)
        if not isinstance(slot, Kept):
            self._store(slot, [_restricted(value, group) for value in values])
        return partial(slot.load, self._b)


def _is_among(value: Value, options: Sequence[Value]) -> bool:
    return any(are_same(value, option) for option in options)


def _restricted(value: Value, group: Sequence[Value]) -> Value:
    """The value where it is one of the group."""
    if isinstance(value, Either):
        return Either(value.choice, tuple(_restricted(option, group) for option in value.options))
    return value if _is_among(value, group) else UNDEFINED


def _choice_among(groups: Sequence[Sequence[Value]], value: Value) -> Expr:
    def position(option: Value) -> Expr:
        return const(next((n for n, group in enumerate(groups) if _is_among(option, group)), 0), DType.I64)

    choice, *others = map(position, options_of(value))
    for number, own in enumerate(others, 1):
        choice = where(scalar.equal(value.choice, number), own, choice)
    return choice
