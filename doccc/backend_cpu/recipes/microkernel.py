"""The microkernels of doccc/cpu/multiply.h: which serves a contraction, in what shape, at what cost."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.instructions import instruction_for
from doccc.ir.addressing import guard_of
from doccc.ir.expr import Buffer, Expr
from doccc.ir.index import Axis, Index, ceil_div, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Tile
from doccc.ir.types import DType
from doccc.schedule.legality import require, within

STREAMS = 4  # of addresses, that a microkernel reads at once if it waits on memory
_MOST_ROWS = 8  # each row's address takes a general register
_MOST_VECTORS = 6


@dataclass(frozen=True)
class Microkernel:
    """The loop that issues `instruction` over a block of accumulators in the chip's registers."""

    instruction: MatrixInstruction
    chip: Chip

    @staticmethod
    def of(nest: Nest, chip: Chip) -> "Microkernel":
        return Microkernel(instruction_for(nest, chip), chip)

    @property
    def left(self) -> DType:
        return self.instruction.left

    @property
    def right(self) -> DType:
        return self.instruction.right

    @property
    def lanes(self) -> int:
        return self.instruction.columns

    @property
    def step(self) -> int:
        """How much of the depth one instruction covers."""
        return self.instruction.depth

    @property
    def pack(self) -> tuple[Axis, ...]:
        """The axis over the elements of the depth that share a lane, if more than one do."""
        return (Axis("pack", self.instruction.packing),) if self.instruction.packing > 1 else ()

    def cycles(self, block: "RegisterBlock", rows: int, columns: int, depth: int) -> float:
        """With two loads a cycle, and the right operand in the second-level cache."""
        steps, vectors = depth / self.step, block.vectors

        def for_block(count: int) -> float:
            multiplying = count * vectors / self.instruction.rate
            loading = 0.6 * (count + vectors + 1)
            fetching = 2 * vectors
            step = max(multiplying, loading, fetching, self.instruction.latency) + 0.2 * vectors + 0.55
            return steps * step + count * vectors + 25 if count else 0

        whole, tail = divmod(rows, block.rows)
        return ceil_div(columns, vectors * self.lanes) * (whole * for_block(block.rows) + for_block(tail))

    @property
    def blocks(self) -> list["RegisterBlock"]:
        """The blocks that fit the registers and have enough sums to keep the multipliers busy."""
        return [
            RegisterBlock(rows, vectors)
            for vectors in range(1, _MOST_VECTORS + 1)
            for rows in range(
                min((self.chip.registers - self._spare_registers) // vectors - 1, _MOST_ROWS), 0, -1
            )[:2]
        ]

    @property
    def _spare_registers(self) -> int:
        """Those that hold neither sums nor columns: a row's, and the instruction's own."""
        return 1 + self.instruction.registers

    def check_block(self, name: str, rows: int, vectors: int) -> None:
        """Raises Illegal unless the block of the parameters that start with `name` fits the registers."""
        within(f"{name}_rows", rows, 1, _MOST_ROWS)
        within(f"{name}_vectors", vectors, 1, _MOST_VECTORS)
        needed, registers = (rows + 1) * vectors + self._spare_registers, self.chip.registers
        cause = f"{name}_rows by {name}_vectors need {needed} vector registers, and the CPU has {registers}"
        require(needed <= registers, cause)

    def best_block(self, rows: int, columns: int, depth: int) -> "RegisterBlock":
        return min(self.blocks, key=lambda block: self.cycles(block, rows, columns, depth))

    def tile(
        self,
        block_rows: int,
        axes: tuple[Axis, Axis],
        target: tuple[Buffer, Sequence[Index]],
        product: Expr,
        depth: Sequence[Axis],
        guard: Iterable[Index],
        accumulates: bool = False,
    ) -> Tile:
        """The call for one panel: `axes` are its rows and columns, and `product` is left times right."""
        buffer, indices = target
        over = (*depth, *self.pack)
        nest = Nest(axes, buffer, tuple(indices), product, over, Op.ADD, accumulates, guard=guard_of(guard))
        return Tile(self.instruction, nest, (("block_rows", (block_rows,)),))


@dataclass(frozen=True)
class RegisterBlock:
    rows: int
    vectors: int


def block_rows_of(tile: Tile) -> int:
    """How many of a tile's rows its microkernel keeps in registers."""
    (rows,) = dict(tile.arguments)["block_rows"]
    return upper(rows)
