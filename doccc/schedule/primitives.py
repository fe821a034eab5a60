"""What the recipes for sorts, scans and compactions share. Their kernels are calls of microkernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.ir.expr import Buffer, Space
from doccc.ir.index import Axis, Index, bounds, maximum, minimum, upper
from doccc.ir.kinds import Kind, Rows
from doccc.ir.primitives import RowFunction
from doccc.ir.program import Loop, LoopKind, Region, Tile
from doccc.ir.threads import ThreadLayout
from doccc.ir.types import DType
from doccc.schedule.legality import require
from doccc.schedule.problems import Chip, Problem

TEMPLATE = "template"
"""Names the arguments of a primitive's tile that its microkernel takes at compile time."""

DIGIT_VALUES = 256  # a radix sort takes one byte of the keys in each pass


@dataclass(frozen=True)
class PrimitiveProblem(Problem[Chip]):
    rows: Rows

    @property
    def passes(self) -> int:
        """Of a radix sort."""
        return self.rows.operand.buffer.dtype.size

    @property
    def entry_words(self) -> int:
        """The 64-bit words of a key with its position: see doccc/ordering.h."""
        return 2 if self.rows.operand.buffer.dtype.size == 8 else 1

    @property
    def total_words(self) -> int:
        """The 64-bit words that hold a scan's running total: see doccc/totals.h."""
        return 2 if self.rows.function is RowFunction.LOGCUMSUMEXP else 1

    @property
    def fewest_outer(self) -> int:
        """The extent of the outer axis at the smallest sizes that are not empty."""
        return max(bounds(self.rows.outer)[0], 1)

    def parts(self, most: int, shortest: int) -> Index:
        """Into how many parts each row is cut: up to `most`, of which none is shorter than `shortest`."""
        if most == 1 or upper(self.rows.length) < 2 * shortest:
            return 1
        return minimum(maximum(self.rows.length // shortest, 1), most)

    def call(
        self, microkernel: str, template: Sequence[int] = (), scratch: Sequence[Buffer] = (), **sizes: Index
    ) -> Tile:
        """The microkernel takes the operand, the result, their shape, `sizes` and `scratch`."""
        arguments = [(TEMPLATE, tuple(map(int, template)))] if template else []
        named = ((name, (size,)) for name, size in sizes.items())
        return Tile(microkernel, self.region.nests[0], (*arguments, *named), scratch=tuple(scratch))


def match_primitive(region: Region, chip: Chip, kind: Kind) -> PrimitiveProblem[Chip]:
    require(region.kind is kind, f"it needs a {kind.value}")
    assert region.rows
    return PrimitiveProblem(region, chip, region.rows)


def in_steps(step: Axis, tile: Tile, layout: ThreadLayout | None = None) -> Loop:
    """The kernel that calls a microkernel for each step, whose number goes before the other sizes."""
    told = replace(tile, arguments=(("step", (step,)), *tile.arguments))
    return Loop(step, LoopKind.PARALLEL, (told,), layout=layout)


def words(name: str, count: Index, space: Space = Space.GLOBAL, dtype: DType = DType.U64) -> Buffer:
    """Scratch memory for microkernels."""
    return Buffer(name, (count,), dtype, space)
