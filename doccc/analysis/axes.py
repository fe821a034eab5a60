"""Splitting axes until division vanishes, and inverting the accesses that this makes affine."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from doccc.ir.addressing import atoms_of, extents, ravel, stride
from doccc.ir.index import Axis, Index, Quotient, Remainder, axes_of, substitute

Digits: TypeAlias = Mapping[Axis, tuple[Axis, ...]]
"""For each axis, the axes that it is split into, most significant first."""


def split_away_division(indices: Sequence[Index], axes: Iterable[Axis]) -> Digits:
    """Splits each axis that `indices` divide by a factor of its extent."""
    digits: dict[Axis, tuple[Axis, ...]] = {axis: (axis,) for axis in axes}
    while found := _divided_axis(indices):
        axis, radix = found
        high, low = Axis(axis.name + "h", axis.extent // radix), Axis(axis.name + "l", radix)
        indices = [substitute(index, {axis: high * radix + low}) for index in indices]
        for original, parts in digits.items():
            digits[original] = tuple(new for old in parts for new in ((high, low) if old is axis else (old,)))
    return digits


def joined(digits: Digits) -> dict[Axis, Index]:
    return {axis: ravel(parts, extents(parts)) for axis, parts in digits.items()}


def _divided_axis(indices: Sequence[Index]) -> tuple[Axis, Index] | None:
    for atom in atoms_of(*indices):
        match atom:
            case Quotient(left=Axis() as axis) | Remainder(left=Axis() as axis) if (
                axis.extent % atom.right == 0
            ):
                return axis, atom.right
    return None


def invert(address: Index, size: Index, position: Index) -> dict[Axis, Index] | None:
    """The values of the axes at which `address` is `position`, if it visits each of `size` elements once."""
    digits = split_away_division([address], sorted(axes_of(address), key=str))
    address = substitute(address, joined(digits))
    by_stride = {stride(address, digit): digit for parts in digits.values() for digit in parts}
    values: dict[Axis, Index] = {}
    covered: Index = 1
    while digit := by_stride.pop(covered, None):
        values[digit] = position // covered % digit.extent
        address -= digit * covered
        covered *= digit.extent
    if address != 0 or covered != size or by_stride:
        return None
    return {axis: substitute(index, values) for axis, index in joined(digits).items()}
