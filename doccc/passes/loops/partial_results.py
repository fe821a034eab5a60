"""Makes a loop parallel that only its sums keep serial, but that cannot be raised to a reduction.

An energy over all pairs is such a loop, since its rows differ in length. A fixed number of workers each take
some iterations and accumulate into a copy of their own, and a reduction then combines the copies. So the
order of the additions does not depend on the number of cores.
"""

from functools import partial

from doccc.analysis.dependence import serializing, target_of
from doccc.analysis.liveness import Place, dims_used, reads_of
from doccc.ir.addressing import dims_in
from doccc.ir.expr import Buffer, const
from doccc.ir.imperative import Body, For, Statement, walk
from doccc.ir.index import Axis, ceil_div, minimum, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op, identity
from doccc.ir.transform import axes_for, replace_buffers
from doccc.ir.traversal import accesses
from doccc.passes.loops import costs
from doccc.passes.loops.costs import LONGEST_COUNT, Sizes
from doccc.passes.loops.reductions import spelled_out, split_term
from doccc.passes.loops.rewriting import Fresh, body_at, map_nests

_FEWEST_WORKERS, _MOST_WORKERS = 4, 1 << 14
_WORK_PER_ELEMENT = 128  # of a worker's copies, to pay for filling and storing them
_MOST_ELEMENTS = 1 << 22  # in all the copies
_UNBOUNDED_ELEMENTS = 1 << 12  # likewise, for a loop that may well be short


def with_partial_results(loop: For, place: Place, sizes: Sizes, fresh: Fresh) -> Body | None:
    is_bounded, work = upper(loop.count) <= LONGEST_COUNT, sizes.work((loop,))
    if (
        loop.condition
        or (is_bounded and work < costs.WORTH_A_LAUNCH)
        or loop.counter not in dims_used(loop.body)
    ):
        return None
    combiners = _accumulators(loop, place)
    elements = sum(upper(buffer.size) for buffer in combiners)
    room = min(work // _WORK_PER_ELEMENT, _MOST_ELEMENTS) if is_bounded else _UNBOUNDED_ELEMENTS
    workers = min(room // max(elements, 1), _MOST_WORKERS, upper(loop.count))
    if not elements or workers < _FEWEST_WORKERS:
        return None
    if is_bounded:
        length = ceil_div(upper(loop.count), workers)
        workers = ceil_div(upper(loop.count), length)
    worker = fresh.counter(workers)
    count = (
        minimum(length, loop.count - worker * length)
        if is_bounded
        else ceil_div(loop.count - worker, workers)
    )
    turn = fresh.counter(count)
    own = {buffer.name: fresh.buffer("own", buffer.shape, buffer.dtype) for buffer in combiners}
    body = map_nests(loop.body, partial(replace_buffers, buffers=own))
    body = body_at(body, {loop.counter: worker * length + turn if is_bounded else turn * workers + worker})

    starts, ends = [], []
    totals: list[Statement] = []
    sources = (loop.source,) if loop.source else ()
    for buffer, combiner in combiners.items():
        axes, each, copy = axes_for(buffer.shape), Axis("r0", workers), own[buffer.name]
        parts = fresh.buffer("parts", (workers, *buffer.shape), buffer.dtype)
        starts.append(
            Nest(axes, copy, axes, const(identity(combiner, buffer.dtype), buffer.dtype), sources=sources)
        )
        ends.append(Nest(axes, parts, (worker, *axes), copy[axes], sources=sources))
        total = Nest(
            axes, buffer, axes, parts[(each, *axes)], (each,), combiner, accumulates=True, sources=sources
        )
        totals += spelled_out(total, fresh)
    return For(worker, workers, (*starts, For(turn, count, body), *ends), source=loop.source), *totals


def _accumulators(loop: For, place: Place) -> dict[Buffer, Op]:
    """Each buffer that carries a dependence, with its combiner; or none, unless all only accumulate."""
    combiners: dict[Buffer, Op] = {}
    names: set[str] = set()
    for buffer in (dependence.earlier.buffer for dependence in serializing(loop, place)):
        if buffer.name in names:
            continue
        names.add(buffer.name)
        users = (statement for statement in walk(loop.body) if _touches(statement, buffer.name))
        combiner, *others = {_combiner_of(statement, buffer) for statement in users}
        if others or not combiner or dims_in(*buffer.shape) or buffer.dtype is not buffer.dtype.value_type:
            return {}
        combiners[buffer] = combiner
    return combiners


def _touches(statement: Statement, name: str) -> bool:
    is_written = isinstance(statement, Nest) and statement.buffer.name == name
    return is_written or any(read.buffer.name == name for read in reads_of(statement))


def _combiner_of(statement: Statement, buffer: Buffer) -> Op | None:
    if not isinstance(statement, Nest) or statement.buffer.name != buffer.name or statement.combiner:
        return None
    if stores := statement.scatter:
        reads_own = any(read.buffer.name == buffer.name for read in statement.operands)
        return None if reads_own else stores.combiner
    combiner, term = split_term(statement.value, target_of(statement)) or (None, statement.value)
    return None if any(read.buffer.name == buffer.name for read in accesses(term)) else combiner
