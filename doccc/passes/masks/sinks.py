"""Brings two more spellings of attention's softmax to the plain one.

A sink is one more logit, which is joined to the scores and whose weight is dropped after the softmax. It only
adds a term to the total, so the other nests need not range over it:

    softmax(concat(x, sink))[:-1] = exp(x - max(x)) / (sum(exp(x - max(x))) + exp(sink - max(x)))

That term overflows only where the sink is so far above the scores that all their weights vanish anyway.

Some models also subtract each row's maximum before a softmax, which does that itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from doccc.analysis.softmax_chains import softmax_chains
from doccc.ir.addressing import within
from doccc.ir.expr import Apply, Expr, Load, apply, load
from doccc.ir.index import Axis, Index
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Program
from doccc.ir.transform import Names, map_loads, reindex, result_of
from doccc.ir.traversal import axes_in, postorder, substitute_axes
from doccc.passes.inline import with_inlined

_NESTS = 6  # of a softmax


@dataclass(frozen=True)
class _Softmax:
    """Some nests of a `chain`, whose later ones see only its weights. `keys` is a dimension of those."""

    chain: Sequence[Nest]
    row_max: Nest
    shift: Nest
    exponentials: Nest
    total: Nest
    keys: int

    @property
    def whole_maps(self) -> dict[str, Nest]:
        """The chain's maps that have an element for each logit."""
        shape = self.exponentials.buffer.shape
        return {n.buffer.name: n for n in self.chain if n.buffer.shape == shape and not n.combiner}


def plain_softmaxes(program: Program) -> Program:
    """The same program if it has nothing to change."""
    names = Names(program)
    changes: dict[str, list[Nest]] = {}
    for chain in softmax_chains(program):
        found = (_softmax_at(chain, start, program) for start in range(1, len(chain) - _NESTS))
        if softmax := next(filter(None, found), None):
            changes |= _without_own_shift(softmax, program) or _without_sink(softmax, names)
    if not changes:
        return program
    return program.with_nests(new for nest in program.nests for new in changes.get(nest.buffer.name, [nest]))


def _softmax_at(chain: Sequence[Nest], start: int, program: Program) -> _Softmax | None:
    """Matches the nests that the front ends write for a softmax."""
    row_max, shift, exponentials, total, scale, weights = nests = chain[start : start + _NESTS]
    if [nest.combiner for nest in nests] != [Op.MAX, None, None, Op.ADD, None, None]:
        return None
    readers = [list(program.readers(nest)) for nest in nests[:-1]]
    if readers != [[shift], [exponentials], [total, weights], [scale], [weights]]:
        return None
    term, sums, dtype = total.value, result_of(total), total.value.dtype
    if not (isinstance(term, Load) and len(total.over) == 1 and total.over[0] in term.indices):
        return None
    keys = term.indices.index(total.over[0])

    def of_row(nest: Nest, element: Load) -> Expr:
        return nest.buffer[(*element.indices[:keys], *element.indices[keys + 1 :])]

    def is_normalized(element: Load) -> bool:
        weight, nodes = element * of_row(scale, element), postorder(weights.value)
        return [node for node in nodes if set(node.operands) & set(weight.operands)] == [weight]

    own = [read for read in weights.reads if read.buffer in (exponentials.buffer, scale.buffer)]
    is_softmax = (
        term.indices == (*total.axes[:keys], *total.over, *total.axes[keys:])
        and shift.value is apply(Op.MAX, result_of(row_max), float(np.finfo(dtype.numpy).min))
        and _inlined(total, exponentials) is apply(Op.EXP, row_max.value - of_row(shift, term))
        and scale.value in (1 / sums, 1 / apply(Op.MAX, sums, 1))
        and len(own) == 2
        and any(isinstance(r, Load) and r.buffer == exponentials.buffer and is_normalized(r) for r in own)
    )
    return _Softmax(chain, row_max, shift, exponentials, total, keys) if is_softmax else None


