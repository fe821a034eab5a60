"""The recipe for a matrix that arrives with the call, times one vector or a few.

Such a product takes as long as reading the matrix, so that is read once, where it lies, in several streams.
The nests for the vectors and the streams are unrolled here, and the emitter jams them into one loop.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.microkernel import STREAMS
from doccc.ir.addressing import guard_of, is_multiple, stride, volume
from doccc.ir.expr import Expr, Load, const
from doccc.ir.index import Axis, Index, ceil_div, minimum, upper
from doccc.ir.kinds import is_constant, is_window
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.transform import define
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType
from doccc.schedule.legality import Illegal, require, within
from doccc.schedule.problems import ContractionProblem
from doccc.schedule.recipe import Schedule
from doccc.schedule.summation import summed_over
from doccc.schedule.tiling import Span, grid, mapping_of, tile_count, tiled

_MOST_VECTORS = 4
_MOST_COLUMNS = 1 << 14
_SMALLEST_MATRIX = 1 << 16  # elements
_ACCUMULATORS = 8  # of dot products
_FACTORS = 12  # the vectors' elements that stay in registers, while they scale rows
_MOST_ROWS = 6
_CHAIN = 128  # additions, after which a sum goes on in float64
_STEP_BYTES = 1 << 17
_SHORTEST_RUN, _LONGEST_RUN = 512, 8192  # bytes of a row


@dataclass(frozen=True)
class GemvProblem(ContractionProblem[Chip]):
    """The contraction's rows are the vectors, and its right factor is the matrix."""

    @property
    def depth(self) -> Axis:
        return self.contraction.depth[0]

    @property
    def vectors(self) -> int:
        return upper(volume(self.contraction.rows))

    @property
    def dtype(self) -> DType:
        return self.contraction.right.dtype

    def stride(self, axis: Axis) -> Index | None:
        assert isinstance(self.contraction.right, Load)
        return stride(self.contraction.right.address, axis)

    @property
    def parts(self) -> int:
        """How many columns are interleaved along the depth: two for complex numbers, and else one."""
        last = self.contraction.columns[-1]
        return 2 if (last.extent, self.stride(last), self.stride(self.depth)) == (2, 1, 2) else 1

    @property
    def lies_along_depth(self) -> bool:
        return self.stride(self.depth) == self.parts


