"""How far a result is from its reference, and how far it may be."""

import math

import numpy as np

from doccc.ir.expr import Buffer
from doccc.ir.program import Program
from doccc.ir.types import Array, DType

_TOLERANCES = {DType.TF32: 5e-3, DType.F16: 1e-2, DType.BF16: 4e-2}
_FULL_PRECISION = 1e-4


def tolerance_of(program: Program) -> float:
    """That of the narrowest type in which the canonical program stores or multiplies."""
    buffers: list[Buffer] = [buffer for region in program.regions for buffer in region.buffers]
    types = {buffer.dtype for buffer in buffers} | {nest.multiply for nest in program.nests if nest.multiply}
    return max((_TOLERANCES[dtype] for dtype in types & set(_TOLERANCES)), default=_FULL_PRECISION)


def error_of(result: Array, reference: Array) -> float:
    """‖result - reference‖ / ‖reference‖. Shapes, integers and what is not finite must be equal."""
    if result.shape != reference.shape:
        return math.inf
    if reference.dtype.kind in "biu":
        return 0.0 if np.array_equal(result, reference) else math.inf
    result, reference = result.astype(np.float64), reference.astype(np.float64)
    finite = np.isfinite(reference)
    if not np.array_equal(result[~finite], reference[~finite], equal_nan=True):
        return math.inf
    result, reference = result[finite], reference[finite]
    if np.array_equal(result, reference):
        return 0.0
    with np.errstate(all="ignore"):
        scale = np.abs(reference).max()  # so that no square overflows
        error = float(np.linalg.norm((result - reference) / scale) / np.linalg.norm(reference / scale))
    return math.inf if math.isnan(error) else error
