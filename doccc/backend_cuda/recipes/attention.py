"""Attention, streamed over the keys with a running maximum, so that no row of scores is ever whole."""

from dataclasses import dataclass, field, replace
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.instructions import FMA, MMA_SPLIT, warp_instruction, warpgroup_instruction
from doccc.backend_cuda.recipes.attention_kernel import HEAD_UNIT, FlashKernel, padded_head
from doccc.backend_cuda.recipes.attention_tiles import merging_kernel
from doccc.backend_cuda.recipes.common import (
    is_quick,
    power_of_two_within,
    with_some,
)
from doccc.backend_cuda.recipes.limits import (
    MOST_STAGES,
    check_matrix_registers,
    check_shared_memory,
    tiles_bytes,
    words,
)
from doccc.backend_cuda.recipes.ping_pong import PingPong, TmaOperands, tma_operands
from doccc.backend_cuda.recipes.promotion import would_drift
from doccc.backend_cuda.recipes.shared_keys import exchanged_elements, takes_columns_apart
from doccc.backend_cuda.recipes.warp import staged_type
from doccc.backend_cuda.schedule import WARPGROUP, CudaSchedule, consumer_registers
from doccc.ir.addressing import volume
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.kinds import Attention
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Stmt
from doccc.ir.threads import ROWS_OF_A_WARP, WARP, ThreadLayout
from doccc.ir.types import DType
from doccc.schedule.legality import Illegal, multiple, one_of, require, within
from doccc.schedule.masks import Logits, heads_and_queries
from doccc.schedule.problems import AttentionProblem
from doccc.schedule.split_keys import MOST_SPLITS, SHORTEST_PART, KeySplit
from doccc.schedule.tiling import tile_count

_PRELOAD_REGISTERS = 32
_STEP_COST = 24  # about as much as that many keys
_MANY_KEYS = 512
_ONE_STEP = 128  # keys
_SPLIT_WARPS = 4  # for each multiprocessor, at which more parts gain nothing
_MOST_MERGED = 64  # parts of the keys
_SHARERS = 4  # the warps that share out a step's keys
_FEW_KEYS = 32  # which one warp takes about as fast
_WORKING_REGISTERS = 32  # of a thread that has a producer, besides its scores, weights and sums
_ROOM_FOR_BARRIERS = 1024


@dataclass(frozen=True)
class FlashProblem(AttentionProblem[Chip]):
    """`attention` has some axis of `queries`, if only of extent one. `tma` is None if TMA cannot feed it."""

    heads: tuple[Axis, ...]
    queries: tuple[Axis, ...]
    tma: TmaOperands | None

    @property
    def length(self) -> int:
        return upper(volume(self.attention.values.depth))

    @property
    def is_long(self) -> bool:
        """Whether splitting the keys among blocks can repay the kernel that merges them."""
        return self.length > (2 if upper(volume(self.queries)) <= ROWS_OF_A_WARP else 8) * SHORTEST_PART

    @property
    def row_bytes(self) -> tuple[int, int]:
        """Of a key and of a value, in the tiles that threads copy."""
        scores, values = self.attention.scores, self.attention.values
        return (
            padded_head(scores.depth) * staged_type(scores.nest).size,
            padded_head(values.columns) * staged_type(values.nest).size,
        )

    def blocks(self, rows: int) -> int:
        return upper(volume(self.heads) * tile_count(self.queries, rows))


