"""Recognizes a factor whose weights the data choose from a stack of constant matrices, as an expert's are."""

from dataclasses import dataclass

from doccc.ir.addressing import dims_in
from doccc.ir.expr import Expr, Gather, Load, Space, load
from doccc.ir.index import Axis, axes_of
from doccc.ir.traversal import accesses, axes_in, replace_nodes


@dataclass(frozen=True)
class Stack:
    """The factor is `weights`, where the axis `matrix` has the value of `position`."""

    weights: Expr
    matrix: Axis
    position: Expr

    def gathered(self, weights: Expr) -> Expr:
        """The factor for other weights, whose buffers each have the axis `matrix` as their first index."""
        loads = (read for read in accesses(weights) if self.matrix in axes_of(*read.indices))
        limit = self.matrix.extent
        gathers = {
            read: Gather(read.buffer, (0, *read.indices[1:]), 0, 1, limit, self.position) for read in loads
        }
        return replace_nodes(weights, dict(gathers.items()))


def as_stack(factor: Expr) -> Stack | None:
    """None unless all its gathers have one position, and it reads nothing else but constants."""
    gathers = [read for read in accesses(factor) if isinstance(read, Gather)]
    if not gathers or dims_in(gathers[-1].limit):
        return None
    position, matrix = gathers[-1].position, Axis("matrix", gathers[-1].limit)
    own = (read for read in gathers if (read.position, read.limit) == (position, matrix.extent))
    weights = replace_nodes(factor, {read: _along(read, matrix) for read in own})
    is_constant = all(isinstance(r, Load) and r.buffer.space is Space.CONSTANT for r in accesses(weights))
    is_apart = axes_in(weights).isdisjoint(axes_in(position))
    return Stack(weights, matrix, position) if is_constant and is_apart else None


def _along(gather: Gather, matrix: Axis) -> Expr:
    indices = list(gather.indices)
    indices[gather.dimension] += matrix * gather.step
    return load(gather.buffer, indices)
