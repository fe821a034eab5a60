"""Split-K: shares out the depth of a contraction whose results are too few to keep a chip busy.

The parts of the depth become a batch of shallower contractions, which the target's other recipes carry out.
A last kernel adds up their results in a fixed order, and runs the epilogue. What is left of the depth after
the whole parts is a contraction of its own, so that no factor needs a guard.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from doccc.ir.addressing import volume
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Stmt
from doccc.ir.transform import result_of
from doccc.ir.traversal import substitute_axes
from doccc.schedule.constraints import Constraints, choose
from doccc.schedule.delegation import delegated, into_memory
from doccc.schedule.legality import Illegal, require, within
from doccc.schedule.problems import ContractionProblem
from doccc.schedule.recipe import Schedule
from doccc.schedule.summation import into_local

_STEP = 64  # a part is whole steps of any recipe, and starts on an aligned address
_MOST_PARTIAL_RESULTS = 1 << 23
_LONGEST_STRETCH = 1.25  # of a part, so that the parts leave no remainder


@dataclass(frozen=True)
class SplitK(Schedule[ContractionProblem[Any]]):
    """Each part has about `depth` terms. Its kernels take the defaults of `recipes`."""

    recipe = "split_k"
    recipes: ClassVar[Sequence[type[Schedule[Any]]]]

    depth: int

    @classmethod
    def match(cls, region: Region, chip: Any) -> ContractionProblem[Any]:
        contraction = region.contraction
        if contraction is None or not contraction.nest.value.dtype.is_float:
            raise Illegal("it needs a contraction of floats")
        require(upper(volume(contraction.depth)) >= 2 * _STEP, f"it needs a depth of at least {2 * _STEP}")
        return ContractionProblem(region, chip, contraction)

    def check(self, problem: ContractionProblem[Any]) -> None:
        anchor = problem.contraction.nest
        whole = upper(volume(anchor.over))
        within("depth", self.depth, _STEP, whole // 2)
        partial = upper(volume(anchor.axes)) * (whole // self.depth)
        require(partial <= _MOST_PARTIAL_RESULTS, f"{partial:,} partial results are too many: raise depth")
        for region in split_depth(problem.region, self.depth):
            choose(region, self.recipes, problem.chip, Constraints(max_registers=self.max_registers))

    def apply(self, problem: ContractionProblem[Any]) -> tuple[Stmt, ...]:
        regions = split_depth(problem.region, self.depth)
        return delegated(regions, self.recipes, problem.chip, self.max_registers)


def split_depth(region: Region, depth: int) -> Iterator[Region]:
    """The products of the whole parts, those of any remainder, and the sum of both with the epilogue."""
    anchor, *epilogue = region.nests
    # Outer axes are shared out whole, and the next one is cut, so that each part stays contiguous.
    position = max(n for n in range(len(anchor.over)) if upper(volume(anchor.over[n:])) >= depth)
    whole, (cut, *rest) = anchor.over[:position], anchor.over[position:]
    length = _part_length(upper(cut.extent), ceil_div(depth, upper(volume(rest))), 1 if rest else _STEP)
    part, step = Axis("k_part", cut.extent // length), Axis("k_step", length)

    terms = substitute_axes(anchor.value, {cut: part * length + step})
    parts = _stored(
        "parts", replace(anchor, axes=(*whole, part, *anchor.axes), value=terms, over=(step, *rest))
    )
    yield parts
    total = replace(anchor, value=result_of(parts.nests[-1]), over=(*whole, part), multiply=None)
    if cut.extent % length == 0:
        yield Region((total, *epilogue))
        return

    step = Axis("k_step", cut.extent % length)
    terms = substitute_axes(anchor.value, {cut: part.extent * length + step})
    remainder = _stored("remainder", replace(anchor, value=terms, over=(*whole, step, *rest)))
    yield remainder
    total = into_local("sum_of_parts", total)
    both = Nest(anchor.axes, anchor.buffer, anchor.indices, result_of(total) + result_of(remainder.nests[-1]))
    yield Region((total, both, *epilogue))


def _stored(name: str, product: Nest) -> Region:
    """The region that leaves the product's sums in a new buffer in memory."""
    accumulator = into_local("accumulator", product)
    return Region((accumulator, into_memory(name, accumulator)))


def _part_length(size: int, least: int, unit: int) -> int:
    """A multiple of `unit` near `least`. It divides `size`, if any such does."""
    first = ceil_div(least, unit) * unit
    nearby = range(first, int(first * _LONGEST_STRETCH) + 1, unit)
    return min(next((length for length in nearby if size % length == 0), first), size)
