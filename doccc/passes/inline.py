"""Inlines views and maps into the nests that read them, and drops axes that change nothing.

A view is always inlined, and so is the dequantization of weights. A map with real work is inlined only where
that repeats none of it. Each removes a buffer, and with it the rounding of a store to a narrow float.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace

from doccc.ir.addressing import extents, volume
from doccc.ir.expr import Buffer, Const, Expr, Load, Space
from doccc.ir.folding import dequantizes, is_static
from doccc.ir.index import is_nonnegative
from doccc.ir.nests import Nest, Source, merged_sources
from doccc.ir.products import BYTES
from doccc.ir.program import Program
from doccc.ir.quantized import is_narrow
from doccc.ir.transform import axes_for, inlined, map_loads, may_fault, reindex, result_of
from doccc.ir.traversal import axes_in, postorder
from doccc.ir.types import DType

# These bound the time that passes and compilers spend on one expression.
_LARGEST_EXPRESSION = 400
_LARGEST_FREE_EXPRESSION = 8
_LARGEST_CHEAP_PART = 2

_Rank = tuple[int, int]
"""A reduction's level in the graph, and its position. Fusion gives a map to its highest producer."""


def inline(program: Program) -> Program:
    tables = program.tables | program.updated
    pinned = program.pinned
    nests = _inline_views(program.nests, pinned, tables)
    return program.with_nests(_inline_maps(nests, pinned | tables | _requantized_weights(nests)))


def with_inlined(nest: Nest, producers: Mapping[str, Nest]) -> Nest:
    used = [producers[read.buffer.name] for read in nest.reads if read.buffer.name in producers]
    if not used:
        return nest

    def rule(access: Load) -> Expr:
        return inlined(producers[access.buffer.name], access) if access.buffer.name in producers else access

    return replace(map_loads(nest, rule), sources=merged_sources((*used, nest)))


def _inline_views(nests: Iterable[Nest], pinned: Set[str], tables: Set[str]) -> list[Nest]:
    views: dict[str, Nest] = {}
    credited: dict[str, tuple[Source, ...]] = {}
    kept = []
    for original in nests:
        nest, name = with_inlined(original, views), original.buffer.name
        credited[name] = nest.sources
        if name not in pinned and name not in tables and (is_free(nest) or dequantizes(nest)):
            # A node that ends in a view of its own result has done its work there, and not in the reader.
            done = {source for read in nest.reads for source in credited.get(read.buffer.name, ())}
            views[name] = replace(nest, sources=tuple(s for s in nest.sources if s not in done))
        elif name in tables:
            kept.append(_without_unit_axes(nest))
        else:
            narrow = _without_idle_axes(nest, may_shrink=name not in pinned)
            views[name] = Nest(nest.axes, nest.buffer, nest.indices, result_of(narrow))
            axes, over = axes_for(extents(narrow.axes)), axes_for(extents(narrow.over), "r")
            kept.append(reindex(narrow, dict(zip(narrow.all_axes, axes + over, strict=True)), axes, over))
    return kept


def is_free(nest: Nest) -> bool:
    """Whether the nest is a view, or a function of its indices so cheap that every reader may repeat it."""
    if nest.combiner or may_fault(nest):
        return False
    is_small = len(postorder(nest.value)) <= _LARGEST_FREE_EXPRESSION
    return isinstance(nest.value, Load | Const) or (is_small and not nest.reads)


def _without_unit_axes(nest: Nest) -> Nest:
    """An update does without them. Any other nest must keep an axis for each of its buffer's dimensions."""
    if not nest.update:
        return nest
    units = {axis: 0 for axis in nest.axes if axis.extent == 1}
    return reindex(nest, units, (axis for axis in nest.axes if axis not in units), ())


def _without_idle_axes(nest: Nest, may_shrink: bool) -> Nest:
    """Drops axes of extent one, and those along which the result is merely repeated."""
    used = axes_in(nest.value)
    idle = {axis for axis in nest.all_axes if axis.extent == 1}
    idle |= {axis for axis in nest.axes if may_shrink and axis not in used}
    axes = tuple(axis for axis in nest.axes if axis not in idle)
    over = [axis for axis in nest.over if axis not in idle]
    nest = reindex(nest, dict.fromkeys(idle, 0), axes, over)
    return replace(nest, buffer=replace(nest.buffer, shape=extents(axes)), indices=axes)


