"""Distributes each loop as far as its dependences allow, and raises the parts to nests.

This is Allen and Kennedy's vectorization, from the innermost loop outwards. A statement that lies on no cycle
of dependences gets the loop as one more axis, which it ranges over or reduces. A nest has no order of loops,
so all the spellings of a computation end as the same nests. What lies on a cycle stays a loop.

A temporary of the loop's gets a dimension for the iterations, which fusion takes away again. That is done
only if all its users are raised, and if it is then no larger than the arrays that the loop works on.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from doccc.analysis.dependence import (
    access_of,
    accesses_of,
    can_interchange,
    carried,
    dependences,
    is_parallel,
    shared_accesses,
    target_of,
)
from doccc.analysis.liveness import (
    Place,
    dims_used,
    has_check,
    is_allocation,
    names_read,
    names_used,
    names_written,
    nests_of,
)
from doccc.ir.addressing import atoms_of, dims_in, extents, ravel
from doccc.ir.expr import Buffer, Collisions, Gather, holds, update
from doccc.ir.fourier import as_fourier
from doccc.ir.imperative import Body, For, If, Let, Statement, walk
from doccc.ir.index import Dim, Quotient, Remainder, maximum, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import indices_of
from doccc.ir.traversal import axes_in
from doccc.passes.loops.hoisting import hoist_invariants, hoist_products, rotated
from doccc.passes.loops.indices import stays_in_bounds
from doccc.passes.loops.reductions import as_accumulation, spelled_out, split_term, with_joined_sums
from doccc.passes.loops.rewriting import Fresh, follows, nest_at, slope, unused_axis, with_leading_index
from doccc.passes.loops.straightening import straightened
from doccc.passes.loops.strides import in_stride_order
from doccc.passes.loops.temporaries import tidy

_LONGEST_AXIS = 1 << 32  # A loop that may run longer has a count from the caller that no array bounds.
_SMALL_TEMPORARY = 1 << 12  # elements
_MOST_SCALARS = 1 << 22  # that a scalar may become, whatever the arrays are


def raise_loops(body: Body, place: Place, fresh: Fresh) -> Body:
    """The loops of one body, whose own bodies are raised already."""
    result: list[Statement] = []
    for statement, at in zip(body, place.of_each(body), strict=True):
        result += _raised(statement, at, fresh) if isinstance(statement, For) else (statement,)
    return tuple(result)


def _raised(loop: For, place: Place, fresh: Fresh) -> Body:
    invariants, loop = hoist_invariants(loop, place)
    if loop.condition or not loop.body:
        return (*invariants, *rotated(loop))
    parts = (_distributed(loop, place, fresh) if upper(loop.count) <= _LONGEST_AXIS else None) or (loop,)
    result = list(invariants)
    for part, at in zip(parts, place.of_each(parts), strict=True):
        result += _improved(part, at, fresh) if isinstance(part, For) else (part,)
    return tuple(result)


def _distributed(loop: For, place: Place, fresh: Fresh) -> Body | None:
    inside = place.inside(loop)
    has_branches = any(isinstance(statement, If | Let) for statement in loop.body)
    if has_branches and (straight := straightened(loop.body, inside, fresh)):
        parts = _Distribution(replace(loop, body=tidy(straight, inside)), place, fresh).parts()
        if parts and not any(isinstance(statement, For) for statement in walk(parts)):
            return parts
    return _Distribution(loop, place, fresh).parts()


def _improved(loop: For, place: Place, fresh: Fresh) -> Body:
    """What can be done for a loop that stays."""
    products, loop = hoist_products(loop, place, fresh, _most_elements(loop, place))
    if products:
        return (*products, replace(loop, body=tidy(loop.body, place.inside(loop))))
    match loop.body:
        case (For(condition=None) as inner,) if not follows([inner.count], loop.counter):
            if not is_parallel(loop, place) and can_interchange(loop, inner, place):
                return _interchanged(loop, inner, place, fresh) or (loop,)
    return (loop,)


def _interchanged(outer: For, inner: For, place: Place, fresh: Fresh) -> Body | None:
    """It pays if it brings a parallel loop out, raises the serial one, or makes the inner strides smaller."""
    sunk = replace(outer, body=inner.body)
    swapped = replace(inner, body=(sunk,))
    inside = place.inside(swapped)
    swapped = replace(swapped, body=tidy(_raised(sunk, inside, fresh), inside))
    is_raised = not any(
        isinstance(each, For) and each.counter is outer.counter for each in walk(swapped.body)
    )
    is_closer = _strides(inner.body, outer.counter) < _strides(inner.body, inner.counter)
    if is_raised or is_closer or is_parallel(swapped, place):
        return _improved(swapped, place, fresh) if is_raised else (swapped,)
    return None


def _strides(body: Body, counter: Dim) -> int:
    addresses = (ravel(access.indices, access.buffer.shape) for access in accesses_of(body))
    return sum(abs(slope(address, counter) or 0) for address in addresses)


def _buffers(body: Body) -> Iterator[Buffer]:
    return (access.buffer for nest in nests_of(body) for access in (nest, *nest.reads))


def _most_elements(loop: For, place: Place) -> int:
    private = place.private_to(loop)
    sizes = (upper(buffer.size) for buffer in _buffers(loop.body) if buffer.name not in private)
    return max(_SMALL_TEMPORARY, 2 * max(sizes, default=0))


class _Distribution:
    """The dependence graph of one loop's statements, which go by their positions."""

    def __init__(self, loop: For, place: Place, fresh: Fresh) -> None:
        self._loop, self._place, self._fresh = loop, place, fresh
        self._facts = place.inside(loop).facts
        self._extent = place.facts.simplified(maximum(loop.count, 0))
        self._private = place.private_to(loop)
        self._body = with_joined_sums(loop.body, loop.counter, self._private)
        self._positions = range(len(self._body))
        self._names = [names_used((statement,)) for statement in self._body]
        self._expanded = self._expandable()
        self._nests = {
            position: nest
            for position, statement in enumerate(self._body)
            if isinstance(statement, Nest) and (nest := self._with_axis(statement))
        }
        self._carried: set[tuple[int, int]] = set()
        self._reach = [{position} for position in self._positions]

    def parts(self) -> Body | None:
        """The nests and the loops that take the loop's place. None if it stays as it is."""
        if not self._nests and not any(isinstance(statement, For) for statement in self._body):
            return None
        self._add_dependences()
        self._keep_temporaries_together()
        groups = self._groups()
        if len(groups) == 1 and not self._nests:
            return None
        parts = tuple(part for group in groups for part in self._statements(group))
        nests = tuple(part for part in parts if isinstance(part, Nest))
        # With no iterations, a nest must not touch what only the iterations were known to have.
        if self._place.facts.proves(self._loop.count - 1) or stays_in_bounds(nests, self._place.facts):
            return parts
        return (If(holds([self._loop.count - 1]), parts, (), self._loop.source),)

    def _statements(self, group: list[int]) -> Iterator[Statement]:
        if group[0] in self._nests:
            yield from spelled_out(in_stride_order(self._nests[group[0]]), self._fresh)
            return
        body = (part for position in group for part in spelled_out(self._body[position], self._fresh))
        yield replace(self._loop, body=tuple(body))

    def _expandable(self) -> dict[str, str]:
        """The new name of each temporary that may get a dimension for the iterations."""
        iterations = max(upper(self._extent), 1)
        most = _most_elements(self._loop, self._place) // iterations
        if iterations <= _MOST_SCALARS:
            most = max(most, 1)
        varying = {self._loop.counter, *(each.dim for each in self._body if isinstance(each, Let))}
        refused = {
            buffer.name
            for buffer in _buffers(self._body)
            if upper(buffer.size) > most or not varying.isdisjoint(dims_in(*buffer.shape))
        }
        return {name: self._fresh.name("each") for name in sorted(self._private - refused)}

    def _with_axis(self, nest: Nest) -> Nest | None:
        """The nest for all iterations at once, if its dependences on itself allow that."""
        counter, name = self._loop.counter, nest.buffer.name
        is_mere_check = has_check(nest) and name in self._private and name not in names_read(self._body)
        temporaries = names_used((nest,)) & self._private - ({name} if is_mere_check else set())
        if not _can_take_axis(nest, counter) or not temporaries <= self._expanded.keys():
            return None
        if is_mere_check:
            form = _as_check(nest)
        elif nest.scatter:
            form = _as_scatter(nest)
        else:
            form = nest if name in self._private or follows(nest.indices, counter) else as_accumulation(nest)
        if form is None or (name not in self._private and self._depends_on_itself(form)):
            return None
        reduces = is_mere_check or form.accumulates
        axis = unused_axis(form, self._extent)
        expanded = {name: self._expanded[name] for name in temporaries}
        form = nest_at(with_leading_index(form, expanded, self._extent, counter), {counter: axis})
        if not reduces:
            return replace(form, axes=(axis, *form.axes))
        is_repeated = form.value.dtype.is_float and axis not in axes_in(form.value)  # as `time += step` is
        return None if is_repeated else replace(form, over=(axis, *form.over))

    def _depends_on_itself(self, nest: Nest) -> bool:
        """A read of what a later iteration stores does no harm, since a nest reads before it stores."""
        store = access_of(target_of(nest), nest, is_write=True)
        reads = [access_of(read, nest) for read in nest.operands]
        may_collide = nest.accumulates or nest.scatter
        return any(carried(self._loop, [store], reads if may_collide else [store, *reads], self._facts))

    def _add_dependences(self) -> None:
        accesses = [shared_accesses([statement], self._private) for statement in self._body]
        written = [names_written([statement]) for statement in self._body]
        for first, second in itertools.product(self._positions, repeat=2):
            shared = (written[first] & self._names[second]) | (written[second] & self._names[first])
            if shared and any(carried(self._loop, accesses[first], accesses[second], self._facts)):
                self._carried.add((first, second))
                self._add_edge(first, second)
            elif shared and first < second and second not in self._reach[first]:
                within_iteration = dependences(accesses[first], accesses[second], self._facts)
                if shared & self._private or any(within_iteration):
                    self._add_edge(first, second)
        for position, statement in enumerate(self._body):
            if isinstance(statement, Let):
                self._tie(
                    position, [n for n in self._positions if statement.dim in dims_used([self._body[n]])]
                )
            for allocation in filter(is_allocation, nests_of([statement])):
                if allocation.buffer.name not in self._private:
                    self._nests.pop(position, None)
                    self._tie(position, self._users(allocation.buffer.name))

    def _add_edge(self, first: int, second: int) -> None:
        for reach in self._reach:
            if first in reach:
                reach |= self._reach[second]

    def _tie(self, position: int, others: list[int]) -> None:
        for other in others:
            self._add_edge(position, other)
            self._add_edge(other, position)

    def _users(self, name: str) -> list[int]:
        return [position for position in self._positions if name in self._names[position]]

    def _cycle(self, position: int) -> list[int]:
        return sorted(other for other in self._reach[position] if position in self._reach[other])

    def _keep_temporaries_together(self) -> None:
        """A statement that stays in a loop keeps the other users of its temporaries there too."""
        settled: set[int] = set()
        while staying := [
            n
            for n in self._positions
            if n not in settled and (n not in self._nests or len(self._cycle(n)) > 1)
        ]:
            for position in staying:
                settled.add(position)
                self._nests.pop(position, None)
                for name in self._names[position] & self._private:
                    self._tie(position, self._users(name))

    def _groups(self) -> list[list[int]]:
        """The cycles in an order in which they can run, with like loops that are neighbours joined."""
        waiting = set(self._positions)
        groups: list[list[int]] = []
        while waiting:
            ready = (
                n for n in sorted(waiting) if all(m in self._reach[n] for m in waiting if n in self._reach[m])
            )
            cycle = self._cycle(next(ready))
            waiting -= set(cycle)
            joint = sorted(groups[-1] + cycle) if groups else []
            is_loop = joint and self._nests.keys().isdisjoint(joint)
            if is_loop and self._is_serial(groups[-1]) == self._is_serial(cycle) == self._is_serial(joint):
                groups[-1] = joint
            else:
                groups.append(cycle)
        return groups

    def _is_serial(self, group: list[int]) -> bool:
        return any(pair in self._carried for pair in itertools.product(group, repeat=2))


