"""The microkernels of doccc/cpu/multiply.h: which serves a contraction, in what shape, at what cost."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from doccc.backend_cpu.chip import Chip
from doccc.ir.addressing import guard_of
from doccc.ir.expr import Buffer, Expr
from doccc.ir.index import Axis, Index, ceil_div
from doccc.ir.operations import Op
from doccc.ir.program import Nest, Tile
from doccc.ir.types import DType
from doccc.schedule.legality import require, within

_MOST_ROWS = 8  # each row's address takes a general register
_MOST_VECTORS = 6


class Family(Enum):
    FMA = "fma"
    DOT_BF16 = "dot_bf16"


@dataclass(frozen=True)
class Microkernel:
    """How a contraction is multiplied, and the types in which the microkernel wants its operands."""

    family: Family
    left: DType
    right: DType
    chip: Chip

    @staticmethod
    def of(nest: Nest, chip: Chip) -> "Microkernel":
        if nest.multiply is DType.BF16 and chip.has_bf16_dot:
            return Microkernel(Family.DOT_BF16, DType.BF16, DType.BF16, chip)
        return Microkernel(Family.FMA, nest.value.dtype, nest.multiply or nest.value.dtype, chip)

    @property
    def lanes(self) -> int:
        return self.chip.lanes(self.left)

    @property
    def pair(self) -> tuple[Axis, ...]:
        """The axis of the depth that one instruction covers, if it covers more than one element."""
        return (Axis("pair", 2),) if self.family is Family.DOT_BF16 else ()

    @property
    def step(self) -> int:
        return 1 + len(self.pair)

    def cycles(self, block: "RegisterBlock", rows: int, columns: int, depth: int) -> float:
        """With two multipliers, two loads a cycle, and the right operand in the second-level cache."""
        steps = depth / self.step
        latency = 6 if self.pair else 4

        def for_block(count: int) -> float:
            each = max(
                count * block.vectors / 2, 0.6 * (count + block.vectors + 1), 2 * block.vectors, latency
            )
            return steps * (each + 0.2 * block.vectors + 0.55) + count * block.vectors + 25 if count else 0

        whole, tail = divmod(rows, block.rows)
        return ceil_div(columns, block.vectors * self.lanes) * (
            whole * for_block(block.rows) + for_block(tail)
        )

    @property
    def blocks(self) -> list["RegisterBlock"]:
        """The blocks that fit the registers and have enough sums to keep the multipliers busy."""
        return [
            RegisterBlock(rows, vectors)
            for vectors in range(1, _MOST_VECTORS + 1)
            for rows in range(min((self.chip.registers - 1) // vectors - 1, _MOST_ROWS), 0, -1)[:2]
        ]

    def check_block(self, name: str, rows: int, vectors: int) -> None:
        """Raises Illegal unless the block of the parameters that start with `name` fits the registers."""
        within(f"{name}_rows", rows, 1, _MOST_ROWS)
        within(f"{name}_vectors", vectors, 1, _MOST_VECTORS)
        needed, registers = (rows + 1) * vectors + 1, self.chip.registers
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
        over = (*depth, *self.pair)
        nest = Nest(axes, buffer, tuple(indices), product, over, Op.ADD, accumulates, guard=guard_of(guard))
        return Tile(f"{self.family.value} {block_rows}", nest)


@dataclass(frozen=True)
class RegisterBlock:
    rows: int
    vectors: int


def parse_instruction(instruction: str) -> tuple[Family, int]:
    """A tile's family, and how many rows it keeps in registers."""
    family, rows = instruction.split()
    return Family(family), int(rows)
