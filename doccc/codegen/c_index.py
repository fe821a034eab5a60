"""Indices as C++ expressions. The functions that they call are in doccc/index.h."""

from collections.abc import Callable, Iterable

from doccc.ir.addressing import atoms_of
from doccc.ir.index import (
    Atom,
    Axis,
    Binary,
    Dim,
    Index,
    Minimum,
    Quotient,
    Remainder,
    bounds,
    is_nonnegative,
    product,
    terms_of,
)

NameOf = Callable[[Axis | Dim], str]
Shortcut = Callable[[Binary], str | None]
"""Gives a cheaper expression for an operation, if it has one."""


def c_index(index: Index, name_of: NameOf, shortcut: Shortcut = lambda _: None) -> str:
    """An expression that may need parentheses around it."""
    text = ""
    for monomial, coefficient in terms_of(index).items():
        factors = [_atom(atom, name_of, shortcut) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
    return "-" + text[3:] if text.startswith(" - ") else text[3:] or "0"


def fits_int32(indices: Iterable[Index]) -> bool:
    """Whether no step in computing the indices can overflow 32 bits."""

    def magnitude(index: Index) -> int:
        return sum(max(map(abs, bounds(product(atoms)))) * abs(c) for atoms, c in terms_of(index).items())

    distinct = set(indices)
    parts = {operand for atom in atoms_of(*distinct) for operand in atom.operands}
    return all(magnitude(index) < 1 << 31 for index in distinct | parts)


def _atom(atom: Atom, name_of: NameOf, shortcut: Shortcut) -> str:
    if isinstance(atom, Axis | Dim):
        return name_of(atom)
    assert isinstance(atom, Binary)
    return shortcut(atom) or c_operation(atom, name_of, shortcut)


def c_operation(atom: Binary, name_of: NameOf, shortcut: Shortcut) -> str:
    """The `shortcut` is for its operands alone."""
    if isinstance(atom, Quotient | Remainder):
        function = "quotient" if isinstance(atom, Quotient) else "remainder"
        function = function if is_nonnegative(atom.left) else f"floor_{function}"
    else:
        function = "smaller" if isinstance(atom, Minimum) else "larger"
    left, right = (c_index(operand, name_of, shortcut) for operand in atom.operands)
    return f"doccc::{function}({left}, {right})"
