"""Locks that the child of a fork can take, whichever of the parent's threads held them."""

import os
import threading
import weakref


class Locking:
    """An object with a lock of its own. A signal's handler may take it again while its thread holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _instances.add(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


_instances: weakref.WeakSet[Locking] = weakref.WeakSet()


def _renew_locks() -> None:
    for instance in _instances:
        instance._after_fork()


os.register_at_fork(after_in_child=_renew_locks)
