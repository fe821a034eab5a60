"""The recipe for scatters. Each element belongs to one step, which applies its updates in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.ir.addressing import guard_of, volume
from doccc.ir.expr import Collisions, Expr, Gather, Load, apply, holds, index_value, load, update
from doccc.ir.index import Axis, Index, axes_of, ceil_div, maximum, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.transform import define, reindex
from doccc.ir.traversal import axes_in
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
_FEWEST_OWNERS = 4  # of rows in any order; fewer lose more by their tests than they gain
_TESTED_STRETCH = 32
_MOST_OWNERS = 256
_LARGEST_BLOCK = 1 << 24
_GOLDEN_RATIO = 40503  # in units of 2 ** -16

_Body = Callable[[Nest, Sequence[Axis], Index], tuple[Stmt, ...]]
"""An owner's statements, given the nest that updates one row and the axes of the positions."""


@dataclass(frozen=True)
class Scatter(Schedule[ScatterProblem[Chip]]):
    """A step takes `rows` of the independent points before the positions' axes, and `columns` of those after.

    With several `owners`, that many steps go through the same positions, and each keeps to its own share of
    the destination's rows. Where equal positions come in runs, the owners share out the runs instead.
    No parameter changes the order in which an element gets its updates.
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
        owners = min(max(wanted_parts // ceil_div(width, columns), 1), _MOST_OWNERS)
        gains = _has_runs(problem) or (owners >= _FEWEST_OWNERS and columns * size >= _SHORTEST_OWNED_ROW)
        return cls(rows, columns, owners if problem.colliding and moves_rows and gains else 1)

    def check(self, problem: ScatterProblem[Chip]) -> None:
        within("rows", self.rows, 1, _LARGEST_BLOCK)
        within("columns", self.columns, 1, _LARGEST_BLOCK)
        within("owners", self.owners, 1, _MOST_OWNERS)
        require(self.owners == 1 or _moves_rows(problem), "owners must be 1 where each column has a position")

    def apply(self, problem: ScatterProblem[Chip]) -> tuple[Stmt, ...]:
        if self.owners == 1:
            return (self._kernel(problem, 1, _in_order),)
        if not _has_runs(problem):
            return (self._kernel(problem, self.owners, self._owned_rows),)
        return self._kernel(problem, self.owners, self._begun_runs), self._kernel(
            problem, 1, self._continued_runs
        )

    def _kernel(self, problem: ScatterProblem[Chip], owners: int, body: _Body) -> Loop:
        outer, inner = _rows_and_columns(problem)
        counts = tile_count(outer, self.rows), tile_count(inner, self.columns), owners
        step, (row_block, column_block, owner) = grid("step", *counts)
        row, column = Axis("row", self.rows), Axis("column", self.columns)
        rows, columns = Span(outer, row_block * self.rows + row), Span.tile(inner, column_block, column)
        tails = (*rows.guard, *columns.guard)
        one_row = without_collisions(problem.nest, mapping_of([rows, columns]), [column], tails)
        return Loop(step, LoopKind.PARALLEL, _serial([row], body(one_row, problem.colliding, owner)))

    def _owned_rows(self, row: Nest, points: Sequence[Axis], owner: Index) -> tuple[Stmt, ...]:
        """Fibonacci hashing spreads any rows evenly. A position out of range has an owner too, to fault."""
        fraction = apply(Op.AND, apply(Op.AND, _position(row), 0xFFFF) * _GOLDEN_RATIO, 0xFFFF)
        is_own = apply(Op.EQ, apply(Op.SHR, fraction * self.owners, 16), index_value(owner))
        return _serial(points, _only_if(is_own, row, (row,)))

    def _begun_runs(self, row: Nest, points: Sequence[Axis], owner: Index) -> tuple[Stmt, ...]:
        """Each owner takes one stretch of the points, but not those that go on with the run before it."""
        point = Axis("point", ceil_div(volume(points), self.owners))
        start = owner * point.extent
        at = _at(row, points, start + point)
        return _serial([point], (_masked(at, apply(Op.NOT, _goes_on(at, row, points, start))),))

    def _continued_runs(self, row: Nest, points: Sequence[Axis], _: Index) -> tuple[Stmt, ...]:
        """What the owners left, in order. It lies at the start of each stretch, so few tests find it."""
        length = ceil_div(volume(points), self.owners)
        owner, part = Axis("owner", self.owners), Axis("part", ceil_div(length, _TESTED_STRETCH))
        point, start = Axis("point", _TESTED_STRETCH), owner * length
        first, at = (_at(row, points, start + part * _TESTED_STRETCH + offset) for offset in (0, point))
        at = replace(at, guard=guard_of((*at.guard, length - 1 - part * _TESTED_STRETCH - point)))
        body = _serial([point], (_masked(at, _goes_on(at, row, points, start)),))
        return _serial([owner, part], _only_if(_goes_on(first, row, points, start), first, body))


def _in_order(row: Nest, points: Sequence[Axis], _: Index) -> tuple[Stmt, ...]:
    return _serial(points, (row,))


def _serial(axes: Sequence[Axis], body: tuple[Stmt, ...]) -> tuple[Stmt, ...]:
    for axis in reversed(axes):
        body = (Loop(axis, LoopKind.SERIAL, body),)
    return body


def _only_if(condition: Expr, row: Nest, body: tuple[Stmt, ...]) -> tuple[Stmt, ...]:
    """`body`, if the row exists and the condition holds."""
    exists = tuple(each for each in row.guard if axes_of(each).isdisjoint(row.axes))
    test = replace(define("is_due", (), condition), guard=exists)
    flag = load(test.buffer, (), exists)
    assert isinstance(flag, Load)
    return test, Loop(Axis("once", 1), LoopKind.SERIAL, body, only_if=flag)


def _position(row: Nest) -> Expr:
    assert row.scatter
    assert isinstance(row.scatter.old, Gather)
    return row.scatter.old.position


def _at(row: Nest, points: Sequence[Axis], number: Index) -> Nest:
    span = Span(tuple(points), number)
    moved = reindex(row, span.mapping, row.axes, ())
    return replace(moved, guard=guard_of((*moved.guard, *span.guard)))


def _goes_on(at: Nest, row: Nest, points: Sequence[Axis], start: Index) -> Expr:
    """Whether `at` has the position of the point before `start`."""
    before = _position(_at(row, points, maximum(start - 1, 0)))
    return apply(Op.AND, holds([start - 1]), apply(Op.EQ, _position(at), before))


def _masked(row: Nest, condition: Expr) -> Nest:
    stores = row.scatter
    assert stores
    mask = apply(Op.AND, stores.mask, condition)
    return replace(row, value=update(stores.old, stores.new, mask, None, Collisions.NONE))


def _has_runs(problem: ScatterProblem[Chip]) -> bool:
    return problem.stores.collisions is Collisions.ADJACENT


def _rows_and_columns(problem: ScatterProblem[Chip]) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """The last axis has the columns, if it is independent."""
    columns = tuple(axis for axis in problem.nest.axes[-1:] if axis in problem.independent)
    return tuple(axis for axis in problem.independent if axis not in columns), columns


def _moves_rows(problem: ScatterProblem[Chip]) -> bool:
    """Whether one position serves all the columns."""
    _, columns = _rows_and_columns(problem)
    return axes_in(problem.target.position).isdisjoint(columns)
