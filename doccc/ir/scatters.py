"""The meaning of a scatter's stores, in NumPy."""

from collections.abc import Sequence

import numpy as np

from doccc.errors import CompileError
from doccc.ir.expr import Collisions, Update
from doccc.ir.operations import MEANINGS
from doccc.ir.types import Array


def store_in_order(target: Array, where: Sequence[Array], values: Array, update: Update) -> None:
    """Stores each of `values` at its indices, one after the other. An element is rounded once, at the end."""
    assert update.old
    addresses = np.ravel_multi_index(tuple(where), target.shape) if values.size else np.empty(0, np.int64)
    touched, slots = np.unique(addresses, return_inverse=True)
    if update.collisions is Collisions.NONE and len(touched) < len(addresses):
        raise CompileError(f"invalid IR: two points of the scatter into {update.old.buffer.name} collide")
    if update.combiner:
        results = target.flat[touched].astype(values.dtype)
        with np.errstate(all="ignore"):
            MEANINGS[update.combiner].at(results, slots, values)
    else:
        last = np.zeros(len(touched), np.int64)
        np.maximum.at(last, slots, np.arange(len(slots)))
        results = values[last]
    target.flat[touched] = update.old.buffer.dtype.round(results)
