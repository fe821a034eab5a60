"""Prints a warp-specialized kernel: a producer drives TMA, and consumer warpgroups multiply.

Both run the same loops over tiles and steps. The producer runs ahead as far as the ring of stages allows,
so the next tile's operands arrive during this tile's epilogue.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from doccc.backend_cuda.emit.products import is_in_order
from doccc.backend_cuda.emit.statements import Statements, is_copy
from doccc.backend_cuda.emit.values import ROLLED, Context
from doccc.backend_cuda.instructions import CLUSTER_SUM, FRAGMENT_RUN, REGROUPED_RUN
from doccc.backend_cuda.recipes.tma import panel_width, tensor_map_of
from doccc.backend_cuda.schedule import PRODUCER_REGISTERS, WARPGROUP, cluster_slot_bytes, consumer_registers
from doccc.codegen.c_text import C_TYPES
from doccc.ir.expr import Buffer, Space
from doccc.ir.index import minimum, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Stmt, Tile, nests_in
from doccc.ir.threads import WARP, owners


def tma_copies(body: Sequence[Stmt]) -> list[Tile]:
    """The copies that need a tensor map, in the order of the kernel's arguments."""
    nested = (tma_copies(s.body) if isinstance(s, Loop) else [s] for s in body)
    return [s for statements in nested for s in statements if isinstance(s, Tile) and is_copy(s)]


def emit_tma_copy(context: Context, copy: Tile, tensor_map: str, barrier: str) -> None:
    """Asks for each panel of a tile that has been named. Its bytes count towards `barrier`."""
    tensor, tile = tensor_map_of(copy), copy.nest.buffer
    function = "doccc::copy_windows" if tensor.im2col else "doccc::copy_box"
    first, *others = tensor.position
    for column in range(0, upper(tile.shape[1]), panel_width(tile)):
        corner = ", ".join(f"int({context.index(index)})" for index in (first + column, *others))
        target = f"{tile.name}.at(0, {column})" if column else f"{tile.name}.data"
        context.out.line(f"{function}({target}, {tensor_map}, {barrier}, {{{corner}}});")


