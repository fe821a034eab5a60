"""Builds the loops of the recipe for attention. A step takes one tile of queries through the keys it sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.instructions import fma
from doccc.backend_cpu.recipes.microkernel import Microkernel, RegisterBlock
from doccc.backend_cpu.recipes.operands import in_steps, packed, plain_left
from doccc.backend_cpu.recipes.sums import MOST_CHUNKS
from doccc.backend_cpu.recipes.transposes import with_transposes
from doccc.ir.addressing import guard_of, stride, volume
from doccc.ir.expr import Buffer, Expr, Load, Space, apply, cast, const, load
from doccc.ir.index import Axis, Index, axes_of, ceil_div, minimum, substitute, total, upper
from doccc.ir.kinds import Attention, is_constant
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Stmt, Tile
from doccc.ir.transform import define, guarded, map_accesses, result_of
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType
from doccc.schedule.hidden_values import AttentionTile, without_hidden_values
from doccc.schedule.masks import KeyRange, Logits, heads_and_queries
from doccc.schedule.online_softmax import OnlineSoftmax, lowest_maximum, softmax_weight
from doccc.schedule.split_keys import KeySplit
from doccc.schedule.tiling import Span, grid, mapping_of, tile_count, tiled, tiled_operand

DOT_PRODUCTS, WEIGHTED_SUMS = "dot_products", "weighted_sums"  # the microkernels for a few queries
_FEW_TILES = 8


@dataclass(frozen=True)
class Tiling:
    """The recipe's parameters."""

    queries: int
    keys: int
    score: RegisterBlock
    value: RegisterBlock
    in_place: bool
    splits: int