@dataclass(frozen=True)
class FlashAttention(CudaSchedule[FlashProblem]):
    """A block has 16 queries for each warp and slab. A step takes `keys` keys, with `stages` in flight.

    With `warpgroups`, each four warps multiply together, and read a step's keys and values only once. With a
    `producer` too, TMA feeds them, and they take turns. `splits` blocks share out the keys of one tile. With
    `shares_keys` a block has only 16 queries, and each of its warps takes `keys` keys of a step.
    """

    recipe = "attention"

    warps: int
    slabs: int
    keys: int
    stages: int
    warpgroups: bool = False
    resident: int = 1
    producer: bool = False
    splits: int = 1
    shares_keys: bool = field(default=False, metadata={"redefines": ("warps", "keys")})

    @property
    def rows(self) -> int:
        return ROWS_OF_A_WARP * self.warps * self.slabs

    @property
    def _sharers(self) -> int:
        """The warps that have the same queries."""
        return self.warps if self.shares_keys else 1

    @property
    def layout(self) -> ThreadLayout:
        layout = ThreadLayout(self.warps * WARP, 4, 2, fragments=True, resident=self.resident)
        return replace(layout, producers=WARPGROUP, takes_turns=True) if self.producer else layout

    @classmethod
    def fuses_attention(cls, attention: Attention) -> bool:
        """A warp's registers must hold its rows of the result, and shared memory the heads' tiles."""
        widest = 64 if attention.row_max.value.dtype is DType.F64 else 256
        sizes = (upper(volume(attention.scores.depth)), upper(volume(attention.values.columns)))
        return bool(attention.values.columns) and max(sizes) <= widest

    @classmethod
    def match(cls, region: Region, chip: Chip) -> FlashProblem:
        if region.attention is None:
            raise Illegal("it needs attention")
        _, nests = with_some(heads_and_queries(region.attention)[1], region.nests)
        attention = Region(tuple(nests)).attention
        assert attention
        return FlashProblem(
            region, chip, attention, *heads_and_queries(attention), tma_operands(attention, chip)
        )

    @classmethod
    def default(cls, problem: FlashProblem) -> Self:
        forms = (cls._with_producer, cls._with_shared_keys, cls._with_splits)
        return next(filter(None, (form(problem) for form in forms)), None) or cls._plain(problem)

    @classmethod
    def _with_producer(cls, problem: FlashProblem) -> Self | None:
        """None where tiles of 128 queries would be half empty, or too little work would repay the rings."""
        tma, chip = problem.tma, problem.chip
        if tma is None:
            return None
        heads, queries = upper(volume(tma.heads)), upper(volume(tma.queries))
        rounds, is_short = heads * ceil_div(queries, 128) / chip.multiprocessors, problem.length < _MANY_KEYS
        if queries <= 64 or rounds < (2 if is_short else 0.7) or (is_short and tma.columns < 64):
            return None
        if problem.length <= _ONE_STEP and tma.columns <= 64:  # several small blocks overlap better
            return None
        logits = Logits.of(problem.attention)
        has_data = any(not read.buffer.is_private for read in logits.nest.reads)
        is_plain = logits.are_scores(problem.attention) and not logits.visible
        quick = is_quick(problem.region)
        sizes = range(256 if is_plain else 128, 0, -32)
        records = [cls(8, 1, keys, 2, warpgroups=True, producer=True, quick=quick) for keys in sizes]
        legal = [record for record in records if not record.why_illegal(problem)]
        if has_data:  # a step's mask or bias is loaded ahead of its scores
            legal = [record for record in legal if record._spare_registers(problem, tma) >= record.keys // 2]
        return min(legal, key=lambda record: _cost_of_steps(problem.length, record.keys), default=None)

    @classmethod
    def _with_shared_keys(cls, problem: FlashProblem) -> Self | None:
        """Where one warp for each 16 queries would leave most of the chip idle.

        Every tile reads all the keys, so a long row of them must have only one.
        """
        chip, tiles = problem.chip, problem.blocks(ROWS_OF_A_WARP)
        has_halves = problem.attention.scores.nest.multiply in (DType.F16, DType.BF16)
        is_idle = tiles <= chip.multiprocessors * (1.5 if has_halves else 3)
        is_one_tile = upper(volume(problem.queries)) <= ROWS_OF_A_WARP
        if not is_idle or problem.length <= _FEW_KEYS or (problem.is_long and not is_one_tile):
            return None
        spare = power_of_two_within(chip.multiprocessors // max(tiles, 1))
        splits = min(spare, _MOST_MERGED) if problem.is_long else 1
        # A small head needs few registers, and leaves the others to the kernels that start beside it.
        resident = 4 if has_halves and padded_head(problem.attention.values.columns) <= 64 else 2
        first = cls(_SHARERS, 1, 32, 3, resident=resident, splits=splits, quick=is_quick(problem.region))
        sizes = (32, 16) if problem.length > _SHARERS * 16 else (16,)
        records = (
            replace(first, keys=n, stages=stages, shares_keys=True) for n in sizes for stages in (3, 2)
        )
        legal = [record for record in records if not record.why_illegal(problem)]
        small = (record for record in legal if record._shared_bytes(problem) <= chip.shared_bytes_for(2))
        return next(small, legal[-1] if legal else None)

    @classmethod
    def _with_splits(cls, problem: FlashProblem) -> Self | None:
        """For few queries against many keys. It does not depend on how many, so a range needs few kernels."""
        chip, queries = problem.chip, upper(volume(problem.queries))
        warps = 1 if queries <= 16 else 4
        resident = _SPLIT_WARPS if warps == 1 else 2
        room = chip.shared_bytes_for(resident) - ROWS_OF_A_WARP * warps * problem.row_bytes[0]
        blocks = max(problem.blocks(ROWS_OF_A_WARP * warps), 1)
        most = min(resident * chip.multiprocessors // blocks, MOST_SPLITS)
        if not problem.is_long or (most < 2 and warps > 1):
            return None
        # Whole tiles of queries are left to `KeySplit`, which gives them fewer parts the more they are.
        splits = power_of_two_within(most) if warps == 1 else _MOST_MERGED
        keys = next((n for n in (64, 32) if 3 * n * sum(problem.row_bytes) <= room), 16)
        warpgroups = warps == 4 and keys > 16 and suits_warpgroups(problem.attention, chip)
        record = cls(warps, 1, keys, 3, warpgroups, splits=splits, quick=is_quick(problem.region))
        return None if record.why_illegal(problem) else record

    @classmethod
    def _plain(cls, problem: FlashProblem) -> Self:
        chip, attention, length = problem.chip, problem.attention, problem.length
        head_bytes, key_bytes = problem.row_bytes[0], sum(problem.row_bytes)
        is_small_head = (
            padded_head(attention.values.columns) <= 64 and attention.scores.nest.multiply is not None
        )
        blocks = problem.blocks
        is_large = blocks(128) >= 3 * chip.multiprocessors and blocks(128) * 2 <= blocks(64) * 1.1
        slabs = 2 if is_large and is_small_head else 1
        warps = 4 if head_bytes <= 512 and blocks(64) >= chip.multiprocessors // 2 else 2
        warpgroups = suits_warpgroups(attention, chip)
        if warpgroups:
            warps, slabs = 8 if is_large else 4, 1
        rows = ROWS_OF_A_WARP * warps * slabs
        room = min(chip.shared_bytes_for(1), 112 << 10) - rows * head_bytes
        most = min(128 if is_small_head and warps * slabs <= 4 else 64, room // (2 * key_bytes))
        legal = (128, 96, 64, 32) if warpgroups else (128, 64, 48, 32, 16)
        keys = min((n for n in legal if n <= max(most, legal[-1])), key=lambda n: _cost_of_steps(length, n))
        deepest = 3 if blocks(rows) > chip.multiprocessors else 5
        stages = max(min(ceil_div(length, keys) + 1, deepest, room // (keys * key_bytes)), 2)
        resident = 2 if warps == 8 and is_small_head else 1
        if warpgroups and warps == 4 and length <= keys and blocks(rows) > 2 * chip.multiprocessors:
            resident = 3 if is_small_head else 1
        quick = is_quick(problem.region)
        return cls(warps, slabs, keys, stages, warpgroups, resident, quick=quick)

    @classmethod
    def candidates(cls, problem: FlashProblem) -> list[Self]:
        """After the default come fewer queries and keys, and then shorter pipelines."""
        default, plain = cls.default(problem), cls._plain(problem)
        forms = dict.fromkeys((plain, replace(plain, warpgroups=False, resident=1)))
        sizes = [n for n in (128, 96, 64, 48, 32, 16) if n <= plain.keys]
        smaller = [replace(form, slabs=1, keys=n) for form in forms for n in sizes]
        return [default, plain, *smaller, *(replace(each, stages=2) for each in smaller)]

    def check(self, problem: FlashProblem) -> None:
        chip, attention = problem.chip, problem.attention
        super().check(problem)
        within("stages", self.stages, 2, MOST_STAGES)
        within("splits", self.splits, 1, MOST_SPLITS)
        if self.producer:
            self._check_with_producer(problem)
            return
        check_matrix_registers(warp_instruction(attention.scores.nest), self.max_registers)
        within("warps", self.warps, 1, 8)
        within("slabs", self.slabs, 1, 2)
        multiple("keys", self.keys, HEAD_UNIT, 256)
        within("resident", self.resident, 1, 16 // self.warps)
        if self.warpgroups:
            needs = "sm_90a, 16-bit heads of up to 128, and at most 131,072 keys"
            require(suits_warpgroups(attention, chip), f"warpgroups need {needs}")
            one_of("warps, with warpgroups,", self.warps, (4, 8))
            multiple("keys, with warpgroups,", self.keys, 32, 256)
            # ptxas spills nothing that one of their instructions uses.
            accumulated = self._accumulated(problem)
            registers = consumer_registers(replace(self.layout, max_registers=self.max_registers))
            require(
                accumulated + warpgroup_instruction(attention.scores.nest).registers <= registers,
                f"{accumulated} sums are too many for {registers} registers",
            )
        if self.shares_keys:
            require(self.slabs == 1 and not self.warpgroups, "shares_keys needs one slab and no warpgroups")
            can_finish = self._split(problem).is_split or takes_columns_apart(attention)
            require(can_finish, "shares_keys needs several splits, since what follows takes whole rows")
        check_shared_memory(self._shared_bytes(problem), chip)

    def _split(self, problem: FlashProblem) -> KeySplit:
        return KeySplit(problem.attention, (*problem.heads, *problem.queries), self.splits)

    def _shared_bytes(self, problem: FlashProblem) -> int:
        (key, value), values = problem.row_bytes, problem.attention.values
        keys = self.keys * self._sharers
        is_one_step = tile_count(values.depth, keys) == 1 and self.splits == 1
        ring = (1 if is_one_step else self.stages) * tiles_bytes([keys * key, keys * value])
        counts = (self.rows, self.rows, exchanged_elements(self.warps, padded_head(values.columns)))
        passed = tiles_bytes([count * values.nest.buffer.dtype.size for count in counts])
        return tiles_bytes([self.rows // self._sharers * key]) + max(ring, passed * self.shares_keys)

    def _check_with_producer(self, problem: FlashProblem) -> None:
        if problem.tma is None:
            needs = "sm_90a, at most 131,072 keys, and stored 16-bit operands whose heads are innermost"
            raise Illegal(f"a producer needs {needs}")
        is_plain = (self.slabs, self.resident, self.splits) == (1, 1, 1) and not self.max_registers
        needs = "warpgroups, one slab, one resident block, one split and no limit on registers"
        require(self.warpgroups and is_plain, f"a producer needs {needs}")
        one_of("warps, with a producer,", self.warps, (8, 12))
        multiple("keys, with a producer,", self.keys, 32, 256)
        require(
            self._spare_registers(problem, problem.tma) >= 0,
            "its sums leave too few registers: take fewer keys",
        )
        require(
            self._query_stages(problem, problem.tma),
            "its tiles overflow shared memory: take fewer keys or stages",
        )

    def _spare_registers(self, problem: FlashProblem, tma: TmaOperands) -> int:
        """With a producer, a thread holds a step's scores beside the last step's weights, as halves."""
        weights = self.keys // 4 if problem.length > self.keys else 0
        return consumer_registers(self.layout) - _WORKING_REGISTERS - (self.keys + tma.columns) // 2 - weights

    def _query_stages(self, problem: FlashProblem, tma: TmaOperands) -> int:
        """With a producer: two if there is room, so that the next tile's queries come early."""
        query, ring = 2 * self.rows * tma.depth, 2 * self.keys * (tma.depth + tma.columns)
        room = problem.chip.shared_bytes_for(1) - _ROOM_FOR_BARRIERS
        if problem.length <= self.keys:  # all three tiles then belong to the loop over tiles
            return min(room // (query + ring), self.stages)
        return max(min((room - self.stages * ring) // query, 2), 0)

    def registers_needed(self, problem: FlashProblem) -> int:
        return 48 + self._accumulated(problem) * words(problem.region)

    def _accumulated(self, problem: FlashProblem) -> int:
        """The scores and sums that a thread holds."""
        return self.slabs * (self.keys + padded_head(problem.attention.values.columns)) // 2

    def apply(self, problem: FlashProblem) -> tuple[Stmt, ...]:
        layout = self.bind(rows=[Axis("i", self.rows)], columns=[Axis("j", self.keys), Axis("e", 1)])
        if self.producer and (tma := problem.tma):
            builder = PingPong(problem.attention, tma, layout, self.keys)
            spare = self._spare_registers(problem, tma)
            return (builder.kernel(self.stages, self._query_stages(problem, tma), spare),)
        split = self._split(problem)
        flash = FlashKernel(split, problem.heads, problem.queries, self.rows, self.keys, self._sharers)
        spare = self.spare_registers(problem, _PRELOAD_REGISTERS)
        kernel = flash.kernel(layout, self.stages, self._instruction, spare)
        return (kernel, merging_kernel(split, self.max_registers)) if split.is_split else (kernel,)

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
    heads = padded_head(attention.scores.depth), padded_head(attention.values.columns)
    fits = heads[0] <= 128 and heads[1] in (32, 64, 96, 128) and not would_drift(attention.values.nest)
    return chip.is_hopper and are_halves and fits


def _cost_of_steps(length: int, keys: int) -> int:
    return ceil_div(length, keys) * (keys + _STEP_COST)
