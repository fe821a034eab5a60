"""Prints a warp-specialized kernel whose blocks load their constants once, for all of their tiles."""

from collections.abc import Sequence

from doccc.backend_cuda.emit.specialized import Specialized, emit_tma_copy, tma_copies
from doccc.backend_cuda.emit.values import ROLLED, Context
from doccc.errors import CompileError
from doccc.ir.index import Axis, axes_of, substitute, upper
from doccc.ir.kinds import is_constant
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, Tile
from doccc.ir.threads import WARP
from doccc.ir.transform import indices_of


class Stationary(Specialized):
    """The weights of each step have a place of their own, and the left factor goes through the ring.

    A second pipelined loop, of one step, holds an epilogue whose operands come through a second ring.
    """

    def __init__(self, context: Context, tiles: Loop) -> None:
        super().__init__(context, tiles)
        self._left, self._weights = self._copies
        if self._varies(self._weights.nest):
            raise CompileError("invalid IR: the tiles of one block have different weights")
        loops = [statement for statement in tiles.body if isinstance(statement, Loop)]
        self._epilogue = loops[1] if len(loops) > 1 else None
        self._residuals = tma_copies(loops[1:])

    def _varies(self, nest: Nest) -> bool:
        """Whether it differs between the tiles of one block."""
        tile, period = self._tiles.axis, self.context.layout.period
        turn = Axis("turn", tile.extent // period)
        own_tiles = {tile: (turn * period if turn.extent != 1 else 0) + Axis("first", period)}
        return turn in axes_of(*(substitute(index, own_tiles) for index in indices_of(nest)))

    def _place_tiles(self) -> None:
        self.place_tiles([self._left], self._steps.stages)
        self.place_tiles([self._weights], upper(self._steps.axis.extent))
        if self._epilogue:
            self.place_tiles(self._residuals, self._epilogue.stages)

    def _declare_barriers(self) -> list[str]:
        out = self.context.out
        creations = [*super()._declare_barriers(), "doccc::initialize(weights_arrived, 1);"]
        out.line(f"auto* weights_arrived = {self._barriers(1)};")
        if self._epilogue:
            stages = self._epilogue.stages
            out.line(f"doccc::Ring<{stages}> residual_ring{{{self._barriers(2 * stages)}}};")
            creations.append(f"residual_ring.create({self.context.layout.threads // WARP});")
        return creations

    def _copy(self) -> None:
        context, out, step = self.context, self.context.out, self._steps.axis
        weight_bytes = self._weights.nest.buffer.most_bytes * upper(step.extent)
        are_constant = is_constant(self._weights.nest.value)  # or else a kernel has just widened them
        if not are_constant:
            out.line("launch.wait_for_inputs();")
        out.line(f"doccc::arrive_expecting(weights_arrived, {weight_bytes});")
        with context.loop(step, ROLLED):
            context.bind(self._tiles.axis, "doccc::block_index()")
            self.name_tiles([self._weights], str(step))
            emit_tma_copy(context, self._weights, self._map_of(self._weights), "weights_arrived")
        if are_constant:
            out.line("launch.wait_for_inputs();")
        with self._each_tile():
            with context.loop(step, ROLLED):
                self._fill("ring", [self._left])
            if self._residuals:
                self._fill("residual_ring", self._residuals)

    def _fill(self, ring: str, copies: Sequence[Tile]) -> None:
        self.context.out.line(f"{ring}.begin_filling({sum(copy.nest.buffer.most_bytes for copy in copies)});")
        self._start_copies(copies, ring)
        self.context.out.line(f"{ring}.advance();")

    def _consume(self) -> None:
        nests = (statement for statement in self._tiles.body if isinstance(statement, Nest))
        kept = [nest for nest in nests if nest.reads and is_constant(nest.value) and not self._varies(nest)]
        self.declare_locals(kept)
        with self.context.out.block():
            self.context.bind(self._tiles.axis, "doccc::block_index()")
            self.emit(kept)
        self.context.out.line("doccc::wait(weights_arrived, 0);")
        with self._each_tile():
            self._compute([statement for statement in self._tiles.body if statement not in kept])

    def _name_factors(self) -> None:
        self.name_tiles([self._left], "ring.stage")
        self.name_tiles([self._weights], str(self._steps.axis))

    def loop(self, loop: Loop) -> None:
        if loop is not self._epilogue:
            super().loop(loop)
            return
        out, rest = self.context.out, [each for each in loop.body if each not in self._residuals]
        self.name_tiles(self._residuals, "residual_ring.stage")
        self.declare_locals(rest)
        out.line("residual_ring.wait_until_full();")
        self.emit(rest)
        out.line("residual_ring.release_by_warp();")
        out.line("residual_ring.advance();")
