"""The arrays and numbers that a call passes, and the library's ports that they become.

An array is addressed where it lies, whatever its strides. Arrays that overlap share one port if one of them
is written, so a store to one shows in the others, as it does in NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from doccc.errors import InputError
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.values import (
    INT,
    Array,
    Element,
    Plane,
    Storage,
    Value,
    converted,
    dtype_of,
    element_of,
    fits,
    is_python_number,
    joined,
    number_of,
    part_type,
    parts_of,
    plane_count,
    real_part,
)
from doccc.frontend.ops import scalar
from doccc.frontend.sizes import require
from doccc.ir.expr import Buffer, Expr, index_value
from doccc.ir.index import Dim, Index, bounds, total
from doccc.ir.signature import Port, Role
from doccc.ir.transform import axes_for

_LARGEST_COUNT = (1 << 31) - 1  # A product of two such integers still fits an index.


class Layout(NamedTuple):
    """An array without its contents. The address and the strides are in bytes."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> range:
        """The bytes from its first to its last."""
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        first = self.address + sum(reach for reach in reaches if reach < 0)
        last = self.address + sum(reach for reach in reaches if reach > 0)
        return range(first, last + self.dtype.itemsize if math.prod(self.shape) else first)

    def overlaps(self, other: Layout) -> bool:
        return max(self.span.start, other.span.start) < min(self.span.stop, other.span.stop)


class Leaf(NamedTuple):
    """One array, as its layout, or one number."""

    name: str
    example: Any


@dataclass
class ArrayPort:
    """It starts `offset` bytes from the first of its leaves. The others lie at `distances` from that."""

    leaves: tuple[int, ...]
    offset: int
    distances: tuple[int, ...]
    storage: Storage = field(repr=False)


@dataclass(frozen=True)
class NumberPort:
    leaf: int


def overlapping(leaves: Sequence[Leaf], written: set[int]) -> list[set[int]]:
    """The groups of arrays that must share a port, since these ones are written."""
    arrays = {n: leaf.example for n, leaf in enumerate(leaves) if isinstance(leaf.example, Layout)}
    groups = [{n} for n in arrays]
    while pair := next(_joined_groups(groups, arrays, written), None):
        groups = [pair[0] | pair[1], *(group for group in groups if group not in pair)]
    return sorted((group for group in groups if len(group) > 1), key=min)


def _joined_groups(
    groups: list[set[int]], arrays: dict[int, Layout], written: set[int]
) -> Iterator[tuple[set[int], set[int]]]:
    for group in (group for group in groups if group & written):
        for other in (other for other in groups if other is not group):
            if any(arrays[a].overlaps(arrays[b]) for a in group for b in other):
                yield group, other


