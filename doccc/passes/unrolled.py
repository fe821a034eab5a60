"""Makes one kernel of a long run of small regions, such as the steps of a loop that tracing has unrolled.

Forward substitution in a batch of matrices takes two regions for each row, and each costs a launch for very
little work. But no region looks from one matrix to another. Such an axis, along which a whole run keeps
apart, is a lane axis. The run becomes a parallel loop over its lanes, around the nests of one lane in order.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from doccc.ir.addressing import extents, volume
from doccc.ir.expr import Buffer, Gather, Load, Space
from doccc.ir.index import Axis, Index, axes_of, product, upper
from doccc.ir.kinds import Kind, is_constant
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Program, Region, Remark, Stmt
from doccc.ir.transform import axes_for, flatten_accesses, map_accesses, may_fault, reindex
from doccc.ir.traversal import postorder
from doccc.passes.loops.costs import is_matrix_product
from doccc.passes.loops.reductions import unrolled

_FEWEST_STEPS = 16
_MOST_STEPS = 160  # of one kernel, to bound the time that compiling it takes
_MOST_NESTS = 4  # of a step. Fusion has done well by a region that has more
_MOST_BLOCK_OPERATIONS = 1 << 15  # of one lane in one step
_MOST_THREAD_OPERATIONS = 1 << 7
_LONGEST_LOCAL_LIFE = 2  # steps

_Access = Nest | Load | Gather
_Seat = tuple[Index, Index]
"""The stride and the size of a buffer's dimension, which name it in any view of the buffer."""


@dataclass(frozen=True)
class _LaneAxis:
    """It is `axes[n]` in step n. Every access to a buffer so far has it in all of that buffer's `seats`."""

    axes: tuple[Axis, ...] = ()
    seats: Mapping[str, Set[_Seat]] = field(default_factory=dict)

    def extended(self, step: Region, axis: Axis, written: Set[str]) -> "_LaneAxis | None":
        """None if one lane might then touch what another writes."""
        seats = dict(self.seats)
        for access in _accesses(step):
            name = access.buffer.name
            own = {_seat(access.buffer, d) for d, index in enumerate(access.indices) if index == axis}
            seats[name] = seats.get(name, own) & own
        keeps_apart = all(seats[buffer.name] for buffer in step.buffers if buffer.name in written)
        return _LaneAxis((*self.axes, axis), seats) if keeps_apart else None


def join_unrolled_steps(
    program: Program, launch_cost: int, is_directed: Callable[[Sequence[str]], bool]
) -> Program:
    """`program` has its layouts. The regions that this forms are canonical already.

    `is_directed` says whether directives count on some nodes' present regions.
    """
    uses = Counter(buffer.name for region in program.regions for buffer in region.parameters)
    uses.update([*program.pinned, *program.mutable])
    regions: list[Region] = []
    remarks = []

    for are_small, group in itertools.groupby(program.regions, lambda each: _is_small(each, launch_cost)):
        rest = list(group)
        while are_small and len(rest) >= _FEWEST_STEPS:
            count, lanes = _leading_run(rest)
            steps, rest = rest[: count or 1], rest[count or 1 :]
            if count and not is_directed([name for step in steps for name in step.node_names]):
                message = f"joined {count} small regions, such as an unrolled loop's steps, in one kernel"
                remarks.append(Remark("passed", "fuse", message, steps[0].source))
                steps = [_joined(steps, lanes, uses)]
            regions += steps
        regions += rest
    remarks += _of_steps_left([region for region in regions if _is_small(region, launch_cost)])
    return program.with_regions(regions, remarks=remarks) if remarks else program


