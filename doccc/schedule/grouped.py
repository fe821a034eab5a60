"""Grouped GEMM: the data choose each row's weights from a stack, as in a mixture of experts.

The rows are cut into tiles. A tile is multiplied by each matrix that one of its rows asks for, and each row
keeps the sums of its own. So no other matrix is read. Any order of the rows is right, and sorted ones are
fast: only a tile in which a group ends is multiplied more than once.

One such product of a tile and a matrix is an ordinary contraction with constant weights, which the target's
other recipes schedule. What they pack is then packed for each matrix, and what they stage for each tile.
"""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Expr, Load, Space, apply, cast, gather, index_value, where
from doccc.ir.index import Axis, Index, ceil_div, minimum, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Region, Stmt, Tile
from doccc.ir.stacks import Stack, as_stack
from doccc.ir.transform import define, map_accesses, map_nests, reindex, replace_buffers, result_of
from doccc.ir.traversal import axes_in, substitute_axes
from doccc.ir.types import DType
from doccc.schedule.legality import Illegal, require, within
from doccc.schedule.problems import ContractionProblem
from doccc.schedule.recipe import Schedule, matches
from doccc.schedule.tiling import Span, grid, tile_count, tiled

_MOST_ROWS = 256
_OWN_SUMS = "own_sums"


@dataclass(frozen=True)
class GroupedProblem(ContractionProblem[Any]):
    """`rows` are the axes along which the choice of a matrix changes."""

    stack: Stack
    rows: tuple[Axis, ...]

    def tiles(self, height: int) -> Axis:
        return Axis("row_tile", tile_count(self.rows, height))

    def at(self, value: Expr, row: Index) -> Expr:
        """A row past the end stands for the last one, so that no load needs a guard."""
        return substitute_axes(value, Span(self.rows, minimum(row, volume(self.rows) - 1)).mapping)

    def of_one_tile(self, height: int) -> Region:
        """The region for one tile and one matrix. Its second nest picks the sums of that matrix's rows."""
        anchor, *epilogue = self.region.nests
        span = Span(self.rows, self.tiles(height) * height, Axis("own_row", height) if height > 1 else None)
        is_own = apply(Op.EQ, self.stack.position, index_value(self.stack.matrix))
        own = define(_OWN_SUMS, anchor.axes, where(is_own, result_of(anchor), 0))
        epilogue = [replace_buffers(nest, {anchor.buffer.name: own.buffer}) for nest in epilogue]
        product, *rest = tiled([anchor, own, *epilogue], [span])
        term = self.at(self.contraction.left, span.position) * self.stack.weights
        return Region((replace(product, value=term, guard=()), *rest))


