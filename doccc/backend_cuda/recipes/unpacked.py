"""GEMM with quantized weights and many rows, on Hopper.

`wgmma` reads its weights from shared memory, and every tile of rows would have to unpack them again. So a
kernel unpacks one layer into the workspace, which the next layer uses in turn.
"""

from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.constants import PACKED_STRIP
from doccc.backend_cuda.recipes.elements import Elements
from doccc.backend_cuda.recipes.warpgroup import WarpgroupProblem, WarpgroupTiles
from doccc.ir.addressing import extents, ravel, stride, volume
from doccc.ir.expr import Buffer, Load
from doccc.ir.index import Axis, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Stmt
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType
from doccc.schedule.legality import require
from doccc.schedule.packed_weights import PANEL, UNIT, WORD_BYTES, PackedProblem, PackedWeights
from doccc.schedule.tiling import Span

_FEWEST_ROWS = 129  # that repay a pass over the unpacked weights
_MOST_BYTES = 256 << 20
_UNPACKING = Elements(vector=WORD_BYTES, jam=1, quick=False)


@dataclass(frozen=True)
class UnpackedProblem(WarpgroupProblem):
    """`region` reads the buffer that `unpacking` fills."""

    packed: PackedWeights
    unpacking: Nest


@dataclass(frozen=True)
class UnpackedTiles(WarpgroupTiles):
    recipe = "warpgroup_unpacked"
    keeps_weights_packed = True

    @classmethod
    def match(cls, region: Region, chip: Chip) -> UnpackedProblem:
        given = PackedProblem.of(region, chip, PACKED_STRIP)
        contraction, packed, multiply = given.contraction, given.packed, given.contraction.nest.multiply
        require(multiply, "it needs factors that are rounded to tf32 or 16 bits")
        unpacking = _unpacking(packed, multiply if multiply and multiply.is_half else DType.F32)

        depth, left = contraction.depth, contraction.left
        whole = Axis(depth[0].name, volume(depth))  # Blocks of scales no longer cut it.
        joined = substitute_axes(left, Span(depth, whole).mapping)
        if isinstance(joined, Load) and not joined.guard and stride(joined.address, whole) is not None:
            depth, left = (whole,), joined
        position = [ravel(axes, extents(axes)) for axes in (packed.batch, contraction.columns, depth)]
        right = unpacking.buffer[ravel(position, _shape(packed))]
        anchor = replace(contraction.nest, value=left * right, over=depth)
        problem = super().match(Region((anchor, *region.nests[1:])), chip)
        return UnpackedProblem(**vars(problem), packed=packed, unpacking=unpacking)

    @classmethod
    def default(cls, problem: WarpgroupProblem) -> Self | None:
        assert isinstance(problem, UnpackedProblem)
        has_many_rows = upper(volume(problem.contraction.rows)) >= _FEWEST_ROWS
        fits = problem.unpacking.buffer.most_bytes <= _MOST_BYTES
        return super().default(problem) if has_many_rows and fits else None

    def apply(self, problem: WarpgroupProblem) -> tuple[Stmt, ...]:
        assert isinstance(problem, UnpackedProblem)
        kernel = replace(_UNPACKING, max_registers=self.max_registers)
        unpacking = kernel.apply(Elements.match(Region((problem.unpacking,)), problem.chip))
        return (*problem.packed.nests, *unpacking, *super().apply(problem))


def _shape(packed: PackedWeights) -> tuple[int, int, int]:
    return upper(volume(packed.batch)), packed.panel_count * PANEL, packed.padded_depth


def _unpacking(packed: PackedWeights, dtype: DType) -> Nest:
    """It stores each column's whole depth together, but goes through a strip in the order of its codes."""
    shape = _shape(packed)
    item, lane = Axis("item", shape[0]), Axis("lane", packed.strip)
    strip = Axis("strip", shape[1] // packed.strip)
    unit, inner = Axis("unit", packed.padded_depth // UNIT), Axis("inner", UNIT)
    column, position = strip * packed.strip + lane, unit * UNIT + inner
    weight = packed.at(Span(packed.batch, item), column, position).value
    buffer = Buffer("unpacked", (shape[0] * shape[1] * shape[2],), dtype)
    return Nest((item, strip, unit, lane, inner), buffer, (ravel((item, column, position), shape),), weight)
