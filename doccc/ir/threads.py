"""How the threads of a GPU block share out the nests of one step of a parallel loop.

The layout binds some axes to threads. A local over those axes is then a few registers of each thread, and any
other axis of a nest is a plain loop. No value depends on the layout, so the interpreter ignores it.
"""

from dataclasses import dataclass, replace
from typing import Self

from doccc.ir.index import Axis, Index, upper

WARP = 32
ROWS_OF_A_WARP = 16  # in each slab of the tensor cores' accumulators


@dataclass(frozen=True)
class ThreadLayout:
    """`per_row` neighbouring threads share each row, and take turns at `vector` neighbouring columns."""

    threads: int
    per_row: int
    vector: int
    rows: tuple[str, ...] = ()  # the names of the axes that run over a tile's rows
    columns: tuple[str, ...] = ()  # and of those that run over its columns
    fragments: bool = False  # whether rows are dealt out as the tensor cores hold their accumulators
    producers: int = 0  # further threads, which only start TMA's copies
    takes_turns: bool = False  # whether the warpgroups start their products one after the other
    resident: int = 1  # the blocks that must fit on a multiprocessor at once
    split: int = 1  # the blocks of a cluster, which share out one tile's rows, and a contraction's depth
    period: int = 0  # if not zero, a block's tiles lie multiples of this apart, and have the same weights
    max_registers: int = 0  # of each thread; zero sets no limit

    @property
    def block_threads(self) -> int:
        return self.threads + self.producers

    @property
    def is_persistent(self) -> bool:
        """Whether each block goes on from tile to tile, so that its producers can run ahead."""
        return bool(self.producers) and self.split == 1

    @property
    def of_fragments(self) -> Self:
        """The same threads, with a tile's elements shared out as the tensor cores hold their accumulators."""
        return replace(self, per_row=4, vector=2, fragments=True, split=1)

    def is_row(self, index: Index) -> bool:
        return isinstance(index, Axis) and index.name in self.rows

    def is_column(self, index: Index) -> bool:
        return isinstance(index, Axis) and index.name in self.columns

    def row(self, thread: Index, turn: Index, rank: Index = 0) -> Index:
        """The row that `thread` has on its `turn`, in the block that has `rank` in its cluster."""
        if self.fragments:
            slab, half = turn // 2, turn % 2
            warp, lane = thread // WARP, thread % WARP
            return slab * (self.threads // 2) + warp * ROWS_OF_A_WARP + half * 8 + lane // 4
        owner = rank % owners(self.split)
        return (turn * owners(self.split) + owner) * (self.threads // self.per_row) + thread // self.per_row

    def turns(self, axis: Axis) -> int:
        """How many rows, or vectors of columns, each thread has along `axis`."""
        rows_at_once = self.threads // self.per_row * owners(self.split)
        at_once = rows_at_once if self.is_row(axis) else self.per_row * self.vector
        assert upper(axis.extent) % at_once == 0, "a tile is a whole number of turns"
        return upper(axis.extent) // at_once

    def elements(self, axis: Axis) -> int:
        """How many of the elements along `axis` each thread has."""
        return self.turns(axis) * (1 if self.is_row(axis) else self.vector)


def owners(split: int) -> int:
    """How many of a cluster's blocks receive the sums of some rows and run their epilogue: a power of two."""
    return 1 << (split.bit_length() - 1)
