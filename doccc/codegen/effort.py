"""Roughly how much a scheduled kernel does, by which remarks judge whether a slow method matters."""

from collections.abc import Iterable, Iterator

from doccc.codegen.launches import Kernel
from doccc.ir.addressing import volume
from doccc.ir.index import upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Stmt, Tile

MANY_POINTS = 1 << 19  # A core takes some tenths of a millisecond for them.
_PRODUCTS_IN_A_POINT = 64  # that matrix instructions make in the time of one other point


def innermost(body: Iterable[Stmt], runs: int = 1) -> Iterator[tuple[Nest | Tile, int]]:
    """The statements that are not loops, and how often each runs. Those under a flag seldom run at all."""
    for statement in body:
        if not isinstance(statement, Loop):
            yield statement, runs
        elif statement.kind in (LoopKind.CHOSEN, LoopKind.CONDITIONAL):
            yield from innermost(statement.body, runs)
        elif not statement.only_if:
            yield from innermost(statement.body, runs * upper(statement.axis.extent))


def points_of(kernel: Kernel) -> int:
    """Of its largest nest, over all steps and at the largest sizes."""

    def points(statement: Nest | Tile, runs: int) -> int:
        if isinstance(statement, Nest):
            return runs * upper(volume(statement.all_axes))
        own = upper(volume(statement.nest.all_axes))
        if statement.nest.primitive:  # The steps of its microkernel share the whole nest.
            return own
        is_product = isinstance(statement.instruction, MatrixInstruction)
        return runs * own // (_PRODUCTS_IN_A_POINT if is_product else 1)

    return max((points(*each) for each in innermost([kernel.loop])), default=0)
