"""Whether, and how, Hopper's TMA can feed a contraction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.backend_cuda.recipes.common import VECTOR_BYTES, round_up
from doccc.backend_cuda.recipes.contraction import Depth, has_weights, tiled_contraction
from doccc.backend_cuda.recipes.groups import joined_groups
from doccc.backend_cuda.recipes.staging import repays_copy, staged
from doccc.backend_cuda.recipes.tensor_maps import TensorMap, as_box, as_windows
from doccc.ir.addressing import volume
from doccc.ir.expr import Expr, Load
from doccc.ir.index import bounds, upper
from doccc.ir.kinds import Contraction
from doccc.ir.program import Nest, Region
from doccc.ir.types import DType

_MOST_PADDING = 1.25
_STEP_BYTES = (128, 64, 32)


@dataclass(frozen=True)
class Operands:
    """`right` is None for a factor that is packed, as weights are. `staging` must first copy the left factor.

    `region` computes what the given one does, over the axes of `contraction`. Where a tile's depth reaches
    into other groups' channels, `own_sums` is the region's anchor without them.
    """

    region: Region
    contraction: Contraction
    dtype: DType
    depth: Depth
    left: TensorMap
    right: TensorMap | None
    staging: Nest | None = None
    own_sums: Nest | None = None


def operands_of(region: Region) -> Operands | None:
    """For a contraction that rounds its factors. They are read where they lie, unless a copy pays."""
    joined = joined_groups(region)
    operands = _rounded_operands(joined.region if joined else region)
    return replace(operands, own_sums=joined.own_sums) if joined and operands else operands


def _rounded_operands(region: Region) -> Operands | None:
    contraction = tiled_contraction(region)
    if contraction is None or contraction.nest.multiply is None:
        return None
    dtype = contraction.nest.multiply
    if operands := _with_left_in_place(region, contraction, dtype, _STEP_BYTES):
        if has_weights(contraction):
            return operands
        factor = _copyable(contraction.right, dtype)
        right = as_box(factor, contraction.columns, contraction.depth[-1]) if factor else None
        return replace(operands, right=right) if right else None
    operands = staged_operands(region, contraction, dtype, _STEP_BYTES)
    return operands if operands and operands.staging and repays_copy(contraction, operands.staging) else None


def staged_operands(
    region: Region, contraction: Contraction, dtype: DType, step_bytes: Sequence[int]
) -> Operands | None:
    """With the left factor copied and the right one packed, both to be multiplied as `dtype`."""
    if (found := staged(contraction, _stored(dtype))) is None:
        return None
    copy, contraction = found
    contraction = replace(contraction, nest=replace(contraction.nest, multiply=dtype))
    operands = _with_left_in_place(region, contraction, dtype, step_bytes)
    return replace(operands, staging=copy) if operands else None


def _with_left_in_place(
    region: Region, contraction: Contraction, dtype: DType, step_bytes: Sequence[int]
) -> Operands | None:
    """A step takes the first of `step_bytes` that needs little padding, or else the last."""
    (*outer, inner), rows = contraction.depth, contraction.rows
    factor, length = _copyable(contraction.left, dtype), upper(inner.extent) * dtype.size
    if factor is None or length < VECTOR_BYTES or bounds(volume(contraction.depth))[0] == 0:
        return None
    left = as_box(factor, rows, inner) or as_windows(factor, rows, outer, inner)
    step = next((n for n in step_bytes if round_up(length, n) <= _MOST_PADDING * length), step_bytes[-1])
    depth = Depth(tuple(outer), (inner,), step // dtype.size)
    if left is None:
        return None
    # TMA gives zeros past the last channel of a tensor, but not past the last of a group.
    overreaches = left.sizes[0] != inner.extent and inner.extent % depth.width != 0
    own_sums = region.nests[0] if overreaches else None
    return Operands(region, contraction, dtype, depth, left, None, own_sums=own_sums)


def _stored(dtype: DType) -> DType:
    """TMA converts nothing but float32 to tf32."""
    return DType.F32 if dtype is DType.TF32 else dtype


def _copyable(factor: Expr, dtype: DType) -> Load | None:
    return factor if isinstance(factor, Load) and factor.buffer.dtype is _stored(dtype) else None
