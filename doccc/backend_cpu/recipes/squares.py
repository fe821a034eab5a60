"""Cuts both windows of a 3x3 convolution into Winograd's square patches, and tests their inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.backend_cpu.lanes import lane_stride
from doccc.backend_cpu.recipes import outliers
from doccc.backend_cpu.recipes.filtering import Filtering
from doccc.backend_cpu.recipes.operands import has_fixed_filters
from doccc.backend_cpu.recipes.windows import with_taps_apart
from doccc.ir.addressing import Guard, guard_of, unravel, volume
from doccc.ir.expr import Buffer, Expr, Load, Space, const, holds, load, where
from doccc.ir.index import Axis, Index, ceil_div, minimum, product, upper
from doccc.ir.kinds import Contraction, as_contraction
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Region
from doccc.ir.transform import define, result_of
from doccc.ir.traversal import accesses, substitute_axes
from doccc.ir.types import DType
from doccc.schedule.groups import groups_that_fit, join_groups
from doccc.schedule.tiling import Span, tiled
from doccc.schedule.windows import Window, find_windows

# Just below this, an outlier gives its neighbours about 10 times the error of direct sums.
_MOST_CONTRAST = 3
_JOINED_WIDTH = 16  # columns, which fill the widest vector


@dataclass(frozen=True)
class SquareConvolution:
    """`padded` is the left factor over the windows' axes, the channel and the images.

    Each item of the contraction's batch joins `groups` of the model's groups.
    """

    contraction: Contraction
    epilogue: tuple[Nest, ...]
    padded: Expr
    windows: tuple[Window, ...]
    channel: Axis
    images: tuple[Axis, ...]
    groups: int

    @staticmethod
    def of(region: Region, sums: DType = DType.F32) -> "SquareConvolution | None":
        given = region.contraction
        if not given or region.row_axes:
            return None
        groups = _groups_to_join(given) if sums.is_float else 1
        wide = join_groups(region, given, groups).region if groups > 1 else region
        anchor, *rest = wide.nests
        found = as_contraction(with_taps_apart(anchor, 3))
        if not found or len(found.depth) != 3 or not has_fixed_filters(found, sums):
            return None
        padded, windows = find_windows(found.left, found.rows, found.depth)
        if [(window.stride, window.dilation, window.tap.extent) for window in windows] != [(1, 1, 3)] * 2:
            return None
        (channel,) = set(found.depth) - {window.tap for window in windows}
        images = tuple(axis for axis in found.rows if all(axis is not window.output for window in windows))
        windows.sort(key=lambda window: found.rows.index(window.output))
        return SquareConvolution(found, tuple(rest), padded, tuple(windows), channel, images, groups)

    @property
    def has_channels_last(self) -> bool:
        loads = (read for read in accesses(self.padded) if isinstance(read, Load))
        return all(lane_stride(read.address, self.channel, 8) in (0, 1) for read in loads)

    def patch_counts(self, size: int) -> tuple[Index, ...]:
        return (volume(self.images), *(ceil_div(window.output.extent, size) for window in self.windows))

    def epilogue_of(
        self, batch: Span, patch: Index, outputs: tuple[Axis, Axis], panel: Index, column: Axis
    ) -> list[Nest]:
        """The region's later nests, over the `outputs` of one patch and the columns of one panel."""
        counts = self.patch_counts(upper(outputs[0].extent))
        image, *corner = unravel(patch, counts)
        sides = zip(self.windows, corner, outputs, strict=True)
        spans = [
            batch,
            Span(self.images, image),
            *(Span.tile([window.output], number, output) for window, number, output in sides),
            Span.tile(self.contraction.columns, panel, column),
        ]
        exists = product(counts) - 1 - patch
        return [replace(nest, guard=guard_of((*nest.guard, exists))) for nest in tiled(self.epilogue, spans)]


def skewed(length: int, dtype: DType) -> int:
    """The elements in an odd number of cache lines that hold `length`.

    Rows a whole number of pages apart would all fall into one set of the cache.
    """
    line = 64 // dtype.size
    return (ceil_div(length, line) | 1) * line


