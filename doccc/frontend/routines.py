"""Routines: imperative statements among a model's pure nests, from an operator that has a serial loop."""

from collections.abc import Mapping, Sequence
from functools import reduce

from doccc.frontend.sizes import is_empty, require
from doccc.ir.expr import Buffer, Expr, apply, cast
from doccc.ir.imperative import Body, Statement, imperative_program
from doccc.ir.nests import Nest, Source
from doccc.ir.operations import Op
from doccc.ir.program import Program
from doccc.ir.transform import axes_for
from doccc.ir.types import Array, DType


def stand_in(result: Buffer, operands: Sequence[Buffer], sources: tuple[Source, ...]) -> Nest:
    """Keeps a routine's place in the graph. It also reads a buffer with no value, so it is never folded."""
    buffers = (Buffer("(routine)", (), DType.BOOL), *(each for each in operands if not is_empty(each.shape)))
    reads: list[Expr] = [cast(buffer[(0,) * len(buffer.shape)], DType.BOOL) for buffer in buffers]
    value = cast(reduce(lambda a, b: apply(Op.AND, a, b), reads), result.dtype)
    return Nest(axes_for(result.shape), result, axes_for(result.shape), value, sources=sources)


def with_routines(program: Program, routines: Mapping[str, Body], constants: Mapping[str, Array]) -> Program:
    """Puts each routine in the place of the first stand-in for its results. `routines` has them by result."""
    if not any(nest.buffer.name in routines for nest in program.nests):
        return program
    require(
        not program.control and not any(port.replaces for port in program.signature.outputs),
        "a custom operator that has a serial loop or a branch cannot be in a model that has state, loops, "
        "branches or sizes from the data: write it with operations on whole arrays",
    )
    body: list[Statement] = []
    placed: list[Body] = []
    for nest in program.nests:
        routine = routines.get(nest.buffer.name)
        if routine is None:
            body.append(nest)
        elif not any(routine is other for other in placed):
            body += routine
            placed.append(routine)
    return imperative_program(program.signature, body, constants, program.remarks)
