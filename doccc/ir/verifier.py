"""Checks that a program is well formed: scopes, types, order of writes and reads, and bounds."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from doccc.errors import CompileError
from doccc.ir.addressing import Guard, atoms_of, evaluate, within
from doccc.ir.expr import Buffer, Load, Space
from doccc.ir.index import Atom, Axis, Dim, Index, axes_of, is_nonnegative, upper
from doccc.ir.program import Loop, Nest, Program, Stmt, Tile
from doccc.ir.transform import indices_of

_MOST_POINTS = 1 << 20


def verify(program: Program) -> None:
    """Raises CompileError at the first fault."""
    signature = program.signature
    known = {port.storage: port.buffer for port in signature.inputs + signature.outputs}
    filled = {port.storage for port in signature.inputs} | set(program.constants)
    for region in program.regions:
        for buffer in region.outputs:
            if buffer.name in filled:
                raise CompileError(f"invalid IR: {buffer.name} is written twice")
        _verify_body(region.body, frozenset(), filled, known)
        for buffer in region.buffers:
            if buffer.is_private:
                filled.discard(buffer.name)
                known.pop(buffer.name, None)
    for port in signature.outputs:
        if port.storage not in filled and upper(port.buffer.size):
            raise CompileError(f"invalid IR: the output {port.name!r} is never written")


def _verify_body(
    body: Iterable[Stmt], scope: frozenset[Axis], filled: set[str], known: dict[str, Buffer]
) -> None:
    for statement in body:
        if isinstance(statement, Loop):
            _verify_body(statement.body, scope | {statement.axis}, filled, known)
            continue
        nest = statement.nest if isinstance(statement, Tile) else statement
        if fault := _structural_fault(nest, scope, filled, known) or _bounds_fault(nest):
            raise CompileError(f"invalid IR: the nest that writes {nest.buffer.name} {fault}")
        filled.add(nest.buffer.name)


def _structural_fault(
    nest: Nest, scope: frozenset[Axis], filled: set[str], known: dict[str, Buffer]
) -> str | None:
    names = [axis.name for axis in (*scope, *nest.all_axes)]
    if len(set(names)) != len(names):
        return "binds one name twice"
    if unbound := axes_of(*indices_of(nest)) - scope - set(nest.all_axes):
        return f"uses the unbound axis {min(map(str, unbound))}"
    if axes_of(*nest.indices) & set(nest.over) or (nest.over and not nest.combiner):
        return "is not a reduction over its reduced axes"
    if nest.value.dtype is not nest.buffer.dtype.value_type:
        return f"stores {nest.value.dtype} as {nest.buffer.dtype}"
    for access in (*nest.reads, nest):
        buffer = access.buffer
        first = known.setdefault(buffer.name, buffer)
        if (first.dtype, first.space, first.size) != (buffer.dtype, buffer.space, buffer.size):
            return f"views {buffer.name} with another type or size"
        if len(access.indices) != len(buffer.shape):
            return f"gives {buffer.name} {len(access.indices)} indices"
        if access is not nest and buffer.name not in filled:
            return (
                f"reads {buffer.name}, which has no {'data' if buffer.space is Space.CONSTANT else 'writer'}"
            )
    return None


def _bounds_fault(nest: Nest) -> str | None:
    for access in (*nest.reads, nest):
        guard = nest.guard + (access.guard if isinstance(access, Load) else ())
        for condition in within(access.indices, access.buffer.shape):
            if not any(is_nonnegative(condition - given) for given in guard) and _can_fail(condition, guard):
                return f"goes outside {access.buffer.name}: {condition} can be negative"
    return None


def _can_fail(condition: Index, guard: Guard) -> bool:
    """Looks for a point where the guard holds and `condition` does not: everywhere, or on a large sample."""
    axes = sorted(axes_of(condition, *guard), key=str)
    dims = {a for a in atoms_of(condition, *guard, *(axis.extent for axis in axes)) if isinstance(a, Dim)}
    for pick in (max, min) if dims else (max,):
        values: dict[Atom, Any] = {dim: pick(dim.low, dim.high) for dim in dims}
        sizes = [int(evaluate(axis.extent, values)) for axis in axes]
        if 0 in sizes:
            continue
        if np.prod(sizes, dtype=float) <= _MOST_POINTS:
            values.update(zip(axes, np.indices(sizes, sparse=True), strict=True))
        else:  # Faults gather at the ends of the axes, so half of the draws land there.
            random = np.random.default_rng(0)
            for axis, size in zip(axes, sizes, strict=True):
                values[axis] = random.integers(-size // 2, size + size // 2, _MOST_POINTS // 16).clip(
                    0, size - 1
                )
        failing = np.asarray(evaluate(condition, values) < 0)
        for given in guard:
            failing = failing & (evaluate(given, values) >= 0)
        if failing.any():
            return True
    return False
