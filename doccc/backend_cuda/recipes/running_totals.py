"""Several reductions over the same terms in one loop, so that their data are loaded once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

from doccc.ir.expr import Expr, Load, apply, cast, const, holds, where
from doccc.ir.index import Axis, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import identity
from doccc.ir.program import Loop, LoopKind, Stmt
from doccc.ir.transform import define, guarded, map_loads, result_of
from doccc.ir.traversal import axes_in, substitute_axes
from doccc.ir.types import DType
from doccc.schedule.summation import BLOCK, rounded_terms
from doccc.schedule.tiling import Span, mapping_of


@dataclass(frozen=True)
class RunningTotal:
    """A thread's share of `reduction`: the nests that start it, add a step to it, and total the block."""

    reduction: Nest
    start: Nest
    update: Nest
    total: Nest

    @classmethod
    def of(cls, nest: Nest, tile: Sequence[Axis], results: Span, turns: Sequence[Span], step: Axis) -> Self:
        """Of the tile's two axes, one runs through the `results`, and one through each turn's terms."""
        combiner, name = nest.combiner, nest.buffer.name
        assert combiner
        of_step = reduce(partial(apply, combiner), (_term(nest, results, turn) for turn in turns))
        dtype = DType.F64 if rounded_terms(nest) and upper(step.extent) > BLOCK else nest.value.dtype
        start = define(f"{name}_own", tile, const(identity(combiner, dtype), dtype))
        combined = apply(combiner, result_of(start), cast(of_step, dtype))
        kept, reduced = tile if tile[0] is results.inner else reversed(tile)
        total = define(f"{name}_block", [kept], result_of(start), over=[reduced], combiner=combiner)
        return cls(nest, start, replace(start, value=combined, guard=results.guard), total)

    @property
    def name(self) -> str:
        return self.reduction.buffer.name

    def of_block(self, *outer: Axis) -> Nest:
        """Stands for `total` among nests that are not yet tiled."""
        return define(self.total.buffer.name, (*outer, *self.reduction.axes), self.total.value)

    def of_shares(self, stored: Expr, share: Axis) -> Nest:
        nest = self.reduction
        return define(f"{self.name}_all", nest.axes, stored, over=[share], combiner=nest.combiner)

    def rounded(self, total: Nest) -> Nest:
        return define(self.name, self.reduction.axes, cast(result_of(total), self.reduction.value.dtype))


def in_one_loop(accumulators: Sequence[RunningTotal], step: Axis) -> tuple[Stmt, ...]:
    steps = Loop(step, LoopKind.SERIAL, tuple(each.update for each in accumulators))
    return *(each.start for each in accumulators), steps, *(each.total for each in accumulators)


def _term(reduction: Nest, results: Span, turn: Span) -> Expr:
    """Past the last term it changes nothing. Loads that all terms share need no guard, and are made once."""
    assert reduction.combiner
    mapping = mapping_of([results, turn])

    def placed(read: Load) -> Expr:
        moved = substitute_axes(read, mapping)
        return moved if axes_in(read).isdisjoint(reduction.over) else guarded(moved, turn.guard, 0)

    value = substitute_axes(map_loads(reduction, placed).value, mapping)
    return where(holds(turn.guard), value, identity(reduction.combiner, value.dtype))
