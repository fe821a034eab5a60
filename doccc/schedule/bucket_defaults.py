"""A default for each shape bucket, since a tile for the largest size is wasted on small ones.

What suits a region depends on how long its loops are, and not on which dimension made them so. So the ranges
that are cut are those of products, such as a batch times a length.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from doccc.ir.addressing import dims_in, extents
from doccc.ir.buckets import DimProduct, ShapeBucket, index_of
from doccc.ir.expr import Gather
from doccc.ir.index import Axis, Dim, bounds, ceil_div, terms_of
from doccc.ir.parser import parse
from doccc.ir.printer import dim_declarations, region_text
from doccc.ir.program import Loop, Region, statements_in
from doccc.ir.transform import indices_of
from doccc.schedule.architecture import Architecture
from doccc.schedule.constraints import choose
from doccc.schedule.legality import Illegal
from doccc.schedule.problems import Problem
from doccc.schedule.recipe import Schedule, matches

_MOST_BUCKETS = 200
_MOST_RANKED_BUCKETS = 16  # where all of a recipe's candidates are ranked for each
_NEARLY = 1.04  # of the best time
# A variant of attention takes long to build, so it must also gain this much: a few microseconds, in cycles.
_LEAST_ATTENTION_GAIN = 20_000
_POWERS = [2**n for n in range(63)]
# Where buckets may end: the first of these that gives few enough.
_ENDS = (sorted((*_POWERS, *(3 * n for n in _POWERS))), _POWERS, _POWERS[::2], _POWERS[::4], _POWERS[::8])


def cut(starts: Mapping[DimProduct, Iterable[int]]) -> Iterator[ShapeBucket]:
    """All combinations of the products' buckets, where a new bucket begins at each of `starts`."""
    ranges = []
    for factors, own in starts.items():
        first, last = bounds(index_of(factors))
        edges = [first, *sorted(start for start in set(own) if first < start <= last), last + 1]
        if len(edges) > 2:
            ranges.append([(factors, low, end - 1) for low, end in itertools.pairwise(edges)])
    return itertools.product(*ranges)


def defaults_by_bucket(
    region: Region, dims: Sequence[Dim], arch: Architecture[Any]
) -> list[tuple[ShapeBucket, Schedule[Any]]]:
    """Each bucket gets a schedule for its own largest sizes, which is legal for the whole region."""
    chip, general = arch.chip, choose(region, arch.recipes, arch.chip)
    if region.loops:
        return [((), general)]

    @cache
    def problem_for(recipe: type[Schedule[Any]]) -> Problem[Any] | None:
        return dict(matches([recipe], region, chip)).get(recipe)

    @cache
    def default_within(*narrow: Dim) -> Schedule[Any]:
        if not narrow:
            return general
        chosen = choose(_narrowed(region, narrow), arch.recipes, chip)
        problem = problem_for(type(chosen))
        return chosen if problem and not chosen.why_illegal(problem) else general

    def has_cost_model(schedule: Schedule[Any]) -> bool:
        return bool(schedule.expected_time(problem_for(type(schedule))))

    if arch.packs_alike:
        buckets = [(s, default_within(*_largest(s))) for s in cut(_starts(region, dims, _MOST_BUCKETS))]
    elif (own := [dim for dim in dims if dim in dims_of(region)]) and has_cost_model(general):
        typical = default_within(*(Dim(dim.name, dim.low, _middle(dim)) for dim in own))
        anchor = typical if has_cost_model(typical) else general
        ranked = list(cut(_starts(region, dims, _MOST_RANKED_BUCKETS)))
        buckets = _packed_like(anchor, anchor.match(region, chip), ranked)
    else:
        buckets = [((), general)]
    if len({chosen for _, chosen in buckets}) == 1:
        return [((), buckets[0][1])]
    return _joined(buckets)


def _middle(dim: Dim) -> int:
    return min(math.isqrt(max(dim.low, 1) * dim.high) + 1, dim.high)


def _packed_like(
    anchor: Schedule[Any], whole: Problem[Any], buckets: Sequence[ShapeBucket]
) -> list[tuple[ShapeBucket, Schedule[Any]]]:
    """Each bucket's best schedule over the anchor's weights, or one in use already that is nearly as good."""
    packing = anchor.packing(whole)
    chosen: dict[ShapeBucket, Schedule[Any]] = {}
    for sizes in reversed(buckets):  # a large tile also serves sizes that do not fill it
        try:
            narrow = anchor.match(within_bucket(whole.region, sizes), whole.chip)
        except Illegal:  # as when it is empty
            continue
        ranked = anchor.candidates(narrow)
        alike = (c for c in ranked if c.packing(whole) == packing and not c.why_illegal(whole))
        options = dict.fromkeys((*reversed(chosen.values()), anchor, next(alike, anchor)))
        times = {option: option.expected_time(narrow) or 0 for option in options}
        enough = _NEARLY * min(times.values()) + (_LEAST_ATTENTION_GAIN if whole.region.attention else 0)
        chosen[sizes] = next(option for option in times if times[option] <= enough)
    return [(sizes, chosen.get(sizes, anchor)) for sizes in buckets]


