"""Prepares updates, so that the storage pass can carry out as many as possible in place.

An update in place costs its own points and a launch. Where a pass over the whole buffer is made anyway, a
choice between the new and the old value in that pass costs less, and lets the maps around it fuse.
"""

from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import replace
from functools import partial

from doccc.ir.expr import Buffer, Gather, Space, Update
from doccc.ir.index import upper
from doccc.ir.nests import Nest
from doccc.ir.program import Program
from doccc.ir.transform import Names, define, replace_buffers, result_of
from doccc.ir.traversal import with_operands
from doccc.ir.updates import as_select, reads_what_it_overwrites
from doccc.passes.blocks import in_each_block
from doccc.passes.copies import copied_buffer
from doccc.passes.inline import is_free
from doccc.passes.simplify import simplify

_MOST_SELECTS = 4  # in one pass over a large buffer
_SMALL_BUFFER = 1 << 12  # elements, which take less time to copy than a kernel takes to launch


def simplify_updates(program: Program) -> Program:
    """Runs before anything is inlined, while the program still has the order in which the model reads."""
    if not any(nest.update for nest in program.nests):
        return program
    program = in_each_block(program, partial(_with_selects, inputs=program.signature.read_only))
    program = in_each_block(program, _without_final_copies)
    return replace(program, barriers=program.barriers | _early_reads(program))


def isolate_updates(program: Program) -> Program:
    """Runs before fusion. It takes away two reasons for which a destination would have to be copied."""
    names, nests = Names(program), []
    readers = _reader_counts(program)
    fills = {nest.buffer.name: nest for nest in program.nests if not nest.reads and is_free(nest)}
    for nest in program.nests:
        if reads_what_it_overwrites(nest):
            *operands, nest = _staged(nest, names)
            nests += operands
        if nest.destination and (name := nest.destination.name) in fills and readers[name] > 1:
            # Equal fills were merged, but to fill a buffer again is cheaper than to copy it.
            readers[name] -= 1
            own = {name: replace(nest.destination, name=names.fresh("fill"))}
            nests.append(replace_buffers(fills[name], own))
            nest = replace_buffers(nest, own)
        nests.append(nest)
    return program.with_nests(nests)


def _reader_counts(program: Program) -> Counter[str]:
    return Counter(name for nest in program.nests for name in {read.buffer.name for read in nest.reads})


def _with_selects(program: Program, inputs: Set[str]) -> Program:
    """Updates that remain, and gathers from their buffers, look through reshapings, which would be copies."""
    readers, updated = _reader_counts(program), program.updated
    selects: dict[str, int] = {}  # in each map that its only reader can take in
    originals: dict[str, Buffer] = {}  # of reshapings

    def earlier_selects(destination: Buffer) -> int | None:
        """None unless the destination takes a whole pass to make, or to copy."""
        is_copied = destination.name in inputs or destination.space is Space.CONSTANT
        return 0 if is_copied or upper(destination.size) <= _SMALL_BUFFER else selects.get(destination.name)

    nests = []
    for nest in program.nests:
        name, count = nest.buffer.name, None
        tables = (read.buffer.name for read in nest.operands if isinstance(read, Gather))
        shown = {table: originals[table] for table in tables if table in originals}
        nest = replace_buffers(
            nest, {table: buffer for table, buffer in shown.items() if buffer.name in updated}
        )
        if destination := nest.destination:
            original = originals.get(destination.name, destination)
            count = earlier_selects(original)
            select = as_select(nest) if count is not None and count < _MOST_SELECTS else None
            nest = select or replace_buffers(nest, {destination.name: original})
        elif source := copied_buffer(nest):
            originals[name] = originals.get(source.name, source)
        if not (nest.update or nest.combiner or name in program.pinned) and readers[name] == 1:
            selects[name] = 0 if count is None else count + 1
        nests.append(nest)
    return simplify(program.with_nests(nests))


def _without_final_copies(program: Program) -> Program:
    """An output, or what a loop carries on, is a copy of its value. An update can write there itself."""
    results = {nest.buffer.name: nest.buffer.name for nest in program.nests if nest.update}  # and reshapings
    renamed: dict[str, Buffer] = {}
    nests = []
    for nest in program.nests:
        result = results.get(source.name) if (source := copied_buffer(nest)) else None
        if result and nest.buffer.name not in program.pinned:
            results[nest.buffer.name] = result
        elif result and result not in renamed and result not in program.pinned:
            renamed[result] = nest.buffer
            continue
        nests.append(nest)
    return program.with_nests(replace_buffers(nest, renamed) for nest in nests)


def _early_reads(program: Program) -> set[str]:
    """The small parts of a destination that the model reads before its update, and uses after it.

    Inlined into their users, they would keep the whole destination alive.
    """
    overwritten = {nest.destination.name: n for n, nest in enumerate(program.nests) if nest.destination}
    last_use = {read.buffer.name: n for n, nest in enumerate(program.nests) for read in nest.reads}
    shown: defaultdict[str, set[Buffer]] = defaultdict(set)  # the destinations that a map would read
    early = set()
    for position, nest in enumerate(program.nests):
        if nest.combiner or nest.update:
            continue
        name = nest.buffer.name
        behind = (buffer for read in nest.reads for buffer in (read.buffer, *shown[read.buffer.name]))
        destinations = {buffer for buffer in behind if overwritten.get(buffer.name, -1) > position}
        outlived = (buffer for buffer in destinations if overwritten[buffer.name] < last_use.get(name, -1))
        if any(2 * upper(nest.buffer.size) <= upper(buffer.size) for buffer in outlived):
            early.add(name)
        else:
            shown[name] = destinations
    return early


def _staged(nest: Nest, names: Names) -> list[Nest]:
    """Nests that compute whatever the update takes from its destination, and then the update itself."""
    update = nest.update
    assert update
    assert update.old
    stages = [
        define(names.fresh("staged"), nest.axes, value, Space.GLOBAL, sources=nest.sources)
        for value in (update.new, update.mask, *update.old.operands)
    ]
    is_needed = [any(read.buffer.name == update.old.buffer.name for read in s.reads) for s in stages]
    new, mask, *position = (result_of(s) if is_needed[n] else s.value for n, s in enumerate(stages))
    value = with_operands(update, (new, mask, with_operands(update.old, position)))
    assert isinstance(value, Update)
    return [*(stage for n, stage in enumerate(stages) if is_needed[n]), replace(nest, value=value)]
