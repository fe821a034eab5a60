"""Defaults for parts of the dimensions' ranges, since a tile for the largest size is wasted on small ones."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from doccc.ir.addressing import atoms_of, dims_in, extents
from doccc.ir.expr import Gather
from doccc.ir.index import Dim
from doccc.ir.parser import parse
from doccc.ir.printer import dim_declarations, region_text
from doccc.ir.program import Region
from doccc.ir.transform import indices_of
from doccc.schedule.architecture import Architecture
from doccc.schedule.choice import choose
from doccc.schedule.recipe import Chip, Schedule

Sizes = tuple[tuple[Dim, int, int], ...]
"""Inclusive ranges of some dimensions. The others may have any size."""

_MOST_PARTS = 32
_WIDEST_RATIO = 32  # below the largest size over this, a range is not cut further


def cut(starts: Mapping[Dim, Iterable[int]]) -> Iterator[Sizes]:
    """All combinations of the dimensions' parts, where a new part begins at each of `starts`."""
    edges = {dim: [dim.low, *sorted(own), dim.high + 1] for dim, own in starts.items() if own}
    ranges = ([(dim, low, end - 1) for low, end in itertools.pairwise(own)] for dim, own in edges.items())
    return itertools.product(*ranges)


def defaults_by_size(
    region: Region, dims: Sequence[Dim], arch: Architecture[Chip]
) -> list[tuple[Sizes, Schedule[Chip]]]:
    """Each part gets the default for its own largest sizes, if that is legal for the whole region."""
    recipes, chip = arch.recipes, arch.chip
    general = choose(region, recipes, chip)
    parts = []
    for sizes in cut(_starts(region, dims) if arch.by_size else {}):
        chosen = choose(_narrowed(region, sizes), recipes, chip) if sizes else general
        parts.append((sizes, general if sizes and chosen.fault(region, chip) else chosen))
    if len({chosen for _, chosen in parts}) == 1:
        return [((), parts[0][1])]
    result = []
    for (outer, chosen), run in itertools.groupby(parts, lambda part: (part[0][:-1], part[1])):
        last = [sizes[-1] for sizes, _ in run]
        result.append(((*outer, (last[0][0], last[0][1], last[-1][2])), chosen))
    return result


def _starts(region: Region, dims: Sequence[Dim]) -> dict[Dim, set[int]]:
    """Cuts the ranges that size the region's loops at equal ratios, down from their largest sizes."""
    used = set(atoms_of(*(size for nest in region.nests for size in extents(nest.all_axes))))
    for ratio in (2, 4, _WIDEST_RATIO):
        divisors = [n for n in (ratio**power for power in range(1, 6)) if n < _WIDEST_RATIO] + [_WIDEST_RATIO]
        ends = {dim: {max(dim.high // n, 1) for n in divisors} for dim in dims if dim in used}
        starts = {dim: {end + 1 for end in own if dim.low <= end < dim.high} for dim, own in ends.items()}
        if math.prod(len(own) + 1 for own in starts.values()) <= _MOST_PARTS:
            return starts
    return {}


def dims_of(region: Region) -> set[Dim]:
    indices = (index for nest in region.nests for index in (*indices_of(nest), *extents(nest.all_axes)))
    shapes = (size for buffer in region.buffers for size in buffer.shape)
    gathers = (read for nest in region.nests for read in nest.reads if isinstance(read, Gather))
    limits = (index for gather in gathers for index in (gather.step, gather.limit))
    return set(dims_in(*indices, *shapes, *limits))


def _narrowed(region: Region, sizes: Sizes) -> Region:
    """The region with its dimensions' ranges ending where `sizes` do."""
    highs = {dim: high for dim, _, high in sizes}
    dims = (Dim(dim.name, dim.low, highs.get(dim, dim.high)) for dim in dims_of(region))
    (narrowed,) = parse("\n".join((*dim_declarations(dims), region_text(region)))).regions
    return narrowed