class Specialized(Statements):
    """The body of `tiles` holds one pipelined loop, which may lie within a loop over a cluster's blocks."""

    def __init__(self, context: Context, tiles: Loop) -> None:
        super().__init__(context)
        self._tiles = tiles
        outer = next(statement for statement in tiles.body if isinstance(statement, Loop))
        *before, steps = outer.body if outer.kind is LoopKind.CLUSTER else (outer,)
        assert isinstance(steps, Loop)
        self._steps = steps
        self._wanted_run = context.layout.vector  # the neighbouring columns that a lane's sums must end as
        if outer.kind is LoopKind.CLUSTER:
            assert outer.axis.extent == context.layout.split, "each block of a cluster takes one step"
            context.rank = outer.axis
            (cluster_sum,) = (s for s in tiles.body if isinstance(s, Tile) and s.instruction == CLUSTER_SUM)
            self._wanted_run = upper(*dict(cluster_sum.arguments)["run"])
        self._copies = tma_copies(steps.body)
        self._products = [s for s in steps.body if isinstance(s, Tile) and not is_copy(s)]
        self._promotion = [s for s in steps.body if isinstance(s, Nest)]
        assert steps.body == (*self._copies, *self._products, *self._promotion), "a step goes in this order"
        if self._wanted_run == REGROUPED_RUN and is_in_order(self._products[0].nest):
            self._column_run = FRAGMENT_RUN
        else:
            self._column_run = self._wanted_run

        # Accumulators lie as the tensor cores have them, even where the epilogue shares out rows another way.
        self._in_fragments = Statements(replace(context, layout=context.layout.of_fragments))
        accumulators = {nest.buffer for nest in nests_in([*self._products, *self._promotion])}
        earlier = (*tiles.body[: tiles.body.index(outer)], *before)
        self._starts = [s for s in earlier if isinstance(s, Nest) and s.buffer in accumulators]
        self._accumulator = self._starts[0].buffer

    def emit_kernel(self) -> None:
        layout, out = self.context.layout, self.context.out
        self._set_up()
        with out.block(f"if (group == {layout.threads // WARPGROUP})"):
            if layout.producers == WARPGROUP:
                out.line(f"doccc::shrink_registers<{PRODUCER_REGISTERS}>();")
            with out.block(f"if (warp == {layout.threads // WARP} && doccc::elect_one())"):
                self._copy()
        with out.block("else"):
            if layout.producers == WARPGROUP:
                out.line(f"doccc::grow_registers<{consumer_registers(layout)}>();")
            self._consume()
            out.line("launch.finish();")

    def _consume(self) -> None:
        with self._each_tile():
            self._compute(self._tiles.body)

    def _compute(self, statements: Sequence[Stmt]) -> None:
        body = [statement for statement in statements if statement not in self._starts]
        others = [statement for statement in body if not isinstance(statement, Loop)]
        self._in_fragments.declare_locals([*self._starts, *self._promotion])
        self._in_fragments.emit(self._starts)
        self.declare_locals(each for each in others if next(nests_in([each])).buffer != self._accumulator)
        self.emit(body)

    def wait_for_inputs(self) -> None:
        """Only for a block's first tile, since each wait empties L1 of the epilogue's constants."""
        is_first = (
            f"{self._tiles.axis} == doccc::block_index()" if self.context.layout.is_persistent else "true"
        )
        with self.context.out.block(f"if ({is_first})"):
            super().wait_for_inputs()

    def tile(self, tile: Tile) -> None:
        """The sum over a cluster. A block that owns no rows is done once it has sent its part."""
        out, layout = self.context.out, self.context.layout
        out.line(f"cluster.scatter<{self._wanted_run}>({self._accumulator.name});")
        if owners(layout.split) < layout.split:
            out.line(f"if ({self.context.rank} >= {owners(layout.split)}) return launch.finish();")
        out.line(f"cluster.gather<{layout.vector}>({tile.nest.buffer.name});")

    def loop(self, loop: Loop) -> None:
        if self._promotion:
            self._promoting_steps(self._products[0].nest.buffer)
        else:
            self._overlapping_steps()
        if self._column_run != self._wanted_run:
            self.context.out.line(f"doccc::regroup_columns({self._accumulator.name});")

    def _overlapping_steps(self) -> None:
        """A stage is released one step late, so that one group of products is always in flight."""
        out = self.context.out
        with self.context.loop(self._steps.axis, ROLLED):
            self._start_products()
            out.line(f"doccc::wait_for_products<{len(self._products)}>();")
            out.line(f"if ({self._steps.axis} > 0) ring.release_previous();")
            out.line("ring.advance();")
        out.line(f"doccc::finish_products({self._accumulator.name});")
        out.line("ring.release_previous();")

    def _promoting_steps(self, step_accumulator: Buffer) -> None:
        """Each step waits for its own products. Another warpgroup can use the tensor cores meanwhile."""
        out = self.context.out
        with self.context.loop(self._steps.axis, ROLLED):
            out.line(f"doccc::pin_all({step_accumulator.name});")
            self._start_products()
            out.line(f"doccc::finish_products({step_accumulator.name});")
            out.line("ring.advance();")
            out.line("ring.release_previous();")
            self._in_fragments.emit(self._promotion)

    def _name_factors(self) -> None:
        self.name_tiles(self._copies, "ring.stage")

    def _start_products(self) -> None:
        self._name_factors()
        self.context.out.line("ring.wait_until_full();")
        for product in self._products:
            self._multiply(product, "group")

    def _set_up(self) -> None:
        layout, out = self.context.layout, self.context.out
        self._place_tiles()
        out.line(f"const int warp = doccc::warp_uniform(doccc::quotient(thread, {WARP}));")
        out.line(f"const int group = doccc::quotient(warp, {WARPGROUP // WARP});")
        creations = self._declare_barriers()
        with out.block(f"if (thread == {layout.threads})"):
            for copy in tma_copies(self._tiles.body):
                out.line(f"doccc::prefetch({self._map_of(copy)});")
            for line in creations:
                out.line(line)
            out.line("doccc::publish_barriers();")
        out.line("doccc::sync_cluster();" if layout.split > 1 else "doccc::sync_block();")

    def _place_tiles(self) -> None:
        self.place_tiles(self._copies, self._steps.stages)

    def _declare_barriers(self) -> list[str]:
        """Returns the lines with which one thread creates them."""
        layout, out, stages = self.context.layout, self.context.out, self._steps.stages
        rows, columns = map(upper, self._accumulator.shape)
        slots = self.reserve(cluster_slot_bytes(rows, columns, layout.split))
        out.line(f"doccc::Ring<{stages}> ring{{{self._barriers(2 * stages)}}};")
        creations = [f"ring.create({layout.threads // WARPGROUP});"]
        if layout.split > 1:
            sum_type = C_TYPES[self._accumulator.dtype]
            c_type = (
                f"doccc::ClusterSum<{sum_type}, {layout.split}, {owners(layout.split)}, {rows}, {columns}>"
            )
            out.line(f"const int {self.context.rank} = doccc::block_index() % {layout.split};")
            out.line(f"auto* slots = reinterpret_cast<{sum_type}*>(doccc::shared_memory() + {slots});")
            out.line(f"const {c_type} cluster{{slots, {self._barriers(1)}, {self.context.rank}}};")
            creations.append("cluster.create();")
        return creations

    def _copy(self) -> None:
        """Constants for the first stages are asked for before the previous kernel has ended."""
        context, out, step = self.context, self.context.out, self._steps.axis
        early = [copy for copy in self._copies if copy.nest.reads[0].buffer.space is Space.CONSTANT]
        stage_bytes = sum(copy.nest.buffer.most_bytes for copy in self._copies)
        out.line(f"int ahead = {context.index(minimum(step.extent, self._steps.stages))};")
        with out.block(f"for ({context.index_type} {step} = 0; {step} < ahead; {step}++)"):
            context.bind(self._tiles.axis, f"doccc::block_index() / {context.layout.split}")
            out.line(f"const doccc::Ring<{self._steps.stages}> first{{ring.barriers, int({step})}};")
            out.line(f"first.begin_filling({stage_bytes});")
            self._start_copies(early, "first")
        out.line("launch.wait_for_inputs();")
        with self._each_tile(), context.loop(step, ROLLED):
            with out.block("if (ahead == 0)"):
                out.line(f"ring.begin_filling({stage_bytes});")
                self._start_copies(early)
            self._start_copies([copy for copy in self._copies if copy not in early])
            out.line("ahead -= ahead > 0;")
            out.line("ring.advance();")

    def _start_copies(self, copies: Sequence[Tile], ring: str = "ring") -> None:
        self.name_tiles(copies, f"{ring}.stage")
        for copy in copies:
            emit_tma_copy(self.context, copy, self._map_of(copy), f"{ring}.full()")

    def _map_of(self, copy: Tile) -> str:
        return f"arguments.map{tma_copies(self._tiles.body).index(copy)}"

    @contextmanager
    def _each_tile(self) -> Iterator[None]:
        context, tile = self.context, self._tiles.axis
        if not context.layout.is_persistent:
            with context.out.block():
                context.bind(tile, f"doccc::block_index() / {context.layout.split}")
                yield
            return
        start, count = f"{context.index_type} {tile} = doccc::block_index()", context.index(tile.extent)
        context.out.line("#pragma unroll 1")
        with context.out.block(f"for ({start}; {tile} < {count}; {tile} += doccc::block_count())"):
            yield
