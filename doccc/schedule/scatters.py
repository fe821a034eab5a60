"""What the scatter recipes of both targets know of their region."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from doccc.ir.addressing import guard_of
from doccc.ir.expr import Collisions, Gather, Update, apply, update
from doccc.ir.index import Axis, Index
from doccc.ir.nests import Nest
from doccc.ir.program import Region
from doccc.ir.transform import reindex
from doccc.ir.updates import colliding_axes
from doccc.schedule.legality import Illegal
from doccc.schedule.problems import Chip, Problem


@dataclass(frozen=True)
class ScatterProblem(Problem[Chip]):
    """Two points can meet only if they agree along all the `independent` axes. The others are `colliding`."""

    nest: Nest
    stores: Update
    target: Gather
    colliding: tuple[Axis, ...]
    independent: tuple[Axis, ...]

    @classmethod
    def of(cls, region: Region, chip: Chip) -> Self:
        nest = region.nests[0]
        if not (nest.scatter and isinstance(target := nest.scatter.old, Gather)):
            raise Illegal("the region is not a scatter")
        colliding = () if nest.scatter.collisions is Collisions.NONE else colliding_axes(nest)
        independent = tuple(axis for axis in nest.axes if axis not in colliding)
        return cls(region, chip, nest, nest.scatter, target, colliding, independent)


def without_collisions(
    scatter: Nest, mapping: Mapping[Axis, Index], axes: Iterable[Axis], guard: Iterable[Index] = ()
) -> Nest:
    """Some of a scatter's points, of which no two meet. So each can load, combine and store its element."""
    stores = scatter.scatter
    assert stores
    assert stores.old
    new = apply(stores.combiner, stores.old, stores.new) if stores.combiner else stores.new
    plain = replace(scatter, value=update(stores.old, new, stores.mask, None, Collisions.NONE))
    moved = reindex(plain, mapping, axes, ())
    return replace(moved, guard=guard_of((*moved.guard, *guard)))
