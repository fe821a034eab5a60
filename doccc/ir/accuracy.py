"""How far a result is from its reference, and how far it may be."""

import math

import numpy as np

from doccc.ir.expr import Apply, Buffer
from doccc.ir.operations import Op
from doccc.ir.program import Program
from doccc.ir.traversal import postorder
from doccc.ir.types import Array, DType

_TOLERANCES = {DType.TF32: 5e-3, DType.F16: 1e-2, DType.BF16: 4e-2}
EIGHT_BITS = 4e-2
_FULL_PRECISION = 1e-4
# Rounding gives the worst of a million elements about five times the typical error, and a deep network more.
_ELEMENT_ALLOWANCE = 8


def tolerance_of(program: Program) -> float:
    """That of the narrowest type in which the canonical program stores or multiplies."""
    buffers: list[Buffer] = [buffer for region in program.regions for buffer in region.buffers]
    types = {buffer.dtype for buffer in buffers} | {nest.multiply for nest in program.nests if nest.multiply}
    least = EIGHT_BITS if rounds_to_codes(program) else _FULL_PRECISION
    return max([least, *(_TOLERANCES[dtype] for dtype in types & set(_TOLERANCES))])


def rounds_to_codes(program: Program) -> bool:
    """Whether it rounds activations to 8 bits for its products. The least error can then change a code."""
    nests = program.nests
    if any(nest.allows_int8 for nest in nests):
        return True
    operations = {node.op for nest in nests for node in postorder(nest.value) if isinstance(node, Apply)}
    factors = {read.buffer.dtype for nest in nests if nest.sums_products for read in nest.reads}
    rounds_bytes = Op.RINT in operations and any(nest.multiplies_bytes for nest in nests)
    return rounds_bytes or any(dtype.is_float8 for dtype in factors)


def error_of(
    result: Array, reference: Array, element_allowance: float = _ELEMENT_ALLOWANCE, least_size: float = 0.0
) -> float:
    """‖result - reference‖ / ‖reference‖, or the worst element's error over its allowance if that is more.

    A norm alone would hide one wrong element among many. An element's error is relative to its own size, or
    to the reference's root mean square if that is larger, since a small element may be a difference of
    typical ones. The root mean square counts as `least_size` where it is less.

    Shapes, integers and what is not finite must be equal.
    """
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
        typical = max(_root_mean_square(reference), least_size)
        differences = np.abs(result - reference)
        overall = np.divide(_root_mean_square(differences), typical)
        worst = np.max(differences / np.maximum(np.abs(reference), typical))
        error = float(np.maximum(overall, worst / element_allowance))
    return math.inf if math.isnan(error) else error


def _root_mean_square(values: Array) -> float:
    largest = np.abs(values).max()
    if largest == 0:
        return 0.0
    scaled = values / largest  # so that no square overflows
    return float(largest * np.sqrt(np.mean(np.square(scaled))))
