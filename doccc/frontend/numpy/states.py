"""Follows which array each variable names, through a loop in which copies would give other results.

A state gives each variable its array, and a number in a slot tells the current one. The body is traced once
for each state that can be reached. An array that an iteration has made moves to a spare buffer with all its
views, so that the states are few.
"""

from collections.abc import Mapping
from dataclasses import replace

from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.joins import ambiguous_write, eithers_in, resolved
from doccc.frontend.numpy.slots import NumberForm, NumberSlot, store_each
from doccc.frontend.numpy.values import (
    INT,
    Array,
    Either,
    Plane,
    Storage,
    Value,
    are_same,
    dims_of,
    leaves,
    real_part,
)
from doccc.ir.expr import Buffer, Expr

_MOST_STATES = 24

Spare = tuple[Storage, list[Buffer]]


class States:
    """Of the variables in `names`, in a loop that starts here. `found` grows as the body is traced."""

    def __init__(self, b: Builder, names: list[str]) -> None:
        self._b, self._names = b, names
        self._dims, self._started = b.place.dims, b.now()
        self._slot = NumberSlot(b, NumberForm(INT, True))
        self._spares: list[Spare] = []
        self.found: list[dict[str, Value]] = []

    def store(self, variables: Mapping[str, Value]) -> None:
        """Makes these the current state."""
        values = tuple(variables.get(name) for name in self._names)
        if eithers := eithers_in(values):
            choice, numbers = eithers[0].choice, tuple(range(len(eithers[0].options)))
            store_each(
                self._b,
                Either(choice, numbers),
                lambda n: self.store(self._named(resolved(values, choice, n))),
            )
            return
        values = self._moved(values)
        known = (n for n, state in enumerate(self.found) if are_same(tuple(state.values()), values))
        if (number := next(known, len(self.found))) == len(self.found):
            if number == _MOST_STATES or not dims_of(values) <= self._dims:
                raise ambiguous_write()
            self.found.append(self._named(values))
        self._slot.store(self._b, number)

    def current(self) -> Expr:
        """The position of the current state."""
        return real_part(self._slot.load(self._b).element)

    def variables(self) -> dict[str, Value]:
        """In whichever state is the current one."""
        choice = self.current()
        options = {name: tuple(state[name] for state in self.found) for name in self._names}
        return {
            name: each[0] if all(are_same(each[0], other) for other in each) else Either(choice, each)
            for name, each in options.items()
        }

    def _named(self, values: tuple[Value, ...]) -> dict[str, Value]:
        return dict(zip(self._names, values, strict=True))

    def _moved(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        arrays = [x for x in leaves(values) if isinstance(x, Array)]
        taken = {x.storage for x in arrays}
        spares = {storage for storage, _ in self._spares}
        moved: dict[Array, Array] = {}
        for storage in dict.fromkeys(x.storage for x in arrays):
            if storage.created < self._started or storage in spares:
                continue
            views = [x for x in arrays if x.storage is storage]
            old = list(dict.fromkeys(buffer for x in views for buffer, _ in x.planes))
            home, new = self._spare_like(old, taken)
            taken.add(home)
            home.on_write = home.on_write or storage.on_write
            for source, target in zip(old, new, strict=True):
                whole = Array.over(storage, source.dtype.numpy, [source])
                self._b.fill(Array.over(home, whole.dtype, [target]), whole.at)
            for x in views:
                planes = tuple(Plane(new[old.index(buffer)], indices) for buffer, indices in x.planes)
                moved[x] = replace(x, storage=home, planes=planes)
        result: tuple[Value, ...] = _replaced(values, moved)
        return result

    def _spare_like(self, buffers: list[Buffer], taken: set[Storage]) -> Spare:
        wanted = [(buffer.shape, buffer.dtype) for buffer in buffers]
        for storage, own in self._spares:
            if storage not in taken and [(buffer.shape, buffer.dtype) for buffer in own] == wanted:
                return storage, own
        self._spares.append((Storage(self._b.now()), [self._b.graph.buffer(*each) for each in wanted]))
        return self._spares[-1]


def _replaced(value: Value, arrays: Mapping[Array, Array]) -> Value:
    if type(value) is tuple:
        return tuple(_replaced(item, arrays) for item in value)
    return arrays.get(value, value) if isinstance(value, Array) else value
