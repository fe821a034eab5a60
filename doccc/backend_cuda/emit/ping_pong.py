"""Prints a warp-specialized kernel whose warpgroups compute between their products, as attention's do.

The producer makes the body's copies in order, and the consumers run the rest of it. Each shared tile has a
ring of stages of its own. A product is only started, and is waited for just before the first statement that
conflicts with it, so the order of the IR says what overlaps. In a pipelined loop the warpgroups take turns to
start their products.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from doccc.backend_cuda.emit.specialized import emit_tma_copy, tma_copies
from doccc.backend_cuda.emit.statements import Statements, is_copy
from doccc.backend_cuda.emit.values import ROLLED, Context
from doccc.backend_cuda.instructions import LEFT_FRAGMENTS
from doccc.backend_cuda.schedule import PRODUCER_REGISTERS, WARPGROUP, consumer_registers
from doccc.codegen.c_text import C_TYPES
from doccc.ir.expr import Buffer
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Stmt, Tile, nests_in
from doccc.ir.threads import WARP


class PingPong(Statements):
    """A tile that a pipelined loop fills has that loop's stages, and any other has those of `tiles`."""

    def __init__(self, context: Context, tiles: Loop) -> None:
        super().__init__(context)
        self._tiles = tiles
        self._copies = tma_copies(tiles.body)
        loops = [tiles, *filter(_is_pipelined, tiles.body)]
        self._rings = {
            copy.nest.buffer: (copy, loop.stages)
            for loop in loops
            if isinstance(loop, Loop)
            for copy in tma_copies(loop.body)
        }
        self._groups = context.layout.threads // WARPGROUP
        # Products, with the tiles that each is last to read.
        self._running: list[tuple[Nest, list[Buffer]]] = []

    def emit_kernel(self) -> None:
        layout, out = self.context.layout, self.context.out
        self._set_up()
        with out.block(f"if (group == {self._groups})"):
            out.line(f"doccc::shrink_registers<{PRODUCER_REGISTERS}>();")
            with out.block(f"if (warp == {layout.threads // WARP} && doccc::elect_one())"):
                out.line("launch.wait_for_inputs();")
                with self._each_tile():
                    self._produce(self._tiles.body)
        with out.block("else"):
            out.line(f"doccc::grow_registers<{consumer_registers(layout)}>();")
            self.wait_for_inputs()
            with self._each_tile():
                self._declare()
                self._consume(self._tiles.body, takes_turns=False)
            out.line("launch.finish();")

    def _set_up(self) -> None:
        out = self.context.out
        for copy, stages in self._rings.values():
            self.place_tiles([copy], stages)
        out.line(f"const int warp = doccc::warp_uniform(doccc::quotient(thread, {WARP}));")
        out.line(f"const int group = doccc::quotient(warp, {WARPGROUP // WARP});")
        for tile, (_, stages) in self._rings.items():
            out.line(f"doccc::Ring<{stages}> {_ring(tile)}{{{self._barriers(2 * stages)}}};")
        out.line(f"doccc::Turns<{self._groups}> turns{{{self._barriers(self._groups)}, group}};")
        out.line(f"const doccc::SchedulingFence fence{{{self._barriers(1)}}};")
        with out.block(f"if (thread == {self.context.layout.threads})"):
            for number in range(len(self._copies)):
                out.line(f"doccc::prefetch(arguments.map{number});")
            for tile in self._rings:
                out.line(f"{_ring(tile)}.create({self._groups});")
            out.line("turns.create();")
            out.line("fence.create();")
            out.line("doccc::publish_barriers();")
        out.line("doccc::sync_block();")

    @contextmanager
    def _each_tile(self) -> Iterator[None]:
        context, tile = self.context, self._tiles.axis
        context.out.line("#pragma unroll 1")
        with context.out.block(f"for ({context.index_type} round = 0;; round++)"):
            context.bind(tile, "doccc::tile_of_round(round)")
            context.out.line(f"if ({tile} >= {context.index(tile.extent)}) break;")
            yield

    def _produce(self, body: Sequence[Stmt]) -> None:
        out = self.context.out
        for statement in body:
            if isinstance(statement, Loop) and _is_pipelined(statement):
                with self.context.loop(statement.axis, ROLLED):
                    self._produce(statement.body)
            elif isinstance(statement, Tile) and is_copy(statement):
                tile, tensor_map = statement.nest.buffer, f"arguments.map{self._copies.index(statement)}"
                with out.block():
                    self.name_tiles([statement], f"{_ring(tile)}.stage")
                    out.line(f"{_ring(tile)}.begin_filling({tile.most_bytes});")
                    emit_tma_copy(self.context, statement, tensor_map, f"{_ring(tile)}.full()")
                    out.line(f"{_ring(tile)}.advance();")

    def _declare(self) -> None:
        """Accumulators that a product overwrites are declared beside it, so no earlier value stays alive."""
        tiles = [statement for statement in self._tiles.body if isinstance(statement, Tile)]
        packed = dict.fromkeys(tile.nest.buffer for tile in tiles if tile.instruction == LEFT_FRAGMENTS)
        fresh = {tile.nest.buffer for tile in tiles if _is_product(tile) and not tile.nest.accumulates}
        self.declare_locals(
            nest for nest in nests_in(self._tiles.body) if nest.buffer not in {*packed, *fresh}
        )
        for buffer in packed:
            self.context.out.line(
                f"doccc::LeftFragments<{C_TYPES[buffer.dtype]}, {buffer.shape[1]}> {buffer.name};"
            )

    def _consume(self, body: Sequence[Stmt], takes_turns: bool) -> None:
        out = self.context.out
        last_readers = _last_readers(body)
        products = [statement for statement in body if _is_product(statement)]
        waiting: list[Stmt] = []  # plain statements, which are printed together to share their loops
        for position, statement in enumerate(body):
            conflicts = [n for n, (product, _) in enumerate(self._running) if _conflict(product, statement)]
            if conflicts or isinstance(statement, Tile) or _is_pipelined(statement):
                self.emit(waiting)
                if conflicts and waiting:
                    out.line("fence.hold();")
                waiting = []
            if conflicts:
                self._finish_products(conflicts[-1] + 1)
            spent = [tile for tile, last in last_readers.items() if last == position]
            match statement:
                case Tile() if is_copy(statement):
                    self.name_tiles([statement], f"{_ring(statement.nest.buffer)}.stage")
                    out.line(f"{_ring(statement.nest.buffer)}.wait_until_full();")
                case Tile(nest=nest) if statement.instruction == LEFT_FRAGMENTS:
                    out.line(f"{nest.buffer.name}.set({nest.reads[0].buffer.name});")
                case Tile(nest=nest):
                    if takes_turns and statement is products[0]:
                        out.line("turns.take();")
                    if not nest.accumulates:
                        self.declare_locals([nest])
                    self._multiply(statement, "group")
                    self._running.append((nest, spent))
                    if takes_turns and statement is products[-1]:
                        out.line("turns.pass();")
                case Loop(kind=LoopKind.PIPELINED):
                    with self.context.loop(statement.axis, ROLLED):
                        self._consume(statement.body, takes_turns=True)
                    self._release(spent)
                case _:
                    waiting.append(statement)
        self.emit(waiting)
        assert not self._running, "a later statement of the same body needs each product"

    def _finish_products(self, count: int) -> None:
        finished, self._running = self._running[:count], self._running[count:]
        self.context.out.line(f"doccc::wait_for_products<{len(self._running)}>();")
        for product, spent in finished:
            self.context.out.line(f"doccc::pin_all({product.buffer.name});")
            self._release(spent)

    def _release(self, tiles: Sequence[Buffer]) -> None:
        for tile in tiles:
            self.context.out.line(f"{_ring(tile)}.advance();")
            self.context.out.line(f"{_ring(tile)}.release_previous();")


def _ring(tile: Buffer) -> str:
    return f"{tile.name}_ring"


def _is_pipelined(statement: Stmt) -> bool:
    return isinstance(statement, Loop) and statement.kind is LoopKind.PIPELINED


def _is_product(statement: Stmt) -> bool:
    return isinstance(statement, Tile) and statement.nest.sums_products


def _read_by(statement: Stmt) -> set[Buffer]:
    return {read.buffer for nest in nests_in([statement]) for read in nest.reads}


def _written_by(statement: Stmt) -> set[Buffer]:
    return {nest.buffer for nest in nests_in([statement])}


def _conflict(product: Nest, statement: Stmt) -> bool:
    """Whether the statement must wait for the product."""
    written = _written_by(statement)
    return product.buffer in written | _read_by(statement) or not written.isdisjoint(_read_by(product))


def _last_readers(body: Sequence[Stmt]) -> dict[Buffer, int]:
    """For each tile that the body itself fills, the position of the last statement that reads that copy."""
    own = {nest.buffer for nest in nests_in(filter(is_copy, body))}
    reads = (own & _read_by(statement) - _written_by(statement) for statement in body)
    return {tile: position for position, tiles in enumerate(reads) for tile in sorted(tiles, key=str)}
