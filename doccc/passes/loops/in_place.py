"""Makes every store one that can be carried out in place, point by point and in any order."""

from collections.abc import Iterator
from dataclasses import replace

from doccc.analysis.dependence import overwritten_reads
from doccc.analysis.facts import Facts
from doccc.analysis.liveness import Place, fills
from doccc.ir.addressing import extents, volume
from doccc.ir.expr import Expr, Load
from doccc.ir.imperative import Body, Statement, allocate
from doccc.ir.index import upper
from doccc.ir.nests import Nest
from doccc.ir.transform import result_of
from doccc.ir.traversal import accesses, axes_in, replace_nodes, with_operands
from doccc.ir.updates import copy_of, with_destination
from doccc.passes.loops.indices import stays_in_bounds
from doccc.passes.loops.rewriting import Fresh


def without_updates(body: Body, _: Place) -> Body:
    """The operator library's pure update is a copy and a store into it. The copy is mostly coalesced away."""

    def stores(statement: Statement) -> Iterator[Statement]:
        if not (isinstance(statement, Nest) and statement.update):
            yield statement
            return
        if not (destination := statement.destination):
            yield allocate(statement.buffer, statement.source)
        elif destination.name != statement.buffer.name:
            yield copy_of(destination, statement.buffer.name, statement.sources)
        if statement.scatter:
            yield with_destination(statement, statement.buffer)
        else:
            yield replace(statement, value=statement.update.new)

    return tuple(store for statement in body for store in stores(statement))


def stage_overlaps(body: Body, place: Place, fresh: Fresh) -> Body:
    """A nest that would overwrite its own operands first keeps those, or its results, in a temporary."""
    result: list[Statement] = []
    for statement in body:
        result += _staged(statement, place.facts, fresh) if isinstance(statement, Nest) else [statement]
    return tuple(result)


def _staged(nest: Nest, facts: Facts, fresh: Fresh) -> list[Nest]:
    def kept(value: Expr) -> Nest:
        axes = tuple(axis for axis in nest.axes if axis in axes_in(value))
        return Nest(axes, fresh.buffer("kept", extents(axes), value.dtype), axes, value, sources=nest.sources)

    reads = overwritten_reads(nest, facts)
    if not reads and (not nest.combiner or (fills(nest) and nest.indices == nest.axes)):
        return [nest]
    if (stores := nest.scatter) and stores.old:
        operands = (stores.new, stores.mask, *stores.old.operands)
        copies = {value: kept(value) for value in operands if not set(reads).isdisjoint(accesses(value))}
        new, mask, position = (result_of(copies[value]) if value in copies else value for value in operands)
        old = with_operands(stores.old, [position])
        return [*copies.values(), replace(nest, value=with_operands(stores, (new, mask, old)))]
    if not nest.combiner and all(isinstance(read, Load) for read in reads):
        copies = {read: kept(read) for read in reads}
        is_smaller = sum(upper(copy.buffer.size) for copy in copies.values()) < upper(volume(nest.axes))
        if is_smaller and stays_in_bounds(tuple(copies.values()), facts):
            value = replace_nodes(nest.value, {read: result_of(copy) for read, copy in copies.items()})
            return [*copies.values(), replace(nest, value=value)]
    return through_temporary(nest, fresh)


def through_temporary(nest: Nest, fresh: Fresh) -> list[Nest]:
    """The nest, storing into a new buffer, and a copy from there."""
    results = replace(
        nest, buffer=fresh.buffer("new", extents(nest.axes), nest.value.dtype), indices=nest.axes
    )
    return [results, Nest(nest.axes, nest.buffer, nest.indices, result_of(results), sources=nest.sources)]