class Inputs:
    """`values` has what each leaf is to the trace, and `bindings` says where each port's data come from.

    For a `standalone` library every number is a port, and the library itself checks what it assumes of it.
    Otherwise the integers are dimensions, and its caller checks them.
    """

    def __init__(
        self, b: Builder, leaves: Sequence[Leaf], groups: Sequence[set[int]], standalone: bool
    ) -> None:
        self._b, self._leaves, self._standalone = b, leaves, standalone
        self._ports: list[Port] = []
        self.bindings: list[ArrayPort | NumberPort] = []
        self.dims: dict[int, Dim] = {}
        self.ranges: dict[int, tuple[int, int]] = {}
        self.conditions: list[Expr] = []  # that a standalone library checks
        self.values: dict[int, Value] = {}
        for number, leaf in enumerate(leaves):
            if not isinstance(leaf.example, Layout):
                self.values[number] = self._number(number)
            elif number not in self.values:
                self._add_arrays(sorted(next((group for group in groups if number in group), {number})))

    @property
    def ports(self) -> tuple[Port, ...]:
        roles = (Role.WRITTEN if _is_written(binding) else Role.READ for binding in self.bindings)
        return tuple(
            Port(p.name, p.shape, p.dtype, p.storage, role)
            for p, role in zip(self._ports, roles, strict=True)
        )

    @property
    def written(self) -> set[int]:
        """The leaves in the ports that are written."""
        return {
            leaf
            for port in self.bindings
            if isinstance(port, ArrayPort) and _is_written(port)
            for leaf in port.leaves
        }

    def _buffer(self, name: str, shape: Sequence[Index], dtype: np.dtype[Any]) -> Buffer:
        self._ports.append(Port(name, tuple(shape), part_type(dtype), f"in{len(self._ports)}"))
        return self._ports[-1].buffer

    def _add_arrays(self, members: Sequence[int]) -> None:
        name, first = self._leaves[members[0]]
        self._b.largest_operand = max(self._b.largest_operand, math.prod(first.shape))
        layouts: list[Layout] = [self._leaves[n].example for n in members]
        order = sorted(range(len(first.shape)), key=lambda axis: -first.strides[axis])
        start, storage = min(each.span.start for each in layouts), Storage(0, is_argument=True)
        if set(layouts) == {first} and _is_dense(first, order):
            last = [[0], [1]] if first.dtype.kind == "c" else [[]]
            buffer = self._buffer(
                name, [first.shape[axis] for axis in order] + [2] * len(last[0]), first.dtype
            )
            axes = axes_for(first.shape)
            planes = tuple(Plane(buffer, (*(axes[axis] for axis in order), *part)) for part in last)
            self.values |= dict.fromkeys(members, Array(storage, first.dtype, first.shape, planes))
            start = first.address
        else:
            size = (max(each.span.stop for each in layouts) - start) // part_type(first.dtype).size
            buffer = self._buffer(name, [size], first.dtype)
            self.values |= {n: _within(buffer, start, self._leaves[n], storage) for n in members}
        distances = tuple(each.address - first.address for each in layouts)
        self.bindings.append(ArrayPort(tuple(members), start - first.address, distances, storage))

    def _number(self, leaf: int) -> Value:
        b, (name, example) = self._b, self._leaves[leaf]
        dtype = dtype_of(example)
        require(dtype != INT or fits(int(example), INT), f"{name!r} is {example}, which does not fit 64 bits")
        if name in b.assumptions.fixed:
            if self._standalone:
                pairs = zip(
                    parts_of(self._number_port(leaf)), parts_of(element_of(example, dtype)), strict=True
                )
                self._check([scalar.equal(*pair) for pair in pairs], f"{name} = {example}")
            return example
        if magnitudes := b.assumptions.ranges.get(name) or _first_magnitudes(example):
            element = converted(index_value(self._index(leaf, Dim(name, *magnitudes))), dtype)
        else:
            element = self._number_port(leaf)
            if dtype.kind in "iu":
                self.ranges[leaf] = (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        return number_of(element, dtype, is_python_number(example))

    def _index(self, leaf: int, dim: Dim) -> Index:
        """A dimension is never negative, so it stands for the integer's magnitude."""
        b, (name, example) = self._b, self._leaves[leaf]
        sign = -1 if example < 0 else 1
        self.ranges[leaf] = low, high = bounds(sign * dim)
        b.causes[dim], b.examples[dim] = frozenset([name]), abs(int(example))
        if self._standalone:
            given = real_part(converted(self._number_port(leaf), INT))
            self._check(
                [scalar.less_equal(low, given), scalar.less_equal(given, high)], f"{name} in {low}..{high}"
            )
            b.define(dim, given * sign)
        else:
            self.dims[leaf] = dim
            b.declare(dim)
        return sign * dim

    def _check(self, conditions: Sequence[Expr], assumed: str) -> None:
        self.conditions += conditions
        self._b.check(reduce(scalar.both, conditions), f"the library was built for {assumed}")

    def _number_port(self, leaf: int) -> Element:
        name, example = self._leaves[leaf]
        dtype = dtype_of(example)
        buffer = self._buffer(name, [2] * (plane_count(dtype) - 1), dtype)
        self._b.causes[buffer.name] = frozenset([name])
        self.bindings.append(NumberPort(leaf))
        return joined([buffer[0], buffer[1]] if buffer.shape else [buffer[()]])


def _is_written(binding: ArrayPort | NumberPort) -> bool:
    return isinstance(binding, ArrayPort) and bool(binding.storage.written)


def _first_magnitudes(example: Value) -> tuple[int, int] | None:
    """Of an integer that may become an index. Half of its type's range is left for arithmetic on it."""
    if dtype_of(example).kind not in "iu":
        return None
    most = min(_LARGEST_COUNT, np.iinfo(dtype_of(example)).max // 2)
    return (0, most) if 0 <= example <= most else (1, most) if -most <= example < 0 else None


def _is_dense(layout: Layout, order: Sequence[int]) -> bool:
    step = layout.dtype.itemsize
    for axis in reversed(order):
        if layout.shape[axis] != 1 and layout.strides[axis] != step:
            return 0 in layout.shape
        step *= layout.shape[axis]
    return True


def _within(buffer: Buffer, start: int, leaf: Leaf, storage: Storage) -> Array:
    """The view of a flat buffer, whose first byte is at `start`."""
    name, (address, dtype, shape, strides) = leaf
    if part_type(dtype) is not buffer.dtype:
        raise InputError(
            f"{name!r} overlaps an array of another type, and one of them is written: pass a copy"
        )
    unit = buffer.dtype.size
    is_aligned = all(step % unit == 0 for step in (address - start, *strides))
    require(is_aligned, f"the elements of {name!r} are not aligned: pass a copy")
    steps = (axis * (step // unit) for axis, step in zip(axes_for(shape), strides, strict=True))
    position = (address - start) // unit + total(steps)
    planes = tuple(Plane(buffer, (position + part,)) for part in range(plane_count(dtype)))
    return Array(storage, dtype, shape, planes)
