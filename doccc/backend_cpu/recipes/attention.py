"""The recipe for attention. The scores of a few queries against a chunk of keys never leave the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.microkernel import Microkernel
from doccc.backend_cpu.recipes.operands import has_gather, in_steps, packed, plain_left
from doccc.backend_cpu.recipes.sums import MOST_CHUNKS
from doccc.backend_cpu.recipes.transposes import with_transposes
from doccc.ir.addressing import guard_of, volume
from doccc.ir.expr import Buffer, Expr, Space, apply, cast, const
from doccc.ir.index import Axis, Index, ceil_div, total, upper
from doccc.ir.kinds import Attention, is_constant
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Nest, Region, Stmt
from doccc.ir.transform import define, result_of
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType
from doccc.schedule.cutting import even_size
from doccc.schedule.legality import Illegal, multiple, within
from doccc.schedule.online_softmax import OnlineSoftmax, lowest_maximum
from doccc.schedule.problems import AttentionProblem
from doccc.schedule.recipe import Schedule
from doccc.schedule.tiling import Span, grid, mapping_of, tile_count, tiled, tiled_operand

_MOST_KEYS = 512
_MOST_QUERIES = 1024
_WIDEST_HEAD = 1024
_FEW_TILES = 8


@dataclass(frozen=True)
class FlashAttention(Schedule[AttentionProblem[Chip]]):
    """Each step takes `queries` rows through the keys, `keys` at a time, with a running maximum.

    The two contractions have a register block each.
    """

    recipe = "streamed"
    queries: int
    keys: int
    score_rows: int
    score_vectors: int
    value_rows: int
    value_vectors: int

    @classmethod
    def fuses_attention(cls, attention: Attention) -> bool:
        scores, values = attention.scores, attention.values
        sizes = [upper(volume(axes)) for axes in (scores.nest.all_axes, values.columns)]
        is_whole = (
            set(attention.row_max.axes) == set(values.batch + values.rows) == set(scores.batch + scores.rows)
        )
        return (
            is_whole
            and sizes[0] > 0
            and 1 < sizes[1] <= _WIDEST_HEAD
            and not (has_gather(scores) or has_gather(values))
        )

    @classmethod
    def match(cls, region: Region, chip: Chip) -> AttentionProblem[Chip]:
        if not (region.attention and cls.fuses_attention(region.attention)):
            raise Illegal("it needs attention")
        return AttentionProblem(region, chip, region.attention)

    @classmethod
    def default(cls, problem: AttentionProblem[Chip]) -> Self:
        chip, attention = problem.chip, problem.attention
        scores, values = attention.scores, attention.values
        first, second = Microkernel.of(scores.nest, chip), Microkernel.of(values.nest, chip)
        groups = (_queries(attention), scores.columns, scores.depth, values.columns)
        queries, keys, depth, columns = (upper(volume(axes)) for axes in groups)
        rows = min(queries, 24)
        score, value = first.best_block(rows, keys, depth), second.best_block(rows, columns, keys)
        keys = even_size(keys, _MOST_KEYS, score.vectors * first.lanes)
        return cls(rows, keys, score.rows, score.vectors, value.rows, value.vectors)

    def check(self, problem: AttentionProblem[Chip]) -> None:
        chip, attention = problem.chip, problem.attention
        first, second = (
            Microkernel.of(attention.scores.nest, chip),
            Microkernel.of(attention.values.nest, chip),
        )
        first.check_block("score", self.score_rows, self.score_vectors)
        second.check_block("value", self.value_rows, self.value_vectors)
        within("queries", self.queries, 1, min(upper(volume(_queries(attention))), _MOST_QUERIES))
        multiple("keys", self.keys, self.score_vectors * first.lanes, 8 * _MOST_KEYS)

    def apply(self, problem: AttentionProblem[Chip]) -> tuple[Stmt, ...]:
        return _Builder(self, problem.attention, problem.chip).statements()


def _queries(attention: Attention) -> tuple[Axis, ...]:
    """The axes that neither keys nor values depend on."""
    return tuple(axis for axis in attention.scores.rows if axis in attention.values.rows)


class _Builder:
    def __init__(self, schedule: FlashAttention, attention: Attention, chip: Chip) -> None:
        self.schedule, self.attention, self.chip = schedule, attention, chip
        queries, keys = _queries(attention), attention.scores.columns
        heads = tuple(axis for axis in attention.row_max.axes if axis not in queries)
        self.tiles = tile_count(queries, schedule.queries)
        self.step, (head, tile) = grid("step", volume(heads), self.tiles)
        self.row, self.key = Axis("row", schedule.queries), Axis("key", schedule.keys)
        self.chunk = Axis(
            "chunk", 1 if upper(volume(keys)) <= schedule.keys else tile_count(keys, schedule.keys)
        )
        self.is_online = self.chunk.extent != 1
        self.heads, self.rows = Span(heads, head), Span.tile(queries, tile, self.row)
        self.keys = Span.tile(keys, self.chunk if self.is_online else 0, self.key)
        self.preparation: list[Stmt] = []
        self.packing: list[Stmt] = []

        self.second = Microkernel.of(attention.values.nest, chip)
        self.width = schedule.value_vectors * self.second.lanes
        self.across = Axis(
            "across", ceil_div(upper(volume(attention.values.columns)), self.width) * self.width
        )
        self.sums = replace(attention.values.nest.buffer, shape=(self.row.extent, self.across.extent))
        self.total = replace(attention.total.buffer, shape=(self.row.extent,))
        # Over very many keys float32 totals would drift, so each chunk's sums are added to float64 ones.
        self.is_deep = upper(self.chunk.extent) > MOST_CHUNKS
        self.accumulates = self.is_online and not self.is_deep
        self.wide = {b: replace(b, name=f"{b.name}_wide", dtype=DType.F64) for b in (self.total, self.sums)}
        self.softmax = OnlineSoftmax(self.row, self.key, self.total, reduces_in_place=False)
        self.weights = Buffer("weights", (self.row.extent, self.key.extent), self.second.left, Space.LOCAL)

    def statements(self) -> tuple[Stmt, ...]:
        start: list[Stmt] = []
        if self.is_online:
            start += [_filled(self.sums, 0), _filled(self.total, 0), self.softmax.start]
        if volume(self.keys.axes) % self.second.step != 0:
            start.append(_filled(self.weights, 0))  # the last pair reaches one past the keys
        body: list[Stmt] = [self._scores(), *self._softmax(), self._values()]
        finish: list[Nest] = []
        if self.is_deep:
            start += [_filled(wide, 0) for wide in self.wide.values()]
            body = [_filled(self.total, 0), *body, *self._wide_updates()]
            finish = self._rounded_totals()
        chunks = Loop(self.chunk, LoopKind.SERIAL, tuple(body))
        columns = Span.tile(self.attention.values.columns, 0, self.across)
        rest = with_transposes(tiled(self.attention.epilogue, [self.heads, self.rows, columns]), self.chip)
        step = (*self.packing, *start, chunks, *finish, *rest)
        return (*self.preparation, Loop(self.step, LoopKind.PARALLEL, step))

    def _wide_updates(self) -> list[Nest]:
        """Adds the chunk's sums to the float64 totals."""
        updates = []
        for own, wide in self.wide.items():
            at = self._axes_of(own)
            value = wide[at] + cast(own[at], DType.F64)
            updates.append(Nest(at, wide, at, value, guard=self.rows.guard))
        return updates

    def _axes_of(self, sums: Buffer) -> tuple[Axis, ...]:
        return (self.row, self.across)[: len(sums.shape)]

    def _rounded_totals(self) -> list[Nest]:
        nests = []
        for own, wide in self.wide.items():
            at = self._axes_of(own)
            nests.append(Nest(at, own, at, cast(wide[at], own.dtype), guard=self.rows.guard))
        return nests

    def _packed(
        self,
        name: str,
        value: Expr,
        panel: Axis,
        inner: Sequence[Axis],
        microkernel: Microkernel,
        used: Index,
    ) -> Expr:
        """A small head that few steps read is packed in their scratch, and any other by a loop of its own."""
        of_head = substitute_axes(value, self.heads.mapping)
        local = define(name, (panel, *inner), of_head, dtype=microkernel.right)
        is_small = not self.is_online and local.buffer.most_bytes <= self.chip.l2 // 8
        if is_small and upper(self.tiles) <= _FEW_TILES and not (microkernel.pack or is_constant(value)):
            self.packing += with_transposes([replace(local, guard=guard_of([used]))], self.chip)
            return result_of(local)
        panels = packed(name, value, (*self.heads.axes, self.chunk, panel), inner, microkernel, [used])
        self.preparation += panels.preparation
        return substitute_axes(panels.value, self.heads.mapping)

    def _scores(self) -> Loop:
        scores, schedule = self.attention.scores, self.schedule
        microkernel = Microkernel.of(scores.nest, self.chip)
        staged = plain_left("queries", scores, microkernel)
        left, right, depth = in_steps(staged.value, scores.right, scores.depth, microkernel)
        width = schedule.score_vectors * microkernel.lanes
        panel, column = Axis("panel", schedule.keys // width), Axis("column", width)
        keys = Span(scores.columns, self.keys.start + panel * width, column)
        has_keys = volume(scores.columns) - 1 - keys.start
        self.preparation += staged.preparation
        panels = self._packed(
            "keys", tiled_operand(right, [keys]), panel, (*depth, column), microkernel, has_keys
        )

        place = mapping_of([self.heads, self.rows])
        product = substitute_axes(left, place) * panels
        target = replace(scores.nest.buffer, shape=self.weights.shape), (self.row, panel * width + column)
        guard = (*self.rows.guard, has_keys)
        matmul = microkernel.tile(schedule.score_rows, (self.row, column), target, product, depth, guard)
        return Loop(panel, LoopKind.SERIAL, (matmul,))

    def _softmax(self) -> list[Nest]:
        """Leaves the chunk's weights, not yet normalized, and scales what earlier chunks summed to match."""
        spans = [self.heads, self.rows, self.keys]
        *logits, row_max = tiled((*self.attention.logits, self.attention.row_max), spans)
        if not self.is_online:
            return [*logits, *self._whole_softmax(row_max)]
        running = self.wide.values() if self.is_deep else (self.total, self.sums)
        axes = {sums: self._axes_of(sums) for sums in running}
        step = self.softmax.step(row_max.value, axes, self.rows.guard, self.keys.guard)
        weights = (step.weights, self._as_factor(step.weights))
        return [step.save_maximum, *logits, *step.raise_maximum, *weights, *step.update_sums]

    def _whole_softmax(self, row_max: Nest) -> list[Nest]:
        """One chunk holds all the keys, so there is nothing to scale."""
        row, key, guard = self.row, self.key, row_max.guard
        maxima = replace(row_max.buffer, shape=(row.extent,))
        row_max = replace(row_max, axes=(row,), buffer=maxima, indices=(row,))
        finite = apply(Op.MAX, result_of(row_max), lowest_maximum(maxima.dtype))
        shift = replace(define("shift", [row], finite), guard=self.rows.guard)
        weight = apply(Op.EXP, row_max.value - result_of(shift))
        weights = replace(define("exponential", [row, key], weight), guard=guard)
        added = Nest((row,), self.total, (row,), result_of(weights), (key,), Op.ADD, guard=guard)
        return [row_max, shift, weights, self._as_factor(weights), added]

    def _as_factor(self, weights: Nest) -> Nest:
        """Stores the weights in the type that the second contraction multiplies."""
        return Nest(weights.axes, self.weights, weights.axes, result_of(weights), guard=weights.guard)

    def _values(self) -> Loop:
        values, microkernel = self.attention.values, self.second
        panel, column = Axis("panel", self.across.extent // self.width), Axis("column", self.width)
        size = microkernel.step
        depth = Axis("depth", self.key.extent // size)
        key: Index = depth * size + total(microkernel.pack)
        spans = [Span(self.keys.axes, self.keys.start + key), Span.tile(values.columns, panel, column)]
        has_key = volume(self.keys.axes) - 1 - self.keys.start - depth * size
        right = tiled_operand(values.right, spans)
        panels = self._packed("values", right, panel, (depth, column), microkernel, has_key)

        product = self.weights[self.row, key] * panels
        target = self.sums, (self.row, panel * self.width + column)
        guard = (*self.rows.guard, has_key)
        axes = (self.row, column)
        matmul = microkernel.tile(
            self.schedule.value_rows, axes, target, product, [depth], guard, self.accumulates
        )
        return Loop(panel, LoopKind.SERIAL, (matmul,))


def _filled(buffer: Buffer, value: float) -> Nest:
    everywhere = Axis("element", buffer.size)
    return Nest(
        (everywhere,), replace(buffer, shape=(buffer.size,)), (everywhere,), const(value, buffer.dtype)
    )