def _inlined(nest: Nest, producer: Nest) -> Expr:
    return with_inlined(nest, {producer.buffer.name: producer}).value


def _without_own_shift(softmax: _Softmax, program: Program) -> dict[str, list[Nest]]:
    logit = softmax.row_max.value
    logits = softmax.whole_maps.get(logit.buffer.name) if isinstance(logit, Load) else None
    if not logits or list(program.readers(logits)) != [softmax.row_max, softmax.exponentials]:
        return {}
    maxima = {nest.buffer.name for nest in softmax.chain if nest.combiner is Op.MAX}
    match logits.value:
        case Apply(op=Op.SUB, arguments=(Load() as plain, Load() as largest)) if (
            largest.buffer.name in maxima
        ):
            is_whole = logit is substitute_axes(result_of(logits), _axes_of_total(softmax))
            if is_whole and logits.axes[softmax.keys] not in axes_in(largest):
                return {logits.buffer.name: [replace(logits, value=plain)]}
    return {}


def _axes_of_total(softmax: _Softmax) -> dict[Axis, Index]:
    """What the total calls each axis of the exponentials."""
    return dict(zip(softmax.exponentials.axes, softmax.total.reads[0].indices, strict=True))


def _without_sink(softmax: _Softmax, names: Names) -> dict[str, list[Nest]]:
    """The sink may be the last logit or the first."""
    (key,), inside = softmax.total.over, {nest.buffer.name for nest in softmax.chain}
    for sink, first in ((key.extent - 1, 0), (0, 1)):
        term = replace(softmax.total, value=substitute_axes(softmax.total.value, {key: sink}))
        for producer in reversed(softmax.whole_maps.values()):
            term = replace(term, value=_inlined(term, producer))
        is_sink = {read.buffer.name for read in term.reads} & inside == {softmax.shift.buffer.name}
        if is_sink and (changes := _for_keys(softmax, first, Axis(key.name, key.extent - 1))):
            (total,) = changes[softmax.total.buffer.name]
            of_keys = replace(total, buffer=replace(total.buffer, name=names.fresh("total")))
            whole = replace(total, value=result_of(of_keys) + term.value, over=(), combiner=None)
            return changes | {total.buffer.name: [of_keys, whole]}
    return {}


def _for_keys(softmax: _Softmax, first: int, key: Axis) -> dict[str, list[Nest]]:
    """The chain for only as many keys as `key` has, from the `first`, unless some nest needs another."""
    keys, shape, maps = softmax.keys, softmax.exponentials.buffer.shape, softmax.whole_maps
    narrow = (*shape[:keys], key.extent, *shape[keys + 1 :])

    def moved(read: Load) -> Expr:
        if read.buffer.name not in maps or read.buffer.shape != shape:
            return read
        indices = [index - first * (d == keys) for d, index in enumerate(read.indices)]
        return load(replace(read.buffer, shape=narrow), indices, read.guard, read.fill.value)

    def for_keys(nest: Nest) -> Nest:
        if nest in (softmax.row_max, softmax.total):
            nest = reindex(nest, {nest.over[0]: key + first}, nest.axes, [key])
        elif nest.buffer.name in maps:
            axes = tuple(Axis(axis.name, size) for axis, size in zip(nest.axes, narrow, strict=True))
            value = substitute_axes(nest.value, {nest.axes[keys]: axes[keys] + first})
            nest = Nest(axes, replace(nest.buffer, shape=narrow), axes, value, sources=nest.sources)
        return map_loads(nest, moved)

    nests = list(map(for_keys, softmax.chain))
    reads = (read for nest in nests for read in nest.reads if read.buffer.name in maps)
    if any(not isinstance(r, Load) or r.buffer.shape != narrow or within(r.indices, narrow) for r in reads):
        return {}
    return {nest.buffer.name: [nest] for nest in nests}
