"""Sets the quantized weights of several products side by side, without dequantizing them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.ir.expr import Buffer, Expr, Load
from doccc.ir.index import Axis
from doccc.ir.traversal import accesses, axes_in, replace_nodes
from doccc.passes.algebra.constants import Constants


@dataclass(frozen=True)
class ByColumn:
    """Quantized weights, whose `parts` have the columns as one of their dimensions: codes, scales and so on.

    `form` is the weights with a stand-in for each part. Weights of one form can be joined.
    """

    form: Expr
    stand_ins: tuple[Load, ...]
    parts: tuple[Buffer, ...]
    dimensions: tuple[int, ...]

    @staticmethod
    def of(weights: Expr, column: Axis) -> "ByColumn | None":
        loads = [read for read in accesses(weights) if isinstance(read, Load) and column in read.indices]
        dimensions = tuple(load.indices.index(column) for load in loads)
        stand_ins: dict[Expr, Load] = {}
        for number, (load, dimension) in enumerate(zip(loads, dimensions, strict=True)):
            shape, indices = list(load.buffer.shape), list(load.indices)
            if shape[dimension] != column.extent:
                return None
            shape[dimension], indices[dimension] = 1, 0
            stand_in = replace(load.buffer, name=f"part{number}", shape=tuple(shape))
            stand_ins[load] = Load(stand_in, tuple(indices), load.guard, load.fill)
        form = replace_nodes(weights, stand_ins)
        parts = tuple(load.buffer for load in loads)
        return (
            None if column in axes_in(form) else ByColumn(form, tuple(stand_ins.values()), parts, dimensions)
        )


def joined_codes(weights: Sequence[ByColumn], column: Axis, constants: Constants) -> Expr:
    """`column` runs over the columns of all the weights in turn."""
    first = weights[0]
    loads: dict[Expr, Expr] = {}
    for number, (stand_in, dimension) in enumerate(zip(first.stand_ins, first.dimensions, strict=True)):
        indices = list(stand_in.indices)
        indices[dimension] = column
        loads[stand_in] = constants.concatenated([each.parts[number] for each in weights], dimension)[indices]
    return replace_nodes(first.form, loads)
