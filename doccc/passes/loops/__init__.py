"""From loops as the user wrote them to canonical regions.

All loops that can be are raised to nests, on which the other passes and the recipes then work as they do on
a model's. `placement` gives the loops that remain to the host, or to kernels of their own.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from doccc.analysis.facts import Facts
from doccc.analysis.liveness import Place, is_allocation
from doccc.ir.addressing import dims_in
from doccc.ir.imperative import Body, imperative_program, statements_of
from doccc.ir.index import Index
from doccc.ir.nests import Nest
from doccc.ir.program import Program
from doccc.passes.fusion import FusionLimits
from doccc.passes.loops.costs import Sizes
from doccc.passes.loops.in_place import stage_overlaps, without_updates
from doccc.passes.loops.indices import guard_checks, simplify_indices, version_loops
from doccc.passes.loops.parallelism import Parallelizer
from doccc.passes.loops.placement import place_statements
from doccc.passes.loops.raising import raise_loops
from doccc.passes.loops.reductions import apart, mirrored, unrolled, without_start
from doccc.passes.loops.remarks import remarks_on_loops
from doccc.passes.loops.rewriting import Fresh, from_inside_out
from doccc.passes.loops.segments import Optimizer, as_pure
from doccc.passes.loops.strides import order_temporaries
from doccc.passes.loops.temporaries import tidy


def lower_loops(
    program: Program,
    limits: FusionLimits,
    optimize: Optimizer,
    observed: Optimizer,
    observe: Callable[[str, Program], Program],
) -> Program:
    """Both optimizers are the passes for pure programs. Only `observed` shows its stages."""
    fresh, place, written = Fresh(program), _end_of(program), statements_of(program)
    body = from_inside_out(_normalized(program, written, fresh), place, partial(stage_overlaps, fresh=fresh))
    if limits.skips_unread:
        body = from_inside_out(body, place, lambda own, _: _each_nest(own, partial(mirrored, fresh=fresh)))
    body = Parallelizer(fresh, limits.keeps_sums).body(body, place, Sizes(frozenset(program.signature.dims)))
    body = from_inside_out(body, place, guard_checks)
    remarks = remarks_on_loops(written, body, place, program.signature)
    program = replace(program, remarks=(*program.remarks, *remarks))
    observe("loops", imperative_program(program.signature, body, program.constants))
    return observe("placement", place_statements(program, body, place, fresh, optimize, observed))


def pure_nests(program: Program) -> Program | None:
    """The imperative program as a front end's pure nests, if no loop or branch is left once it is raised.

    It must write none of its inputs.
    """
    fresh, place, signature = Fresh(program), _end_of(program), program.signature
    body = stage_overlaps(_normalized(program, statements_of(program), fresh), place, fresh)
    nests = [
        replace(each, guard=()) if is_allocation(each) else each for each in body if isinstance(each, Nest)
    ]
    if len(nests) < len(body) or signature.read_only != {port.storage for port in signature.inputs}:
        return None
    pure = as_pure(nests, place.live, signature.dims, program.constants, fresh)
    checks = {port.storage for port in pure.signature.outputs} - signature.storages
    return replace(pure, signature=replace(signature, inner_dims=()), barriers=pure.barriers | checks)


def _each_nest(body: Body, change: Callable[[Nest], Iterable[Nest]]) -> Body:
    return tuple(part for each in body for part in (change(each) if isinstance(each, Nest) else [each]))


def _end_of(program: Program) -> Place:
    return Place(Facts(), program.signature.storages)


def _normalized(program: Program, body: Body, fresh: Fresh) -> Body:
    place = _end_of(program)
    sizes = (size for port in program.signature.outputs for size in port.shape)
    kept = frozenset[Index](dims_in(*sizes))
    tidied = partial(tidy, kept=kept)

    def raised(own: Body, at: Place) -> Body:
        own = tidied(own, at)
        parts = raise_loops(own, at, fresh)
        return own if parts == own else tidied(parts, at)

    def finished(own: Body, at: Place) -> Body:
        parts = _each_nest(own, lambda nest: apart(unrolled(without_start(nest)), fresh))
        return order_temporaries(own if parts == own else tidied(parts, at), at)

    body = from_inside_out(simplify_indices(body, place.facts, kept), place, without_updates)
    body = simplify_indices(from_inside_out(body, place, tidied), place.facts, kept)
    body = from_inside_out(version_loops(body, place, fresh), place, raised)
    return from_inside_out(body, place, finished)