def _groups_to_join(contraction: Contraction) -> int:
    width = volume(contraction.columns)
    if len(contraction.batch) != 1 or not isinstance(width, int):
        return 1
    return groups_that_fit(contraction, _JOINED_WIDTH // max(width, 2))


class SquareTest:
    """The test of outliers.py for one step's patches. Each joined group has energies of its own.

    Energies are measured patch by patch, as the inputs are transformed. They are then judged with vectors
    that lie across the patches, so the buffers hold whole vectors of them.
    """

    def __init__(self, convolution: SquareConvolution, filtering: Filtering, patch: Axis, lanes: int) -> None:
        self._convolution, self._filtering, self._patch = convolution, filtering, patch
        self._lane = Axis("patch_lane", ceil_div(patch.extent, lanes) * lanes)
        self._group = Axis("joined_group", convolution.groups)
        self._gains = outliers.channel_gains(convolution.contraction, [convolution.channel])
        size, points = filtering.size, filtering.points
        self._pixel_energies = self._local("pixel_energies", self._group.extent, points, points)
        self._patch_energies = self._local("patch_energies", self._group.extent if self._compares else 1)
        self._overhangs = self._local("overhangs", len(convolution.windows), size)
        self._factors = self._local("output_factors", self._group.extent, size, size)
        self._flags = self._local("needs_direct_sums")

    def _local(self, name: str, *shape: Index) -> Buffer:
        return Buffer(name, (*shape, self._lane.extent), DType.F32, Space.LOCAL)

    @property
    def _compares(self) -> bool:
        """Where no output mixes in inputs from outside its window, the energy need only be finite."""
        return self._filtering.mixes_windows

    @property
    def constants(self) -> list[Nest]:
        return [self._gains] if self._compares else []

    def measure(self, rows: Sequence[Expr], axes: tuple[Axis, Axis], item: Index, guard: Guard) -> list[Nest]:
        """The patch's `rows` are over the `axes` of its columns and its channels."""
        line, channel = axes
        if not self._compares:
            first, *others = (value * value for value in rows)
            indices = (0, self._patch)
            return [Nest((), self._patch_energies, indices, sum(others, first), axes, Op.ADD, guard=guard)]

        batch = Span(self._convolution.contraction.batch, item)
        gain = substitute_axes(result_of(self._gains), {**batch.mapping, self._convolution.channel: channel})
        energies = [outliers.energy_of(value, gain) for value in rows]
        own: tuple[Axis, ...] = (line,)
        group: Index = 0
        if self._group.extent != 1:
            own, group = (line, self._group), self._group
            joined, channel = channel, Axis("group_channel", channel.extent // self._group.extent)
            energies = [substitute_axes(e, {joined: group * channel.extent + channel}) for e in energies]
        return [
            Nest(own, self._pixel_energies, (group, i, line, self._patch), e, (channel,), Op.ADD, guard=guard)
            for i, e in enumerate(energies)
        ]

    def mark_overhangs(self, corner: Sequence[Index], guard: Guard) -> list[Nest]:
        """Gives an infinite energy to the outputs past the image's edge, whose windows must not count."""
        if not self._compares:
            return []
        output, nests = Axis("output", self._filtering.size), []
        for side, (window, number) in enumerate(zip(self._convolution.windows, corner, strict=True)):
            exists = holds(Span.tile([window.output], number, output).guard)
            energy = where(exists, const(0, DType.F32), math.inf)
            nests.append(Nest((output,), self._overhangs, (side, output, self._patch), energy, guard=guard))
        return nests

    def judge(self) -> list[Nest]:
        """Sets the flag of each patch, and the factor of each of its outputs."""
        group, lane = self._group, self._lane
        if not self._compares:
            flag = outliers.needs_direct_sums(self._patch_energies[0, lane])
            return [Nest((lane,), self._flags, (lane,), flag)]

        size, points, taps = self._filtering.size, self._filtering.points, self._filtering.taps
        y, x, tap = Axis("y", size), Axis("x", size), Axis("tap", taps)
        row, line = Axis("row", points), Axis("line", points)
        pixel = self._pixel_energies[group, row, line, lane]
        patch = Nest((group, lane), self._patch_energies, (group, lane), pixel, (row, line), Op.ADD)
        below = self._pixel_energies[group, y + tap, line, lane]
        strip = define("strip_energies", (group, y, line, lane), below, over=[tap], combiner=Op.ADD)
        beside = strip.buffer[group, y, x + tap, lane]
        window = define("window_energies", (group, y, x, lane), beside, over=[tap], combiner=Op.ADD)

        blank = outliers.output_factor(result_of(window), result_of(patch))
        factor = Nest(window.axes, self._factors, window.axes, blank)
        energy = result_of(window) + self._overhangs[0, y, lane] + self._overhangs[1, x, lane]
        allowed = outliers.energy_allowed(energy, result_of(factor), (points / taps) ** 2, _MOST_CONTRAST)
        flag = outliers.needs_direct_sums(result_of(patch), allowed)
        flags = Nest((lane,), self._flags, (lane,), flag, (group, y, x), Op.MAX)
        return [patch, strip, window, factor, flags]

    def flag(self, exists: Guard) -> Expr:
        return load(self._flags, (self._patch,), exists)

    def corrected(self, value: Expr, y: Index, x: Index, column: Index) -> Expr:
        """One of the patch's outputs, made exact if its window holds only zeros."""
        if not self._compares:
            return value
        groups = self._group.extent
        width = volume(self._convolution.contraction.columns) // groups
        group = 0 if groups == 1 else minimum(column // width, groups - 1)
        return value * self._factors[group, y, x, self._patch]
