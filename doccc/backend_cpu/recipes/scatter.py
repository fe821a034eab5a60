"""The recipe for scatters. Each element belongs to one step, which applies its updates in order."""

from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.ir.addressing import volume
from doccc.ir.expr import Collisions, Expr, Load, apply, index_value
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.transform import define, result_of
from doccc.ir.traversal import axes_in, substitute_axes
from doccc.schedule.cutting import even_size
from doccc.schedule.legality import require, within
from doccc.schedule.recipe import Schedule
from doccc.schedule.scatters import ScatterProblem, without_collisions
from doccc.schedule.tiling import Span, grid, mapping_of, tile_count

_STEP_POINTS = 1 << 14
_LEAST_SHARED_POINTS = 1 << 16
_SHORTEST_OWNED_ROW = 128  # bytes; for a shorter one, asking who owns it takes as long as to update it
_SHORTEST_RUN = 1024  # bytes of a row that a step takes, where rows are cut
_CACHE_LINE = 64
_NEIGHBOURS_BITS = 4
_MOST_OWNERS = 256
_LARGEST_BLOCK = 1 << 24
_GOLDEN_RATIO = 40503  # in units of 2 ** -16


@dataclass(frozen=True)
class Scatter(Schedule[ScatterProblem[Chip]]):
    """A step takes `rows` of the independent points before the positions' axes, and `columns` of those after.

    With several `owners`, that many steps go through the same positions, and each keeps to its own share of
    the destination's rows. No parameter changes the order in which an element gets its updates.
    """

    recipe = "scatter"
    has_tiles = False
    rows: int
    columns: int
    owners: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> ScatterProblem[Chip]:
        return ScatterProblem.of(region, chip)

    @classmethod
    def default(cls, problem: ScatterProblem[Chip]) -> Self:
        outer, inner = _rows_and_columns(problem)
        height, width, count = (max(upper(volume(axes)), 1) for axes in (outer, inner, problem.colliding))
        size, cores = problem.nest.buffer.dtype.size, problem.chip.cores
        is_shared = height * width * count >= _LEAST_SHARED_POINTS
        wanted_parts = ceil_div(cores, height) if is_shared else 1

        moves_rows = _moves_rows(problem)
        shortest = (_SHORTEST_RUN if moves_rows else _CACHE_LINE) // size
        longest = max(min(width // wanted_parts, _STEP_POINTS), shortest)
        columns = width if width <= longest else even_size(width, longest, _CACHE_LINE // size)
        rows = min(max(_STEP_POINTS // (columns * count), 1), height)
        has_owners = problem.colliding and moves_rows and columns * size >= _SHORTEST_OWNED_ROW
        owners = min(max(wanted_parts // ceil_div(width, columns), 1), _MOST_OWNERS) if has_owners else 1
        return cls(rows, columns, owners)

    def check(self, problem: ScatterProblem[Chip]) -> None:
        within("rows", self.rows, 1, _LARGEST_BLOCK)
        within("columns", self.columns, 1, _LARGEST_BLOCK)
        within("owners", self.owners, 1, _MOST_OWNERS)
        require(self.owners == 1 or _moves_rows(problem), "owners must be 1 where each column has a position")

    def apply(self, problem: ScatterProblem[Chip]) -> tuple[Stmt, ...]:
        outer, inner = _rows_and_columns(problem)
        counts = tile_count(outer, self.rows), tile_count(inner, self.columns), self.owners
        step, (row_block, column_block, owner) = grid("step", *counts)
        row = Axis("row", self.rows)
        rows = Span(outer, row_block * self.rows + row)
        column = Axis("column", self.columns)
        columns = Span.tile(inner, column_block, column)
        mapping = mapping_of([rows, columns])

        body: tuple[Stmt, ...] = (
            without_collisions(problem.nest, mapping, [column], (*rows.guard, *columns.guard)),
        )
        if self.owners > 1:
            position = substitute_axes(problem.target.position, mapping)
            test = replace(
                define("is_own", (), apply(Op.EQ, self._owner_of(position, problem), index_value(owner))),
                guard=rows.guard,
            )
            flag = result_of(test)
            assert isinstance(flag, Load)
            body = (test, Loop(Axis("once", 1), LoopKind.SERIAL, body, only_if=flag))
        for axis in reversed((row, *problem.colliding)):
            body = (Loop(axis, LoopKind.SERIAL, body),)
        return (Loop(step, LoopKind.PARALLEL, body),)

    def _owner_of(self, position: Expr, problem: ScatterProblem[Chip]) -> Expr:
        """Fibonacci hashing spreads any rows evenly. A position out of range has an owner too, to fault.

        Where equal positions follow each other, an owner keeps some rows in a row, and so prefetches its own.
        """
        if problem.stores.collisions is Collisions.ADJACENT:
            position = apply(Op.SHR, position, _NEIGHBOURS_BITS)
        fraction = apply(Op.AND, apply(Op.AND, position, 0xFFFF) * _GOLDEN_RATIO, 0xFFFF)
        return apply(Op.SHR, fraction * self.owners, 16)


def _rows_and_columns(problem: ScatterProblem[Chip]) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """The last axis has the columns, if it is independent."""
    columns = tuple(axis for axis in problem.nest.axes[-1:] if axis in problem.independent)
    return tuple(axis for axis in problem.independent if axis not in columns), columns


def _moves_rows(problem: ScatterProblem[Chip]) -> bool:
    """Whether one position serves all the columns."""
    _, columns = _rows_and_columns(problem)
    return axes_in(problem.target.position).isdisjoint(columns)
