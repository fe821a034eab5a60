"""Indices in the form that a library stores, and that the runtime evaluates."""

from doccc.ir.index import Binary, Dim, Index, Maximum, Minimum, Quotient, Remainder, Sum, upper
from doccc.runtime.formulas import Formula

_BINARY: dict[type[Binary], str] = {Quotient: "//", Remainder: "%", Minimum: "min", Maximum: "max"}


def formula_of(index: Index) -> Formula:
    """An axis stands for its largest value."""
    if isinstance(index, Dim):
        return index.name
    if isinstance(index, Binary):
        return [_BINARY[type(index)], formula_of(index.left), formula_of(index.right)]
    if isinstance(index, Sum):
        return ["+", *(["*", coefficient, *map(formula_of, atoms)] for atoms, coefficient in index.terms)]
    return upper(index)
