"""What a function takes from outside its arguments: globals, enclosing variables, defaults and attributes.

Each such value leaves a guard, which says whether a library that was built with it is still right.
"""

import builtins
import operator
from collections.abc import Callable, Hashable
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.frontend.numpy.values import Value, are_same
from doccc.runtime.arrays import framework_of

Getter = Callable[[], Any]
Guard = Callable[[], bool]
"""It may also raise an error, as when a name has been deleted."""

_STEADY_MODULES = ("numpy", "math", "cmath", "builtins", "operator")
_BUILTINS = vars(builtins)
_MISSING = object()


def is_array(value: Any) -> bool:
    return not isinstance(value, np.generic) and framework_of(value.__class__) is not None


class Surroundings:
    """`array_at` gives the trace's value for an array. It is told a name, a key, and how to find it."""

    def __init__(self, array_at: Callable[[str, Hashable, Getter], Value]) -> None:
        self._array_at = array_at
        self._values: dict[Hashable, Value] = {}
        self._owners: list[object] = []  # kept alive, since keys hold their ids
        self.guards: list[Guard] = []

    def variable(self, function: FunctionType, name: str) -> Value:
        if name in function.__code__.co_freevars:
            assert function.__closure__
            cell = function.__closure__[function.__code__.co_freevars.index(name)]
            return self._watched(name, cell, lambda: cell.cell_contents)
        scope = function.__globals__
        if name not in scope and name not in _BUILTINS:
            raise InputError(f"the name {name!r} is not defined")
        if name in scope:
            return self._watched(name, scope, partial(operator.getitem, scope, name))
        return self._watched(name, scope, lambda: scope.get(name, _BUILTINS[name]))

    def attribute(self, owner: object, name: str) -> Value:
        value = getattr(owner, name, _MISSING)
        if value is _MISSING:
            raise InputError(f"{getattr(owner, '__name__', type(owner).__name__)} has no attribute {name!r}")
        module = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__
        is_steady = isinstance(owner, ModuleType | np.dtype | np.finfo | np.iinfo | np.ufunc | slice | range)
        if is_steady and module.partition(".")[0] in _STEADY_MODULES:
            return value
        return self._watched(name, owner, partial(getattr, owner, name))

    def defaults(self, function: FunctionType) -> dict[str, Value]:
        """Of its parameters. From now on its code is watched too, which a notebook may replace."""
        code = self.attribute(function, "__code__")
        positional = self.attribute(function, "__defaults__") or ()
        names = code.co_varnames[code.co_argcount - len(positional) : code.co_argcount]
        named = self.attribute(function, "__kwdefaults__") if code.co_kwonlyargcount else None
        return dict(zip(names, positional, strict=True)) | (named or {})

    def _watched(self, name: str, owner: object, getter: Getter) -> Value:
        if (key := (id(owner), name)) not in self._values:
            self._owners.append(owner)
            self._values[key] = self._converted(name, key, getter)
        return self._values[key]

    def _converted(self, name: str, key: Hashable, getter: Getter) -> Value:
        value = getter()
        if is_array(value):
            return self._array_at(name, key, getter)
        if isinstance(value, set):
            members = frozenset(value)
            self.guards.append(lambda: getter() == members)
            return members
        if _is_frozen(value):
            self.guards.append(lambda: (now := getter()) is value or _is_equal(now, value))
            return value
        kind = type(value)
        places = _places(value)
        if not isinstance(value, dict) and all(map(_is_frozen, items := list(value))):
            self.guards.append(lambda: type(now := getter()) is kind and _are_identical(now, items))
            return rebuilt(value, items)
        self.guards.append(lambda: type(now := getter()) is kind and _places(now) == places)
        getters = {place: lambda place=place: getter()[place] for place in places}
        return rebuilt(
            value, [self._converted(f"{name}[{p!r}]", (key, p), get) for p, get in getters.items()]
        )


def rebuilt(container: Any, items: list[Value]) -> Value:
    """A tuple, a list or a dict like this one, with other items."""
    if isinstance(container, dict):
        return dict(zip(container, items, strict=True))
    return getattr(container, "_make", list if isinstance(container, list) else tuple)(items)


def map_items(function: Callable[[Any], Any], container: Any) -> Value:
    return rebuilt(container, [function(container[place]) for place in _places(container)])


def _places(container: Any) -> list[Any]:
    return list(container if isinstance(container, dict) else range(len(container)))


def _is_frozen(value: object) -> bool:
    """Whether it cannot change, but for its attributes, which are watched as they are read."""
    if isinstance(value, tuple):
        return all(map(_is_frozen, value))
    return not (isinstance(value, list | dict | set) or is_array(value))


def _is_equal(a: object, b: object) -> bool:
    """Each use of a method makes a new object of it."""
    return are_same(a, b) or (isinstance(b, MethodType | BuiltinMethodType) and type(a) is type(b) and a == b)


def _are_identical(now: Any, items: list[Any]) -> bool:
    return len(now) == len(items) and all(map(operator.is_, now, items))
