"""Prints three rows of a depthwise window as one dot product of bytes, by doccc/cpu/stacks.h."""

from collections.abc import Sequence

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.scope import Scope
from doccc.backend_cpu.emit.vectors import Vectors
from doccc.backend_cpu.lanes import lane_stride
from doccc.codegen.c_text import C_TYPES, c_const
from doccc.ir.expr import Const, Expr, Load
from doccc.ir.index import axes_of
from doccc.ir.nests import Nest
from doccc.ir.products import BYTES, factors_of

STACKED_ROWS = 3


def stacked_rows(nest: Nest, vectors: Vectors, chip: Chip) -> int:
    """How many rows of the nest's window go in stacks. VNNI takes one signed factor and one unsigned."""
    factors = factors_of(nest.value)
    if not (chip.machine == "x86_64" and chip.has_byte_dot and factors and len(nest.over) > 1):
        return 0
    rows = nest.over[-2].extent
    if not isinstance(rows, int) or {factor.dtype for factor in factors} != set(BYTES):
        return 0
    return rows - rows % STACKED_ROWS if all(_lies_along(factor, vectors) for factor in factors) else 0


def add_stack(scope: Scope, total: str, stacks: Sequence[tuple[Expr, ...]], vectors: Vectors) -> None:
    """Each factor comes as its stack: one tap of each row."""
    types = ", ".join(C_TYPES[stack[0].dtype] for stack in stacks)
    operands = ", ".join(_stack(scope, stack, vectors) for stack in stacks)
    scope.line(f"doccc::DotBytes<{types}>::add({total}, {operands});")


def _lies_along(factor: Expr, vectors: Vectors) -> bool:
    """Whether it is a load of neighbouring bytes, which are all padding if one is."""
    if not isinstance(factor, Load) or vectors.axis in axes_of(*factor.guard):
        return False
    return factor.buffer.dtype in BYTES and lane_stride(factor.address, vectors.axis, vectors.lanes) == 1


def _stack(scope: Scope, rows: tuple[Expr, ...], vectors: Vectors) -> str:
    if rows not in scope.known:
        loaded = ", ".join(scope.define(_row(scope, row, vectors)) for row in rows)
        scope.known[rows] = scope.define(f"simd::stacked({loaded})")
    return scope.known[rows]


def _row(scope: Scope, row: Expr, vectors: Vectors) -> str:
    assert isinstance(row, Load | Const)
    fill = f"simd::splat<{C_TYPES[row.dtype]}>({c_const(row.fill if isinstance(row, Load) else row)})"
    if isinstance(row, Const):
        return fill
    start = f"{row.buffer.name} + ({scope.index(row.address)})"
    loaded = f"simd::load_row({start}, {vectors.active_lanes(scope)})"
    return f"{scope.guard(row.guard)} ? {loaded} : {fill}" if row.guard else loaded
