"""The recipe for attention. The scores of a few queries against a chunk of keys never leave the cache."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.attention_steps import AttentionSteps, Tiling
from doccc.backend_cpu.recipes.microkernel import Microkernel, RegisterBlock
from doccc.ir.addressing import volume
from doccc.ir.index import ceil_div, upper
from doccc.ir.kinds import Attention, is_constant
from doccc.ir.program import Region, Stmt
from doccc.schedule.cutting import even_size
from doccc.schedule.legality import Illegal, multiple, within
from doccc.schedule.masks import heads_and_queries
from doccc.schedule.problems import AttentionProblem
from doccc.schedule.recipe import Schedule
from doccc.schedule.split_keys import MOST_SPLITS

_MOST_KEYS = 512
_MOST_QUERIES = 1024
_WIDEST_HEAD = 1024
_TILE_QUERIES = 24
_FEW_QUERIES = 8  # Packing the keys for so few costs more than the microkernel gains.
_STEPS_PER_CORE = 4

# Rough cycles, which only compare records.
_PACKING_CYCLES = 4  # for each vector of keys or values
_DOT_CYCLES = 4  # to add up the lanes of one dot product
_SOFTMAX_CYCLES = 12  # for each vector of scores
_CHUNK_CYCLES = 60  # for each row of a chunk
_KERNEL_CYCLES = 4000


@dataclass(frozen=True)
class FlashAttention(Schedule[AttentionProblem[Chip]]):
    """Each step takes `queries` rows through the keys, `keys` at a time, with a running maximum.

    The two contractions have a register block each. With `in_place`, keys and values are read where they lie
    and not packed. The keys are shared out among `splits` steps.
    """

    recipe = "streamed"
    queries: int
    keys: int
    score_rows: int
    score_vectors: int
    value_rows: int
    value_vectors: int
    in_place: bool = False
    splits: int = 1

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
            and not (scores.has_gather or values.has_gather)
        )

    @classmethod
    def match(cls, region: Region, chip: Chip) -> AttentionProblem[Chip]:
        if not (region.attention and cls.fuses_attention(region.attention)):
            raise Illegal("it needs attention")
        return AttentionProblem(region, chip, region.attention)

    @classmethod
    def default(cls, problem: AttentionProblem[Chip]) -> Self:
        first, second = _microkernels(problem)
        heads, queries, keys, depth, columns = _sizes(problem.attention)
        rows = min(queries, _TILE_QUERIES)
        score, value = first.best_block(rows, keys, depth), second.best_block(rows, columns, keys)
        in_place = queries <= _FEW_QUERIES and not _has_constant_keys(problem.attention)
        if in_place and (exact := [b for b in second.blocks if columns % (b.vectors * second.lanes) == 0]):
            value = min(exact, key=lambda block: second.cycles(block, rows, columns, keys))
        steps, cores = heads * ceil_div(queries, rows), problem.chip.cores
        splits = 1
        if steps % cores:
            unit = cores // math.gcd(steps, cores)  # so that all cores get as many steps
            wanted = ceil_div(_STEPS_PER_CORE * cores, steps * unit) * unit
            splits = max(min(wanted, keys // _MOST_KEYS, MOST_SPLITS), 1)
        chunk = even_size(ceil_div(keys, splits), _MOST_KEYS, score.vectors * first.lanes)
        return cls(rows, chunk, score.rows, score.vectors, value.rows, value.vectors, in_place, splits)

    def check(self, problem: AttentionProblem[Chip]) -> None:
        first, second = _microkernels(problem)
        first.check_block("score", self.score_rows, self.score_vectors)
        second.check_block("value", self.value_rows, self.value_vectors)
        within("queries", self.queries, 1, min(_sizes(problem.attention)[1], _MOST_QUERIES))
        multiple("keys", self.keys, self.score_vectors * first.lanes, 8 * _MOST_KEYS)
        within("splits", self.splits, 1, MOST_SPLITS)

    def expected_time(self, problem: AttentionProblem[Chip]) -> float:
        (first, second), tiling, cores = _microkernels(problem), self._tiling, problem.chip.cores
        heads, queries, keys, depth, columns = _sizes(problem.attention)
        rows, part = min(self.queries, queries), ceil_div(keys, self.splits)
        step = second.cycles(tiling.value, rows, columns, part) + rows * part * _SOFTMAX_CYCLES / first.lanes
        step += ceil_div(part, self.keys) * rows * (_CHUNK_CYCLES + 2 * columns / second.lanes)
        overhead = _KERNEL_CYCLES * (self.splits > 1)
        if self.in_place:
            step += rows * part * (depth / first.lanes + _DOT_CYCLES)
        else:
            step += first.cycles(tiling.score, rows, part, depth)
            overhead += heads * keys * (depth + columns) * _PACKING_CYCLES // (first.lanes * cores)
        return overhead + step * ceil_div(heads * ceil_div(queries, rows) * self.splits, cores)

    def packing(self, problem: AttentionProblem[Chip]) -> Hashable:
        return self if _has_constant_keys(problem.attention) else None

    def apply(self, problem: AttentionProblem[Chip]) -> tuple[Stmt, ...]:
        return AttentionSteps(self._tiling, problem.attention, problem.chip).statements()

    @property
    def _tiling(self) -> Tiling:
        score = RegisterBlock(self.score_rows, self.score_vectors)
        value = RegisterBlock(self.value_rows, self.value_vectors)
        return Tiling(self.queries, self.keys, score, value, self.in_place, self.splits)


def _microkernels(problem: AttentionProblem[Chip]) -> tuple[Microkernel, Microkernel]:
    attention, chip = problem.attention, problem.chip
    return Microkernel.of(attention.scores.nest, chip), Microkernel.of(attention.values.nest, chip)


def _sizes(attention: Attention) -> list[int]:
    """The most heads, queries and keys, and the sizes of a key and of a value."""
    scores = attention.scores
    groups = (*heads_and_queries(attention), scores.columns, scores.depth, attention.values.columns)
    return [upper(volume(axes)) for axes in groups]


def _has_constant_keys(attention: Attention) -> bool:
    """Or constant values. Either are packed at build time."""
    return is_constant(attention.scores.right) or is_constant(attention.values.right)
