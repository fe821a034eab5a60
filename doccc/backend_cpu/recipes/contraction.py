"""The recipe for contractions: matrix products, and convolutions computed directly."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from doccc.analysis.needs import needed_where
from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.blocks import can_reread_weights
from doccc.backend_cpu.recipes.operands import (
    Operand,
    in_steps,
    is_streamed,
    lies_as_panels,
    packed,
    packed_in_step,
    plain_left,
)
from doccc.backend_cpu.recipes.problems import GemmProblem
from doccc.backend_cpu.recipes.signs import with_native_signs
from doccc.backend_cpu.recipes.sums import MOST_CHUNKS, cascaded
from doccc.backend_cpu.recipes.tile_model import (
    Tiling,
    best_tiling,
    chunk_depth,
    cycles_of,
    ranked_tilings,
)
from doccc.backend_cpu.recipes.transposes import with_transposes
from doccc.ir.addressing import guard_of, stride, volume
from doccc.ir.expr import Expr, const
from doccc.ir.index import Axis, Index, ceil_div, substitute, upper
from doccc.ir.kinds import Contraction, is_constant
from doccc.ir.nests import Nest
from doccc.ir.products import multiplied
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.transform import map_nests, substitute_in
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType
from doccc.schedule.cutting import block_counts, block_sizes, block_spans, inner_axes
from doccc.schedule.legality import Illegal, require, within
from doccc.schedule.recipe import Schedule
from doccc.schedule.summation import ROW_CHAIN, summed_over
from doccc.schedule.tiling import Span, grid, mapping_of, tile_count, tiled, tiled_operand

_LARGEST_TILE_BYTES = 16 << 20
_LONGEST_DEPTH = 1 << 20
_USUAL_CHUNK = 256
_LEAST_STREAMED_DEPTH = 10
_SHORTEST_STREAMED_ROW = 512  # bytes
_ROWS_FOR_A_CORE = 16  # that are worth sharing out, where there are too few columns to share


@dataclass(frozen=True)
class _Panel:
    """The part of the right factor that one call of the microkernel reads."""

    batch: Span
    strip: Index
    chunk: Axis
    depth: Sequence[Span]
    panel: Axis
    column: Axis


@dataclass(frozen=True)
class Panels(Tiling, Schedule[GemmProblem]):
    """Each step leaves one tile of sums in scratch memory, and runs the region's other nests over it."""

    recipe = "panels"
    skips_unread = True

    @classmethod
    def holds_rows(cls, anchor: Contraction | None, width: int, chip: Chip) -> bool:
        return anchor is not None and bool(anchor.columns) and can_reread_weights(anchor, width, chip)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> GemmProblem:
        contraction = region.contraction
        if contraction is None:
            raise Illegal("it needs a contraction")
        require(not contraction.has_gather, "it cannot take an operand that is gathered")
        require(upper(volume(contraction.nest.all_axes)), "it cannot take an empty contraction")
        return GemmProblem(region, chip, contraction)

    @classmethod
    def default(cls, problem: GemmProblem) -> Self | None:
        contraction = problem.contraction
        if upper(volume(contraction.rows)) <= 2 and not is_constant(contraction.right):
            return None  # packing would cost more than the product
        return cls._streaming(problem) or cls(**vars(best_tiling(problem.gemm)[1]))

    @classmethod
    def _streaming(cls, problem: GemmProblem) -> Self | None:
        """A tile that takes all the rows, and so packs its own columns of the right factor as it goes.

        Memory bounds the fewest rows, and serves long runs best. More rows want deeper chunks for their sums.
        """
        contraction, microkernel, chip = problem.contraction, problem.microkernel, problem.chip
        if problem.region.row_axes or microkernel.pack or not is_streamed(contraction):
            return None
        block, rows = problem.gemm.blocks[0], problem.gemm.rows
        depth, panel_bytes = _LEAST_STREAMED_DEPTH + rows, block.vectors * chip.vector_bytes
        count = upper(tile_count(contraction.columns, block.vectors * microkernel.lanes))
        if count * panel_bytes < _SHORTEST_STREAMED_ROW:
            return None
        strips = ceil_div(count * panel_bytes * depth, chip.l2 // 8 * chip.cores) * chip.cores
        panels = min(max(ceil_div(count, strips), _SHORTEST_STREAMED_ROW // panel_bytes), count)
        if problem.gemm.batch * ceil_div(count, panels) < min(chip.cores, ceil_div(rows, _ROWS_FOR_A_CORE)):
            return None
        return cls(block.rows, block.vectors, rows, panels, depth, rows_outer=True)

    def _packs_in_step(self, problem: GemmProblem) -> bool:
        chunk_bytes = (
            self._chunk_depth(problem) * self.panels * self.block_vectors * problem.chip.vector_bytes
        )
        fits = self.rows >= problem.gemm.rows and chunk_bytes <= problem.chip.l2
        return fits and is_streamed(problem.contraction) and not problem.microkernel.pack

    @classmethod
    def candidates(cls, problem: GemmProblem) -> list[Self]:
        return [cls(**vars(tiling)) for tiling in ranked_tilings(problem.gemm)]

    def check(self, problem: GemmProblem) -> None:
        contraction, microkernel = problem.contraction, problem.microkernel
        microkernel.check_block("block", self.block_rows, self.block_vectors)
        count = upper(tile_count(contraction.columns, self.block_vectors * microkernel.lanes))
        within("panels", self.panels, 1, count)
        require(
            self.panels == count or not problem.region.row_axes,
            f"it reduces whole rows, so panels must be {count}",
        )
        most = _LARGEST_TILE_BYTES // (self.panels * self.block_vectors * problem.chip.vector_bytes)
        within("rows", self.rows, 1, min(max(most, self.block_rows), upper(volume(contraction.rows))))
        within("depth", self.depth, 1, _LONGEST_DEPTH)

    def plainest(self, problem: GemmProblem) -> Self:
        contraction = problem.contraction
        width = self.panels * self.block_vectors * problem.microkernel.lanes
        counts = (tile_count(contraction.rows, self.rows), tile_count(contraction.columns, width))
        depth = min(self._chunk_depth(problem), upper(volume(contraction.depth)))
        return replace(self, depth=depth, rows_outer=self.rows_outer or 1 in counts)

    def expected_time(self, problem: GemmProblem) -> float:
        return cycles_of(problem.gemm, self)

    def packing(self, problem: GemmProblem) -> Hashable:
        """Whole panels follow each other however they are grouped."""
        contraction = problem.contraction
        if not is_constant(contraction.right):
            return None
        depth = self._chunk_depth(problem)
        if upper(volume(contraction.depth)) <= depth * problem.microkernel.step:
            return self.block_vectors
        return self.block_vectors, self.panels, depth

    def _chunk_depth(self, problem: GemmProblem) -> int:
        return chunk_depth(self.depth, upper(volume(problem.contraction.depth)), problem.microkernel)

    def apply(self, problem: GemmProblem) -> tuple[Stmt, ...]:
        problem, corrections = with_native_signs(problem)
        region, chip = problem.region, problem.chip
        contraction, microkernel = problem.contraction, problem.microkernel
        staged = plain_left("staged", contraction, microkernel)
        left, right, depth = in_steps(staged.value, contraction.right, contraction.depth, microkernel)

        width = self.block_vectors * microkernel.lanes
        row, column, panel = Axis("row", self.rows), Axis("column", width), Axis("panel", self.panels)
        sizes = block_sizes(depth, self._chunk_depth(problem))
        chunk, numbers = grid("chunk", *block_counts(depth, sizes))
        depth_spans = block_spans(depth, sizes, numbers)
        counts = (
            tile_count(contraction.rows, self.rows),
            tile_count(contraction.columns, self.panels * width),
        )
        step, (item, *tiles) = grid(
            "step", volume(contraction.batch), *counts[:: 1 if self.rows_outer else -1]
        )
        row_tile, column_tile = tiles[:: 1 if self.rows_outer else -1]
        batch, rows = Span(contraction.batch, item), Span.tile(contraction.rows, row_tile, row)
        columns = Span.tile(contraction.columns, column_tile, Axis("across", self.panels * width))

        accumulator = replace(contraction.nest.buffer, shape=(self.rows, self.panels * width))
        panels = self._right_operand(
            problem, right, _Panel(batch, column_tile, chunk, depth_spans, panel, column)
        )
        product = multiplied(substitute_axes(left, mapping_of([batch, rows, *depth_spans])), panels.value)
        has_columns = volume(contraction.columns) - 1 - columns.start - panel * width
        guard = (*rows.guard, has_columns, *(condition for span in depth_spans for condition in span.guard))
        corner = mapping_of([batch, rows, Span(contraction.columns, columns.start + panel * width, column)])
        guard += tuple(_somewhere((substitute(c, corner) for c in needed_where(region)), (row, column)))
        target = accumulator, (row, panel * width + column)
        is_deep = upper(chunk.extent) > MOST_CHUNKS and accumulator.dtype.is_float
        together = max(_USUAL_CHUNK // math.prod(sizes), 1)
        accumulates = together > 1 if is_deep else chunk.extent != 1
        matmul = microkernel.tile(
            self.block_rows, (row, column), target, product, inner_axes(depth_spans), guard, accumulates
        )

        products = (*panels.in_step, Loop(panel, LoopKind.SERIAL, (matmul,)))
        everywhere = (row, Axis("across", self.panels * width))
        zeros = Nest(everywhere, accumulator, everywhere, const(0, accumulator.dtype), guard=rows.guard)
        body: list[Stmt] = [zeros] if chunk.extent != 1 else []
        if is_deep:
            body += _summed_in_float64(chunk, together, products, zeros)
        else:
            body.append(Loop(chunk, LoopKind.SERIAL, products))
        for statement in with_transposes(tiled(region.nests[1:], [batch, rows, columns]), chip):
            body += cascaded(statement, ROW_CHAIN, chip)
        preparation = (*corrections, *staged.preparation, *panels.preparation)
        return (*preparation, Loop(step, LoopKind.PARALLEL, tuple(body)))

    def _right_operand(self, problem: GemmProblem, right: Expr, at: _Panel) -> Operand:
        contraction, microkernel = problem.contraction, problem.microkernel
        width, inner = upper(at.column.extent), (*inner_axes(at.depth), at.column)
        position = at.strip * self.panels + at.panel
        spans = [at.batch, *at.depth, Span.tile(contraction.columns, position, at.column)]
        if lies_as_panels(contraction, width, microkernel):
            return Operand(substitute_axes(right, mapping_of(spans)))
        if self._packs_in_step(problem):
            exists = guard_of(condition for span in spans for condition in span.guard)
            return packed_in_step(
                substitute_axes(right, mapping_of(spans)), exists, at.panel, inner, microkernel
            )
        # With one chunk the order of use is that of the columns, and the last strip needs no padding.
        strip = Axis("strip", tile_count(contraction.columns, self.panels * width))
        number = Axis("number", tile_count(contraction.columns, width))
        order = (number,) if at.chunk.extent == 1 else (strip, at.chunk, at.panel)
        own = number if at.chunk.extent == 1 else strip * self.panels + at.panel
        value = tiled_operand(right, [*at.depth, Span.tile(contraction.columns, own, at.column)])
        used = (condition for span in at.depth for condition in span.guard)
        panels = packed("panels", value, (*contraction.batch, *order), inner, microkernel, used)
        place = {**at.batch.mapping, strip: at.strip, number: position}
        return replace(panels, value=substitute_axes(panels.value, place))


def _summed_in_float64(chunk: Axis, together: int, products: Sequence[Stmt], zeros: Nest) -> list[Stmt]:
    """Short chunks are first added `together` in their own type, or converting them would take too long."""
    if together == 1:
        return summed_over(chunk, products, zeros, zeros, DType.F64)
    group, turn = Axis("group", ceil_div(chunk.extent, together)), Axis("turn", together)
    number = group * together + turn
    each = map_nests(
        substitute_in(products, {chunk: number}),
        lambda nest: replace(nest, guard=guard_of((*nest.guard, chunk.extent - 1 - number))),
    )
    return summed_over(group, [zeros, Loop(turn, LoopKind.SERIAL, each)], zeros, zeros, DType.F64)


def _somewhere(conditions: Iterable[Index], axes: Sequence[Axis]) -> Iterator[Index]:
    """Each condition that is linear in the axes, at the corner where it is likeliest to hold."""
    for condition in conditions:
        steps = {axis: step for axis in axes if isinstance(step := stride(condition, axis), int)}
        if len(steps) == len(axes):
            yield substitute(condition, {axis: axis.extent - 1 if steps[axis] > 0 else 0 for axis in axes})
