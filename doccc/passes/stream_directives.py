"""Finds, before layouts are chosen, what each `stream` directive means by its axis."""

from collections.abc import Sequence
from dataclasses import dataclass

from doccc.analysis.axes import joined, split_away_division
from doccc.directives.entries import Entry
from doccc.directives.matching import Directives
from doccc.ir.addressing import mean_stride
from doccc.ir.index import Axis, Index, axes_of, ceil_div, substitute, upper
from doccc.ir.program import Program, Region, Remark
from doccc.ir.transform import restate


@dataclass(frozen=True)
class Cut:
    """Cuts the range of a region's `axis` into chunks of `size`, of which the last may be shorter."""

    axis: Axis
    size: int


def find_cuts(
    program: Program, imported: Program, directives: Directives
) -> tuple[Program, list[Cut | None]]:
    """Each region's cut, and the program with the axes that the cuts name.

    Users number axes as their model does, and `imported` still has the shapes that it gives.
    """
    shapes = {nest.buffer.name: nest.buffer.shape for nest in imported.nests}
    results = {source: nest.buffer.shape for nest in imported.nests for source in nest.sources}
    regions = list(program.regions)
    cuts: list[Cut | None] = [None] * len(regions)
    remarks = []
    for position, entry in enumerate(directives.deciding("stream", program.node_names)):
        if entry and entry.stream and entry.stream.chunks > 1:
            region = regions[position]
            if region.rows or any(buffer.name in program.mutable for buffer in region.outputs):
                what = f"a {region.kind.value}" if region.rows else "an update in place"
                message = f"runs whole, outside any stream loop: {what} is not cut into chunks"
                remarks.append(Remark("analysis", "schedule", message, region.source))
                continue
            store = next(nest for nest in region.nests if not nest.buffer.is_private)
            # A buffer that a pass added stands for the result of its last node.
            stands_for = results.get(store.source) if store.source else None
            shape = shapes.get(store.buffer.name, stands_for or store.buffer.shape)
            try:
                dimension = _dimension(entry.stream.axis, shape, store.buffer.shape)
                regions[position], axis = _outer_axis(
                    region, 0 if dimension is None else store.indices[dimension]
                )
            except _Refusal as refusal:
                raise _error(entry, position, region, refusal) from None
            cuts[position] = Cut(axis, ceil_div(upper(axis.extent), entry.stream.chunks))
    return program.with_regions(regions, remarks=remarks), cuts


class _Refusal(Exception):
    pass


def _error(entry: Entry, position: int, region: Region, refusal: _Refusal) -> Exception:
    assert entry.stream
    return entry.error(f"cannot stream axis {entry.stream.axis} of {region.title(position)}: {refusal}")


def _dimension(number: int, shape: Sequence[Index], stored: Sequence[Index]) -> int | None:
    """Where the dimension lies in the stored shape. That lacks those along which nothing changes."""
    if not -len(shape) <= number < len(shape):
        raise _Refusal(f"its first output has {len(shape)} axes")
    number %= len(shape)
    alike = [position for position, size in enumerate(stored) if size == shape[number]]
    rank = shape[:number].count(shape[number])
    if upper(shape[number]) <= 1:
        return None
    if rank < len(alike):
        return alike[rank]
    # A pass has changed the size, as when it merges contractions or moves one before a resampling.
    long = [position for position, size in enumerate(shape) if size != 1]
    kept = [position for position, size in enumerate(stored) if size != 1]
    return kept[long.index(number)] if len(long) == len(kept) else None


def _outer_axis(region: Region, index: Index) -> tuple[Region, Axis]:
    """The axis that is the most significant in `index`, split out of a longer one if need be."""
    if not axes_of(index):
        is_reduction = any(nest.over for nest in region.nests)
        raise _Refusal(f"the region {'reduces it or ' * is_reduction}has just one result along it")
    digits = split_away_division([index], dict.fromkeys(a for nest in region.nests for a in nest.all_axes))
    order = [digit for parts in digits.values() for digit in parts]
    if len(order) > len(digits):
        region = Region(tuple(restate(nest, joined(digits), order) for nest in region.nests))
        index = substitute(index, joined(digits))
    axis = max((axis for axis in order if axis in axes_of(index)), key=lambda axis: mean_stride(index, axis))
    if any(axis in nest.over for nest in region.nests):
        raise _Refusal("the region reduces along it, so each result needs every chunk")
    if any(axis not in nest.axes for nest in region.nests):
        raise _Refusal("a part of the region's work serves the whole axis, and each chunk would repeat it")
    return region, axis
