"""Removes the temporaries and the copies that a front end makes for each operation.

A map is substituted into its readers if that repeats no real work, and if nothing changes its operands on the
way there. What is left is one nest for each statement of the source, which is what the dependence test needs.
"""

from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial

from doccc.analysis.dependence import accesses_of, dependences, overwritten_reads
from doccc.analysis.facts import Facts
from doccc.analysis.liveness import (
    Place,
    dims_used,
    fills,
    has_check,
    is_allocation,
    live_before,
    names_read,
    names_used,
    names_written,
    reads_of,
)
from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Const, Load, cast
from doccc.ir.imperative import Body, For, If, Let, Statement, bodies_of, walk
from doccc.ir.index import Index, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import may_fault, replace_buffers
from doccc.ir.traversal import axes_in, postorder
from doccc.passes.copies import copied_buffer
from doccc.passes.inline import is_free, is_read_once, with_inlined
from doccc.passes.loops.costs import is_matrix_product
from doccc.passes.loops.rewriting import map_nests, map_own

_LARGEST_REPEATED_SCALAR = 10  # operations and operands
_BROADCAST = 8  # results for each element of an operand


def tidy(body: Body, place: Place, kept: Set[Index] = frozenset()) -> Body:
    """One body, and not those inside it. The dimensions that are `kept` are needed after it."""
    body = _without_dead(tuple(part for statement in body for part in _taken(statement)), place, kept)
    body = _substituted(_without_dead(_propagated(body, place.facts), place, kept), place)
    body = _coalesced(_without_dead(body, place, kept), place)
    return _with_late_allocations(body)


def _taken(statement: Statement) -> Body:
    """The arm of a branch whose condition is a constant."""
    if isinstance(statement, If) and isinstance(statement.condition, Const):
        return statement.then if statement.condition.value else statement.otherwise
    return (statement,)


def _without_dead(body: Body, place: Place, kept: Set[Index]) -> Body:
    result: list[Statement] = []
    live, dims = place.live, set(kept)
    for statement in reversed(body):
        if isinstance(statement, Nest):
            is_needed = statement.buffer.name in live or has_check(statement)
            is_needed &= (
                bool(statement.combiner) or statement.value is not statement.buffer[statement.indices]
            )
        elif isinstance(statement, Let):
            is_needed = statement.dim in dims
        else:
            is_needed = any(isinstance(inner, Nest) for inner in walk([statement]))
        if is_needed:
            result.append(statement)
            live = live_before([statement], live)
            dims |= dims_used([statement])
    return tuple(reversed(result))


def _propagated(body: Body, facts: Facts) -> Body:
    """A scalar that is a constant or a copy is read from its source, for as long as both stay as they are."""
    for position in range(len(body)):
        producer = body[position]
        is_scalar = isinstance(producer, Nest) and not producer.axes and _is_whole_map(producer)
        if isinstance(producer, Nest) and is_scalar and is_free(producer) and not _reads_itself(producer):
            body = (*body[: position + 1], *_while_valid(body[position + 1 :], producer, facts))
    return body


def _reads_itself(nest: Nest) -> bool:
    return nest.buffer.name in names_read([nest])


def _while_valid(body: Body, producer: Nest, facts: Facts) -> Body:
    name = producer.buffer.name
    inlined = partial(with_inlined, producers={name: _rounded(producer)})
    result = list(body)
    last = max((n for n, statement in enumerate(body) if name in names_read([statement])), default=-1)
    for position, statement in enumerate(body[: last + 1]):
        ends = name in names_written([statement]) or _may_change_operands((statement,), producer, facts)
        if isinstance(statement, If):
            then, otherwise = (_while_valid(arm, producer, facts) for arm in bodies_of(statement))
            result[position] = map_own(replace(statement, then=then, otherwise=otherwise), inlined)
        elif not ends or (isinstance(statement, Nest) and not statement.axes):
            (result[position],) = map_nests([statement], inlined)
        if ends:
            break
    return tuple(result)


def _rounded(producer: Nest) -> Nest:
    return replace(producer, value=cast(producer.value, producer.buffer.dtype))


def _substituted(body: Body, place: Place) -> Body:
    statements = list(body)
    position = 0
    while position < len(statements):
        producer, rest = statements[position], tuple(statements[position + 1 :])
        is_map = isinstance(producer, Nest) and _is_whole_map(producer)
        if isinstance(producer, Nest) and is_map and (changed := _into_readers(producer, rest, place)):
            statements[position:] = changed
        else:
            position += 1
    return tuple(statements)


def _is_whole_map(nest: Nest) -> bool:
    is_special = nest.combiner or nest.update or nest.primitive or nest.guard or has_check(nest)
    return not is_special and nest.indices == nest.axes and fills(nest)