def _of_steps_left(small: Iterable[Region]) -> Iterator[Remark]:
    """An unrolled loop shows by the many regions that each store a part of its result."""
    writers = defaultdict(list)
    for region in small:
        for buffer in region.outputs:
            writers[buffer.name].append(region)
    for steps in (steps for steps in writers.values() if len(steps) >= 2 * _FEWEST_STEPS):
        message = (
            f"{len(steps)} small regions each store a part of one tensor, as the steps of an unrolled loop "
            "do, and each costs a launch. Use an operator for the whole sequence, such as cumsum or an LSTM"
        )
        yield Remark("missed", "fuse", message, steps[0].source)


def _is_small(region: Region, launch_cost: int) -> bool:
    """Whether it takes no longer than its launch, and needs nothing but plain loops."""

    def is_plain(nest: Nest) -> bool:
        has_weights = nest.sums_products and any(map(is_constant, nest.value.operands))
        return not (has_weights or is_matrix_product(nest) or may_fault(nest))

    return (
        region.kind in (Kind.MAP, Kind.REDUCTION, Kind.CONTRACTION)
        and len(region.nests) <= _MOST_NESTS
        and _operations(region) <= launch_cost
        and all(map(is_plain, region.nests))
    )


def _operations(region: Region) -> int:
    return sum(upper(volume(nest.all_axes)) * len(postorder(nest.value)) for nest in region.nests)


def _accesses(step: Region) -> Iterator[_Access]:
    return (access for nest in step.nests for access in (*nest.reads, nest))


def _seat(buffer: Buffer, dimension: int) -> _Seat:
    return product(buffer.shape[dimension + 1 :]), buffer.shape[dimension]


