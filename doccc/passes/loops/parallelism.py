"""Looks for a parallel loop in each large serial one, from the outermost inwards."""

from doccc.analysis.dependence import is_parallel
from doccc.analysis.liveness import Place
from doccc.ir.imperative import Body, For, bodies_of
from doccc.passes.loops import costs
from doccc.passes.loops.costs import Sizes, has_few_large_steps, holds_launches, is_shared_out
from doccc.passes.loops.lanes import around
from doccc.passes.loops.partial_results import with_partial_results
from doccc.passes.loops.rewriting import Fresh, with_inner_bodies


def parallelize(body: Body, place: Place, sizes: Sizes, fresh: Fresh) -> Body:
    sizes = sizes.within(body)
    position = 0
    while position < len(body):
        span, statements = _changed(body, position, place, sizes, fresh)
        body = (*body[: span.start], *statements, *body[span.stop :])
        position = span.start + len(statements)
    return body


def _changed(body: Body, position: int, place: Place, sizes: Sizes, fresh: Fresh) -> tuple[range, Body]:
    """The statements around `position` that give way to others, and those."""
    statement, alone = body[position], range(position, position + 1)
    if not bodies_of(statement):
        return alone, (statement,)
    at, inner_sizes = place.of_each(body)[position], sizes.inside(statement)
    if isinstance(statement, For) and is_shared_out(statement, at, sizes):
        return alone, (statement,)
    if isinstance(statement, For) and not is_parallel(statement, at):
        is_large = sizes.work((statement,)) >= costs.WORTH_A_LAUNCH
        found = around(body, position, place, fresh) if is_large else None
        if found and not has_few_large_steps(found[1], at, sizes):
            return found[0], (found[1],)
        has_no_other = not holds_launches(statement.body, at.inside(statement), inner_sizes)
        if has_no_other and (parts := with_partial_results(statement, at, sizes, fresh)):
            return alone, parts
    return alone, (
        with_inner_bodies(statement, at, lambda own, there: parallelize(own, there, inner_sizes, fresh)),
    )