def _into_readers(producer: Nest, rest: Body, place: Place) -> Body | None:
    """The statements after the producer, once they no longer need it."""
    name = producer.buffer.name
    end = next((n + 1 for n, statement in enumerate(rest) if name in names_written([statement])), len(rest))
    readers = [n for n in range(end) if name in names_read([rest[n]])]
    overwriter = rest[end - 1] if end and name in names_written(rest[end - 1 : end]) else None
    is_replaced = isinstance(overwriter, Nest) and fills(overwriter)
    if not is_replaced and name in live_before(rest[end:], place.live):
        return None
    if not readers or (overwriter and not is_replaced and readers[-1] == end - 1):
        return None
    if not _is_worth(producer, [rest[n] for n in readers]):
        return None

    rounded = _rounded(producer)
    changed = list(rest)
    for n in readers:
        (changed[n],) = map_nests([rest[n]], lambda nest: with_inlined(nest, {name: rounded}))
    last = readers[-1]
    reader, before = changed[last], rest[last]
    on_the_way = rest[: last + (not isinstance(reader, Nest | Let))]
    if _may_change_operands(on_the_way, producer, place.facts):
        return None
    if (
        isinstance(reader, Nest)
        and isinstance(before, Nest)
        and _needs_larger_copy(reader, before, producer, place)
    ):
        return None
    return tuple(changed)


def _is_worth(producer: Nest, readers: list[Statement]) -> bool:
    uses = [
        (statement, read)
        for statement in walk(readers)
        for read in reads_of(statement)
        if read.buffer.name == producer.buffer.name
    ]
    if not all(isinstance(read, Load) and not isinstance(user, For) for user, read in uses):
        return False
    if any(isinstance(user, Nest) and user.destination == read.buffer for user, read in uses):
        return False
    is_nested = any(not any(user is reader for reader in readers) for user, _ in uses)
    if is_free(producer):
        return not is_nested or isinstance(producer.value, Const)
    if is_nested:
        return False
    if _is_broadcast(producer) and all(
        isinstance(user, Nest) and not is_matrix_product(user) for user, _ in uses
    ):
        return True
    if not producer.axes and not any(isinstance(user, Nest) and user.all_axes for user, _ in uses):
        is_cheap = len(postorder(producer.value)) <= _LARGEST_REPEATED_SCALAR
        if is_cheap or (len(uses) == 1 and not isinstance(uses[0][0], Nest)):
            return not (may_fault(producer) and any(read.guard for _, read in uses if isinstance(read, Load)))
    (user, _), *others = uses
    return not others and isinstance(user, Nest) and is_read_once(producer, user)


def _is_broadcast(producer: Nest) -> bool:
    """Whether it is one cheap operation on much smaller arrays, which is quicker to repeat than to read."""
    is_cheap = isinstance(producer.value, Apply) and producer.value.op in (Op.ADD, Op.SUB, Op.MUL)
    is_single = is_cheap and all(isinstance(operand, Load) for operand in producer.value.operands)
    return is_single and all(
        _BROADCAST * upper(volume(axes_in(read))) <= upper(volume(producer.axes)) for read in producer.reads
    )


def _may_change_operands(body: Body, producer: Nest, facts: Facts) -> bool:
    shared = names_written(body) & names_read([producer])
    if any(is_allocation(statement) and names_written([statement]) & shared for statement in walk(body)):
        return True
    if not shared:
        return False
    operands = [access for access in accesses_of([producer]) if not access.is_write]
    return any(dependences(operands, accesses_of(body), facts))


def _needs_larger_copy(reader: Nest, before: Nest, producer: Nest, place: Place) -> bool:
    """Whether the reader would now overwrite its own operands, where a small temporary kept them."""
    is_small = 2 * upper(producer.buffer.size) <= upper(volume(reader.axes))
    if not is_small or reader.buffer.name not in names_read([producer]):
        return False
    return len(overwritten_reads(reader, place.facts)) > len(overwritten_reads(before, place.facts))


def _coalesced(body: Body, place: Place) -> Body:
    """A buffer that is built up and then copied whole is built in the copy's place instead."""
    for position, (copy, at) in enumerate(zip(body, place.of_each(body), strict=True)):
        if not isinstance(copy, Nest) or copy.guard or not fills(copy) or not (source := copied_buffer(copy)):
            continue
        start = next(_last_fill(body[:position], source.name), None)
        if start is None or source.name in at.live:
            continue
        building = body[start:position]
        flags = {loop.condition.name for loop in walk(building) if isinstance(loop, For) and loop.condition}
        if copy.buffer.name in names_used(building) or source.name in live_before(building) | flags:
            continue
        built = map_nests(building, partial(replace_buffers, buffers={source.name: copy.buffer}))
        return _coalesced((*body[:start], *built, *body[position + 1 :]), place)
    return body


def _last_fill(body: Body, name: str) -> Iterator[int]:
    """Where the buffer is filled without its old values being read, from the last such place."""
    for position, nest in reversed(list(enumerate(body))):
        if isinstance(nest, Nest) and nest.buffer.name == name and name not in live_before([nest], {name}):
            yield position


def _with_late_allocations(body: Body) -> Body:
    """Each allocation moves down to the buffer's first use, so that both can be in one kernel."""
    result: list[Statement] = []
    waiting: dict[str, Statement] = {}
    for statement in body:
        if isinstance(statement, Nest) and is_allocation(statement):
            waiting[statement.buffer.name] = statement
            continue
        used = names_used((statement,)) if waiting else set()
        result += (waiting.pop(name) for name in list(waiting) if name in used)
        result.append(statement)
    return (*result, *waiting.values())
