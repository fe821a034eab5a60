"""Brings attention's logits into one form, however the model spelled its mask and its position bias.

    logits[query, key] = where(holds(visible), f(scores[query, key], bias[key - query], data), -inf)

Whatever the model computes for each pair of a query and a key is moved into that one nest, so no buffer grows
with the square of the length. `visible` has the conditions on positions that a key must meet to count. From
them a recipe finds the tiles that it may skip.
"""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from doccc.analysis.softmax_chains import softmax_chains
from doccc.ir.expr import Expr, Load, holds, where
from doccc.ir.index import Axis, axes_of
from doccc.ir.kinds import exponentiates
from doccc.ir.nests import Nest, merged_sources
from doccc.ir.operations import Op
from doccc.ir.program import Program
from doccc.ir.transform import Names, define, inlined, map_loads, may_fault
from doccc.ir.traversal import accesses, axes_in, postorder, replace_nodes, substitute_axes
from doccc.passes.masks.distances import Distances
from doccc.passes.masks.formulas import Formulas
from doccc.passes.masks.hiding import split_mask

_LARGEST_LOGIT = 400  # operations


def normalize_masks(program: Program) -> Program:
    names = Names(program)
    distances = Distances(dict(program.constants), names)
    formulas = Formulas(program, distances.constants)
    plain = (nest for nest in program.nests if not (nest.combiner or nest.update or nest.primitive))
    maps = {nest.buffer.name: nest for nest in plain}
    changes: dict[str, list[Nest]] = {}
    for chain in softmax_chains(program):
        if any(map(exponentiates, chain)):
            changes |= _normalized(chain, maps, formulas, distances, names)
    if not changes:
        return program
    nests = (new for nest in program.nests for new in changes.get(nest.buffer.name, [nest]))
    return program.with_nests(nests, distances.constants)


def _normalized(
    chain: Sequence[Nest], maps: Mapping[str, Nest], formulas: Formulas, distances: Distances, names: Names
) -> dict[str, list[Nest]]:
    """The nests that take the places of some of the chain's."""
    scores, row_max = chain[0], next(nest for nest in chain if nest.combiner is Op.MAX)
    logit = row_max.value
    if not isinstance(logit, Load) or not (original := _as_nest(logit, maps, names)):
        return {}
    pairs = zip(original.axes, logit.indices, strict=True)
    keys = {axis for axis, index in pairs if axes_of(index) & set(row_max.over)}
    inside = {nest.buffer.name: nest for nest in chain if not nest.combiner}
    logits = _with_inlined(original, inside, [])
    queries = _queries(logits.value, scores, keys)

    # A gather is moved in only if it then leaves again, for a table by distance.
    for producers in (maps, {name: nest for name, nest in maps.items() if not may_fault(nest)}):
        whole = _with_inlined(logits, producers, [queries, keys])
        value = formulas.applied(distances.without_constants(formulas.applied(whole.value), queries, keys))
        visible, value = split_mask(value, scores.buffer, keys, distances.constants)
        tables, value = distances.tabulated(value, queries, keys)
        result = replace(whole, value=where(holds(visible), value, -math.inf))
        if not may_fault(result):
            break

    if not logit.guard:
        return {result.buffer.name: [*tables, result]}

    def redirected(read: Load) -> Expr:
        if read.buffer != logit.buffer:
            return read
        is_logit = read is substitute_axes(logit, dict(zip(original.axes, read.indices, strict=True)))
        return result.buffer[read.indices] if is_logit else read

    later = chain[chain.index(row_max) :]
    changes = {nest.buffer.name: [map_loads(nest, redirected)] for nest in later}
    changes[row_max.buffer.name][:0] = [*tables, result]
    return changes


def _as_nest(logit: Load, maps: Mapping[str, Nest], names: Names) -> Nest | None:
    """The map that makes the logits. A mask that is only a guard on their load has none, and gets one."""
    if not logit.guard:
        return maps.get(logit.buffer.name)
    axes = [index for index in dict.fromkeys(logit.indices) if isinstance(index, Axis)]
    is_whole = tuple(axis.extent for axis in axes) == logit.buffer.shape and axes_in(logit) == set(axes)
    return define(names.fresh("logits"), axes, logit, logit.buffer.space) if is_whole else None


def _queries(logit: Expr, scores: Nest, keys: Set[Axis]) -> frozenset[Axis]:
    """The logit's axes along which the keys stay the same."""
    reads = [read for read in accesses(logit) if read.buffer == scores.buffer]
    if not reads:
        return frozenset()
    pairs = list(zip(scores.axes, reads[0].indices, strict=True))
    own_keys = {axis for axis, index in pairs if axes_of(index) & keys}
    shared = axes_in(*(factor for factor in scores.value.operands if axes_in(factor) & own_keys))
    return axes_of(*(index for axis, index in pairs if axis not in shared))


def _with_inlined(nest: Nest, producers: Mapping[str, Nest], groups: Sequence[Set[Axis]]) -> Nest:
    """Inlines, over and over, the producers that `nest` reads along some axis of each of the `groups`."""
    while len(postorder(nest.value)) < _LARGEST_LOGIT:
        loads = (read for read in nest.reads if isinstance(read, Load) and read.buffer.name in producers)
        chosen = {
            read: producers[read.buffer.name]
            for read in loads
            if all(axes_in(read) & group for group in groups)
            and not (read.guard and may_fault(producers[read.buffer.name]))
        }
        if not chosen:
            break
        value = replace_nodes(nest.value, {read: inlined(source, read) for read, source in chosen.items()})
        nest = replace(nest, value=value, sources=merged_sources((*chosen.values(), nest)))
    return nest
