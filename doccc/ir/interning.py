"""Hash-consing, so that equal nodes are one object and a DAG compares in constant time."""

import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

_nodes: "WeakValueDictionary[Hashable, Any]" = WeakValueDictionary()
_adding = threading.RLock()


class Interned(type):
    """The metaclass of immutable nodes. Build them with every field."""

    __match_args__: tuple[str, ...]

    def __call__(cls, *fields: Hashable, **named: Hashable) -> Any:
        if named:  # as from `dataclasses.replace`
            fields += tuple(named[name] for name in cls.__match_args__[len(fields) :])
        # By its text, since 0.0 equals -0.0 and NaN equals nothing.
        key = (cls, *[repr(field) if isinstance(field, float) else field for field in fields])
        node = _nodes.get(key)
        if node is None:
            with _adding:  # or two threads could each make their own
                node = _nodes.setdefault(key, super().__call__(*fields))
        return node
