"""Tells apart the arguments that need different libraries."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from doccc.runtime.arrays import framework_of

_NUMBERS = (int, float, complex)


class _Identity:
    """Stands for an object whose attributes a library has been built with, and keeps it alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def key_of(items: Any, leaves: list[Any]) -> Hashable:
    """Of several values. Their arrays and numbers are added to `leaves`, in the order of a trace."""
    key: list[Any] = []
    for value in items:
        kind = type(value)
        if kind is np.ndarray:
            key.append((value.dtype, value.shape, value.strides))
            leaves.append(value)
        elif kind in _NUMBERS:
            key.append(kind)
            leaves.append(value)
        else:
            key.append((kind, _other_key(value, leaves)))
    return tuple(key)


def _other_key(value: Any, leaves: list[Any]) -> Hashable:
    if value is None or isinstance(value, bool | np.bool_ | str | range | np.dtype):
        return value
    if isinstance(value, slice | set | frozenset):
        return repr(value)
    if isinstance(value, tuple | list):
        return key_of(value, leaves)
    if isinstance(value, dict):
        return tuple(value), key_of(value.values(), leaves)
    if isinstance(value, (*_NUMBERS, np.number)):
        leaves.append(value)
        return None
    if (framework := framework_of(value.__class__)) and not isinstance(value, np.generic):
        leaves.append(value)
        return value.dtype, value.shape, getattr(value, "strides", None), framework.device(value)
    return _Identity(value)
