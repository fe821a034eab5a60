"""Recurrent layers: a cluster keeps the weights in its registers, and takes some rows through all steps.

A step is too short to be worth a launch, and a few blocks can wait for each other much faster than a whole
grid can. The state goes through memory, where it has to end up anyway.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import is_quick, preloaded, round_up
from doccc.backend_cuda.recipes.limits import words
from doccc.backend_cuda.schedule import WARPGROUP, CudaSchedule, entry_registers
from doccc.ir.addressing import guard_of, volume
from doccc.ir.expr import Expr, Load, Space
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.kinds import Contraction, as_contraction, is_constant
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.recurrences import Recurrence
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.transform import define, reindex, replace_buffers, result_of
from doccc.ir.traversal import accesses, axes_in
from doccc.schedule.legality import Illegal, one_of, require, within
from doccc.schedule.problems import Problem
from doccc.schedule.tiling import Span, tiled, tiled_operand

_PER_UNIT = 8  # the threads that share each sum
_VECTOR = 4
_BLOCKS = (1, 2, 4, 8)
_WARPS = (2, 4, 8, 16)
_MOST_ROWS = 4
_MOST_WEIGHTS = 256  # of a thread. Past its registers they spill.
_WORKING_REGISTERS = 56
_USABLE_SHARE = 0.85  # of the multiprocessors, since a cluster's blocks must be neighbours

# Estimates in cycles.
_LAUNCH = 3500
_CLUSTER_BARRIER = 900
_LOAD = 600
_GATE = 45


@dataclass(frozen=True)
class RecurrenceProblem(Problem[Chip]):
    """Each of the `products` gives one gate of each unit of the next state."""

    recurrence: Recurrence
    products: tuple[Contraction, ...]

    @property
    def units(self) -> tuple[Axis, ...]:
        return self.products[0].columns

    @property
    def depth(self) -> tuple[Axis, ...]:
        return self.products[0].depth


@dataclass(frozen=True)
class Recurrent(CudaSchedule[RecurrenceProblem]):
    """A cluster of so many `blocks`, each of so many `warps`, takes so many `rows` of the batch."""

    recipe = "recurrence"
    has_tiles = False
    runs_recurrences = True

    blocks: int
    warps: int
    rows: int

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(self.warps * WARP, _PER_UNIT, _VECTOR, split=self.blocks)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> RecurrenceProblem:
        if not (recurrence := region.recurrence):
            raise Illegal("it needs a recurrence")
        products = []
        for nest in (nest for nest in recurrence.nests if nest.combiner):
            product = as_contraction(nest)
            if not (product and nest.value.dtype.is_float):
                raise Illegal("it needs products of floats")
            is_written = any(read.buffer in region.outputs for read in accesses(product.right))
            is_fixed = axes_in(product.right) <= set(nest.all_axes) and not is_written
            require(is_fixed, "it needs weights that are the same for all rows and steps")
            products.append(product)
        return RecurrenceProblem(region, chip, recurrence, tuple(products))

    @classmethod
    def default(cls, problem: RecurrenceProblem) -> Self | None:
        """None if launching each step's product and map would be faster."""
        best = next(iter(cls.candidates(problem)), None)
        launches = min(len(problem.products), 2)
        return best if best and best._step_cycles(problem) < launches * _LAUNCH else None

    @classmethod
    def candidates(cls, problem: RecurrenceProblem) -> list[Self]:
        quick = is_quick(problem.region)
        sizes = itertools.product(_BLOCKS, _WARPS, range(1, _MOST_ROWS + 1))
        legal = (each for size in sizes if not (each := cls(*size, quick=quick)).why_illegal(problem))
        fitting = (each for each in legal if each.registers_needed(problem) <= entry_registers(each.layout))
        return sorted(fitting, key=lambda each: each._step_cycles(problem))

    def check(self, problem: RecurrenceProblem) -> None:
        super().check(problem)
        one_of("blocks", self.blocks, _BLOCKS if problem.chip.is_hopper else (1,))
        within("warps", self.warps, 1, _WARPS[-1])
        within("rows", self.rows, 1, _MOST_ROWS)
        require(self._weights(problem) <= _MOST_WEIGHTS, "a thread has too many weights: take more blocks")

    def registers_needed(self, problem: RecurrenceProblem) -> int:
        return _WORKING_REGISTERS + self._weights(problem) * words(problem.region)

    def _tile(self, problem: RecurrenceProblem) -> tuple[Axis, Axis]:
        """The axes over all units and over the whole depth, padded to whole turns."""
        units_at_once = self.blocks * self.layout.threads // _PER_UNIT
        unit = Axis("i", round_up(upper(volume(problem.units)), units_at_once))
        return unit, Axis("j", round_up(upper(volume(problem.depth)), _PER_UNIT * _VECTOR))

    def _weights(self, problem: RecurrenceProblem) -> int:
        """Of each thread."""
        weights = len(problem.products) * upper(volume(self._tile(problem)))
        return weights // (self.blocks * self.layout.threads)

    def _step_cycles(self, problem: RecurrenceProblem) -> float:
        """For all the rows, which may be more than the chip takes at once."""
        unit, _ = self._tile(problem)
        turns = upper(unit.extent) * _PER_UNIT // (self.blocks * self.layout.threads)
        instructions = self._weights(problem) + turns * len(problem.products) * _GATE
        work = self.rows * instructions * words(problem.region) * max(self.layout.threads / WARPGROUP, 2)
        at_once = int(problem.chip.multiprocessors * (_USABLE_SHARE if self.blocks > 1 else 1)) // self.blocks
        waves = ceil_div(ceil_div(upper(problem.recurrence.row.extent), self.rows), at_once)
        return waves * (_LOAD + work + _CLUSTER_BARRIER * (self.blocks > 1))

    def apply(self, problem: RecurrenceProblem) -> tuple[Stmt, ...]:
        recurrence, (unit, depth) = problem.recurrence, self._tile(problem)
        layout = self.bind(rows=[unit], columns=[depth])
        spans = Span(problem.units, 0, unit), Span(problem.depth, 0, depth)

        packings, weights = [], []
        for number, product in enumerate(problem.products):
            value = tiled_operand(product.right, spans)
            if is_constant(value) and all(isinstance(span.axes[0].extent, int) for span in spans):
                dtype = product.right.buffer.dtype if isinstance(product.right, Load) else None
                packings.append(define(f"packed{number}", (unit, depth), value, Space.CONSTANT, dtype))
                value = result_of(packings[-1])
            weights.append(define(f"weights{number}", (unit, depth), value))

        cluster = Axis("cluster_number", ceil_div(recurrence.row.extent, self.rows))
        states: list[Nest] = []
        accumulations: list[Nest] = []
        maps: list[Nest] = []
        for number in range(self.rows):
            row = Span((recurrence.row,), cluster * self.rows + number)
            nests = list(_for_row(recurrence, row, number))
            own: dict[Expr, Nest] = {}
            products = (nest for nest in tiled(nests, spans) if nest.combiner)
            for nest, product, held in zip(products, problem.products, weights, strict=True):
                state = tiled_operand(product.left, (row, spans[1]))
                own.setdefault(state, define(f"state{number}_{len(own)}", (depth,), state))
                accumulations.append(replace(nest, value=result_of(own[state]) * result_of(held), guard=()))
            states += own.values()
            maps += tiled((nest for nest in nests if not nest.combiner), spans)
        early, maps = preloaded(maps, layout, _WORKING_REGISTERS // 2, [Space.GLOBAL])
        steps = Loop(recurrence.time, LoopKind.RECURRENT, (*states, *early, *accumulations, *maps))
        return *packings, Loop(cluster, LoopKind.PARALLEL, (*weights, steps), layout=layout)


def _for_row(recurrence: Recurrence, row: Span, number: int) -> Iterator[Nest]:
    """A step's nests at one row, with locals of that row's own."""
    private = (nest.buffer for nest in recurrence.nests if nest.buffer.is_private)
    own = {buffer.name: replace(buffer, name=f"{buffer.name}_{number}") for buffer in private}
    for nest in recurrence.nests:
        moved = reindex(replace_buffers(nest, own), row.mapping, nest.axes, nest.over)
        yield replace(moved, guard=guard_of((*moved.guard, *row.guard)))