@dataclass(frozen=True)
class Grouped(Schedule[GroupedProblem]):
    """A tile has so many `rows`."""

    recipe = "grouped"
    keeps_weights_packed = True
    recipes: ClassVar[Sequence[type[Schedule[Any]]]]
    heights: ClassVar[Sequence[int]]  # the rows that suit those recipes
    rows_to_repay: ClassVar[int]  # multiplying so many takes as long as reading the weights

    rows: int

    @classmethod
    def match(cls, region: Region, chip: Any) -> GroupedProblem:
        contraction = region.contraction
        if contraction is None or (stack := as_stack(contraction.right)) is None:
            raise Illegal("it needs a contraction with constant weights that are gathered")
        rows = tuple(axis for axis in contraction.nest.axes if axis in axes_in(stack.position))
        require(set(rows) == axes_in(stack.position), "the choice of weights must not change along the sum")
        require(set(rows).isdisjoint(region.row_axes), "it cannot reduce across the choices of weights")
        require(contraction.nest.value.dtype.is_float, "it needs a product of floats")
        require(upper(volume(contraction.nest.all_axes)), "it cannot take an empty contraction")
        return GroupedProblem(region, chip, contraction, stack, rows)

    @classmethod
    def default(cls, problem: GroupedProblem) -> Self | None:
        return next(iter(cls.candidates(problem)), None)

    @classmethod
    def candidates(cls, problem: GroupedProblem) -> list[Self]:
        heights = (height for height in cls.heights if height == 1 or problem.rows)
        records = sorted((cls.of(rows, problem) for rows in heights), key=lambda r: r.expected_time(problem))
        return [record for record in records if not record.why_illegal(problem)]

    @classmethod
    def of(cls, rows: int, problem: GroupedProblem) -> Self:
        return cls(rows)

    def check(self, problem: GroupedProblem) -> None:
        within("rows", self.rows, 1, _MOST_ROWS if problem.rows else 1)
        self.delegate(problem)

    def expected_time(self, problem: GroupedProblem) -> float:
        """For sorted rows. A group's end costs one more product, unless a tile ends there too."""
        count = upper(volume(problem.rows))
        ends = min(count, upper(problem.stack.matrix.extent)) - 1
        products = ceil_div(count, self.rows) + ends * (1 - 1 / self.rows)
        return products * (self.rows + self.rows_to_repay)

    def packing(self, problem: GroupedProblem) -> Hashable:
        return None

    @abstractmethod
    def delegate(self, problem: GroupedProblem) -> tuple[Schedule[Any], Any]:
        """The record for one tile, and its problem. All heights must pack the weights alike."""

    @classmethod
    def first_default(cls, region: Region, chip: object) -> Schedule[Any]:
        for recipe, problem in matches(cls.recipes, region, chip):
            if default := recipe.default(problem):
                return default
        raise Illegal("no recipe suits one of its tiles")

    def apply(self, problem: GroupedProblem) -> tuple[Stmt, ...]:
        record, tile_problem = self.delegate(problem)
        *preparation, product = record.apply(tile_problem)
        assert isinstance(product, Loop)
        matrix, tiles = problem.stack.matrix, problem.tiles(self.rows)

        numbers = define("matrix_numbers", [matrix], cast(index_value(matrix), DType.I32), Space.CONSTANT)
        product = replace(product, body=self._for_each_matrix(product.body, problem, numbers.buffer))
        given = {buffer.name for buffer in problem.region.buffers}
        stacked: dict[str, Axis] = {}
        for nest in Region(tuple(preparation)).nests:
            if nest.buffer.space is Space.GLOBAL and nest.buffer.name not in given:
                stacked[nest.buffer.name] = tiles
            elif nest.buffer.space is Space.CONSTANT and matrix in axes_in(nest.value):
                stacked[nest.buffer.name] = matrix

        body: list[Stmt] = [numbers]
        for statement in map_nests((*preparation, product), lambda nest: _stacked(nest, stacked)):
            if isinstance(statement, Loop):
                body.append(_for_each_tile(statement, tiles))
            elif isinstance(statement, Nest) and statement.buffer.name in stacked:
                body.append(replace(statement, axes=(matrix, *statement.axes)))
            else:
                body.append(statement)
        return tuple(body)

    def _for_each_matrix(
        self, body: Sequence[Stmt], problem: GroupedProblem, numbers: Buffer
    ) -> tuple[Stmt, ...]:
        """A step's statements. Those up to the picking of sums repeat for each matrix that is chosen."""
        end, own = next(
            (n, s) for n, s in enumerate(body) if isinstance(s, Nest) and s.buffer.name == _OWN_SUMS
        )
        is_own, sums, zero = own.value.operands
        keeping = replace(own, value=where(is_own, sums, result_of(own)))

        matrix, row = problem.stack.matrix, Axis("row_of_tile", self.rows)
        choice = problem.at(problem.stack.position, problem.tiles(self.rows) * self.rows + row)
        # The gather faults on a choice that is out of range, as the region's own would.
        first = define("chosen", [], gather(numbers, [0], 0, choice), over=[row], combiner=Op.MIN)
        turn = Axis("turn_of_matrix", min(self.rows, upper(matrix.extent)))
        choosing = () if turn.extent == 1 else _next_choice(first, matrix, choice)
        step = result_of(first)
        assert isinstance(step, Load)
        product = Loop(matrix, LoopKind.CHOSEN, (*body[:end], keeping, *choosing), only_if=step)
        return replace(own, value=zero), first, Loop(turn, LoopKind.SERIAL, (product,)), *body[end + 1 :]


def _next_choice(first: Nest, matrix: Axis, choice: Expr) -> tuple[Nest, Nest]:
    """Replaces the `first` choice with the lowest that is above `matrix`, or with -1 if there is none."""
    count = index_value(matrix.extent)
    above = where(apply(Op.LT, index_value(matrix), choice), choice, count)
    lowest = define("next_chosen", [], above, over=first.over, combiner=Op.MIN)
    chosen = where(apply(Op.LT, result_of(lowest), count), result_of(lowest), -1)
    return lowest, replace(first, value=cast(chosen, DType.I32), over=(), combiner=None)


def _stacked(nest: Nest, axes: Mapping[str, Axis]) -> Nest:
    """Gives the named buffers a new first dimension along their axis."""

    def rule(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if (axis := axes.get(buffer.name)) is None:
            return buffer, indices
        return replace(buffer, shape=(axis.extent, *buffer.shape)), (axis, *indices)

    return map_accesses(nest, rule)


def _for_each_tile(loop: Loop, tiles: Axis) -> Loop:
    """The tiles vary fastest, so neighbouring steps find their columns of the weights in the cache."""
    step, (own_step, tile) = grid(loop.axis.name, loop.axis.extent, tiles.extent)
    mapping = {loop.axis: own_step, tiles: tile}

    def moved(statement: Stmt) -> Stmt:
        if isinstance(statement, Nest):
            return reindex(statement, mapping, statement.axes, statement.over)
        if isinstance(statement, Loop):
            return replace(statement, body=tuple(map(moved, statement.body)))
        body = reindex(statement.body, mapping, statement.body.axes, statement.body.over)
        arguments = ((name, tuple(substitute(i, mapping) for i in own)) for name, own in statement.arguments)
        return Tile(statement.instruction, body, tuple(arguments))

    return replace(loop, axis=step, body=tuple(map(moved, loop.body)))
