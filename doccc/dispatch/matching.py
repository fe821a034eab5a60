"""Tells whether a call is like the one that a library was built for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from doccc.dispatch.script import Script, in_tuple
from doccc.frontend.numpy.importer import Traced, is_number_leaf
from doccc.frontend.numpy.surroundings import is_array
from doccc.frontend.numpy.values import are_same
from doccc.runtime.arrays import framework_of


class Matcher:
    """`match(arguments, keywords, is_checked)` gives a call's leaves in the order of a trace, or else None.

    It may also raise what a guard may. `leaves` are those of the call that was traced.
    """

    def __init__(self, traced: Traced, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self._script = script = Script("arguments", "keywords", "is_checked")
        self._names: list[str] = []
        self.leaves: list[Any] = []
        self._match_items("arguments", arguments)
        self._match_entries("keywords", keywords)
        if assumptions := self._assumptions(traced):
            self._require(f"not is_checked or {' and '.join(assumptions)}")
        found = in_tuple(f"{script.constant(getter)}()" for getter in traced.getters)
        for name, getter in zip(script.unpacked(found, len(traced.getters)), traced.getters, strict=True):
            self._match(name, getter())
        self.match: Callable[..., Sequence[Any] | None] = script.returning(in_tuple(self._names))

    def _require(self, condition: str) -> None:
        self._script.add(f"if not ({condition}): return None")

    def _assumptions(self, traced: Traced) -> list[str]:
        constant, names = self._script.constant, self._names
        conditions = [
            f"{low} <= {names[leaf]} <= {high}" for leaf, (low, high) in traced.inputs.ranges.items()
        ]
        for leaf in traced.fixed:
            name, value = names[leaf], self.leaves[leaf]
            if isinstance(value, float):
                conditions.append(f"{constant(are_same)}({name}, {constant(value)})")
            else:
                conditions.append(f"{name} == {constant(value)}")
        return [*conditions, *(f"{constant(guard)}()" for guard in traced.guards)]

    def _match_items(self, name: str, items: Sequence[Any]) -> None:
        self._require(f"len({name}) == {len(items)}")
        for item_name, item in zip(self._script.unpacked(name, len(items)), items, strict=True):
            self._match(item_name, item)

    def _match_entries(self, name: str, entries: Mapping[Any, Any]) -> None:
        if entries:
            self._require(f"tuple({name}) == {self._script.constant(tuple(entries))}")
            self._match_items(f"{name}.values()", list(entries.values()))
        else:
            self._require(f"not {name}")

    def _match(self, name: str, value: Any) -> None:
        constant = self._script.constant
        self._require(f"type({name}) is {constant(type(value))}")
        if value is None or isinstance(value, bool | np.bool_ | str | range | np.dtype):
            self._require(f"{name} == {constant(value)}")
        elif isinstance(value, slice | set | frozenset):
            self._require(f"repr({name}) == {constant(repr(value))}")
        elif isinstance(value, tuple | list):
            self._match_items(name, value)
        elif isinstance(value, dict):
            self._match_entries(name, value)
        elif is_number_leaf(value):
            self._add_leaf(name, value)
        elif is_array(value):
            self._match_layout(name, value)
            self._add_leaf(name, value)
        else:
            self._require(f"{name} is {constant(value)}")  # The guards watch its attributes.

    def _match_layout(self, name: str, array: Any) -> None:
        constant = self._script.constant
        for attribute in "shape", "dtype", "strides":
            self._require(f"{name}.{attribute} == {constant(getattr(array, attribute))}")
        if not isinstance(array, np.ndarray) and (framework := framework_of(array.__class__)):
            self._require(f"{constant(framework.device)}({name}) == {framework.device(array)}")

    def _add_leaf(self, name: str, value: Any) -> None:
        self._names.append(name)
        self.leaves.append(value)
