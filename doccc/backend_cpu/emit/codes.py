"""Prints one store for several vectors of codes, which x86 narrows to bytes faster together than apart."""

from collections.abc import Mapping, Sequence

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.groups import Group
from doccc.backend_cpu.emit.scalars import element
from doccc.backend_cpu.emit.scope import Scope
from doccc.backend_cpu.emit.vectors import Vectors
from doccc.codegen.c_text import c_quantize
from doccc.ir.addressing import ravel, stride
from doccc.ir.codes import Rounding
from doccc.ir.expr import Const
from doccc.ir.index import Axis, Index, upper
from doccc.ir.nests import Nest
from doccc.ir.products import BYTES
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType


def vectors_stored_together(group: Group, end: Index, chip: Chip) -> int:
    """Two or four if the members are maps, and the last stores codes side by side. Otherwise one."""
    last, count = group.nests[-1], upper(end) // chip.lanes(DType.F32)
    if chip.machine != "x86_64" or group.dtype is not DType.F32 or count < 2 or not group.has_only_maps:
        return 1
    if not _rounds_to_bytes(last) or stride(ravel(last.indices, last.buffer.shape), group.axes[-1]) != 1:
        return 1
    return 2 if count in (2, 3, 6, 7) else 4  # in so short a loop, fours would leave too many over


def print_codes(scope: Scope, nest: Nest, moves: Sequence[Mapping[Axis, Index]], vectors: Vectors) -> None:
    """Each of the `moves` leads to one of the vectors."""
    found = c_quantize(nest.value)
    assert found
    parameters, steps = found
    operands = ", ".join(vectors.value(scope, substitute_axes(steps, move)) for move in moves)
    start = element(scope, nest.buffer, nest.indices)
    scope.line(f"simd::integer::store_codes<{parameters}>(&{start}, {operands});")


def _rounds_to_bytes(nest: Nest) -> bool:
    """The zero point must be a code too, since it is added in 16 bits."""
    dtype, rounding = nest.buffer.dtype, Rounding.of(nest.value)
    if dtype not in BYTES or not (rounding and rounding.dtype is dtype and c_quantize(nest.value)):
        return False
    return isinstance(rounding.zero, Const) and dtype.lowest <= rounding.zero.value <= dtype.highest
