"""The arrays of a scheme, and the arithmetic of rounding in NumPy."""

import numpy as np

from doccc.ir.types import LARGEST_FLOAT8, Array, DType
from doccc.options import Scheme

SMALLEST_PEAK = 2.0**-60  # A row or a column of zeros needs a scale too.

SIGNED_CODES = {"int8": DType.I8, "fp8": DType.E4M3}
"""The type of codes that have no zero point, by the name of the precision."""


def steps_of(scheme: Scheme, width: int) -> Array:
    return np.frombuffer(scheme.step_bytes, "<f4") if scheme.step_bytes else np.ones(width, np.float32)


def means_of(scheme: Scheme) -> Array | None:
    return np.frombuffer(scheme.mean_bytes, "<f4") if scheme.mean_bytes else None


def largest_code(dtype: DType) -> float:
    return LARGEST_FLOAT8.get(dtype, dtype.highest)


def by_rows(matrix: Array, dtype: DType) -> tuple[Array, Array]:
    """Codes that have no zero point, and the column of their rows' scales."""
    scales = np.maximum(np.abs(matrix).max(axis=1, keepdims=True), SMALLEST_PEAK) / largest_code(dtype)
    steps = matrix / scales
    return dtype.round(steps if dtype.is_float else np.rint(steps)), scales
