"""Made-up data, and short summaries by which results are compared."""

import zlib
from functools import cache
from typing import Any

import numpy as np

from doccc.ir.types import Array

# Primes, so that no tile or row of a tensor repeats in step with them.
_POOL = 1_000_003
_BUCKETS = 509


@cache
def _pool() -> Array:
    return np.random.default_rng(0).uniform(-1, 1, _POOL).astype(np.float32)


@cache
def _signs() -> Array:
    return np.sign(_pool()[: _POOL // _BUCKETS * _BUCKETS]).reshape(-1, _BUCKETS)


def noise(name: str, count: int, dtype: np.dtype[Any], scale: float = 1) -> Array:
    """The same for the same name: floats within `scale` of zero, or zeros and ones."""
    start = zlib.crc32(name.encode()) % _POOL
    values = _pool().take(np.arange(start, start + min(count, _POOL)), mode="wrap")
    return np.resize((values > 0 if dtype.kind in "biu" else values * scale).astype(dtype), count)


def sketch(values: Array) -> Array:
    """Sums of all the elements, with random signs. Two sketches lie about as far apart as their arrays.

    The first row sums the finite elements, and the second counts the others.
    """
    values, signs = values.reshape(-1), _signs()
    result = np.zeros((2, _BUCKETS))
    for start in range(0, values.size, signs.size):
        part = values[start : start + signs.size].astype(np.float64)
        rows = np.pad(part, (0, -part.size % _BUCKETS)).reshape(-1, _BUCKETS)
        finite = np.isfinite(rows)
        result[0] += (np.where(finite, rows, 0) * signs[: len(rows)]).sum(axis=0)
        result[1] += (~finite).sum(axis=0)
    return result
