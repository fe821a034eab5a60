"""The test of outliers.py for patches along one window. It runs before their inputs are transformed."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

from doccc.backend_cpu.recipes import outliers
from doccc.backend_cpu.recipes.patches import Patches
from doccc.ir.addressing import extents, mean_stride
from doccc.ir.expr import Buffer, Expr, Load, Space, apply, holds, where
from doccc.ir.index import Axis, Index, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Region
from doccc.ir.transform import define, guarded, result_of
from doccc.ir.traversal import accesses, substitute_axes
from doccc.ir.types import DType

# For each number of points. Just below these, an outlier gives its neighbours about 20 times the error of
# direct sums.
_MOST_CONTRAST = {4: 5, 6: 5, 8: 2.5}
_MOST_WRITTEN_TERMS = 24


class PatchTest:
    """The `regions` sum energies over the channels and over the other windows, and judge each patch."""

    def __init__(self, patches: Patches) -> None:
        convolution, found = patches.convolution, patches.convolution.contraction
        windows = (convolution.window, *convolution.others)
        self._patches, self._axes = patches, (*found.batch, *patches.rows)
        shape = extents(self._axes)
        self._factors = Buffer("output_factors", (patches.output.extent, *shape), DType.F32, Space.GLOBAL)
        self._flags = Buffer("needs_direct_sums", shape, DType.F32, Space.GLOBAL)

        channels = [axis for axis in found.depth if all(axis is not window.tap for window in windows)]
        self.gains = outliers.channel_gains(found, channels)
        along = {window.output: window.axis for window in windows}
        pixels = [along.get(axis, axis) for axis in (*found.batch, *found.rows)]
        address = next((read.address for read in accesses(convolution.padded) if isinstance(read, Load)), 0)
        pixels.sort(key=lambda axis: -mean_stride(address, axis))
        energy = outliers.energy_of(convolution.padded, result_of(self.gains))
        combiner = Op.ADD if channels else None
        regions = [_stored(define("pixel_energy", pixels, energy, over=channels, combiner=combiner))]

        for number, other in enumerate(convolution.others):
            last = regions[-1].nests[-1]
            energy = substitute_axes(result_of(last), {other.axis: other.position})
            axes = [other.output if axis is other.axis else axis for axis in last.axes]
            regions.append(_stored(_sum_along(f"strip_energy_{number}", axes, energy, other.tap)))
        self.regions = [*regions, self._judgement(result_of(regions[-1].nests[-1]))]

    def _judgement(self, energy: Expr) -> Region:
        """`energy` is that of one position along the window that is cut."""
        patches, window, filtering = self._patches, self._patches.convolution.window, self._patches.filtering

        def energy_from(name: str, output: int, count: Index) -> Nest:
            """Of `count` inputs, from the first that one of the patch's outputs reads."""
            number = Axis(f"{name}_input", count)
            position = patches.position(output) * window.stride + number * window.dilation
            value = substitute_axes(energy, {window.axis: position})
            value = guarded(value, [window.axis.extent - 1 - position], 0)
            return _sum_along(name, self._axes, value, number)

        # The filter is padded with zeros to whole parts and phases, and the patch reads what lies under them.
        reach = (patches.part.extent * filtering.taps + filtering.size - 1) * window.stride
        patch = energy_from("patch_energy", 0, reach)
        ratio = upper(reach) / upper(window.tap.extent)
        nests, allowed = [patch], []
        for output in range(filtering.size):
            own = energy_from(f"window_energy_{output}", output, window.tap.extent)
            factor = outliers.output_factor(result_of(own), result_of(patch))
            nests += [own, Nest(self._axes, self._factors, (output, *self._axes), factor)]
            exists = holds([window.output.extent - 1 - patches.position(output)])
            counted = where(exists, result_of(own), math.inf)
            allowed.append(outliers.energy_allowed(counted, factor, ratio, _MOST_CONTRAST[filtering.points]))
        least = reduce(lambda a, b: apply(Op.MIN, a, b), allowed)
        flag = outliers.needs_direct_sums(result_of(patch), least)
        return Region((*nests, Nest(self._axes, self._flags, self._axes, flag)))

    def flag(self, place: Mapping[Axis, Index]) -> Expr:
        return substitute_axes(self._flags[self._axes], place)

    def factor(self, output: int, place: Mapping[Axis, Index]) -> Expr:
        return substitute_axes(self._factors[(output, *self._axes)], place)


def _sum_along(name: str, axes: Sequence[Axis], value: Expr, tap: Axis) -> Nest:
    """A short sum is written out, or else its few terms would each take a lane of a partial vector."""
    if upper(tap.extent) > _MOST_WRITTEN_TERMS:
        return define(name, axes, value, over=[tap], combiner=Op.ADD)
    first, *others = (substitute_axes(value, {tap: number}) for number in range(upper(tap.extent)))
    return define(name, axes, sum(others, first))


def _stored(local: Nest) -> Region:
    """Sums go through a local, where `blocks` can add them up in the order that suits the inputs."""
    return Region((local, define(f"stored_{local.buffer.name}", local.axes, result_of(local), Space.GLOBAL)))
