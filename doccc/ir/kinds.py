"""What a nest or a region is, and the role of each of its axes, judged only by which operand uses which.

A region finds these once and carries them: see `Region.kind`, `attention`, `contraction` and `row_axes`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

from doccc.ir.addressing import dims_in, extents, volume
from doccc.ir.expr import Apply, Buffer, Const, Expr, Gather, Load, Primitive, Space
from doccc.ir.index import Axis, Index, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.primitives import RowFunction
from doccc.ir.products import factors_of
from doccc.ir.stacks import as_stack
from doccc.ir.traversal import accesses, axes_in, postorder


class Kind(Enum):
    MAP = "map"
    REDUCTION = "reduction"
    STENCIL = "stencil"
    CONTRACTION = "contraction"
    ATTENTION = "attention"
    FOURIER = "fourier"
    RECURRENCE = "recurrence"
    LOOPS = "loops"
    SORT = "sort"
    SCAN = "scan"
    COMPACTION = "compaction"
    SCATTER = "scatter"


@dataclass(frozen=True)
class Contraction:
    """out[batch, rows, columns] = sum(left[batch, rows, depth] * right[batch, columns, depth]).

    A convolution is one whose left factor is a window. Weights are always on the right. Factors that are
    bytes appear here as bytes, without their casts to int32.
    """

    nest: Nest
    left: Expr
    right: Expr
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @property
    def has_gather(self) -> bool:
        """Whether a factor takes its indices from data, so that it must not be computed past its ends."""
        return any(isinstance(read, Gather) for read in self.nest.reads)

    @property
    def depth(self) -> tuple[Axis, ...]:
        return self.nest.over

    @property
    def transposed(self) -> Contraction:
        return Contraction(self.nest, self.right, self.left, self.batch, self.columns, self.rows)

    def with_rows_along(self, axes: tuple[Axis, ...]) -> Contraction:
        """Where only some of the columns are reduced, a tile must hold just those. The others are a batch."""
        if not (axes and set(axes) < set(self.columns)):
            return self
        others = (axis for axis in self.columns if axis not in axes)
        columns = tuple(axis for axis in self.columns if axis in axes)
        return Contraction(self.nest, self.left, self.right, (*self.batch, *others), self.rows, columns)


@dataclass(frozen=True)
class Rows:
    """result[outer, count, inner] is the function of operand[outer, length, inner] along its middle axis."""

    function: RowFunction
    operand: Gather
    outer: Index
    count: Index
    inner: Index

    @property
    def length(self) -> Index:
        return self.operand.limit

    @property
    def kind(self) -> Kind:
        return Kind.SORT if self.function.is_sort else Kind.SCAN if self.function.is_scan else Kind.COMPACTION


def as_rows(nest: Nest) -> Rows | None:
    if not isinstance(nest.value, Primitive):
        return None
    return Rows(nest.value.function, nest.value.row, *extents(nest.axes))


def is_constant(value: Expr) -> bool:
    return all(access.buffer.space is Space.CONSTANT for access in accesses(value))


def exponentiates(nest: Nest) -> bool:
    return any(isinstance(node, Apply) and node.op is Op.EXP for node in postorder(nest.value))


def is_window(value: Expr) -> bool:
    """Whether `value` is padded, or reads some elements more than once."""
    return any((isinstance(read, Load) and read.guard) or rereads(read) for read in accesses(value))


def rereads(access: Load | Gather) -> bool:
    """Whether it has more points than its buffer has elements."""
    axes, size = axes_in(access), access.buffer.size
    if isinstance(size, int):
        return math.prod(map(_longest_in_turn, extents(axes))) > size
    return upper(volume(axes)) > upper(size)


def _longest_in_turn(extent: Index) -> int:
    """With one dimension at its largest at a time: a cache has no room for all of `past + tokens` to be."""
    dims = dims_in(extent)
    others = ({other: other.low for other in dims if other is not dim} for dim in dims)
    return max((upper(substitute(extent, least)) for least in others), default=upper(extent))


def as_sum_of_products(nest: Nest) -> Contraction | None:
    """Any sum of products, even one with no columns: a dot product or a depthwise filter."""
    factors = factors_of(nest.value)
    if nest.combiner is not Op.ADD or factors is None:
        return None

    def likeness_to_weights(factor: Expr) -> tuple[bool, ...]:
        is_fixed = is_constant(factor) or as_stack(factor) is not None
        return is_fixed, not is_window(factor), bool(axes_in(factor) & set(nest.axes[-1:]))

    left, right = sorted(factors, key=likeness_to_weights)
    only_left, only_right = axes_in(left) - axes_in(right), axes_in(right) - axes_in(left)
    return Contraction(
        nest,
        left,
        right,
        batch=tuple(axis for axis in nest.axes if axis not in only_left | only_right),
        rows=tuple(axis for axis in nest.axes if axis in only_left),
        columns=tuple(axis for axis in nest.axes if axis in only_right),
    )


def as_contraction(nest: Nest) -> Contraction | None:
    """A sum of products in which each left element meets several columns."""
    found = as_sum_of_products(nest)
    return found if found and found.columns and not isinstance(found.left, Const) else None


@dataclass(frozen=True)
class Attention:
    """A contraction, a softmax along its columns, and a contraction over those columns.

    `logits` are the maps from the scores to `row_max.value`. `total` sums the softmax's weights before they
    are normalized, and `values` applies them. The `epilogue` reads only those two sums, and the `shift` that
    the logits are lowered by, so a recipe may stream over the keys with a running maximum.
    """

    scores: Contraction
    logits: tuple[Nest, ...]
    row_max: Nest
    shift: Buffer
    total: Nest
    values: Contraction
    epilogue: tuple[Nest, ...]


def as_attention(nests: tuple[Nest, ...]) -> Attention | None:
    reductions = [position for position, nest in enumerate(nests) if nest.combiner]
    if len(reductions) != 4 or reductions[0] != 0 or nests[0].multiplies_bytes:
        return None
    row_max, total = nests[reductions[1]], nests[reductions[2]]
    scores, values = _oriented_scores(nests[0], row_max), _oriented_values(nests[reductions[3]], total)
    if not (scores and values and row_max.combiner is Op.MAX and total.combiner is Op.ADD):
        return None
    if not (set(row_max.over) == set(total.over) == set(values.depth) == set(scores.columns)):
        return None
    if set(values.nest.axes) != {*row_max.axes, *values.columns}:
        return None
    if not (shift := _shift_of(total.value, row_max, nests[reductions[1] + 1 : reductions[2]])):
        return None
    epilogue = nests[reductions[3] + 1 :]
    visible = {shift, *(nest.buffer for nest in (total, values.nest, *epilogue))}
    if any(read.buffer.is_private and read.buffer not in visible for nest in epilogue for read in nest.reads):
        return None
    if not all(nest.buffer.is_private for nest in nests[: reductions[3] + 1]):
        return None
    return Attention(scores, nests[1 : reductions[1]], row_max, shift, total, values, epilogue)


def _oriented_scores(nest: Nest, row_max: Nest) -> Contraction | None:
    """The keys are its columns. Queries that a whole batch shares, as learned ones are, repeat along it."""
    found = as_sum_of_products(nest)
    if found and set(row_max.over) <= set(found.rows):
        found = found.transposed
    return found.with_rows_along(row_max.over) if found else None


def _oriented_values(nest: Nest, total: Nest) -> Contraction | None:
    found = as_sum_of_products(nest)
    if found and found.right is total.value:
        found = found.transposed
    is_plain = (
        found and found.left is total.value and not any(a.buffer.is_private for a in accesses(found.right))
    )
    return found if is_plain else None


def _shift_of(weight: Expr, row_max: Nest, between: tuple[Nest, ...]) -> Buffer | None:
    """If `weight` is exp(logit - shift), where the shift is `row_max` or that kept above minus infinity."""
    definitions = {nest.buffer[nest.indices]: nest.value for nest in between}
    maximum = row_max.buffer[row_max.indices]
    match definitions.get(weight):
        case Apply(op=Op.EXP, arguments=(Apply(op=Op.SUB, arguments=(logit, shift)),)) if (
            logit is row_max.value
        ):
            stored = shift.buffer if isinstance(shift, Load) else row_max.buffer
            match definitions.get(shift, shift):
                case Apply(
                    op=Op.MAX, arguments=(largest, Const(value=floor)) | (Const(value=floor), largest)
                ):
                    return stored if largest is maximum and floor < -1e38 else None
                case largest:
                    return stored if largest is maximum else None
    return None
