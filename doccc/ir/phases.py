"""The phases that a program goes through, and what each one guarantees to the stages that follow it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from enum import Enum

from doccc.ir.expr import EveryPosition, Primitive, Space, primitive
from doccc.ir.index import upper
from doccc.ir.kinds import Kind, Rows, as_rows
from doccc.ir.nests import Nest
from doccc.ir.primitives import LONGEST_SORTED_ROW
from doccc.ir.program import Loop, LoopKind, Region, Stmt, nests_in
from doccc.ir.transform import flatten_accesses
from doccc.ir.traversal import postorder
from doccc.ir.types import DType
from doccc.ir.updates import may_read_in_place


class Phase(Enum):
    IMPORTED = "imported"
    FUSED = "fused"
    CANONICAL = "canonical"
    SCHEDULED = "scheduled"


def broken_invariant(region: Region, phase: Phase) -> str | None:
    """The first way in which the region breaks the rules of its phase, if there is one."""
    rules = (_is_canonical,) if phase is Phase.CANONICAL and region.loops else _RULES[phase]
    return next((breach for rule in rules for breach in rule(region)), None)


def _has_only_plain_nests(region: Region) -> Iterator[str]:
    if not (region.recurrence or all(isinstance(statement, Nest) for statement in region.body)):
        yield "has a loop or a tile"
    written: set[str] = set()
    for nest in region.nests:
        name = nest.buffer.name
        if nest.accumulates or name in written:
            yield f"updates {name}, which must be written once"
        if nest.buffer.space not in (Space.GLOBAL, Space.LOCAL):
            yield f"writes {name}, which is neither in memory nor a local"
        written.add(name)


def _is_one_primitive(region: Region) -> Iterator[str]:
    if len(region.nests) != 1:
        yield f"has {len(region.nests)} nests rather than one"
    for nest in region.nests:
        if nest.buffer.is_private:
            yield f"writes the local {nest.buffer.name}"
        if nest.guard or not (nest.update or nest.indices == nest.axes):
            yield f"does not write all of {nest.buffer.name} at its own axes"
        if nest.multiply:
            yield "has a multiply type already"


def _passes_values_in_locals(region: Region) -> Iterator[str]:
    """A recipe shrinks each local to its tile, so a nest may read only the element at hand."""
    writers = {nest.buffer.name: nest for nest in region.nests}
    for nest in region.nests:
        if nest.combiner and not nest.buffer.is_private:
            yield f"reduces into {nest.buffer.name}, which is not a local"
        if nest.buffer.is_private and nest.indices != nest.axes:
            yield f"does not write the local {nest.buffer.name} at its own axes"
        for read in nest.reads:
            writer = writers.get(read.buffer.name)
            if writer and not read.buffer.is_private:
                if not (region.recurrence or len(region.nests) == 1):
                    yield f"reads its own output {read.buffer.name}"
            elif writer and read.indices != writer.indices:
                yield f"reads another element of {read.buffer.name} than the one at hand"


def _reads_old_values(region: Region) -> Iterator[str]:
    """It stays true in canonical form, but flat addresses may no longer show it."""
    for nest in region.nests:
        for read in nest.reads:
            if read.buffer.name == nest.buffer.name and not may_read_in_place(read, nest):
                yield f"reads an element of {read.buffer.name} that it may have overwritten"


def _keeps_primitives_whole(region: Region) -> Iterator[str]:
    """A microkernel takes two pointers and a shape, so the nest must say just what the microkernel does."""
    for nest in region.nests:
        if any(isinstance(node, EveryPosition | Primitive) for node in postorder(nest.value)):
            rows = as_rows(nest) if len(region.nests) == 1 and len(nest.axes) == 3 else None
            if not (rows and _is_whole_primitive(nest, rows)):
                yield f"is more or less than one whole primitive, where it writes {nest.buffer.name}"


def _is_whole_primitive(nest: Nest, rows: Rows) -> bool:
    operand = replace(rows.operand.buffer, shape=(rows.outer, rows.length, rows.inner))
    result = replace(nest.buffer, shape=(rows.outer, rows.count, rows.inner))
    expected = Nest(nest.axes, result, nest.axes, primitive(rows.function, operand, nest.axes))
    if flatten_accesses(nest, lambda _: True) != flatten_accesses(expected, lambda _: True):
        return False
    if rows.kind is Kind.SCAN:
        return rows.count == rows.length and result.dtype is operand.dtype
    if rows.kind is Kind.SORT:
        return rows.inner == 1 and upper(rows.count) <= upper(rows.length) <= LONGEST_SORTED_ROW
    return result.shape == (1, rows.length + 1, 1) and operand.dtype is DType.BOOL


def _is_canonical(region: Region) -> Iterator[str]:
    for nest in region.nests:
        if nest.update and not (nest.scatter and nest.destination == nest.buffer):
            yield f"does not update {nest.buffer.name} in place"
        if nest.allows_tf32:
            yield f"leaves the multiply type of {nest.buffer.name} open"
        for access in (*nest.reads, nest):
            if not access.buffer.is_private and len(access.buffer.shape) > 1:
                yield f"views {access.buffer.name} with several dimensions"


def _is_packing_and_kernels(region: Region) -> Iterator[str]:
    """Nests outside a parallel loop run at build time, and each parallel loop becomes a kernel."""
    for statement in region.body:
        if isinstance(statement, Loop) and statement.kind is LoopKind.PARALLEL:
            if any(loop.kind is LoopKind.PARALLEL for loop in _loops_in(statement.body)):
                yield "has one parallel loop inside another"
            if any(nest.buffer.space is Space.CONSTANT for nest in nests_in(statement.body)):
                yield "writes a constant at run time"
        elif not (isinstance(statement, Nest) and _reads_and_writes_constants(statement)):
            yield "does work outside a parallel loop that is not the packing of constants"


def _loops_in(body: Iterable[Stmt]) -> Iterator[Loop]:
    for statement in body:
        if isinstance(statement, Loop):
            yield statement
            yield from _loops_in(statement.body)


def _reads_and_writes_constants(nest: Nest) -> bool:
    return all(access.buffer.space is Space.CONSTANT for access in (*nest.reads, nest))


_RULES: dict[Phase, tuple[Callable[[Region], Iterator[str]], ...]] = {
    Phase.IMPORTED: (_has_only_plain_nests, _is_one_primitive),
    Phase.FUSED: (_has_only_plain_nests, _passes_values_in_locals, _reads_old_values),
    Phase.CANONICAL: (
        _has_only_plain_nests,
        _passes_values_in_locals,
        _keeps_primitives_whole,
        _is_canonical,
    ),
    Phase.SCHEDULED: (_is_packing_and_kernels,),
}