@dataclass(frozen=True)
class Gemv(Schedule[GemvProblem]):
    """Each step gives about so many `columns` of the results, for all the vectors."""

    recipe = "gemv"
    has_tiles = False
    columns: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> GemvProblem:
        found = region.contraction
        if found is None or found.has_gather or len(found.depth) != 1 or region.row_axes:
            raise Illegal("it needs a plain contraction along one axis")
        require(upper(volume(found.nest.all_axes)), "it cannot take an empty contraction")
        if upper(volume(found.rows)) > upper(volume(found.columns)):
            found = found.transposed
        count, matrix = volume(found.rows), found.right
        require(isinstance(count, int) and count <= _MOST_VECTORS, f"it takes up to {_MOST_VECTORS} vectors")
        is_plain = isinstance(matrix, Load) and not is_window(matrix) and not is_constant(matrix)
        is_wide = found.nest.multiply in (None, matrix.dtype) and matrix.dtype in (DType.F32, DType.F64)
        require(is_plain and is_wide, "it needs a matrix of float32 or float64 that is no constant")
        problem = GemvProblem(region, chip, found)
        is_contiguous = problem.lies_along_depth or problem.stride(found.columns[-1]) == 1
        require(is_contiguous, "it needs a matrix that is contiguous along its depth or its columns")
        return problem

    @classmethod
    def default(cls, problem: GemvProblem) -> Self | None:
        found, chip, size = problem.contraction, problem.chip, problem.dtype.size
        columns, depth = upper(volume(found.columns)), upper(problem.depth.extent)
        if columns * depth < _SMALLEST_MATRIX:
            return None
        steps = ceil_div(chip.cores, upper(volume(found.batch)))  # that each item of the batch should take
        if problem.lies_along_depth:
            is_dense = isinstance(found.left, Load) and stride(found.left.address, problem.depth) == 1
            if (
                not is_dense
                or depth * size * problem.parts < _SHORTEST_RUN
                or columns < steps * _ACCUMULATORS
            ):
                return None
            return cls(max(min(_STEP_BYTES // (depth * size), columns // steps), _ACCUMULATORS))
        if len(found.columns) > 1 or columns * size < steps * _SHORTEST_RUN:
            return None
        steps *= ceil_div(columns * size, steps * _LONGEST_RUN)
        lanes = chip.lanes(problem.dtype)
        return cls(ceil_div(columns, steps * lanes) * lanes)

    def check(self, problem: GemvProblem) -> None:
        within("columns", self.columns, 1, _MOST_COLUMNS)

    def apply(self, problem: GemvProblem) -> tuple[Stmt, ...]:
        return (_Builder(self, problem).loop(),)


class _Builder:
    def __init__(self, schedule: Gemv, problem: GemvProblem) -> None:
        self.problem, found = problem, problem.contraction
        self.streams = min(STREAMS, _ACCUMULATORS // (problem.vectors * problem.parts))
        together = self.streams * problem.parts if problem.lies_along_depth else 1
        self.vector = Axis("vector", problem.vectors)
        self.column = Axis("column", ceil_div(schedule.columns, together) * together)
        self.step, (item, tile) = grid(
            "step", volume(found.batch), tile_count(found.columns, upper(self.column.extent))
        )
        self.batch, self.columns = Span(found.batch, item), Span.tile(found.columns, tile, self.column)

    def loop(self) -> Loop:
        problem, found = self.problem, self.problem.contraction
        axes = (self.vector, self.column)
        zeros = replace(define("partial", axes, const(0, problem.dtype)), guard=self.columns.guard)
        result = replace(zeros, buffer=replace(found.nest.buffer, shape=zeros.buffer.shape))
        if problem.lies_along_depth:
            multiply, length = self._dot_products, _CHAIN * problem.chip.lanes(problem.dtype)
        else:
            multiply, length = self._scaled_rows, _CHAIN * self._rows
        body: list[Stmt]
        if upper(problem.depth.extent) <= length:
            body = multiply(result, 0, problem.depth.extent)
        else:
            chunk = Axis("chunk", ceil_div(problem.depth.extent, length))
            body = summed_over(chunk, multiply(zeros, chunk * length, length), zeros, result, DType.F64)
        spans = [self.batch, Span(found.rows, 0, self.vector), self.columns]
        return Loop(self.step, LoopKind.PARALLEL, (*body, *tiled(problem.region.nests[1:], spans)))

    def _term(self, vector: Index, column: Index, depth: Index) -> Expr:
        found = self.problem.contraction
        place = mapping_of([self.batch, Span(found.rows, vector), Span(found.columns, column)])
        return substitute_axes(found.nest.value, {**place, self.problem.depth: depth})

    def _dot_products(self, sums: Nest, start: Index, length: Index) -> list[Stmt]:
        """The columns are cut into runs, which are read side by side. Past the end, the last repeats."""
        problem, parts = self.problem, self.problem.parts
        turn, term = Axis("turn", self.column.extent // (self.streams * parts)), Axis("term", length)
        last = volume(problem.contraction.columns) // parts - 1
        guard = guard_of([problem.depth.extent - 1 - start - term])
        nests: list[Stmt] = []
        for stream, part, vector in product(range(self.streams), range(parts), range(problem.vectors)):
            own = stream * turn.extent + turn
            column = minimum(self.columns.start // parts + own, last) * parts + part
            value, place = self._term(vector, column, start + term), (vector, own * parts + part)
            nests.append(Nest((turn,), sums.buffer, place, value, (term,), Op.ADD, guard=guard))
        return nests

    @property
    def _rows(self) -> int:
        return min(_FACTORS // self.problem.vectors, _MOST_ROWS)

    def _scaled_rows(self, sums: Nest, start: Index, length: Index) -> list[Stmt]:
        """`sums` stores zeros. A few rows at a time are scaled and added to them, and then the rest."""
        rows, count = self._rows, minimum(length, self.problem.depth.extent - start)
        strip, row = Axis("strip", ceil_div(length, rows)), Axis("row", rows - 1)

        def added(first: Index, height: int) -> tuple[Nest, ...]:
            nests, guard = [], guard_of([*self.columns.guard, count - first - height])
            for vector in range(self.problem.vectors):
                term, *others = (
                    self._term(vector, self.columns.position, start + first + n) for n in range(height)
                )
                place = (vector, self.column)
                value = sums.buffer[place] + sum(others, term)
                nests.append(Nest((self.column,), sums.buffer, place, value, guard=guard))
            return tuple(nests)

        strips = Loop(strip, LoopKind.SERIAL, added(strip * rows, rows))
        if is_multiple(self.problem.depth.extent, rows):
            return [sums, strips]
        return [sums, strips, Loop(row, LoopKind.SERIAL, added(count // rows * rows + row, 1))]
