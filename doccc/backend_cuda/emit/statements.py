"""Prints the statements inside a kernel's parallel loop, for threads that both copy and compute."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TypeGuard

from doccc.backend_cuda.constants import BARRIER_BYTES
from doccc.backend_cuda.emit.nests import (
    declare_local,
    declare_vectors,
    emit_copy,
    emit_load_once,
    emit_maps,
    emit_reduction,
)
from doccc.backend_cuda.emit.packed import emit_packed, emit_prefetches
from doccc.backend_cuda.emit.products import is_asynchronous, product_call
from doccc.backend_cuda.emit.scatters import emit_scatter
from doccc.backend_cuda.emit.shared_arrays import (
    between_barriers,
    ends_with_barrier,
    is_shared_array,
    shared_arrays,
    split_after_pipeline,
)
from doccc.backend_cuda.emit.values import IN_FULL, ROLLED, Context
from doccc.backend_cuda.instructions import LOAD_ONCE
from doccc.backend_cuda.recipes.groups import MASKED_SUM
from doccc.backend_cuda.recipes.limits import tiles_bytes
from doccc.backend_cuda.recipes.packed_gemv import stages_weights
from doccc.backend_cuda.schedule import WARPGROUP
from doccc.codegen.c_text import C_TYPES
from doccc.codegen.packed import choices_of, is_packed
from doccc.codegen.primitives import microkernel_call
from doccc.ir.expr import Buffer, Load, Space
from doccc.ir.index import Axis, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Stmt, Tile, nests_in, tiles_in
from doccc.ir.transform import result_of

_FEW_STEPS = 7  # a serial loop of no more is unrolled


def tile_bytes(buffer: Buffer) -> int:
    return tiles_bytes([buffer.most_bytes])


def is_copy(statement: Stmt) -> bool:
    """Whether it fills a shared tile."""
    if isinstance(statement, Loop):
        return False
    buffer = next(nests_in([statement])).buffer
    return buffer.space is Space.SHARED and not is_shared_array(buffer)


class Statements:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.shared_bytes = 0
        self._free = 0  # the offset from which shared memory is unused
        self._offsets: dict[Buffer, int] = {}
        self._rooms: dict[Tile, int] = {}  # the offsets for the microkernels of quantized weights
        self._has_waited = False
        self._column_run = context.layout.vector  # the neighbouring columns in a lane's accumulators

    def declare_locals(self, body: Iterable[Stmt]) -> None:
        body = list(body)
        writers = (nest for nest in nests_in(body) if nest.buffer.space is Space.LOCAL)
        loaded_once = {tile.nest for tile in tiles_in(body) if tile.instruction == LOAD_ONCE}
        for nest in {nest.buffer.name: nest for nest in writers}.values():
            (declare_vectors if nest in loaded_once else declare_local)(self.context, nest)

    def declare_shared_arrays(self, body: Iterable[Stmt]) -> None:
        for buffer in shared_arrays(body):
            pointer, offset = f"{C_TYPES[buffer.dtype]}*", self.reserve(tile_bytes(buffer))
            address = f"reinterpret_cast<{pointer}>(doccc::shared_memory() + {offset})"
            self.context.out.line(f"{pointer} const {buffer.name} = {address};")

    def reserve(self, size: int) -> int:
        """The offset of `size` more bytes of shared memory."""
        self._free += size
        self.shared_bytes = max(self.shared_bytes, self._free)
        return self._free - size

    def _barriers(self, count: int) -> str:
        offset = self.reserve(count * BARRIER_BYTES)
        return f"reinterpret_cast<doccc::Barrier*>(doccc::shared_memory() + {offset})"

    def place_tiles(self, copies: Iterable[Stmt], stages: int) -> None:
        """Finds room for the shared tiles that `copies` fill, once for each stage."""
        for nest in nests_in(copies):
            self._offsets[nest.buffer] = self.reserve(tile_bytes(nest.buffer) * stages)

    def name_tiles(self, copies: Iterable[Stmt], stage: str | None = None) -> None:
        for buffer in (nest.buffer for nest in nests_in(copies)):
            c_type = f"doccc::SharedTile<{C_TYPES[buffer.dtype]}, {buffer.shape[0]}, {buffer.shape[1]}>"
            offset = f"{self._offsets[buffer]}{f' + {stage} * {tile_bytes(buffer)}' if stage else ''}"
            self.context.out.line(f"const {c_type} {buffer.name}{{doccc::shared_memory() + {offset}}};")

    def emit_block(self, body: Sequence[Stmt]) -> None:
        """All that a block does. Arrays that are needed only after a pipeline take the room of its tiles."""
        self.declare_locals(body)
        pipelined, rest = split_after_pipeline(body)
        if pipelined:
            self.emit(pipelined)
            self._free = min(self._offsets[nest.buffer] for nest in nests_in(_copies(pipelined[-1])))
            self.context.out.line("doccc::sync_block();")
        self.declare_shared_arrays(rest)
        self.emit_with_prefetches(rest)

    def emit(self, body: Sequence[Stmt]) -> None:
        for number, run in enumerate(between_barriers(body)):
            if number:
                self.context.out.line("doccc::sync_block();")
            self._emit_run(run)

    def _emit_run(self, body: Sequence[Stmt]) -> None:
        for _, run in itertools.groupby(body, _grouping):
            statements = list(run)
            if _is_branch(first := statements[0]):
                self._branch(first)
                continue
            self._wait_if_needed(statements)
            match statements[0]:
                case Loop(kind=LoopKind.SERIAL) as loop:
                    is_short = upper(loop.axis.extent) <= _FEW_STEPS
                    with self._only_if(loop), self.context.loop(loop.axis, IN_FULL if is_short else ROLLED):
                        self.emit(loop.body)
                        if ends_with_barrier(loop):
                            self.context.out.line("doccc::sync_block();")
                case Loop(kind=LoopKind.CHOSEN, only_if=Load(buffer=choice)) as loop:
                    with self.context.out.block(f"if ({choice.name} >= 0)"):
                        self.context.bind(loop.axis, choice.name)
                        self.emit(loop.body)
                        self.context.out.line("doccc::sync_block();")  # The next turn refills its tiles.
                case Loop(kind=LoopKind.RECURRENT) as loop:
                    barrier = "sync_cluster" if self.context.layout.split > 1 else "sync_block"
                    with self.context.loop(loop.axis, ROLLED):
                        self.emit(loop.body)
                        self.context.out.line(f"doccc::{barrier}();")
                case Loop() as loop:
                    self.loop(loop)
                case Tile() as tile if tile.instruction == MASKED_SUM:
                    self._masked_sum(tile.nest)
                case Tile() as tile if tile.instruction == LOAD_ONCE:
                    emit_load_once(self.context, tile.nest)
                case Tile() as tile if tile.nest.primitive:
                    self._primitive(tile)
                case Tile() as tile if is_packed(tile):
                    with self.context.out.block():
                        emit_packed(self.context, tile, self._room_of(tile))
                case Tile() as tile:
                    self.tile(tile)
                case Nest() as nest if is_copy(nest):
                    self.place_tiles([nest], 1)
                    self.name_tiles([nest])
                    emit_copy(self.context, nest)
                case Nest() as nest if nest.scatter:
                    emit_scatter(self.context, nest)
                case Nest() as nest if nest.combiner:
                    emit_reduction(self.context, nest)
                case _:
                    emit_maps(self.context, list(nests_in(statements)))

    def _branch(self, branch: Loop) -> None:
        """It waits for the kernel's inputs by itself, so that its first loads of constants need not.

        A block takes only one branch with staged weights, so those share their room.
        """
        had_waited, free = self._has_waited, self._free
        with self._only_if(branch):
            self.context.bind(branch.axis, "0")
            self.emit_with_prefetches(branch.body)
        self._has_waited = had_waited
        if any(map(stages_weights, branch.body)):
            self._free = free

    def emit_with_prefetches(self, body: Sequence[Stmt]) -> None:
        tiles = list(filter(is_packed, body))
        emit_prefetches(self.context, {tile: self._room_of(tile) for tile in tiles})
        if any(map(stages_weights, tiles)):
            self.context.out.line("doccc::sync_block();")
        self.emit(body)

    def _room_of(self, packed: Tile) -> int:
        if packed not in self._rooms:
            self._rooms[packed] = self.reserve(choices_of(packed)["shared_bytes"])
        return self._rooms[packed]

    def tile(self, tile: Tile) -> None:
        if not is_asynchronous(tile):
            self._multiply(tile)
            return
        self._multiply(tile, f"doccc::warp_uniform(doccc::quotient(thread, {WARPGROUP}))")
        self.context.out.line(f"doccc::finish_products({tile.nest.buffer.name});")

    def _multiply(self, tile: Tile, *extra: str) -> None:
        self.context.out.line(product_call(tile, self._column_run, *extra))

    def _primitive(self, tile: Tile) -> None:
        def argument(buffer: Buffer) -> str:
            if buffer.space is not Space.SHARED:
                return buffer.name
            offset = self.reserve(buffer.most_bytes)
            assert offset == 0, "a microkernel has all of the block's shared memory"
            return f"doccc::SharedRoom<{buffer.most_bytes}>{{}}"

        self.context.out.line(microkernel_call(tile, self.context.index, list(map(argument, tile.scratch))))

    def _masked_sum(self, nest: Nest) -> None:
        """The mask is seldom set, so the loops are kept short rather than fast."""
        mask = nest.value.operands[0]
        assert isinstance(mask, Load)
        with self.context.out.block(f"if (doccc::any({mask.buffer.name}))"), ExitStack() as loops:
            for axis in nest.over:
                loops.enter_context(self.context.loop(axis, ROLLED))
            total = result_of(nest) + nest.value
            emit_maps(self.context, [Nest(nest.axes, nest.buffer, nest.indices, total, guard=nest.guard)])

    def loop(self, loop: Loop) -> None:
        """A pipeline: each round copies for a later step, and computes the step whose copies are done."""
        context, out = self.context, self.context.out
        stages, steps = loop.stages, context.index(loop.axis.extent)
        copies = _copies(loop)
        rest = [statement for statement in loop.body if not is_copy(statement)]
        if loop.axis.extent == 1:
            with out.block():
                context.bind(loop.axis, "0")
                self.emit(copies)
                out.line("doccc::commit_copies();")
                self._wait_for_copies(loop, 0)
                self.emit(rest)
            return
        self.place_tiles(copies, stages)
        rounds = Axis("round", loop.axis.extent + stages - 1)
        with context.loop(rounds, IN_FULL if loop.unrolled else ROLLED):
            with out.block(f"if (round >= {stages - 1})"):
                self._wait_for_copies(loop, stages - 2)
            with out.block(f"if (round < {steps})"):
                context.bind(loop.axis, "round")
                self.name_tiles(copies, f"unsigned(round) % {stages}")
                for copy in nests_in(copies):
                    emit_copy(context, copy)
            out.line("doccc::commit_copies();")
            with out.block(f"if (round >= {stages - 1})"):
                context.bind(loop.axis, f"round - {stages - 1}")
                self.name_tiles(copies, f"unsigned({loop.axis}) % {stages}")
                self.emit(rest)

    def _wait_for_copies(self, loop: Loop, pending: int) -> None:
        self.context.out.line(f"doccc::wait_for_copies<{pending}>();")
        if any(map(is_asynchronous, loop.body)):
            self.context.out.line("doccc::publish_tiles();")
        self.context.out.line("doccc::sync_block();")

    def _only_if(self, loop: Loop) -> AbstractContextManager[None]:
        return self.context.out.block(f"if ({loop.only_if.buffer.name})") if loop.only_if else nullcontext()

    def wait_for_inputs(self) -> None:
        self.context.out.line("launch.wait_for_inputs();")
        self._has_waited = True

    def _wait_if_needed(self, statements: Sequence[Stmt]) -> None:
        accesses = (access for nest in nests_in(statements) for access in (nest, *nest.reads))
        if not self._has_waited and any(access.buffer.space is Space.GLOBAL for access in accesses):
            self.wait_for_inputs()


def _copies(pipeline: Stmt) -> list[Stmt]:
    assert isinstance(pipeline, Loop)
    return [statement for statement in pipeline.body if is_copy(statement)]


def _is_branch(statement: Stmt) -> TypeGuard[Loop]:
    match statement:
        case Loop(Axis(extent=1), LoopKind.SERIAL, only_if=Load()):
            return True
    return False


def _grouping(statement: Stmt) -> object:
    """Consecutive maps over the same points are printed together, and share their loads."""
    if not isinstance(statement, Nest) or statement.combiner or statement.scatter or is_copy(statement):
        return object()
    reads_only_constants = all(read.buffer.space is Space.CONSTANT for read in statement.reads)
    return statement.axes, statement.guard, reads_only_constants and statement.buffer.is_private
