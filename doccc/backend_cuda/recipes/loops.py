"""The recipe for the user's own loops: each iteration of the outer ones has a thread, or a block."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.schedule import CudaSchedule
from doccc.ir.addressing import extents, unravel, volume
from doccc.ir.expr import Buffer, Expr, Gather, Space
from doccc.ir.index import Axis, Index, ceil_div, minimum, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.transform import map_accesses, map_nests
from doccc.ir.traversal import rewrite
from doccc.schedule.legality import one_of
from doccc.schedule.loops import LoopsProblem, at_iteration

_THREADS = (1, 32, 64, 128, 256, 512, 1024)
_LEAST_GAIN = 4  # in steps, to make up for the barriers
_NEARLY = 1.2  # of the fewest steps
_LONGEST_USUAL = 1 << 12  # of an extent that varies
_ENOUGH_THREADS = 256  # to keep a multiprocessor busy
_RESIDENT_THREADS = 2048  # of a multiprocessor
_MOST_THREAD_BYTES = 256  # of an array that a thread keeps to itself
_MOST_SHARED_BYTES = 1 << 15
_MOST_SCRATCH_BYTES = 1 << 29


@dataclass(frozen=True)
class Loops(CudaSchedule[LoopsProblem[Chip]]):
    """With `together`, a block's `threads` share each nest of one iteration, with barriers between them.

    Scalars are then in every thread's registers, and small arrays in shared memory. In either case an array
    that is too large for that lies in the arena, once for each of the iterations that run at a time.
    """

    recipe = "loops"
    has_tiles = False
    runs_loops = True

    threads: int
    together: bool

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(self.threads, self.threads, 1)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> LoopsProblem[Chip]:
        return LoopsProblem.of(region, chip)

    @classmethod
    def default(cls, problem: LoopsProblem[Chip]) -> Self:
        """A block shares an iteration only if that takes several times fewer steps."""
        iterations, multiprocessors = max(problem.iterations, 1), problem.chip.multiprocessors
        most = max(multiprocessors * _RESIDENT_THREADS // iterations, WARP)
        steps = {threads: _steps(problem.body, threads) for threads in _THREADS if threads <= most}
        is_full = iterations >= multiprocessors * _ENOUGH_THREADS
        if steps[1] < (WARP // 2 if is_full else _LEAST_GAIN) * min(steps.values()):
            return cls(1 if iterations == 1 else 4 * WARP if is_full else WARP, False, quick=False)
        threads = next(threads for threads in steps if steps[threads] <= _NEARLY * min(steps.values()))
        return cls(threads, True, quick=False)

    def check(self, problem: LoopsProblem[Chip]) -> None:
        super().check(problem)
        one_of("threads", self.threads, _THREADS)

    def apply(self, problem: LoopsProblem[Chip]) -> tuple[Stmt, ...]:
        count, per_block = volume(problem.axes), 1 if self.together else self.threads
        spaces = self._spaces(problem.region)
        scratch = sum(buffer.most_bytes for buffer, space in spaces.items() if space is Space.GLOBAL)
        most_blocks = ceil_div(max(problem.iterations, 1), per_block)
        if scratch:
            resident = problem.chip.multiprocessors * min(_RESIDENT_THREADS // self.threads, WARP)
            most_blocks = max(min(most_blocks, resident, _MOST_SCRATCH_BYTES // (scratch * per_block)), 1)
        workers = most_blocks * per_block
        block = Axis("block", minimum(ceil_div(count, per_block), most_blocks))
        turns = ceil_div(count - block * per_block, workers) if workers < problem.iterations else 1
        turn = Axis("turn", turns)
        first = turn * workers + block * per_block if turns != 1 else block * per_block
        member = Axis("member", minimum(per_block, count - first))
        own = 0 if self.together else member

        body = at_iteration(
            problem.body, dict(zip(problem.axes, unravel(first + own, extents(problem.axes)), strict=True))
        )
        names = {buffer.name: space for buffer, space in spaces.items()}
        body = map_nests(body, lambda nest: self._placed(nest, names, block * per_block + own, workers))
        if not self.together:
            body = (Loop(member, LoopKind.SHARED, body),)
        if turns != 1:
            body = (Loop(turn, LoopKind.SERIAL, body),)
        return (Loop(block, LoopKind.PARALLEL, body, layout=self.bind(rows=[], columns=[])),)

    def _spaces(self, region: Region) -> dict[Buffer, Space]:
        """Where each local goes that is not a thread's own."""
        spaces: dict[Buffer, Space] = {}
        room = _MOST_SHARED_BYTES if self.together else 0
        for buffer in sorted((b for b in region.buffers if b.is_private), key=lambda b: b.most_bytes):
            if buffer.size == 1 or (not self.together and buffer.most_bytes <= _MOST_THREAD_BYTES):
                continue
            room -= buffer.most_bytes
            spaces[buffer] = Space.SHARED if room >= 0 else Space.GLOBAL
        return spaces

    def _placed(self, nest: Nest, spaces: dict[str, Space], worker: Index, workers: int) -> Nest:
        """Threads' copies of an array are interleaved, so that a warp's accesses lie together."""

        def spread(node: Expr) -> Expr:
            is_spread = isinstance(node, Gather) and spaces.get(node.buffer.name) is Space.GLOBAL
            is_interleaved = is_spread and not self.together
            return (
                replace(node, step=node.step * workers)
                if isinstance(node, Gather) and is_interleaved
                else node
            )

        def moved(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
            space = spaces.get(buffer.name, buffer.space)
            if space is not Space.GLOBAL or buffer.name not in spaces:
                return replace(buffer, space=space), indices
            address = worker * buffer.size + indices[0] if self.together else indices[0] * workers + worker
            return Buffer(buffer.name, (buffer.size * workers,), buffer.dtype), (address,)

        return map_accesses(replace(nest, value=rewrite(nest.value, spread)), moved)


def _steps(body: Iterable[Stmt], threads: int) -> int:
    """About how many points the busiest of the threads computes."""
    total = 0
    for statement in body:
        if isinstance(statement, Nest):
            total += ceil_div(math.prod(map(_usual, extents(statement.all_axes))), threads)
        elif isinstance(statement, Loop) and statement.kind is LoopKind.SHARED:
            total += ceil_div(_usual(statement.axis.extent), threads) * _steps(statement.body, 1)
        elif isinstance(statement, Loop):
            trips = (
                1 if statement.kind is LoopKind.CHOSEN else min(_usual(statement.axis.extent), _LONGEST_USUAL)
            )
            total += trips * _steps(statement.body, threads)
    return total


def _usual(extent: Index) -> int:
    return max(upper(extent) if isinstance(extent, int) else min(upper(extent) // 2, _LONGEST_USUAL), 1)
