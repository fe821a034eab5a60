"""Writes a concatenation part by part, as a chain of updates.

As a map, a concatenation tests every part at each element. That is the best form for a few parts, since it
fuses with what reads it, and the algebra can see through it. This pass runs after the algebra, and splits a
map at its seams in two cases. Where the map would only copy what other kernels computed, fusion then lets
those write their parts themselves. And many parts go in groups, so that each element tests only a few.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cmp_to_key

from doccc.ir.addressing import stride, volume
from doccc.ir.expr import Expr, Holds, Load, update
from doccc.ir.fourier import are_one_transform
from doccc.ir.index import Axis, Index, axes_of, is_nonnegative, substitute, upper
from doccc.ir.kinds import as_contraction, is_window
from doccc.ir.nests import Nest
from doccc.ir.program import Program, Remark
from doccc.ir.transform import Names, reindex
from doccc.ir.traversal import postorder
from doccc.passes.simplify import live_nests

_FEW_PARTS = 4
_MOST_MAPS = 3  # between a transform and the pairing of its parts


def write_in_parts(program: Program, launch_cost: int) -> Program:
    """`launch_cost` is the number of elements at which a map tests a part in the time that a launch takes."""
    names = Names(program)
    makers = {nest.buffer.name: (position, nest) for position, nest in enumerate(program.nests)}
    nests: list[Nest] = []
    remarks = []
    for nest in program.nests:
        axis, seams = _most_seamed(nest)
        is_alone = nest.update or not any(map(_could_fuse, program.readers(nest)))
        is_alone = is_alone and not _pairs_spectrum(nest, axis, makers)
        parts = _in_order_of_producers(_parts(nest, axis, seams), makers) if axis and is_alone else []
        if axis and not parts and len(seams) >= _FEW_PARTS and upper(volume(nest.axes)) > launch_cost:
            # A group costs a launch, and a test of each of its parts at each of its elements.
            group = max(math.isqrt(launch_cost * (len(seams) + 1) // upper(volume(nest.axes))), 1)
            parts = _parts(nest, axis, seams[group - 1 :: group])
        if len(parts) > 1:
            nests += _chained(nest, parts, names)
            remarks.append(Remark("passed", "storage", f"writes {len(parts)} parts one by one", nest.source))
        else:
            nests.append(nest)
    return program.with_nests(live_nests(nests, program.pinned), remarks=remarks)


def _seams_of(value: Expr, axis: Axis) -> list[Index]:
    """The positions along `axis` at which a choice between values changes, in order if that is known."""
    seams: set[Index] = set()
    for node in postorder(value):
        for condition in node.guard if isinstance(node, Holds) else ():
            step = stride(condition, axis)
            if axes_of(condition) == {axis} and step in (1, -1):
                rest = substitute(condition, {axis: 0})
                seams.add(-rest if step == 1 else rest + 1)
    edges = [0, *sorted(seams, key=cmp_to_key(_compared)), axis.extent]
    return edges[1:-1] if all(is_nonnegative(b - a) for a, b in itertools.pairwise(edges)) else []


def _compared(a: Index, b: Index) -> int:
    return 1 if is_nonnegative(a - b) else -1


def _most_seamed(nest: Nest) -> tuple[Axis | None, list[Index]]:
    if nest.combiner or nest.scatter or not any(isinstance(node, Holds) for node in postorder(nest.value)):
        return None, []
    seamed = ((axis, seams) for axis in nest.axes if (seams := _seams_of(nest.value, axis)))
    return max(seamed, key=lambda found: len(found[1]), default=(None, []))


def _parts(nest: Nest, axis: Axis, seams: Sequence[Index]) -> list[Nest]:
    """The nest along each stretch of `axis`. The choices fold away, since the index's bounds decide them."""
    plain = replace(nest, value=nest.update.new) if nest.update else nest
    parts = []
    for start, end in itertools.pairwise([0, *seams, axis.extent]):
        stretch = () if end - start == 1 else (Axis(axis.name, end - start),)
        axes = (new for old in nest.axes for new in (stretch if old is axis else (old,)))
        parts.append(reindex(plain, {axis: sum(stretch, start)}, axes, ()))
    return [part for part in parts if upper(volume(part.axes))]


def _could_fuse(reader: Nest) -> bool:
    """Whether it would run in the concatenation's own kernel, which would then be more than a copy."""
    return not (reader.combiner and (as_contraction(reader) or is_window(reader.value)))


def _pairs_spectrum(nest: Nest, axis: Axis | None, makers: Mapping[str, tuple[int, Nest]]) -> bool:
    """Whether it stacks the two parts of a Fourier transform, whose kernel then takes the whole map."""
    if nest.update or not axis or axis is not nest.axes[-1] or axis.extent != 2:
        return False
    return are_one_transform(list(dict.fromkeys(_behind_maps(nest, makers, _MOST_MAPS))))


def _behind_maps(nest: Nest, makers: Mapping[str, tuple[int, Nest]], depth: int) -> Iterator[Nest]:
    """The producers of what it reads. It looks through maps of whole buffers, such as an inverse's scale."""
    for maker in (makers[read.buffer.name][1] for read in nest.reads if read.buffer.name in makers):
        is_whole = all(
            isinstance(read, Load) and read.buffer.size == maker.buffer.size for read in maker.reads
        )
        if depth and is_whole and not maker.combiner:
            yield from _behind_maps(maker, makers, depth - 1)
        else:
            yield maker


def _in_order_of_producers(parts: Sequence[Nest], makers: Mapping[str, tuple[int, Nest]]) -> list[Nest]:
    """So that no producer has to wait for a later one. There are none unless each part has its own."""
    by_producer = {n: part for part in parts if (n := _producer(part, makers)) is not None}
    return [by_producer[n] for n in sorted(by_producer)] if len(by_producer) == len(parts) else []


def _producer(part: Nest, makers: Mapping[str, tuple[int, Nest]]) -> int | None:
    """The position of the last nest whose whole result the part reads, and whose kernel could store it."""
    positions = []
    for read in part.reads:
        if isinstance(read, Load) and not read.guard and read.buffer.name in makers:
            position, maker = makers[read.buffer.name]
            is_whole = read.buffer.size == volume(part.axes) and set(read.indices) == set(part.axes)
            if is_whole and not (maker.update or maker.primitive):
                positions.append(position)
    return max(positions, default=None)


def _chained(nest: Nest, parts: Sequence[Nest], names: Names) -> Iterator[Nest]:
    destination = nest.destination
    for part in parts:
        result = nest.buffer if part is parts[-1] else replace(nest.buffer, name=names.fresh("part"))
        old = destination[part.indices] if destination else None
        yield replace(part, buffer=result, value=update(old, part.value))
        destination = result