class AttentionSteps:
    """The chunks of a step start at the first panel of keys that it sees, and the last ends with its keys."""

    def __init__(self, tiling: Tiling, attention: Attention, chip: Chip) -> None:
        self.tiling, self.attention, self.chip = tiling, attention, chip
        self.logits = Logits.of(attention)
        self.first = Microkernel.of(attention.scores.nest, chip)
        self.second = self._microkernel_for_values()
        self.preparation: list[Stmt] = []
        self.packing: list[Stmt] = []

        heads, queries = heads_and_queries(attention)
        self.split = KeySplit(attention, (*heads, *queries), tiling.splits)
        self.tiles = tile_count(queries, tiling.queries)
        self.step, (head, tile, self.part) = grid("step", volume(heads), self.tiles, self.split.count)
        self.row, self.key = Axis("row", tiling.queries), Axis("key", tiling.keys)
        self.heads, self.rows = Span(heads, head), Span.tile(queries, tile, self.row)

        keys = attention.scores.columns
        self.panel_keys = tiling.score.vectors * self.first.lanes
        self.range = self._range_of_keys()
        chunks = ceil_div(
            tile_count(keys, self.panel_keys), tiling.keys // self.panel_keys * self.split.count
        )
        self.is_online = upper(chunks) > 1
        self.chunk = Axis("chunk", chunks if self.is_online else 1)
        start = self.range.first + (self.chunk * tiling.keys if self.is_online else 0)
        self.keys = Span(keys, start, self.key)
        self.has_key = guard_of([self.range.last - self.keys.position])
        self.has_row = guard_of((*self.rows.guard, self.range.last - start if self.is_online else 0))

        self.width = tiling.value.vectors * self.second.lanes
        columns = attention.values.columns
        self.across = Axis("across", ceil_div(upper(volume(columns)), self.width) * self.width)
        self.columns = Span.tile(columns, 0, self.across)
        self.scores = replace(attention.scores.nest.buffer, shape=(tiling.queries, tiling.keys))
        self.weights = Buffer("weights", self.scores.shape, self.second.left, Space.LOCAL)
        self.accumulator = replace(attention.values.nest.buffer, shape=(tiling.queries, self.across.extent))
        self.total = replace(attention.total.buffer, shape=(tiling.queries,))
        self.softmax = OnlineSoftmax(self.row, self.key, self.total, False, self.logits.scale)
        # Over very many keys float32 totals would drift, so each chunk's sums are added to float64 ones.
        self.is_deep = upper(self.chunk.extent) > MOST_CHUNKS
        self.wide = {
            b: replace(b, name=f"{b.name}_wide", dtype=DType.F64) for b in (self.total, self.accumulator)
        }

    def _microkernel_for_values(self) -> Microkernel:
        """Values that are read in place keep their type, and do not come in pairs."""
        nest, right = self.attention.values.nest, self.attention.values.right
        if not self.tiling.in_place:
            return Microkernel.of(nest, self.chip)
        stored = right.buffer.dtype if isinstance(right, Load) else right.dtype
        return Microkernel(fma(nest.value.dtype, stored, self.chip), self.chip)

    def _range_of_keys(self) -> KeyRange:
        """It starts with a panel, and ends with a whole step of the second product or with the last key."""
        keys, panel, step = self.attention.scores.columns, self.panel_keys, self.second.step
        seen = KeyRange.where(self.logits.visible, [self.heads, self.rows], keys)
        last = minimum(seen.last // step * step + step - 1, volume(keys) - 1)
        return KeyRange(seen.first // panel * panel, last).part(self.part, self.split.count, panel)

    def statements(self) -> tuple[Stmt, ...]:
        start: list[Stmt] = []
        if self.is_online:
            start += [_filled(self.accumulator, 0), _filled(self.total, 0), self.softmax.start]
        if volume(self.keys.axes) % self.second.step != 0:
            start.append(_filled(self.weights, 0))  # the last pair reaches one past the keys
        scores = self._dot_products(start) if self.tiling.in_place else self._scores()
        body: list[Stmt] = [scores, *self._softmax(), self._weighted_sums() or self._values()]
        finish: list[Stmt] = []
        if self.is_deep:
            start += [_filled(wide, 0) for wide in self.wide.values()]
            body = [_filled(self.total, 0), *body, *self._wide_updates()]
            finish += self._rounded_totals()
        tile = AttentionTile(self.attention, self.heads, self.rows, self.columns, self.range)
        finish += without_hidden_values(tile, self.softmax, self.accumulator)
        if self.split.is_split:
            results = (
                self.softmax.row_max[self.row],
                self.total[self.row],
                self.accumulator[self.row, self.across],
            )
            finish += self.split.stores(self.part, self.heads, self.rows, self.columns, results)
        else:
            epilogue = self.softmax.epilogue(self.attention, [self.heads, self.rows, self.columns])
            finish += with_transposes(epilogue, self.chip)
        step = (*self.packing, *start, Loop(self.chunk, LoopKind.SERIAL, tuple(body)), *finish)
        merge = [self._merge()] if self.split.is_split else []
        return (*self.preparation, Loop(self.step, LoopKind.PARALLEL, step), *merge)

    def _merge(self) -> Loop:
        row = Axis("step", volume(self.split.rows))
        nests = tiled(self.split.merge(self.logits.scale), [Span(self.split.rows, row)])
        return Loop(row, LoopKind.PARALLEL, tuple(nests))

    def _wide_updates(self) -> list[Nest]:
        """Adds the chunk's sums to the float64 totals."""
        updates = []
        for own, wide in self.wide.items():
            at = self._axes_of(own)
            updates.append(Nest(at, wide, at, wide[at] + cast(own[at], DType.F64), guard=self.has_row))
        return updates

    def _axes_of(self, accumulator: Buffer) -> tuple[Axis, ...]:
        return (self.row, self.across)[: len(accumulator.shape)]

    def _rounded_totals(self) -> list[Nest]:
        nests = []
        for own, wide in self.wide.items():
            at = self._axes_of(own)
            nests.append(Nest(at, own, at, cast(wide[at], own.dtype), guard=self.rows.guard))
        return nests

    def _packed(
        self, name: str, value: Expr, outer: Sequence[Axis], inner: Sequence[Axis], kernel: Microkernel
    ) -> Expr:
        """A small head that few steps read is packed in their scratch, and any other by a loop of its own."""
        local = define(name, (*outer, *inner), substitute_axes(value, self.heads.mapping), dtype=kernel.right)
        is_small = not self.is_online and local.buffer.most_bytes <= self.chip.l2 // 8
        is_seldom_read = upper(self.tiles) <= _FEW_TILES and not self.split.is_split
        if is_small and is_seldom_read and not (kernel.pack or is_constant(value)):
            self.packing += with_transposes([local], self.chip)
            return result_of(local)
        panels = packed(name, value, (*self.heads.axes, *outer), inner, kernel)
        self.preparation += panels.preparation
        return substitute_axes(panels.value, self.heads.mapping)

    def _scores(self) -> Loop:
        scores, microkernel, width = self.attention.scores, self.first, self.panel_keys
        staged = plain_left("queries", scores, microkernel)
        self.preparation += staged.preparation
        left, right, depth = in_steps(staged.value, scores.right, scores.depth, microkernel)
        number, column = Axis("key_panel", tile_count(scores.columns, width)), Axis("column", width)
        operand = tiled_operand(right, [Span.tile(scores.columns, number, column)])
        panels = self._packed("keys", operand, (number,), (*depth, column), microkernel)

        panel = Axis("panel", self.tiling.keys // width)
        start = self.keys.start + panel * width
        left = substitute_axes(left, mapping_of([self.heads, self.rows]))
        product = left * substitute_axes(panels, {number: start // width})
        target = self.scores, (self.row, panel * width + column)
        guard = (*self.rows.guard, self.range.last - start)
        matmul = microkernel.tile(self.tiling.score.rows, (self.row, column), target, product, depth, guard)
        return Loop(panel, LoopKind.SERIAL, (matmul,))

    def _dot_products(self, start: list[Stmt]) -> Stmt:
        """The scores from keys that are not packed. It adds the copy of the queries to `start`."""
        scores = self.attention.scores
        left = substitute_axes(scores.left, mapping_of([self.heads, self.rows]))
        right = substitute_axes(scores.right, mapping_of([self.heads, self.keys]))
        queries = replace(define("queries", (self.row, *scores.depth), left), guard=self.rows.guard)
        start.append(queries)
        # All rows take a key while it is in the first-level cache, unless vectors lie along the keys.
        is_transposed = isinstance(right, Load) and stride(right.address, self.key) == 1
        axes = (self.row, self.key) if is_transposed else (self.key, self.row)
        guard = guard_of((*self.rows.guard, *self.has_key))
        product = result_of(queries) * right
        nest = Nest(axes, self.scores, (self.row, self.key), product, scores.depth, Op.ADD, guard=guard)
        depth, *others = scores.depth
        return Tile(DOT_PRODUCTS, nest) if not others and self._lies_in_vectors(right, depth) else nest

    def _lies_in_vectors(self, cached: Expr, along: Axis) -> bool:
        """Whether each key or value is whole vectors of floats in memory, and they lie evenly."""
        if not isinstance(cached, Load) or cached.guard or cached.dtype is not DType.F32:
            return False
        is_whole = isinstance(along.extent, int) and along.extent % self.chip.lanes(DType.F32) == 0
        is_even = stride(cached.address, along) == 1 and isinstance(stride(cached.address, self.key), int)
        return is_whole and is_even and self.row not in axes_of(cached.address)

    def _softmax(self) -> list[Nest]:
        """Leaves the chunk's weights, not yet normalized, and scales what earlier chunks summed to match."""
        logits, buffer = [], self.scores
        if not self.logits.are_scores(self.attention):
            nest = self._logits()
            logits, buffer = [replace(nest, guard=guard_of((*self.has_row, *self.has_key)))], nest.buffer
        logits += (self._mask(buffer, condition) for condition in self.logits.visible)
        logit = buffer[self.row, self.key]
        if not self.is_online:
            return [*logits, *self._whole_softmax(logit)]
        running = self.wide.values() if self.is_deep else (self.total, self.accumulator)
        axes = {accumulator: self._axes_of(accumulator) for accumulator in running}
        step = self.softmax.step(logit, axes, self.has_row, self.has_key)
        weights = (step.weights, self._as_factor(step.weights))
        return [step.save_maximum, *logits, *step.raise_maximum, *weights, *step.update_accumulators]

    def _logits(self) -> Nest:
        """Over the tile's rows and keys. A lone query has no axis, but its tile still has a row."""

        def in_tile(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
            if buffer.is_private:
                return replace(buffer, shape=self.scores.shape), (self.row, self.key)
            return buffer, indices

        (nest,) = tiled([self.logits.nest], [self.heads, self.rows, self.keys])
        return nest if self.rows.axes else replace(map_accesses(nest, in_tile), axes=(self.row, self.key))

    def _mask(self, logits: Buffer, condition: Index) -> Nest:
        """Hides the keys that fail the condition. It visits only the vectors in which some may."""
        spans, lanes = [self.heads, self.rows], self.first.lanes
        failing = KeyRange.where((-1 - condition,), spans, self.keys.axes)
        skipped = failing.first - minimum(failing.first, self.keys.start)
        column = skipped // lanes * lanes + self.key
        key = Span(self.keys.axes, self.keys.start + column)
        ends = (self.key.extent - 1 - column, self.range.last - key.start, failing.last - key.start)
        visible = substitute(condition, mapping_of([*spans, key]))
        at, guard = (self.row, column), guard_of((*self.has_row, *ends))
        return Nest((self.row, self.key), logits, at, load(logits, at, [visible], -math.inf), guard=guard)

    def _whole_softmax(self, logit: Expr) -> list[Nest]:
        """One chunk holds all the keys, so there is nothing to scale."""
        row, key, guard = self.row, self.key, guard_of((*self.has_row, *self.has_key))
        largest = replace(define("largest", [row], logit, over=[key], combiner=Op.MAX), guard=guard)
        finite = apply(Op.MAX, result_of(largest), lowest_maximum(logit.dtype))
        row_max = Nest((row,), self.softmax.row_max, (row,), finite, guard=self.has_row)
        weight = softmax_weight(logit, result_of(row_max), self.logits.scale)
        weights = replace(define("exponential", [row, key], weight), guard=guard)
        added = Nest((row,), self.total, (row,), result_of(weights), (key,), Op.ADD, guard=guard)
        return [largest, row_max, weights, self._as_factor(weights), added]

    def _as_factor(self, weights: Nest) -> Nest:
        """Stores the weights in the type that the second contraction multiplies."""
        return Nest(weights.axes, self.weights, weights.axes, result_of(weights), guard=weights.guard)

    def _weighted_sums(self) -> Tile | None:
        """The second product, if its microkernel can read all columns of the values in place."""
        values, row = self.attention.values, self.row
        column = Axis("column", volume(values.columns))
        right = substitute_axes(
            values.right, mapping_of([self.heads, self.keys, Span(values.columns, column)])
        )
        if not (
            self.tiling.in_place
            and column.extent == self.across.extent
            and self._lies_in_vectors(right, column)
        ):
            return None
        at, product = (row, column), self.weights[row, self.key] * right
        accumulates, guard = self.is_online and not self.is_deep, guard_of((*self.has_row, *self.has_key))
        return Tile(
            WEIGHTED_SUMS,
            Nest(at, self.accumulator, at, product, (self.key,), Op.ADD, accumulates, guard=guard),
        )

    def _values(self) -> Loop:
        microkernel, size = self.second, self.second.step
        panel, column = Axis("panel", self.across.extent // self.width), Axis("column", self.width)
        depth = Axis("depth", self.key.extent // size)
        has_key = self.range.last - self.keys.start - depth * size
        columns = Span.tile(self.attention.values.columns, panel, column)
        copies: list[Stmt] = []
        if self.tiling.in_place:
            right = self._values_in_place(depth, columns, has_key, copies)
        else:
            right = self._packed_values(self.keys.start // size + depth, panel, columns)

        product = self.weights[self.row, depth * size + total(microkernel.pack)] * right
        target = self.accumulator, (self.row, columns.position)
        accumulates = self.is_online and not self.is_deep
        axes, guard = (self.row, column), (*self.has_row, has_key)
        matmul = microkernel.tile(self.tiling.value.rows, axes, target, product, [depth], guard, accumulates)
        return Loop(panel, LoopKind.SERIAL, (*copies, matmul))

    def _packed_values(self, position: Index, panel: Axis, columns: Span) -> Expr:
        """One step's values. A panel of columns has all keys in order, so a chunk may start anywhere."""
        values, size = self.attention.values, self.second.step
        block = Axis("key_panel", tile_count(values.depth, self.panel_keys))
        depth = Axis("depth", self.panel_keys // size)
        key = Span(values.depth, block * self.panel_keys + depth * size + total(self.second.pack))
        assert columns.inner
        operand = tiled_operand(values.right, [key, columns])
        panels = self._packed("values", operand, (panel, block), (depth, columns.inner), self.second)
        return substitute_axes(panels, {block: position // depth.extent, depth: position % depth.extent})

    def _values_in_place(self, depth: Axis, columns: Span, has_key: Index, copies: list[Stmt]) -> Expr:
        """Values that the microkernel cannot read in whole vectors go to `copies`, a chunk at a time."""
        assert columns.inner
        key = Span(self.keys.axes, self.keys.start + depth)
        value = substitute_axes(self.attention.values.right, mapping_of([self.heads, key, columns]))
        is_plain = isinstance(value, Load) and not value.guard and stride(value.address, columns.inner) == 1
        if is_plain and not columns.guard:
            return value
        padded = guarded(value, columns.guard, 0)
        copy = define("values", (depth, columns.inner), padded, dtype=self.second.right)
        copies += with_transposes([replace(copy, guard=guard_of([has_key]))], self.chip)
        return result_of(copy)


def _filled(buffer: Buffer, value: float) -> Nest:
    everywhere = Axis("element", buffer.size)
    return Nest(
        (everywhere,), replace(buffer, shape=(buffer.size,)), (everywhere,), const(value, buffer.dtype)
    )
