"""Whether, and how, Hopper's copy engine can feed a contraction."""

from dataclasses import dataclass, replace

from doccc.backend_cuda.recipes.common import VECTOR_BYTES, round_up
from doccc.backend_cuda.recipes.contraction import Depth, has_weights, tiled_contraction
from doccc.backend_cuda.recipes.groups import with_joined_groups
from doccc.backend_cuda.recipes.staging import staged
from doccc.backend_cuda.recipes.tensor_maps import Tensor, as_box, as_windows
from doccc.ir.addressing import volume
from doccc.ir.expr import Expr, Load
from doccc.ir.index import bounds, upper
from doccc.ir.program import Nest, Region
from doccc.ir.types import DType
from doccc.passes.classify import Contraction

_MOST_PADDING = 1.25


@dataclass(frozen=True)
class Operands:
    """`right` is None for weights, which are packed. `staging` must first copy the left factor.

    `region` computes what the given one does, over the axes of `contraction`.
    """

    region: Region
    contraction: Contraction
    dtype: DType
    depth: Depth
    left: Tensor
    right: Tensor | None
    staging: Nest | None = None


def operands_of(region: Region) -> Operands | None:
    region = with_joined_groups(region)
    contraction = tiled_contraction(region)
    if contraction is None or contraction.nest.multiply is None or bounds(volume(contraction.depth))[0] == 0:
        return None
    dtype = contraction.nest.multiply
    if direct := _direct(region, contraction, dtype):
        return direct
    copy = staged(contraction, _stored(dtype))
    operands = _direct(region, copy[1], dtype) if copy else None
    return replace(operands, staging=copy[0]) if copy and operands else None


def _direct(region: Region, contraction: Contraction, dtype: DType) -> Operands | None:
    (*outer, inner), rows = contraction.depth, contraction.rows
    left, right = _copyable(contraction.left, dtype), _copyable(contraction.right, dtype)
    left_tensor = (as_box(left, rows, inner) or as_windows(left, rows, outer, inner)) if left else None
    right_tensor = (
        as_box(right, contraction.columns, inner) if right and not has_weights(contraction) else None
    )
    length = upper(inner.extent) * dtype.size
    if not left_tensor or not (right_tensor or has_weights(contraction)) or length < VECTOR_BYTES:
        return None
    step_bytes = next(n for n in (128, 64, 32) if n == 32 or round_up(length, n) <= _MOST_PADDING * length)
    depth = Depth(tuple(outer), (inner,), step_bytes // dtype.size)
    return Operands(region, contraction, dtype, depth, left_tensor, right_tensor)


def _stored(dtype: DType) -> DType:
    """The copy engine converts nothing but float32 to tf32."""
    return DType.F32 if dtype is DType.TF32 else dtype


def _copyable(factor: Expr, dtype: DType) -> Load | None:
    return factor if isinstance(factor, Load) and factor.buffer.dtype is _stored(dtype) else None
