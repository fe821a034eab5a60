"""Splits a long reduction with few results in two, so that every core or multiprocessor gets a part.

Contractions and attention are left to their recipes, which split the depth as the chip needs.
"""

from dataclasses import replace

from doccc.analysis.softmax_chains import LONGEST_CHAIN, chain_from, may_be_scores
from doccc.ir.addressing import extents, volume
from doccc.ir.fourier import as_fourier
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.kinds import as_contraction, as_sum_of_products, exponentiates
from doccc.ir.nests import Nest
from doccc.ir.transform import axes_for, may_fault, padded_terms
from doccc.passes.algebra.graph import Graph

_MOST_RESULTS = 64
_SHORTEST_REDUCTION = 1 << 16  # Below this, a second kernel costs more than it gains.
_SHORTEST_PART = 1 << 12
_WANTED_PARTS = 512  # over all results: a few for each multiprocessor of a large GPU

_FEWEST_CHANNELS = 8
_LONGEST_ROW = 1 << 14  # that may still be fused with what reads its result
_SHORTEST_IMAGE_PART = 1 << 8
_MOST_IMAGE_PARTS = 1 << 16  # over all channels


def split_long_reduction(graph: Graph, nest: Nest) -> None:
    results, length = max(upper(volume(nest.axes)), 1), volume(nest.over)
    if not nest.combiner or not isinstance(length, int) or as_contraction(nest) or as_fourier(nest):
        return
    wanted = _wanted_parts(results, length, is_image=len(nest.over) > 1)
    if wanted < 2 or is_in_attention(graph, nest):
        return
    # Outer axes are shared out whole, and the next one is cut, so that each part stays contiguous.
    position = max(n for n in range(len(nest.over)) if upper(volume(nest.over[:n])) <= wanted)
    whole, (axis, *rest) = nest.over[:position], nest.over[position:]
    size = upper(axis.extent)
    count = _part_count(size, wanted // upper(volume(whole)))
    part, step = Axis("part", count), Axis("step", ceil_div(size, count))
    index = part * step.extent + step
    if size % count and may_fault(nest):
        return
    value = padded_terms(nest, {axis: index}, [size - 1 - index])
    parts = (*whole, part)
    partial = graph.add((*nest.axes, *parts), value, (nest,), over=(step, *rest), combiner=nest.combiner)
    over = axes_for(extents(parts), "r")
    graph.update(replace(nest, value=partial[nest.axes + over], over=over))
    graph.remark(nest, f"split a long reduction into {volume(parts)} parts")


def is_in_attention(graph: Graph, nest: Nest) -> bool:
    starts = filter(may_be_scores, _upstream(graph, nest))
    chains = (chain_from(scores, graph.readers, graph.is_pinned) for scores in starts)
    return any(nest in chain and any(map(exponentiates, chain)) for chain in chains)


def _upstream(graph: Graph, nest: Nest) -> list[Nest]:
    """The nest and those before it, as far back as the nearest sums of products, or as a chain can reach."""
    found, frontier = {nest.buffer.name: nest}, [nest]
    for _ in range(LONGEST_CHAIN):
        producers = (graph.producer(read) for reader in frontier for read in reader.reads)
        new = {each.buffer.name: each for each in producers if each and each.buffer.name not in found}
        found |= new
        frontier = [each for each in new.values() if not as_sum_of_products(each)]
    return list(found.values())


def _wanted_parts(results: int, length: int, is_image: bool) -> int:
    """An image's channels may lie side by side in memory. Neighbouring results then share one worker."""
    if is_image and results >= _FEWEST_CHANNELS and length > _LONGEST_ROW:
        return min(_WANTED_PARTS, length // _SHORTEST_IMAGE_PART, _MOST_IMAGE_PARTS // results)
    if results > _MOST_RESULTS or length < _SHORTEST_REDUCTION:
        return 1
    return min(_WANTED_PARTS // results, length // _SHORTEST_PART)


def _part_count(size: int, wanted: int) -> int:
    """A divisor of `size` if one is near, since that needs no guard."""
    return next((count for count in range(wanted, wanted // 2, -1) if size % count == 0), wanted)
