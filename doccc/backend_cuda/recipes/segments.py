"""Combines a scatter's terms in an order that the positions alone decide: a segmented reduction.

A stable sort by position puts the terms of each element side by side, as one run. A thread then goes through
a chunk of the sorted terms, and combines each run that ends inside its chunk into the destination. No two
threads do that for one element. What it holds at the chunk's end is a term of the next kernel, which does the
same with a sixteenth as many. So the time does not depend on how the positions are spread, and a long sum is
a tree.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import flat_copy
from doccc.backend_cuda.recipes.sort import in_default_sort
from doccc.ir.addressing import stride, volume
from doccc.ir.expr import (
    Buffer,
    Collisions,
    Expr,
    Gather,
    Load,
    apply,
    cast,
    holds,
    index_value,
    update,
    where,
)
from doccc.ir.index import Axis, Index, axes_of, ceil_div, minimum, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op, identity
from doccc.ir.primitives import RowFunction
from doccc.ir.program import Loop, Stmt
from doccc.ir.transform import define, primitive_nest, result_of
from doccc.ir.traversal import accesses, axes_in, indices_in, postorder, replace_nodes, substitute_axes
from doccc.ir.types import DType
from doccc.schedule.scatters import ScatterProblem
from doccc.schedule.tiling import Span

_CHUNK = 16

Kernel = Callable[[Sequence[Nest]], Loop]
"""Shares out the points of some nests among threads."""


@dataclass(frozen=True)
class _Terms:
    """Terms in the order of their positions. Both are expressions of the axis `term`."""

    term: Axis
    position: Expr
    value: Expr

    def at(self, expression: Expr, number: Index) -> Expr:
        """Past the end, the last term stands in."""
        return substitute_axes(expression, {self.term: minimum(number, self.term.extent - 1)})


def in_sorted_runs(
    problem: ScatterProblem[Chip], by_vectors: Kernel, by_elements: Kernel
) -> tuple[Stmt, ...]:
    stores = problem.stores
    assert stores.combiner
    term = Axis("term", volume(problem.colliding))
    flat = Span(problem.colliding, term).mapping
    value = where(stores.mask, stores.new, _neutral(stores.combiner, stores.dtype))
    terms = _Terms(term, *(substitute_axes(each, flat) for each in (problem.target.position, value)))
    batch = [axis for axis in problem.independent if axis in axes_in(terms.position)]
    columns = [axis for axis in problem.independent if axis not in batch]

    kernels: list[Stmt] = []
    if stores.collisions is not Collisions.ADJACENT:
        order, position = _sorted(problem, terms, batch, by_elements, kernels)
        if not (in_order := _in_order(terms.value, term, order)):
            staged = flat_copy("staged", [*batch, term, *columns], terms.value)
            kernels.append(by_vectors([staged]))
            in_order = _in_order(result_of(staged), term, order)
            assert in_order
        terms = _Terms(term, position, in_order)

    while True:
        chunk = Axis("chunk", ceil_div(terms.term.extent, _CHUNK))
        is_last = upper(chunk.extent) <= 1
        nests, total = _chunk(problem, terms, chunk, [*batch, chunk, *columns], is_last)
        if is_last:
            return (*kernels, by_vectors(nests))
        carried = flat_copy(f"carried{len(kernels)}", nests[0].axes, total)
        kernels.append(by_vectors([*nests, carried]))
        term = Axis("term", chunk.extent)
        value = substitute_axes(result_of(carried), {chunk: term})
        terms = _Terms(term, terms.at(terms.position, term * _CHUNK + _CHUNK - 1), value)


def _sorted(
    problem: ScatterProblem[Chip], terms: _Terms, batch: Sequence[Axis], kernel: Kernel, kernels: list[Stmt]
) -> tuple[Expr, Expr]:
    """Adds the kernels that sort. Gives, for each term in sorted order, its old number and its position.

    A sort makes a pass for each byte of its keys. Positions out of range share one key, and fault later.
    """
    limit, axes = problem.target.limit, [*batch, terms.term]
    dtype = next(t for t in (DType.U8, DType.U16, DType.U32, DType.U64) if upper(limit) <= t.highest)
    key = apply(Op.MIN, cast(terms.position, DType.U64), cast(index_value(limit), DType.U64))
    keys = flat_copy("keys", axes, cast(key, dtype))
    rows = (volume(batch), terms.term.extent, 1)
    order = Buffer("order", keys.buffer.shape, DType.I64)
    sort = primitive_nest(RowFunction.ARGSORT, replace(keys.buffer, shape=rows), replace(order, shape=rows))
    number = order[keys.indices]
    sorted_key = _in_order(result_of(keys), terms.term, number)
    assert sorted_key
    sorted_keys = flat_copy("sorted_keys", axes, sorted_key)
    kernels += [kernel([keys]), *in_default_sort(sort, problem.chip), kernel([sorted_keys])]
    return number, cast(result_of(sorted_keys), DType.I64)


def _chunk(
    problem: ScatterProblem[Chip], terms: _Terms, chunk: Axis, axes: Sequence[Axis], is_last: bool
) -> tuple[list[Nest], Expr]:
    """The nests for one chunk, and the total of its last run. All terms are loaded before the first store."""
    combiner, target = problem.stores.combiner, problem.target
    assert combiner
    numbers = [chunk * _CHUNK + n for n in range(min(_CHUNK, upper(terms.term.extent)))]
    positions = [terms.at(terms.position, number) for number in numbers]
    totals: list[Nest] = []
    for n, number in enumerate(numbers):
        exists = holds([terms.term.extent - 1 - number])
        total = where(exists, terms.at(terms.value, number), _neutral(combiner, terms.value.dtype))
        if totals:
            goes_on = apply(Op.EQ, positions[n], positions[n - 1])
            total = where(goes_on, apply(combiner, result_of(totals[-1]), total), total)
        totals.append(define(f"total{n}", axes, total))

    stores = []
    for n, running in enumerate(totals if is_last else totals[:-1]):
        ends = apply(Op.NOT, apply(Op.EQ, *positions[n : n + 2])) if n + 1 < len(totals) else None
        old = Gather(target.buffer, target.indices, 0, target.step, target.limit, positions[n])
        store = update(old, apply(combiner, old, result_of(running)), ends, None, Collisions.NONE)
        stores.append(replace(problem.nest, axes=tuple(axes), value=store))
    return [*totals, *stores], result_of(totals[-1])


def _neutral(combiner: Op, dtype: DType) -> float:
    """Adding 0.0 would turn -0.0 into 0.0."""
    return -0.0 if combiner is Op.ADD and dtype.is_float else identity(combiner, dtype)


def _in_order(value: Expr, term: Axis, number: Expr) -> Expr | None:
    """`value` at the term that the data give as `number`, if only its loads need to know."""
    gathers: dict[Expr, Expr] = {}
    for read in accesses(value):
        if not isinstance(read, Load) or read.guard or term not in axes_of(read.address):
            continue
        if (step := stride(read.address, term)) is not None:
            first = substitute(read.address, {term: 0})
            gathers[read] = Gather(read.buffer, (first,), 0, step, term.extent, number)
    others = (index for node in postorder(value) if node not in gathers for index in indices_in(node))
    return None if term in axes_of(*others) else replace_nodes(value, gathers)
