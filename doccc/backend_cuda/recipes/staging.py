"""Copies a left operand that the copy engine cannot read, such as an input of another type, into a matrix.

That costs a kernel and a pass over the operand, so it is only for large contractions that reuse each element
many times. Overlapping windows are never staged: the copy would be larger than the operand.
"""

from dataclasses import replace

from doccc.backend_cuda.recipes.common import VECTOR_BYTES, round_up
from doccc.backend_cuda.recipes.contraction import has_weights
from doccc.ir.addressing import extents, ravel, unravel, volume
from doccc.ir.expr import Buffer
from doccc.ir.index import Axis, upper
from doccc.ir.program import Nest
from doccc.ir.transform import guarded, result_of
from doccc.ir.traversal import accesses, substitute_axes
from doccc.ir.types import DType
from doccc.passes.classify import Contraction

_FEWEST_PRODUCTS = 50_000_000
_FEWEST_COLUMNS = 128


def staged(contraction: Contraction, dtype: DType) -> tuple[Nest, Contraction] | None:
    """The nest that copies the left factor, stored as `dtype`, and the contraction that reads the copy."""
    if not _is_worth_staging(contraction):
        return None
    length = upper(volume(contraction.depth))
    depth = Axis("depth", round_up(length, VECTOR_BYTES // dtype.size))
    mapping = dict(zip(contraction.depth, unravel(depth, extents(contraction.depth)), strict=True))
    left, right = (
        guarded(substitute_axes(factor, mapping), [length - 1 - depth], 0)
        for factor in (contraction.left, contraction.right)
    )
    axes = (*contraction.rows, depth)
    copy = Nest(axes, Buffer("staged", (volume(axes),), dtype), (ravel(axes, extents(axes)),), left)
    nest = replace(contraction.nest, value=result_of(copy) * right, over=(depth,))
    return copy, replace(contraction, nest=nest, left=result_of(copy), right=right)


def _is_worth_staging(contraction: Contraction) -> bool:
    if contraction.batch or not has_weights(contraction):
        return False
    elements = upper(volume((*contraction.rows, *contraction.depth)))
    columns = upper(volume(contraction.columns))
    source = sum(upper(access.buffer.size) for access in accesses(contraction.left))
    return elements <= source and columns >= _FEWEST_COLUMNS and elements * columns >= _FEWEST_PRODUCTS
