"""Whether, and how, Hopper's TMA can feed a contraction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.backend_cuda.instructions import narrow_type
from doccc.backend_cuda.recipes.common import VECTOR_BYTES, round_up
from doccc.backend_cuda.recipes.contraction import Depth, has_weights, held_as, tiled_contraction
from doccc.backend_cuda.recipes.groups import joined_groups
from doccc.backend_cuda.recipes.staging import repays_copy, repays_packing, staged
from doccc.backend_cuda.recipes.tensor_maps import TensorMap, as_box, as_windows
from doccc.backend_cuda.recipes.tma import tma_copy
from doccc.ir.addressing import volume
from doccc.ir.expr import Expr, Load
from doccc.ir.index import Axis, bounds, upper
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Tile
from doccc.ir.types import DType
from doccc.schedule.tiling import Span

_MOST_PADDING = 1.25
_MOST_PADDING_FOR_SPEED = 4 / 3  # TMA takes about as long for a row of 32 bytes as for one of 128
STEP_BYTES = (128, 64, 32)


@dataclass(frozen=True)
class Operand:
    """A factor that TMA reads where it lies.

    A K-major one is contiguous along the depth, and an MN-major one along its own rows or columns.
    """

    factor: Load
    tensor: TensorMap
    is_mn_major: bool = False

    def copy(self, name: str, dtype: DType, batch: Span, own: Span, depth: Sequence[Span]) -> Tile:
        """Fills a shared tile in the factor's own order. `own` spans the tile's rows or its columns."""
        spans = [batch, *depth, own] if self.is_mn_major else [batch, own, *depth]
        return tma_copy(name, self.factor, self.tensor, dtype, spans)

    def element(self, copy: Tile, own: Axis, k: Axis) -> Expr:
        return copy.nest.buffer[k, own] if self.is_mn_major else copy.nest.buffer[own, k]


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
    left: Operand
    right: Operand | None
    staging: Nest | None = None
    own_sums: Nest | None = None

    @property
    def right_type(self) -> DType:
        return held_as(self.contraction.right, self.dtype)

    def with_short_steps(self) -> "Operands | None":
        """The same with the least padding, if its own steps have much of that."""
        depth = self.depth
        if upper(depth.chunks) * depth.width <= _MOST_PADDING * upper(volume(depth.inner)):
            return None
        return replace(self, depth=replace(depth, width=STEP_BYTES[-1] // self.dtype.size))


def operands_of(region: Region) -> Operands | None:
    """For a contraction with narrow factors. They are read where they lie, unless a copy pays."""
    joined = joined_groups(region)
    operands = _narrow_operands(joined.region if joined else region)
    return replace(operands, own_sums=joined.own_sums) if joined and operands else operands


def _narrow_operands(region: Region) -> Operands | None:
    contraction = tiled_contraction(region)
    if contraction is None or (narrow := narrow_type(contraction.nest)) is None:
        return None
    dtype = held_as(contraction.left, narrow)
    operands = with_left_in_place(region, contraction, dtype)
    if operands is None:
        operands = staged_operands(region, contraction, dtype, STEP_BYTES)
        if not (operands and operands.staging and repays_copy(contraction, operands.staging)):
            return None
    if has_weights(contraction):
        return operands
    found = operands.contraction
    right = _in_place(found.right, found.columns, found.depth[-1], operands.right_type)
    return replace(operands, right=right) if right or repays_packing(contraction) else None


def staged_operands(
    region: Region, contraction: Contraction, dtype: DType, step_bytes: Sequence[int]
) -> Operands | None:
    """With the left factor copied and the right one packed, both to be multiplied as `dtype`."""
    if (found := staged(contraction, stored_as(dtype))) is None:
        return None
    copy, contraction = found
    if dtype.is_float:
        contraction = replace(contraction, nest=replace(contraction.nest, multiply=dtype))
    operands = with_left_in_place(region, contraction, dtype, step_bytes)
    return replace(operands, staging=copy) if operands else None


def with_left_in_place(
    region: Region, contraction: Contraction, dtype: DType, step_bytes: Sequence[int] = STEP_BYTES
) -> Operands | None:
    (*outer, inner), rows = contraction.depth, contraction.rows
    factor, length = _copyable(contraction.left, dtype), upper(inner.extent) * dtype.size
    if factor is None or length < VECTOR_BYTES or bounds(volume(contraction.depth))[0] == 0:
        return None
    left = _in_place(factor, rows, inner, dtype)
    if left is None and (windows := as_windows(factor, rows, outer, inner)):
        left = Operand(factor, windows)
    if left is None:
        return None
    step = _step(length, step_bytes)
    depth = Depth(tuple(outer), (inner,), step // dtype.size)
    # TMA gives zeros past the last channel of a tensor, but not past the last of a group.
    has_groups = left.tensor.im2col and left.tensor.sizes[0] != inner.extent
    own_sums = region.nests[0] if has_groups and inner.extent % depth.width != 0 else None
    return Operands(region, contraction, dtype, depth, left, None, own_sums=own_sums)


def _step(length: int, step_bytes: Sequence[int]) -> int:
    """The first of `step_bytes` that needs little padding. More padding is allowed to avoid the last."""
    *longer, shortest = step_bytes
    for most in (_MOST_PADDING, _MOST_PADDING_FOR_SPEED):
        for step in longer:
            if round_up(length, step) <= most * length:
                return step
    return shortest


def _in_place(value: Expr, own: Sequence[Axis], inner: Axis, dtype: DType) -> Operand | None:
    """The factor as a strided tensor, for its `own` rows or columns and the `inner` axis of the depth."""
    if (factor := _copyable(value, dtype)) is None:
        return None
    if tensor := as_box(factor, own, [inner]):
        return Operand(factor, tensor)
    # `wgmma` transposes only halves.
    tensor = as_box(factor, [inner], own) if dtype in (DType.F16, DType.BF16) else None
    return Operand(factor, tensor, is_mn_major=True) if tensor else None


def stored_as(dtype: DType) -> DType:
    """TMA converts nothing but float32 to tf32."""
    return DType.F32 if dtype is DType.TF32 else dtype


def _copyable(factor: Expr, dtype: DType) -> Load | None:
    return factor if isinstance(factor, Load) and factor.buffer.dtype is stored_as(dtype) else None
