"""The recipe for the user's own loops: the cores share the outer ones, and the rest run as they are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.lanes import lane_type, vector_loops
from doccc.backend_cpu.recipes.sums import cascaded
from doccc.ir.addressing import atoms_of, extents, ravel, stride, unravel, volume
from doccc.ir.expr import Buffer, Gather, Load
from doccc.ir.index import Axis, Index, Quotient, Remainder, axes_of, ceil_div, minimum, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt, nests_in
from doccc.ir.transform import indices_of, map_accesses, map_nests
from doccc.ir.types import DType
from doccc.schedule.legality import require, within
from doccc.schedule.loops import LoopsProblem, at_iteration
from doccc.schedule.recipe import Schedule
from doccc.schedule.summation import LONG_CHAIN, in_strips

_LEAST_POINTS = 1 << 13  # in one step of the parallel loop
_UNSEEN_STEPS = 32  # that a loop is taken to run if the data decide that
_MOST_LANES = 4096
_STRIDED_LANES = 8  # each a stream of its own through the cache
_WHOLE_VECTORS = 16
_SMALL_NEST = 8  # points
_STRIP = 8  # terms


@dataclass(frozen=True)
class Loops(Schedule[LoopsProblem[Chip]]):
    """Each step does `chunk` iterations of the outer loops.

    With `lanes` above one, that many neighbouring iterations of the last outer loop go through the inner
    loops together, as one more axis of each nest. That gives vectors to a body that has none of its own, and
    lets several recurrences overlap in time.
    """

    recipe = "loops"
    has_tiles = False
    runs_loops = True

    chunk: int
    lanes: int = 1

    @classmethod
    def match(cls, region: Region, chip: Chip) -> LoopsProblem[Chip]:
        return LoopsProblem.of(region, chip)

    @classmethod
    def default(cls, problem: LoopsProblem[Chip]) -> Self:
        lanes = _best_lanes(problem) if _can_run_together(problem) else 1
        follows_data = any(loop.only_if and loop.kind is not LoopKind.SERIAL for loop in problem.inner_loops)
        points = max(problem.points * lanes * (_UNSEEN_STEPS if follows_data else 1), 1)
        return cls(max(min(ceil_div(_LEAST_POINTS, points), problem.iterations), 1), lanes)

    def check(self, problem: LoopsProblem[Chip]) -> None:
        within("chunk", self.chunk, 1, max(problem.iterations, 1))
        within("lanes", self.lanes, 1, _MOST_LANES)
        can_run = self.lanes == 1 or _can_run_together(problem)
        require(can_run, "lanes must be 1, since neighbouring iterations may take different paths")

    def apply(self, problem: LoopsProblem[Chip]) -> tuple[Stmt, ...]:
        *outer, last = problem.axes
        counts = (*extents(outer), ceil_div(last.extent, self.lanes))
        count = volume(Axis("count", size) for size in counts)
        step = Axis("step", ceil_div(count, self.chunk))
        turn = Axis("turn", minimum(self.chunk, count - step * self.chunk))
        *places, group = unravel(step * self.chunk + turn, counts)
        mapping: dict[Axis, Index] = dict(zip(outer, places, strict=True))
        if self.lanes == 1:
            body = at_iteration(problem.body, {**mapping, last: group})
        else:
            lane = Axis("neighbour", minimum(self.lanes, last.extent - group * self.lanes))
            body = at_iteration(problem.body, {**mapping, last: group * self.lanes + lane})
            body = _together(body, lane, self.lanes)
        body = _with_split_reductions(body, problem.chip)
        return (Loop(step, LoopKind.PARALLEL, (Loop(turn, LoopKind.SERIAL, body),)),)


def _can_run_together(problem: LoopsProblem[Chip]) -> bool:
    loops, nests = problem.inner_loops, problem.region.nests
    axes = (*(loop.axis for loop in loops), *(axis for nest in nests for axis in nest.all_axes))
    atoms = atoms_of(*(index for nest in nests for index in indices_of(nest)))
    divisors = (atom.right for atom in atoms if isinstance(atom, Quotient | Remainder))
    if problem.axes[-1] in axes_of(*extents(axes), *divisors) or any(loop.only_if for loop in loops):
        return False
    return not any(
        isinstance(read, Gather) and read.buffer.is_private for nest in nests for read in nest.reads
    )


def _best_lanes(problem: LoopsProblem[Chip]) -> int:
    """Long runs where the lanes lie side by side in memory, but enough of them for all the cores."""
    last, chip = problem.axes[-1], problem.chip
    nests = [nest for loop in problem.inner_loops for nest in nests_in(loop.body)] or problem.region.nests
    along_lanes = sum(_unit_strides(nest, last) for nest in nests)
    along_own = sum(_unit_strides(nest, axis) for nest in nests for axis in nest.all_axes if _is_long(axis))
    extent = upper(last.extent)
    if along_own > along_lanes or extent < 2:
        return 1
    if not along_lanes and any(_follows(nest, last) for nest in nests):
        return min(_STRIDED_LANES, extent)
    local_bytes = sum(buffer.most_bytes for buffer in problem.region.buffers if buffer.is_private)
    groups = ceil_div(chip.cores, max(problem.iterations // extent, 1))
    wanted = min(ceil_div(extent, groups), _MOST_LANES // 4, chip.l2 // 2 // max(local_bytes, 1))
    even = ceil_div(extent, ceil_div(ceil_div(extent, max(wanted, _WHOLE_VECTORS)), groups) * groups)
    return ceil_div(even, _WHOLE_VECTORS) * _WHOLE_VECTORS


def _is_long(axis: Axis) -> bool:
    return upper(axis.extent) > _SMALL_NEST


def _addresses(nest: Nest) -> Iterator[Index]:
    """Of what it reads and writes outside its locals."""
    shared = (access for access in (nest, *nest.reads) if not access.buffer.is_private)
    return (ravel(each.indices, each.buffer.shape) for each in shared if isinstance(each, Nest | Load))


def _follows(nest: Nest, axis: Axis) -> bool:
    return axis in axes_of(*_addresses(nest))


def _unit_strides(nest: Nest, axis: Axis) -> int:
    return sum(stride(address, axis) in (1, -1) for address in _addresses(nest))


def _together(body: Iterable[Stmt], lane: Axis, lanes: int) -> tuple[Stmt, ...]:
    """Each local gets an element for each lane."""

    def widened(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if not buffer.is_private:
            return buffer, indices
        return replace(buffer, shape=(*buffer.shape, lanes)), (*indices, lane)

    def with_lanes(nest: Nest) -> Nest:
        is_along_own = any(
            _is_long(own) and _unit_strides(nest, own) > _unit_strides(nest, lane) + 1 for own in nest.axes
        )
        return replace(
            map_accesses(nest, widened), axes=(lane, *nest.axes) if is_along_own else (*nest.axes, lane)
        )

    return map_nests(body, with_lanes)


def _with_split_reductions(body: Iterable[Stmt], chip: Chip) -> tuple[Stmt, ...]:
    result: list[Stmt] = []
    for statement in body:
        if isinstance(statement, Loop):
            result.append(replace(statement, body=_with_split_reductions(statement.body, chip)))
        elif isinstance(statement, Nest):
            result += _split(statement, chip)
    return tuple(result)


def _split(nest: Nest, chip: Chip) -> list[Stmt]:
    """A reduction down columns goes in strips, so that it reads along rows. Only float32 sums would drift."""
    dtype = lane_type(nest)
    if not (dtype and len(nest.over) == 1 and _is_long(nest.over[0])):
        return [nest]
    is_across = nest.axes and _is_long(nest.axes[-1]) and vector_loops(nest, dtype, chip) == nest.axes
    strip = _STRIP if is_across and nest.buffer.dtype is nest.value.dtype else 0
    if nest.value.dtype is DType.F32:
        return cascaded(nest, LONG_CHAIN, chip, strip)
    return in_strips(nest, strip) if strip else [nest]
