"""Cutting a region into tiles.

A group of axes is treated as one flat range. Substituting a position in that range for the axes leaves it to
the index algebra to see which addresses are affine in it, so a recipe never asks what made a region.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from doccc.ir.addressing import Guard, extents, guard_of, unravel, volume
from doccc.ir.expr import Expr
from doccc.ir.index import Axis, Index, ceil_div, product
from doccc.ir.nests import Nest
from doccc.ir.program import Region
from doccc.ir.transform import guarded, restate
from doccc.ir.traversal import substitute_axes


@dataclass(frozen=True)
class Span:
    """The part of a flattened group of axes that one tile covers: `start`, plus `inner` if it has one."""

    axes: tuple[Axis, ...]
    start: Index
    inner: Axis | None = None

    @staticmethod
    def tile(axes: Sequence[Axis], number: Index, inner: Axis) -> "Span":
        return Span(tuple(axes), number * inner.extent, inner)

    @property
    def position(self) -> Index:
        return self.start if self.inner is None else self.start + self.inner

    @property
    def mapping(self) -> dict[Axis, Index]:
        return dict(zip(self.axes, unravel(self.position, extents(self.axes)), strict=True))

    @property
    def guard(self) -> Guard:
        """Fails in the part of a last tile that lies past the end."""
        return guard_of([volume(self.axes) - 1 - self.position])


def tile_count(axes: Iterable[Axis], size: int) -> Index:
    return ceil_div(volume(axes), size)


def grid(name: str, *counts: Index) -> tuple[Axis, tuple[Index, ...]]:
    """One axis over all combinations, and each one's part of it. The last varies fastest."""
    axis = Axis(name, product(counts))
    return axis, unravel(axis if axis.extent != 1 else 0, counts)


def mapping_of(spans: Iterable[Span]) -> dict[Axis, Index]:
    return {axis: index for span in spans for axis, index in span.mapping.items()}


def tiled(nests: Iterable[Nest], spans: Sequence[Span]) -> list[Nest]:
    """What one tile does of each nest. Locals shrink to the tile, and tails become guards.

    Axes in no span stay whole, after the spans' own. A span without axes stands for a group of extent one.
    """
    mapping = mapping_of(spans)
    result = []
    for nest in nests:
        used = [span for span in spans if not span.axes or set(span.axes) & set(nest.all_axes)]
        whole = [axis for axis in nest.all_axes if axis not in mapping]
        moved = restate(nest, mapping, [*(span.inner for span in spans if span.inner), *whole])
        tails = (condition for span in used for condition in span.guard)
        result.append(replace(moved, guard=guard_of((*moved.guard, *tails))))
    return result


def tiled_operand(value: Expr, spans: Sequence[Span]) -> Expr:
    """A contraction's factor within one tile. It is zero past the end of any span."""
    tails = (condition for span in spans for condition in span.guard)
    return guarded(substitute_axes(value, mapping_of(spans)), tails, 0)


def element_axes(region: Region) -> tuple[Axis, ...]:
    """The axes of the region's widest nest, outermost first."""
    return max((nest.axes for nest in region.nests), key=len)