def _can_take_axis(nest: Nest, counter: Dim) -> bool:
    """Sizes and divisors must be free of axes, and a primitive or a transform has axes of its own."""
    sizes = [*extents(nest.all_axes), *(size for buffer in _buffers((nest,)) for size in buffer.shape)]
    sizes += (atom.right for atom in atoms_of(*indices_of(nest)) if isinstance(atom, Quotient | Remainder))
    sizes += (size for read in nest.reads if isinstance(read, Gather) for size in (read.step, read.limit))
    return not (nest.primitive or as_fourier(nest) or follows(sizes, counter))


def _as_check(nest: Nest) -> Nest | None:
    """Nothing reads a check's results, so any combiner will do to keep them to one."""
    return replace(nest, combiner=Op.MAX) if not nest.axes and nest.combiner in (None, Op.MAX) else None


def _as_scatter(nest: Nest) -> Nest:
    """Iterations may collide. With one position for each, `h[p] += x` is a scatter with a combiner."""
    stores = nest.scatter
    assert stores
    assert isinstance(stores.old, Gather)
    is_exact = nest.buffer.dtype is nest.value.dtype
    can_combine = is_exact and not stores.combiner and not axes_in(stores.old.position)
    combiner, term = (can_combine and split_term(stores.new, stores.old)) or (stores.combiner, stores.new)
    return replace(nest, value=update(stores.old, term, stores.mask, combiner, Collisions.ANY))
