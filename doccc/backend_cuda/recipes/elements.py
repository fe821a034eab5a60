"""Maps, stencils, and reductions with many results: each thread computes one vector of elements."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import contiguous_types, is_quick, widest_vector, with_some
from doccc.backend_cuda.team import CudaSchedule, Team
from doccc.ir.addressing import extents, volume
from doccc.ir.expr import apply
from doccc.ir.index import Axis, Symbolic, upper
from doccc.ir.program import Loop, LoopKind, Nest, Region, Stmt
from doccc.ir.transform import replace_buffers, restate
from doccc.ir.traversal import substitute_axes
from doccc.passes.classify import is_window
from doccc.schedule.tiling import Span, element_axes, tile_count, tiled

_LARGEST_UNROLLED_WINDOW = 27
_THREADS = 128


@dataclass(frozen=True)
class Elements(CudaSchedule):
    """With `jam` above one a thread computes that many neighbouring windows, which share their loads."""

    recipe = "elements"

    vector: int
    jam: int

    @property
    def team(self) -> Team:
        return Team(_THREADS, _THREADS, self.vector)

    @classmethod
    def default(cls, region: Region, chip: Chip) -> Self:
        axes, anchor = element_axes(region), region.nests[0]
        vector = widest_vector(axes[-1].extent, contiguous_types(region.nests, axes[-1])) if axes else 1
        count, enough = upper(volume(axes)), chip.multiprocessors * _THREADS
        jam = 1
        if len(axes) > 1 and _is_small_window(anchor):
            # Narrower vectors leave registers for more windows, which saves more loads.
            vector = min(vector, 4)
            least = {8: 4 * enough, 4: enough // 2, 2: enough // 2}
            fits = (n for n in least if axes[-2].extent % n == 0 and count // vector // n >= least[n])
            jam = next(fits, 1)
        while anchor.over and jam == 1 and vector > 1 and count // vector < enough:
            vector //= 2
        return cls(vector, jam, quick=is_quick(region))

    def apply(self, region: Region, chip: Chip) -> tuple[Stmt, ...]:
        nests = [_unrolled(nest) if _is_small_window(nest) else nest for nest in region.nests]
        if self.jam > 1:
            nests = _jammed(nests, element_axes(region), self.jam)
        axes, nests = with_some(nests[-1].axes, nests)
        column = Axis("j", _THREADS * self.vector)
        block = Axis("block", tile_count(axes, _THREADS * self.vector))
        return (Loop(block, LoopKind.PARALLEL, tuple(tiled(nests, [Span.tile(axes, block, column)]))),)


def _is_small_window(nest: Nest) -> bool:
    size = volume(nest.over)
    is_small = not isinstance(size, Symbolic) and 0 < size <= _LARGEST_UNROLLED_WINDOW
    return bool(nest.over) and is_small and is_window(nest.value)


def _unrolled(nest: Nest) -> Nest:
    combiner = nest.combiner
    assert combiner
    points = itertools.product(*(range(upper(size)) for size in extents(nest.over)))
    terms = (substitute_axes(nest.value, dict(zip(nest.over, point, strict=True))) for point in points)
    value = reduce(lambda total, term: apply(combiner, total, term), terms)
    return replace(nest, value=value, over=(), combiner=None, multiply=None)


def _jammed(nests: Sequence[Nest], axes: Sequence[Axis], count: int) -> list[Nest]:
    """A copy of the nests for each of `count` neighbours along the last axis but one."""
    group = Axis(axes[-2].name, axes[-2].extent // count)
    order = [*axes[:-2], group, axes[-1], *dict.fromkeys(axis for nest in nests for axis in nest.over)]
    result = []
    for neighbour in range(count):
        private = (nest.buffer for nest in nests if nest.buffer.is_private)
        own = {buffer.name: replace(buffer, name=f"{buffer.name}_{neighbour}") for buffer in private}
        mapping = {axes[-2]: group * count + neighbour}
        result += [restate(replace_buffers(nest, own), mapping, order) for nest in nests]
    return result