def _leading_run(steps: Sequence[Region]) -> tuple[int, Sequence[_LaneAxis]]:
    """The number of steps to join, which may be none, and their lane axes. A run ends before it loses one."""
    if not _is_chain(steps[:_FEWEST_STEPS]):
        return 0, ()
    growing = _lanes_after_each(steps[:_MOST_STEPS])
    *_, lanes = itertools.islice(growing, _FEWEST_STEPS)
    *_, later = _lanes_after_each(steps[_FEWEST_STEPS // 2 : _FEWEST_STEPS])
    has_all_lanes = _lane_count(lanes) >= max(_lane_count(later), 2)  # unless it starts before the loop does
    if not has_all_lanes or not all(_suits(steps[n], _axes_in(n, lanes)) for n in range(_FEWEST_STEPS)):
        return 0, ()
    count = _FEWEST_STEPS
    for longer in growing:
        if len(longer) < len(lanes) or not _suits(steps[count], _axes_in(count, longer)):
            break
        count, lanes = count + 1, longer
    return count, lanes


def _is_chain(steps: Sequence[Region]) -> bool:
    """Whether most of them wait for an earlier one. Other regions do better side by side."""
    written: set[str] = set()
    waiting = 0
    for step in steps:
        waiting += any(buffer.name in written for buffer in step.parameters)
        written.update(buffer.name for buffer in step.outputs)
    return 4 * waiting >= 3 * len(steps)


def _lanes_after_each(steps: Sequence[Region]) -> Iterator[list[_LaneAxis]]:
    written: set[str] = set()
    lanes = [(axis.extent, _LaneAxis()) for axis in _unreduced(steps[0])]
    for step in steps:
        written.update(nest.buffer.name for nest in step.nests)
        free, earlier, lanes = _unreduced(step), lanes, []
        for extent, lane in earlier:
            tried = (lane.extended(step, axis, written) for axis in free if axis.extent == extent)
            if longer := next(filter(None, tried), None):
                free.remove(longer.axes[-1])
                lanes.append((extent, longer))
        yield [lane for _, lane in lanes]


def _unreduced(step: Region) -> list[Axis]:
    return [axis for axis in step.nests[0].axes if all(axis in nest.axes for nest in step.nests)]


def _axes_in(position: int, lanes: Sequence[_LaneAxis]) -> list[Axis]:
    return [lane.axes[position] for lane in lanes]


def _lane_count(lanes: Sequence[_LaneAxis]) -> int:
    return upper(volume(_axes_in(0, lanes)))


def _suits(step: Region, lanes: Sequence[Axis]) -> bool:
    """A lane takes a block of a GPU. Neighbours in memory take a thread each, which should run no loop."""
    operations = _operations(step) // max(upper(volume(lanes)), 1)
    if not _are_neighbours(step, lanes):
        return operations <= _MOST_BLOCK_OPERATIONS
    has_other_axes = any(axis not in lanes and axis.extent != 1 for nest in step.nests for axis in nest.axes)
    return operations <= _MOST_THREAD_OPERATIONS and not has_other_axes


def _are_neighbours(step: Region, lanes: Sequence[Axis]) -> bool:
    """Whether a lane axis is innermost in the access that touches the most memory."""
    in_memory = (access for access in _accesses(step) if not access.buffer.is_private)
    widest = max(in_memory, key=lambda access: upper(volume(axes_of(*access.indices))))
    innermost = [index for index in widest.indices if axes_of(index)][-1:]
    return any(index in lanes for index in innermost)


def _joined(steps: Sequence[Region], lanes: Sequence[_LaneAxis], uses: Mapping[str, int]) -> Region:
    result = steps[-1].outputs[0].name
    lanes = sorted(lanes, key=lambda lane: -min(upper(stride) for stride, _ in lane.seats[result]))
    outer = axes_for(extents(_axes_in(0, lanes)), "l")
    local_names = _local_names(steps, uses)

    def placed(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if buffer.name not in local_names:
            return buffer, indices
        seats = {seat for lane in lanes for seat in lane.seats[buffer.name]}
        kept = [d for d in range(len(indices)) if _seat(buffer, d) not in seats]
        shape = tuple(upper(buffer.shape[d]) for d in kept)
        local = Buffer(local_names[buffer.name], shape, buffer.dtype, Space.LOCAL)
        return local, tuple(indices[d] for d in kept)

    nests = []
    for position, step in enumerate(steps):
        axes = _axes_in(position, lanes)
        for nest in step.nests:
            nest = map_accesses(_of_one_lane(nest, dict(zip(axes, outer, strict=True))), placed)
            nests.append(unrolled(nest, _MOST_THREAD_OPERATIONS) if _are_neighbours(step, axes) else nest)
    body: tuple[Stmt, ...] = tuple(flatten_accesses(nest, lambda _: True) for nest in nests)
    for axis in reversed(outer):
        body = (Loop(axis, LoopKind.INDEPENDENT, body),)
    return Region(body)


def _of_one_lane(nest: Nest, lanes: Mapping[Axis, Axis]) -> Nest:
    """Its other axes are named by position, so that nests can share loops."""
    axes = [axis for axis in nest.axes if axis not in lanes]
    named = axes_for(extents((*axes, *nest.over)))
    mapping = {**lanes, **dict(zip((*axes, *nest.over), named, strict=True))}
    return replace(reindex(nest, mapping, named[: len(axes)], named[len(axes) :]), multiply=None)


def _local_names(steps: Sequence[Region], uses: Mapping[str, int]) -> dict[str, str]:
    """For the steps' locals, and each buffer that only a few neighbouring steps know of, all in one shape."""
    users = defaultdict(list)
    for position, step in enumerate(steps):
        for buffer in step.buffers:
            users[buffer.name].append(position)
    views = Counter(buffer.name for buffer in {access.buffer for step in steps for access in _accesses(step)})

    def is_local(buffer: Buffer) -> bool:
        own = users[buffer.name]
        is_brief = len(own) == uses[buffer.name] and own[-1] - own[0] <= _LONGEST_LOCAL_LIFE
        return buffer.is_private or (is_brief and views[buffer.name] == 1)

    written = (nest.buffer for step in steps for nest in step.nests)
    return {buffer.name: f"local_{n}" for n, buffer in enumerate(filter(is_local, written))}