def _inline_maps(nests: list[Nest], pinned: Set[str]) -> list[Nest]:
    """Goes backwards, so that a value's readers have become one nest if they can."""
    kept: dict[str, Nest] = {}
    readers: defaultdict[str, set[str]] = defaultdict(set)
    anchors = _anchors(nests)
    for nest in reversed(nests):
        name = home = nest.buffer.name
        if name not in pinned and len(readers[name]) == 1:
            (reader,) = readers[name]
            if is_read_once(nest, kept[reader]) and not _is_stored_narrow(nest, kept[reader], anchors):
                home = reader
        kept[home] = nest if home == name else with_inlined(kept[home], {name: nest})
        for read in nest.reads:
            readers[read.buffer.name].add(home)
    return list(reversed(kept.values()))


def _anchors(nests: Iterable[Nest]) -> dict[str, _Rank]:
    """For each reduction, and each map that could be part of its epilogue, that reduction's rank."""
    levels: defaultdict[str, int] = defaultdict(int)
    anchors: dict[str, _Rank] = {}
    for position, nest in enumerate(nests):
        name = nest.buffer.name
        levels[name] = max((levels[read.buffer.name] for read in nest.reads), default=0) + bool(nest.combiner)
        inputs = (read.buffer.name for read in nest.reads if read.buffer.size == nest.buffer.size)
        if nest.combiner:
            anchors[name] = levels[name], position
        elif earlier := [anchors[each] for each in inputs if each in anchors]:
            anchors[name] = max(earlier)
    return anchors


def _requantized_weights(nests: Iterable[Nest]) -> set[str]:
    """The codes that are made from constant ones, as after a transposition.

    They fold once they hold all the maps before them. Within their reader they would fold to floats.
    """
    derived: dict[str, Buffer] = {}
    for nest in nests:
        buffers = [read.buffer for read in nest.reads]
        is_constant = all(buffer.space is Space.CONSTANT or buffer.name in derived for buffer in buffers)
        if is_constant and any(is_narrow(b) or b.name in derived for b in buffers) and is_static(nest):
            derived[nest.buffer.name] = nest.buffer
    return {name for name, b in derived.items() if b.dtype.size == 1 and b.dtype is not DType.BOOL}


def _is_stored_narrow(producer: Nest, reader: Nest, anchors: Mapping[str, _Rank]) -> bool:
    """Whether a map narrows sums for a reader in another kernel. Inlining it would store the sums."""
    own, dtype = anchors.get(producer.buffer.name), producer.buffer.dtype
    if own is None:
        return False
    later = [read.buffer for read in reader.reads if anchors.get(read.buffer.name, own) > own]
    if dtype.is_half:  # a reduction of halves, such as a row's mean, may yet join the sums' kernel
        return not reader.combiner and any(buffer.size == reader.buffer.size for buffer in later)
    sums = (read.buffer for read in producer.reads if read.buffer.name in anchors)
    quantizes = (dtype in BYTES or dtype.is_float8) and any(buffer.dtype.size > 1 for buffer in sums)
    return quantizes and bool(later or reader.combiner)


def is_read_once(producer: Nest, reader: Nest) -> bool:
    accesses = [read for read in reader.reads if read.buffer.name == producer.buffer.name]
    if producer.combiner or len(accesses) != 1 or not isinstance(access := accesses[0], Load):
        return False
    if len(postorder(producer.value)) + len(postorder(reader.value)) > _LARGEST_EXPRESSION:
        return False
    if access.guard and may_fault(producer):
        return False
    is_cheap_part = access.guard and len(postorder(producer.value)) <= _LARGEST_CHEAP_PART
    if is_cheap_part and not reader.combiner and axes_in(access) == set(reader.axes):
        return True  # A concatenation reads its part in vain elsewhere, but that beats a kernel for the part.
    return is_nonnegative(producer.buffer.size - volume(reader.all_axes))