def within_bucket(region: Region, sizes: ShapeBucket) -> Region:
    """The region, with ranges that end where the bucket does."""
    return _narrowed(region, _largest(sizes))


def dims_of(region: Region) -> set[Dim]:
    indices = (index for nest in region.nests for index in (*indices_of(nest), *extents(nest.all_axes)))
    shapes = (size for buffer in region.buffers for size in buffer.shape)
    gathers = (read for nest in region.nests for read in nest.reads if isinstance(read, Gather))
    limits = (index for gather in gathers for index in (gather.step, gather.limit))
    loops = (each.axis.extent for each in statements_in(region.body) if isinstance(each, Loop))
    return set(dims_in(*indices, *shapes, *limits, *loops))


def _starts(region: Region, dims: Sequence[Dim], most_buckets: int) -> dict[DimProduct, list[int]]:
    """Buckets end at round numbers, so that the sizes that are used most get a static build's schedule."""
    groups = [axes for nest in region.nests for axes in (nest.axes, nest.over)]
    groups += [(region.recurrence.row,)] if region.recurrence else []
    found = (factors for axes in groups for factors in _products(axes, dims))
    products = sorted(dict.fromkeys(filter(None, found)), key=len)
    ranges = {factors: range(*bounds(index_of(factors))) for factors in products}
    for ends in _ENDS:
        starts = {factors: [end + 1 for end in ends if end in own] for factors, own in ranges.items()}
        if math.prod(len(own) + 1 for own in starts.values()) <= most_buckets:
            return starts
    return {}


def _products(axes: Sequence[Axis], dims: Sequence[Dim]) -> list[DimProduct]:
    """One for all that the axes multiply together, and one for each dimension in a sum of several."""
    factors: set[Dim] = set()
    addends: set[Dim] = set()
    for extent in extents(axes):
        own = set(dims_in(extent))
        is_product = any(set(dims_in(*term)) == own for term in terms_of(extent))
        (factors if is_product else addends).update(own)
    return [tuple(dim for dim in dims if dim in factors), *((dim,) for dim in dims if dim in addends)]


def _largest(sizes: ShapeBucket) -> list[Dim]:
    """The dimensions, with ranges that end where the products come nearest to the ends of their own."""
    highs: dict[Dim, int] = {}
    for factors, _, most in sizes:
        free = [dim for dim in factors if dim not in highs]
        highs |= {dim: dim.high for dim in free}
        for dim in free:
            others = math.prod(highs[other] for other in factors if other is not dim)
            # Only the last may fall short, since the others leave it the rest to make up.
            wanted = most // others if dim is free[-1] else ceil_div(most, others)
            highs[dim] = min(max(wanted, dim.low, 1), dim.high)
    return [Dim(dim.name, dim.low, high) for dim, high in highs.items()]


def _narrowed(region: Region, narrow: Sequence[Dim]) -> Region:
    dims = {dim.name: dim for dim in (*dims_of(region), *narrow)}
    (narrowed,) = parse("\n".join((*dim_declarations(dims.values()), region_text(region)))).regions
    return narrowed


def _joined(
    buckets: Sequence[tuple[ShapeBucket, Schedule[Any]]],
) -> list[tuple[ShapeBucket, Schedule[Any]]]:
    """Joins the buckets with one schedule that meet along one product and agree in the others."""
    joined = dict(buckets)
    for position in reversed(range(len(buckets[0][0]))):
        ending: dict[
            object, ShapeBucket
        ] = {}  # each bucket so far, by what a bucket that goes on from it would have
        for sizes, chosen in list(joined.items()):
            before, (factors, low, high), after = sizes[:position], sizes[position], sizes[position + 1 :]
            whole = sizes
            if earlier := ending.get((before, low, after, chosen)):
                del joined[earlier], joined[sizes]
                whole = (*before, (factors, earlier[position][1], high), *after)
                joined[whole] = chosen
            ending[before, high + 1, after, chosen] = whole
    return sorted(joined.items(), key=lambda bucket: [low for _, low, _ in bucket[0]])
