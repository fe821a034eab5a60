"""Moves a contraction over channels before a map that enlarges the other dimensions.

sum(upsample(x) * w)  ->  upsample(sum(x * w))

The two commute when the map is linear and treats every channel alike. In floating point they do so only if
the map is an average, as an interpolation is:

- It adds no constant. A large mean that is taken off after the products has rounded away the rest.
- It takes no differences, for the same reason.
- It neither grows nor shrinks its values by much, so the moved contraction has the range that it had.

The weights must be finite too, since the zeros of padding no longer meet them. And the sums are now stored
before their epilogue, so those of raw values must not be stored as float16.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Expr, Gather, Load, load
from doccc.ir.index import Axis, Index, axes_of, bounds, product, total, upper
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest, merged_sources
from doccc.ir.operations import Op
from doccc.ir.transform import inlined
from doccc.ir.traversal import accesses, axes_in, replace_nodes, substitute_axes
from doccc.passes.algebra.affine import Affine, as_affine, is_data, is_zero
from doccc.passes.algebra.averages import is_average
from doccc.passes.algebra.constants import with_weights
from doccc.passes.algebra.graph import Graph


@dataclass(frozen=True)
class Resampling:
    """A contraction's left factor as a blend of `taps`, summed along `window`.

    The taps read one source, and differ only along its `spatial` dimensions.
    """

    products: Contraction
    origins: tuple[Nest, ...]  # the nest that blends, unless a view does, and the contraction
    blend: Affine
    taps: tuple[Load | Gather, ...]
    spatial: tuple[int, ...]
    window: tuple[Axis, ...]

    @property
    def source(self) -> Buffer:
        return self.taps[0].buffer

    @property
    def saves_work(self) -> bool:
        """Counted exactly, so that no two nests can each gain by going before the other."""
        nest, taps = self.products.nest, len(self.taps)
        points, rows = product(self.source.shape[d] for d in self.spatial), volume(self.products.rows)
        before = volume(nest.all_axes) + taps * total(volume(blend.all_axes) for blend in self.origins[:-1])
        after = points * volume(self.products.columns + nest.over) + taps * volume(nest.axes + self.window)
        # At the smallest sizes too, since the filled part of a cache can be any part of it.
        (fewest_points, most_points), (fewest_rows, most_rows) = bounds(points), bounds(rows)
        return fewest_points <= fewest_rows and most_points < most_rows and upper(after) < upper(before)


def move_before_resampling(graph: Graph, nest: Nest) -> None:
    reasons = []
    for found in _resamplings(graph, nest):
        if not (reason := _why_unsafe(graph, found)):
            _move(graph, nest, found)
            return
        reasons.append(reason)
    if reasons:
        graph.refuse(nest, "not moved before the resampling", reasons[0])


def _move(graph: Graph, nest: Nest, found: Resampling) -> None:
    weights, columns = found.products.right, found.products.columns
    points = {d: Axis(f"point{d}", found.source.shape[d]) for d in found.spatial}
    left = found.source[[points.get(d, index) for d, index in enumerate(found.taps[0].indices)]]
    small = graph.add((*points.values(), *columns), left * weights, (nest,), nest.buffer.dtype, nest.over)

    def moved(tap: Load | Gather) -> Expr:
        indices = (*(tap.indices[d] for d in found.spatial), *columns)
        if isinstance(tap, Load):
            return load(small, indices, tap.guard)
        return Gather(small, indices, found.spatial.index(tap.dimension), tap.step, tap.limit, tap.position)

    blend = replace_nodes(found.blend.linear, {tap: moved(tap) for tap in found.taps})
    if found.window:
        blend = graph.add(nest.axes, blend, found.origins, nest.buffer.dtype, found.window)[nest.axes]
    graph.redefine(replace(nest, sources=merged_sources(found.origins)), blend)
    graph.remark(nest, "moved a contraction before a resampling")


def can_move_before_resampling(graph: Graph, nest: Nest) -> bool:
    return any(not _why_unsafe(graph, found) for found in _resamplings(graph, nest))


def _why_unsafe(graph: Graph, found: Resampling) -> str | None:
    if not is_zero(found.blend.offset):
        return "that adds a constant, which may cancel a large mean"
    if not is_average(graph.constants, found.blend.linear, found.taps, found.window):
        return "that is no average, so it may cancel a large mean or keep its values in range"
    if not graph.constants.is_within(found.products.right, 0, sys.float_info.max):
        return "the weights are not known to be finite"
    if graph.may_overflow_if_stored(found.products.nest.buffer, found.taps[0]):
        return "the sums might not fit in float16 before their epilogue"
    return None


def _resamplings(graph: Graph, nest: Nest) -> Iterator[Resampling]:
    """Those that `nest` would gain by going before: a nest that only it reads, and then a view."""
    if not (found := with_weights(nest)):
        return
    products, _ = found
    if products.batch or not products.columns or not isinstance(left := products.left, Load):
        return
    producer = graph.private_producer(left)
    blended = None
    if producer and not producer.combiner:
        blended = _as_resampling(products, inlined(producer, left), (producer, nest))
    elif producer and producer.combiner is Op.ADD and not left.guard:
        window = {axis: Axis(f"window_{axis.name}", axis.extent) for axis in producer.over}
        value = substitute_axes(producer.value, dict(zip(producer.axes, left.indices, strict=True)) | window)
        blended = _as_resampling(products, value, (producer, nest), tuple(window.values()))
    yield from filter(None, (blended, _as_resampling(products, left, (nest,))))


def _as_resampling(
    products: Contraction, value: Expr, origins: tuple[Nest, ...], window: tuple[Axis, ...] = ()
) -> Resampling | None:
    depth = frozenset(products.depth)
    blend = as_affine(value, depth)
    if blend is None or axes_in(blend.offset) - depth:
        return None
    taps = tuple(filter(is_data, accesses(blend.linear)))
    channels = {(tap.buffer, _channel_indices(tap, depth)) for tap in taps}
    if len(channels) != 1 or (indices := channels.pop()[1]) is None:
        return None
    spatial = tuple(d for d, index in enumerate(indices) if index is None)
    found = Resampling(products, origins, blend, taps, spatial, window)
    return found if found.saves_work else None


def _channel_indices(tap: Load | Gather, depth: frozenset[Axis]) -> tuple[Index | None, ...] | None:
    """The tap's indices that use the depth, with None for the others. None if it mixes the two kinds."""
    indices = tuple(index if axes_of(index) & depth else None for index in tap.indices)
    if any(index is not None and axes_of(index) - depth for index in indices):
        return None
    is_mixed = axes_of(*tap.guard) & depth if isinstance(tap, Load) else indices[tap.dimension] is not None
    return None if is_mixed else indices
