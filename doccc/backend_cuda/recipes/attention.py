"""Attention, streamed over the keys with a running maximum, so that no row of scores is ever whole."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.instructions import FMA, MMA_SPLIT, warp_instruction, warpgroup_instruction
from doccc.backend_cuda.recipes.common import (
    filled,
    is_quick,
    preloaded,
    round_up,
    shared_copy,
    with_some,
)
from doccc.backend_cuda.recipes.limits import (
    MOST_STAGES,
    check_matrix_registers,
    check_shared_memory,
    tiles_bytes,
    words,
)
from doccc.backend_cuda.recipes.promotion import Promotion, would_drift
from doccc.backend_cuda.recipes.warp import staged_type
from doccc.backend_cuda.schedule import CudaSchedule, consumer_registers
from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Expr, Space, holds, where
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.kinds import Attention
from doccc.ir.program import Loop, LoopKind, Nest, Region, Stmt, Tile
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.transform import define, result_of
from doccc.ir.traversal import axes_in
from doccc.ir.types import DType
from doccc.schedule.legality import Illegal, multiple, one_of, require, within
from doccc.schedule.online_softmax import OnlineSoftmax
from doccc.schedule.problems import AttentionProblem
from doccc.schedule.tiling import Span, grid, tile_count, tiled, tiled_operand

_HEAD_UNIT = 16
_PRELOAD_REGISTERS = 32


@dataclass(frozen=True)
class FlashAttention(CudaSchedule[AttentionProblem[Chip]]):
    """A block has 16 queries for each warp and slab. A step takes `keys` keys, with `stages` in flight.

    With `warpgroups`, each four warps multiply together, and read a step's keys and values only once.
    """

    recipe = "attention"

    warps: int
    slabs: int
    keys: int
    stages: int
    warpgroups: bool = False
    resident: int = 1

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(self.warps * WARP, 4, 2, fragments=True, resident=self.resident)

    @classmethod
    def fuses_attention(cls, attention: Attention) -> bool:
        """A warp's registers must hold its rows of the result, and shared memory the heads' tiles."""
        widest = 64 if attention.row_max.value.dtype is DType.F64 else 256
        sizes = (upper(volume(attention.scores.depth)), upper(volume(attention.values.columns)))
        return bool(attention.values.columns) and max(sizes) <= widest

    @classmethod
    def match(cls, region: Region, chip: Chip) -> AttentionProblem[Chip]:
        if region.attention is None:
            raise Illegal("it needs attention")
        return AttentionProblem(region, chip, region.attention)

    @classmethod
    def default(cls, problem: AttentionProblem[Chip]) -> Self:
        chip, attention = problem.chip, problem.attention
        batch, queries = _batch_and_queries(attention)
        length, head = upper(volume(attention.row_max.over)), _padded(attention.values.columns)
        head_bytes = _padded(attention.scores.depth) * staged_type(attention.scores.nest).size
        key_bytes = head_bytes + head * staged_type(attention.values.nest).size

        def blocks(rows: int) -> int:
            return upper(volume(batch) * tile_count(queries, rows))

        is_small_head = head <= 64 and attention.scores.nest.multiply is not None
        is_large = blocks(128) >= 3 * chip.multiprocessors and blocks(128) * 2 <= blocks(64) * 1.1
        slabs = 2 if is_large and is_small_head else 1
        warps = 4 if head_bytes <= 512 and blocks(64) >= chip.multiprocessors // 2 else 2
        warpgroups = suits_warpgroups(attention, chip)
        if warpgroups:
            warps, slabs = 8 if is_large else 4, 1
        room = min(chip.shared_bytes_for(1), 112 << 10) - 16 * warps * slabs * head_bytes
        most = min(128 if is_small_head and warps * slabs <= 4 else 64, room // (2 * key_bytes))
        legal = (128, 96, 64, 32) if warpgroups else (128, 64, 48, 32, 16)
        sizes = [n for n in legal if n <= max(most, legal[-1])]
        keys = min(
            sizes, key=lambda n: ceil_div(length, n) * (n + 24)
        )  # a step costs about as much as 24 keys
        deepest = 3 if blocks(16 * warps * slabs) > chip.multiprocessors else 5
        stages = max(min(ceil_div(length, keys) + 1, deepest, room // (keys * key_bytes)), 2)
        resident = 2 if warps == 8 and is_small_head else 1
        return cls(warps, slabs, keys, stages, warpgroups, resident, quick=is_quick(problem.region))

    @classmethod
    def candidates(cls, problem: AttentionProblem[Chip]) -> list[Self]:
        """After the default come fewer queries and keys, and then shorter pipelines."""
        default = cls.default(problem)
        forms = dict.fromkeys((default, replace(default, warpgroups=False, resident=1)))
        sizes = [n for n in (128, 96, 64, 48, 32, 16) if n <= default.keys]
        smaller = [replace(form, slabs=1, keys=n) for form in forms for n in sizes]
        return [default, *smaller, *(replace(each, stages=2) for each in smaller)]

    def check(self, problem: AttentionProblem[Chip]) -> None:
        chip, attention = problem.chip, problem.attention
        super().check(problem)
        check_matrix_registers(attention.scores, self.max_registers)
        within("warps", self.warps, 1, 8)
        within("slabs", self.slabs, 1, 2)
        multiple("keys", self.keys, _HEAD_UNIT, 256)
        within("stages", self.stages, 2, MOST_STAGES)
        within("resident", self.resident, 1, 16 // self.warps)
        if self.warpgroups:
            needs = "sm_90a, 16-bit heads of up to 128, and at most 131,072 keys"
            require(suits_warpgroups(attention, chip), f"warpgroups need {needs}")
            one_of("warps, with warpgroups,", self.warps, (4, 8))
            multiple("keys, with warpgroups,", self.keys, 32, 256)
            # ptxas spills nothing that one of their instructions uses.
            sums = self.slabs * (self.keys + _padded(attention.values.columns)) // 2
            registers = consumer_registers(replace(self.layout, max_registers=self.max_registers))
            require(
                sums + warpgroup_instruction(attention.scores.nest).registers <= registers,
                f"{sums} sums are too many for {registers} registers",
            )
        key = _padded(attention.scores.depth) * staged_type(attention.scores.nest).size
        value = _padded(attention.values.columns) * staged_type(attention.values.nest).size
        stages = 1 if tile_count(attention.values.depth, self.keys) == 1 else self.stages
        queries = tiles_bytes([16 * self.warps * self.slabs * key])
        check_shared_memory(queries + stages * tiles_bytes([self.keys * key, self.keys * value]), chip)

    def registers_needed(self, problem: AttentionProblem[Chip]) -> int:
        return 48 + self.slabs * (self.keys + _padded(problem.attention.values.columns)) // 2 * words(
            problem.region
        )

    def apply(self, problem: AttentionProblem[Chip]) -> tuple[Stmt, ...]:
        region, attention = problem.region, problem.attention
        scores, values = attention.scores, attention.values
        batch_axes, query_axes = _batch_and_queries(attention)
        query_axes, nests = with_some(query_axes, region.nests)
        i, j = Axis("i", 16 * self.warps * self.slabs), Axis("j", self.keys)
        k, e = Axis("k", _padded(scores.depth)), Axis("e", _padded(values.columns))
        block, (batch_number, query_tile) = grid(
            "block", volume(batch_axes), tile_count(query_axes, upper(i.extent))
        )
        step = Axis("step", tile_count(values.depth, self.keys))
        batch, queries = Span(batch_axes, batch_number), Span.tile(query_axes, query_tile, i)
        keys, depth, head = (
            Span.tile(values.depth, step, j),
            Span(scores.depth, 0, k),
            Span(values.columns, 0, e),
        )
        in_tile = dict(
            zip(region.nests, tiled(nests, [s for s in (batch, queries, keys, head) if s.axes]), strict=True)
        )

        operand_type = staged_type(scores.nest)
        query = shared_copy(
            "query", (i, k), tiled_operand(scores.left, [batch, queries, depth]), operand_type
        )
        key = shared_copy("key", (j, k), tiled_operand(scores.right, [batch, keys, depth]), operand_type)
        value = tiled_operand(values.right, [batch, keys, head])
        value_tile = shared_copy("value", (j, e), value, staged_type(values.nest))

        products, total, result = (
            in_tile[nest].buffer for nest in (scores.nest, attention.total, values.nest)
        )
        logit = where(holds(keys.guard), in_tile[attention.row_max].value, -np.inf)
        running = [filled(total, (i,), 0), filled(result, (i, e), 0)]
        end_of_step: list[Nest] = []
        if would_drift(values.nest):
            promotions = [Promotion(sums.buffer, sums.axes, step.extent) for sums in running]
            running += [promotion.start for promotion in promotions]
            end_of_step = [nest for promotion in promotions for nest in promotion.end_of_step]
            total, result = (promotion.step_sums for promotion in promotions)
        softmax = OnlineSoftmax(i, j, total, reduces_in_place=True, scale=1.0)
        logits = define("logits", (i, j), logit)
        online = softmax.step(result_of(logits), {sums.buffer: sums.axes for sums in running})
        masks = [in_tile[nest] for nest in attention.logits]
        spare = self.spare_registers(problem, _PRELOAD_REGISTERS)
        layout = self.bind(rows=[i], columns=[j, e])
        early, masks = preloaded(masks, layout, spare, [Space.GLOBAL, Space.CONSTANT])
        body: tuple[Stmt, ...] = (
            key,
            value_tile,
            *early,
            filled(products, (i, j), 0),
            self._product(scores.nest, products, (i, j), result_of(query) * result_of(key), k),
            *masks,
            logits,
            online.save_maximum,
            *online.raise_maximum,
            online.weights,
            *online.update_sums,
            self._product(values.nest, result, (i, e), result_of(online.weights) * result_of(value_tile), j),
            *end_of_step,
        )
        steps = Loop(step, LoopKind.PIPELINED, body, stages=self.stages)
        epilogue = (in_tile[nest] for nest in attention.epilogue)
        return (
            Loop(block, LoopKind.PARALLEL, (softmax.start, *running, query, steps, *epilogue), layout=layout),
        )

    def _product(
        self, original: Nest, sums: Buffer, axes: tuple[Axis, Axis], value: Expr, over: Axis
    ) -> Tile:
        nest = replace(
            original, axes=axes, buffer=sums, indices=axes, value=value, over=(over,), accumulates=True
        )
        return Tile(self._instruction(original), nest)

    def _instruction(self, product: Nest) -> MatrixInstruction:
        """Float32 goes to the tensor cores as split factors, unless a register limit leaves them no room."""
        if self.warpgroups:
            return warpgroup_instruction(product)
        instruction = warp_instruction(product)
        has_room = not self.max_registers or self.max_registers >= MMA_SPLIT.registers
        return MMA_SPLIT if instruction is FMA and has_room else instruction


def suits_warpgroups(attention: Attention, chip: Chip) -> bool:
    """Hopper reads values with their columns innermost only if they are halves."""
    are_halves = {attention.scores.nest.multiply, attention.values.nest.multiply} <= {DType.F16, DType.BF16}
    heads = _padded(attention.scores.depth), _padded(attention.values.columns)
    fits = heads[0] <= 128 and heads[1] in (32, 64, 96, 128) and not would_drift(attention.values.nest)
    return chip.is_hopper and are_halves and fits


def _batch_and_queries(attention: Attention) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Queries are the rows that share their keys and values."""
    shared = axes_in(attention.scores.right, attention.values.right)
    rows = attention.row_max.axes
    return tuple(a for a in rows if a in shared), tuple(a for a in rows if a not in shared)


def _padded(axes: tuple[Axis, ...]) -> int:
    return round_up(max(upper(volume(axes)), 1), _HEAD_UNIT)
