"""Finding the affine structure of an expression, and restating it over the axes of the nest that it reads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from doccc.analysis.axes import invert
from doccc.ir.addressing import extents, ravel, volume, within
from doccc.ir.expr import Apply, Const, Expr, Gather, Load, Space, apply, const, where
from doccc.ir.index import Axis, Index, axes_of
from doccc.ir.operations import Op
from doccc.ir.traversal import accesses, axes_in, map_indices, postorder, substitute_axes


def users_in(root: Expr) -> Mapping[Expr, list[Expr]]:
    """For each node, the nodes that take it as an operand, once for each time that they do."""
    users = defaultdict(list)
    for node in postorder(root):
        for operand in node.operands:
            users[operand].append(node)
    return users


def is_zero(value: Expr) -> bool:
    return isinstance(value, Const) and value.value == 0


def is_data(node: Expr) -> bool:
    return isinstance(node, Load | Gather) and node.buffer.space is not Space.CONSTANT


class Affine(NamedTuple):
    """`linear + offset`, where the offset reads only constants."""

    linear: Expr
    offset: Expr


def as_affine(value: Expr, along: Set[Axis]) -> Affine | None:
    """Splits a value that is linear in the data that it reads, with coefficients that ignore `along`."""
    zero = const(0, value.dtype)
    parts: dict[Expr, Affine] = {}

    def split(node: Expr) -> Affine:
        return parts.get(node) or Affine(zero, node)

    def is_coefficient(node: Expr) -> bool:
        return node not in parts and not axes_in(node) & along

    def scaled(op: Op, term: Affine, factor: Expr) -> Affine:
        return Affine(
            apply(op, term.linear, factor), zero if is_zero(term.offset) else apply(op, term.offset, factor)
        )

    for node in postorder(value):
        if not is_data(node) and not any(operand in parts for operand in node.operands):
            continue
        match node:
            case Load(fill=fill) if is_zero(fill) and node.dtype is value.dtype:
                parts[node] = Affine(node, zero)
            case Gather(position=position) if is_coefficient(position) and node.dtype is value.dtype:
                parts[node] = Affine(node, zero)
            case Apply(op=Op.ADD | Op.SUB | Op.NEG, arguments=terms):
                linear, offset = zip(*map(split, terms), strict=True)
                parts[node] = Affine(apply(node.op, *linear), apply(node.op, *offset))
            case Apply(op=Op.MUL | Op.DIV, arguments=(term, factor)) if is_coefficient(factor):
                parts[node] = scaled(node.op, parts[term], factor)
            case Apply(op=Op.MUL, arguments=(factor, term)) if is_coefficient(factor):
                parts[node] = scaled(node.op, parts[term], factor)
            case Apply(op=Op.WHERE, arguments=(test, chosen, otherwise)) if is_coefficient(test):
                parts[node] = Affine(
                    *(where(test, *p) for p in zip(split(chosen), split(otherwise), strict=True))
                )
            case _:
                return None
    return parts.get(value)


def pulled_back(value: Expr, indices: Mapping[Axis, Index]) -> Expr | None:
    """A reader's `value` as a function of its producer's axes, given the index that it reads along each.

    None if the value depends on anything but those indices, or exists only for the slice that is read.
    """
    if not axes_in(value):
        return value
    # The two nests name their axes alike, so the producer's go by other names meanwhile.
    aliases = {axis: Axis(f"{axis.name}'", axis.extent) for axis in indices}
    shape = extents(indices)
    position, own = ravel(list(indices.values()), shape), ravel(list(aliases.values()), shape)
    known = {position: own, **{index: aliases[axis] for axis, index in indices.items()}}
    value = map_indices(value, lambda index: known.get(index, index) if axes_of(index) else index)
    if axes_in(value) - set(aliases.values()):
        value = substitute_axes(value, invert(position, volume(indices), own) or {})
    if axes_in(value) - set(aliases.values()):
        return None
    value = substitute_axes(value, {alias: axis for axis, alias in aliases.items()})
    return value if all(map(_stays_inside, accesses(value))) else None


def _stays_inside(access: Load | Gather) -> bool:
    guard = access.guard if isinstance(access, Load) else ()
    return set(within(access.indices, access.buffer.shape)) <= set(guard)


def indices_along(axes: Sequence[Axis], chosen: Sequence[Axis], access: Load) -> dict[Axis, Index]:
    """Where `access` reads along the `chosen` ones of its producer's `axes`."""
    return {axis: index for axis, index in zip(axes, access.indices, strict=True) if axis in chosen}
