"""What both targets' recipes for the user's own loops share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, Self

from doccc.ir.addressing import extents, volume
from doccc.ir.index import Atom, Axis, Index, substitute, upper
from doccc.ir.loops import usual_points
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, Region, Stmt, statements_in
from doccc.passes.loops.rewriting import nest_at
from doccc.schedule.legality import require
from doccc.schedule.problems import Chip, Problem

_LONGEST_USUAL_LOOP = 1 << 40


@dataclass(frozen=True)
class LoopsProblem(Problem[Chip], Generic[Chip]):
    """The `body` runs once for each point of `axes`, in any order."""

    axes: tuple[Axis, ...]
    body: tuple[Stmt, ...]

    @classmethod
    def of(cls, region: Region, chip: Chip) -> Self:
        require(region.loops, "it needs loops that stay inside the kernel")
        return cls(region, chip, tuple(loop.axis for loop in region.loops), region.loops[-1].body)

    @property
    def iterations(self) -> int:
        return upper(volume(self.axes))

    @property
    def points(self) -> int:
        """About how many one iteration computes."""
        halfway = {axis: size // 2 for axis, size in zip(self.axes, extents(self.axes), strict=True)}
        return min(sum(upper(points) for _, points in usual_points(self.body, halfway)), _LONGEST_USUAL_LOOP)

    @property
    def inner_loops(self) -> list[Loop]:
        return [statement for statement in statements_in(self.body) if isinstance(statement, Loop)]


def at_iteration(body: Iterable[Stmt], mapping: Mapping[Axis, Index]) -> tuple[Stmt, ...]:
    """The body with other indices in the place of the axes around it, which its extents may follow."""
    values: dict[Atom, Index] = dict(mapping.items())
    result: list[Stmt] = []
    for statement in body:
        if isinstance(statement, Loop):
            axis = Axis(statement.axis.name, substitute(statement.axis.extent, mapping))
            inner = at_iteration(statement.body, {**mapping, statement.axis: axis})
            result.append(replace(statement, axis=axis, body=inner))
        elif isinstance(statement, Nest):
            result.append(nest_at(statement, values))
    return tuple(result)
