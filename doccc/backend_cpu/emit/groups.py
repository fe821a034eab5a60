"""Decides which consecutive nests run in one set of loops, and along which axis their vectors lie."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.lanes import guard_over, is_rectangle, lane_type, vector_loops
from doccc.backend_cpu.recipes.windows import run_length, slides_along
from doccc.ir.addressing import Guard
from doccc.ir.expr import Gather
from doccc.ir.index import Axis, Index, axes_of, bounds, terms_of, upper
from doccc.ir.nests import Nest
from doccc.ir.transform import result_of
from doccc.ir.traversal import axes_in
from doccc.ir.types import DType

_MOST_TOTALS = 8  # half of AVX2's registers
_LONG_ROW = 128


@dataclass
class Group:
    """Nests that share the loops over `axes`. With a `dtype`, the last loop steps by vectors of it.

    A member either stores at each point, perhaps after a reduction in loops of its own, or it reduces
    across the group's own inner loops.
    """

    axes: tuple[Axis, ...]
    guard: Guard
    dtype: DType | None
    nests: list[Nest] = field(default_factory=list)
    accumulators: int = 1  # the vectors that a long reduction along the last loop may keep

    @property
    def run(self) -> int:
        """If the first member slides a window along the last axis but one, how many points go together."""
        first = self.nests[0]
        if not self.dtype or len(self.axes) < 2 or self.reduces_across(first) or _updates(first):
            return 1
        pixel, last = self.axes[-2:]
        is_plain = first.guard == self.guard and is_rectangle(self.guard, pixel, last)
        return run_length(upper(pixel.extent)) if is_plain and slides_along(first, pixel) else 1

    @property
    def jams_rows(self) -> bool:
        """Whether the only member reduces long rows of float64, which a last axis of its own numbers."""
        nest = self.nests[0]
        if self.dtype is not DType.F64 or len(self.nests) > 1 or not self.reduces_across(nest):
            return False
        if not nest.axes or len(nest.over) > 1 or nest.value.dtype is not DType.F64:
            return False
        row, column = self.axes[-2:]
        is_wide = any(read.buffer.dtype is DType.F64 and not read.buffer.is_private for read in nest.reads)
        is_long = upper(column.extent) >= _LONG_ROW and row not in axes_of(column.extent)
        return is_wide and is_long and upper(row.extent) > 1 and is_rectangle(self.guard, row, column)

    @property
    def has_only_maps(self) -> bool:
        return not any(nest.over or nest.scatter or _updates(nest) for nest in self.nests)

    def row_width(self, end: Index, lanes: int) -> int:
        """If the only member reduces rows that it gathers, how many vectors of a row go together."""
        nest, lane = self.nests[0], self.axes[-1]
        if len(self.nests) > 1 or not nest.over or self.reduces_across(nest) or not isinstance(end, int):
            return 1
        if any(lane in axes_of(condition) for condition in nest.guard):
            return 1
        if not any(isinstance(read, Gather) and lane not in axes_in(read.position) for read in nest.reads):
            return 1
        return next((width for width in range(_MOST_TOTALS, 1, -1) if end % (width * lanes) == 0), 1)

    def reduces_across(self, nest: Nest) -> bool:
        return nest.axes != self.axes

    def passes_on(self, nest: Nest) -> bool:
        """Whether later members can take what `nest` stores from a register."""
        is_exact = nest.buffer.dtype is nest.value.dtype
        return is_exact and not self.reduces_across(nest) and set(self.axes) <= axes_of(*nest.indices)

    def admits(self, nest: Nest) -> bool:
        """Whether running `nest` point by point among the members gives what running it after them does."""
        if _updates(nest) or any(map(_updates, self.nests)):
            return all(_are_twin_updates(member, nest) for member in self.nests)
        if _is_read(nest, self.nests):
            return False
        if nest.over and self.run > 1:
            return False
        for member in self.nests:
            if member.buffer.name == nest.buffer.name and not _are_apart(member, nest):
                return False
            reads = [read for read in nest.reads if read.buffer.name == member.buffer.name]
            if reads and not (reads == [result_of(member)] and self.passes_on(member)):
                return False
        depths = {len(member.axes) for member in (*self.nests, nest) if self.reduces_across(member)}
        return len(depths) <= 1


def groups_of(nests: Iterable[Nest], chip: Chip, accumulators: int = 1) -> list[Group]:
    groups: list[Group] = []
    for nest in nests:
        if not (groups and _joins(nest, groups[-1], chip)):
            groups.append(replace(_group_for(nest, lane_type(nest), chip), accumulators=accumulators))
        groups[-1].nests.append(nest)
    return groups


def _joins(nest: Nest, group: Group, chip: Chip) -> bool:
    dtype = lane_type(nest)
    if dtype in (DType.U8, DType.I16) and group.dtype is DType.F32:
        dtype = DType.F32  # Narrow numbers that are already in wide lanes stay there.
    own = _group_for(nest, dtype, chip)
    return (group.axes, group.guard, group.dtype) == (own.axes, own.guard, own.dtype) and group.admits(nest)


def _group_for(nest: Nest, dtype: DType | None, chip: Chip) -> Group:
    if dtype and (axes := vector_loops(nest, dtype, chip)):
        return Group(axes, guard_over(nest, axes), dtype)
    return Group(nest.axes, guard_over(nest, nest.axes), None)


def _is_read(nest: Nest, readers: Iterable[Nest]) -> bool:
    return any(read.buffer.name == nest.buffer.name for reader in readers for read in reader.reads)


def _updates(nest: Nest) -> bool:
    return nest.accumulates or _is_read(nest, [nest])


def _are_twin_updates(a: Nest, b: Nest) -> bool:
    """Whether two maps update different rows of one local, each from its own element and the same tensor."""

    def is_plain(nest: Nest) -> bool:
        own = [read for read in nest.reads if read.buffer.name == nest.buffer.name]
        return own == [result_of(nest)] and nest.buffer.is_private and not nest.combiner

    return is_plain(a) and is_plain(b) and _are_apart(a, b) and not set(a.reads).isdisjoint(b.reads)


def _are_apart(a: Nest, b: Nest) -> bool:
    """Whether two stores to one buffer plainly never meet."""
    return a.buffer == b.buffer and any(map(_never_equal, a.indices, b.indices))


def _never_equal(a: Index, b: Index) -> bool:
    """Whether two indices have no value in common, or none of their remainders by one of their strides."""
    strides = (abs(step) for monomial, step in terms_of(a).items() if monomial)
    for first, second in itertools.chain([(a, b)], ((a % step, b % step) for step in strides)):
        if upper(first) < bounds(second)[0] or upper(second) < bounds(first)[0]:
            return True
    return False
