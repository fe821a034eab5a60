"""Scatters, whose bits must not depend on the order in which threads run.

The method follows from what the points can do to each other, from the cheapest:

- If they cannot meet, or all store the same value, each thread stores its own.
- Integer sums, maxima and minima come out the same in any order, so they are atomic.
- With a few positions, a thread takes them all in turn.
- Where the last write wins, an atomic maximum first finds each element's last writer.
- Floats that are added one by one are summed as integers: see `fixed_point.py`.
- Anything else, such as a sum of rows, is combined in sorted runs: see `segments.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import widest_vector, with_some
from doccc.backend_cuda.recipes.fixed_point import in_fixed_point, suits_fixed_point
from doccc.backend_cuda.recipes.limits import VECTORS
from doccc.backend_cuda.recipes.segments import in_sorted_runs
from doccc.backend_cuda.schedule import CudaSchedule
from doccc.ir.addressing import extents, ravel, stride, volume
from doccc.ir.expr import Buffer, Collisions, Expr, Gather, apply, cast, const, index_value, update
from doccc.ir.index import Axis, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.threads import ThreadLayout
from doccc.ir.traversal import axes_in
from doccc.ir.types import DType
from doccc.ir.updates import updating
from doccc.schedule.legality import one_of
from doccc.schedule.scatters import ScatterProblem, without_collisions
from doccc.schedule.tiling import Span, tile_count, tiled

_THREADS = 128
_FEW_POSITIONS = 4
_WIDEST_RUN_VECTOR = 4  # since a thread holds a vector for each term of its chunk


@dataclass(frozen=True)
class Scatter(CudaSchedule[ScatterProblem[Chip]]):
    """A thread stores `vector` neighbouring elements of a row."""

    recipe = "scatter"
    has_tiles = False

    vector: int

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(_THREADS, _THREADS, self.vector)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> ScatterProblem[Chip]:
        return ScatterProblem.of(region, chip)

    @classmethod
    def default(cls, problem: ScatterProblem[Chip]) -> Self:
        """Atomics are fastest where neighbouring threads have neighbouring elements."""
        nest, target = problem.nest, problem.target
        last = nest.axes[-1] if nest.axes else None
        moves_rows = last and stride(target.indices[0], last) == 1 and last not in axes_in(target.position)
        if not (last and moves_rows) or _is_atomic(problem):
            return cls(1, quick=False)
        vector = widest_vector(last.extent, [nest.buffer.dtype])
        is_combined = problem.colliding and problem.stores.combiner
        return cls(min(vector, _WIDEST_RUN_VECTOR) if is_combined else vector, quick=False)

    def check(self, problem: ScatterProblem[Chip]) -> None:
        super().check(problem)
        one_of("vector", self.vector, VECTORS)

    def registers_needed(self, problem: ScatterProblem[Chip]) -> int:
        return 32 + (24 if problem.colliding and problem.stores.combiner else 2) * self.vector

    def apply(self, problem: ScatterProblem[Chip]) -> tuple[Stmt, ...]:
        nest, stores, colliding = problem.nest, problem.stores, problem.colliding
        if not colliding:
            return (self._kernel([without_collisions(nest, {}, nest.axes)]),)
        if _is_atomic(problem) or (not stores.combiner and axes_in(stores.new).isdisjoint(colliding)):
            return (self._kernel([nest]),)
        if upper(volume(colliding)) <= _FEW_POSITIONS:
            kernel = self._kernel([without_collisions(nest, {}, problem.independent)])
            for axis in reversed(colliding):
                kernel = replace(kernel, body=(Loop(axis, LoopKind.SERIAL, kernel.body),))
            return (kernel,)
        scalar = replace(self, vector=1)
        if not stores.combiner:
            *searches, last = _by_last_writers(problem)
            return (*(scalar._kernel([search]) for search in searches), self._kernel([last]))
        if suits_fixed_point(problem):
            return tuple(map(scalar._kernel, in_fixed_point(problem)))
        return in_sorted_runs(problem, self._kernel, scalar._kernel)

    def _kernel(self, nests: Sequence[Nest]) -> Loop:
        """Each thread takes one vector of the points, which all the nests have in common."""
        axes, nests = with_some(nests[-1].axes, list(nests))
        column = Axis("j", _THREADS * self.vector)
        block = Axis("block", tile_count(axes, _THREADS * self.vector))
        body = tiled(nests, [Span.tile(axes, block, column)])
        return Loop(block, LoopKind.PARALLEL, tuple(body), layout=self.bind(rows=[], columns=[column]))


def _is_atomic(problem: ScatterProblem[Chip]) -> bool:
    dtype, combiner = problem.nest.buffer.dtype, problem.stores.combiner
    is_order_free = combiner in (Op.MAX, Op.MIN) or (combiner is Op.ADD and dtype.is_integer)
    return bool(problem.colliding) and is_order_free and dtype.size >= 4


def _by_last_writers(problem: ScatterProblem[Chip]) -> list[Nest]:
    """Only the entries of `writers` that some point aims at are touched, so a large table takes no time."""
    nest, stores, target = problem.nest, problem.stores, problem.target
    batch = [axis for axis in problem.independent if axis in axes_in(target.position, stores.mask)]
    axes = [axis for axis in nest.axes if axis in (*batch, *problem.colliding)]
    dtype = DType.I32 if upper(volume(problem.colliding)) <= DType.I32.highest else DType.I64
    writers = Buffer("writers", (volume(batch) * target.limit,), dtype)
    writer = Gather(
        writers, (ravel(batch, extents(batch)) * target.limit,), 0, 1, target.limit, target.position
    )
    own: Expr = cast(index_value(ravel(problem.colliding, extents(problem.colliding))), dtype)
    is_last = apply(Op.EQ, writer, own)
    return [
        updating(writers.name, axes, update(writer, const(-1, dtype))),
        updating(writers.name, axes, update(writer, own, stores.mask, Op.MAX)),
        replace(nest, value=update(target, stores.new, is_last, None, Collisions.NONE)),
    ]
