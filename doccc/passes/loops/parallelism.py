"""Looks for a parallel loop in each large serial one, from the outermost inwards."""

from dataclasses import dataclass, replace
from functools import partial

from doccc.analysis.dependence import is_parallel
from doccc.analysis.liveness import Place, live_before
from doccc.ir.imperative import Body, For, bodies_of
from doccc.passes.loops import costs
from doccc.passes.loops.costs import Sizes, has_few_large_steps, holds_launches, is_shared_out
from doccc.passes.loops.lanes import around
from doccc.passes.loops.partial_results import with_partial_results
from doccc.passes.loops.rewriting import Fresh, with_bodies
from doccc.passes.loops.sweeps import in_one_sweep, scatter_as_loop


@dataclass(frozen=True)
class Parallelizer:
    """`keeps_sums` says that the target does best where each of its cores has sums of its own."""

    fresh: Fresh
    keeps_sums: bool

    def body(self, body: Body, place: Place, sizes: Sizes) -> Body:
        sizes = sizes.within(body)
        position = 0
        while position < len(body):
            change = self._of_control if bodies_of(body[position]) else self._of_nest
            span, statements = change(body, position, place, sizes)
            body = (*body[: span.start], *statements, *body[span.stop :])
            position = span.start + len(statements)
        return body

    def _of_control(self, body: Body, position: int, place: Place, sizes: Sizes) -> tuple[range, Body]:
        """The statements around `position` that give way to others, and those."""
        statement, alone = body[position], range(position, position + 1)
        at, inner_sizes = place.of_each(body)[position], sizes.inside(statement)
        if isinstance(statement, For) and is_shared_out(statement, at, sizes):
            return alone, (statement,)
        if isinstance(statement, For) and not is_parallel(statement, at):
            is_large = sizes.work((statement,)) >= costs.WORTH_A_LAUNCH
            found = around(body, position, place, self.fresh) if is_large else None
            if found and not has_few_large_steps(found[1], at, sizes):
                return found[0], (found[1],)
            has_no_other = not holds_launches(statement.body, at.inside(statement), inner_sizes)
            if has_no_other and (parts := with_partial_results(statement, at, sizes, self.fresh)):
                return alone, parts
        inner = partial(self.body, sizes=inner_sizes)
        return alone, (with_bodies(statement, inner, at.of_bodies(statement)),)

    def _of_nest(self, body: Body, position: int, place: Place, sizes: Sizes) -> tuple[range, Body]:
        alone = range(position, position + 1)
        if not self.keeps_sums:
            return alone, (body[position],)
        loop = scatter_as_loop(body[position], self.fresh)
        if found := (alone, (), loop, ()) if loop else in_one_sweep(body, position, self.fresh):
            span, before, loop, after = found
            at = replace(place, live=live_before((*after, *body[span.stop :]), place.live))
            if parts := with_partial_results(loop, at, sizes, self.fresh):
                return span, (*before, *parts, *after)
        return alone, (body[position],)
