"""Tests at run time whether the lanes of a load lie side by side, where its index is affine only in pieces.

A reflected, clamped or wrapped index is such a one. All vectors but those at its edges can be loaded whole.
"""

from doccc.backend_cpu.emit.scope import Scope
from doccc.ir.addressing import atoms_of
from doccc.ir.expr import Load
from doccc.ir.index import (
    Axis,
    Binary,
    Index,
    Maximum,
    Minimum,
    Remainder,
    axes_of,
    substitute,
    terms_of,
    upper,
)

_FEWEST_VECTORS = 2  # in one period of a wrapped index


def contiguity_test(scope: Scope, load: Load, axis: Axis, lanes: int) -> str | None:
    """Whether the vector lies within one piece, whose stride is one. None if it seldom or never does."""
    address, strides = load.address, _strides(load.address, axis, lanes)
    if load.guard or load.buffer.dtype.bits < 8 or strides is None or 1 not in strides:
        return None

    def at_last_lane(index: Index) -> Index:
        return substitute(index, {axis: axis + lanes - 1})

    def moves_as(index: Index, other: Index) -> str:
        return f"{scope.index(at_last_lane(index - other) - (index - other))} == 0"

    tests = [moves_as(address, axis)]
    for atom in dict.fromkeys(atom for atom in atoms_of(address) if axis in axes_of(atom)):
        if isinstance(atom, Remainder):
            tests.append(moves_as(atom, atom.left))
        elif isinstance(atom, Binary):
            gap = atom.left - atom.right
            tests.append(f"({scope.guard([gap])}) == ({scope.guard([at_last_lane(gap)])})")
    return " && ".join(tests)


def _strides(index: Index, axis: Axis, lanes: int) -> set[int] | None:
    """Those of the index's pieces. None unless each piece is affine and long."""
    strides = {0}
    for monomial, coefficient in terms_of(index).items():
        if axis not in axes_of(*monomial):
            continue
        own: set[int] | None = None
        match monomial:
            case (Axis(),):
                own = {1}
            case (Remainder(left=left, right=period),) if axis not in axes_of(period):
                own = _strides(left, axis, lanes) if upper(period) >= _FEWEST_VECTORS * lanes else None
            case (Minimum(left=left, right=right) | Maximum(left=left, right=right),):
                first, second = _strides(left, axis, lanes), _strides(right, axis, lanes)
                own = first | second if first and second else None
        if own is None:
            return None
        strides = {stride + coefficient * step for stride in strides for step in own}
    return strides
