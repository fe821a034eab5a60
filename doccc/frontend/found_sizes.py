"""Sizes that a model computes from its data, such as the end of a Range or of a Slice.

Each becomes a dimension that the program sets as it runs. Memory is planned ahead, so each needs a bound: the
one that the model's own arithmetic implies, or else one from the user. A size past its bound is a fault.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence

from doccc.errors import InputError
from doccc.frontend import symbolic
from doccc.frontend.graph import Graph, Tensor, combine
from doccc.frontend.ops import control
from doccc.frontend.sizes import fixed, require
from doccc.ir.addressing import extents, unravel, volume
from doccc.ir.expr import Apply, Buffer, Const, Expr, Gather, IndexValue, Load, cast
from doccc.ir.index import Index, bounds, upper
from doccc.ir.intervals import Interval, interval_of
from doccc.ir.kinds import as_rows
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.traversal import postorder
from doccc.ir.types import DType

# The range of an input's type bounds a size too, but at more than any memory holds.
_LARGEST_INFERRED = 1 << 24
_MOST_SIZES = 64  # in one tensor


class UnboundedSizeError(InputError):
    """Nothing bounds a size that the data decide."""


def sizes_in(x: Tensor, most: int | None = None) -> list[Index]:
    """The sizes that a small tensor holds, flattened. `most` is a bound that the operator itself sets."""
    return [_size_of(x.graph, n, most) if isinstance(n, Expr) else n for n in _integers_in(x)]


def known_or_scalars(x: Tensor) -> list[Index | Tensor]:
    """The integers of a small tensor: an index for each that the dimensions decide, and else a scalar."""
    return [_scalar(x.graph, n) if isinstance(n, Expr) else n for n in _integers_in(x)]


def _integers_in(x: Tensor) -> Sequence[Index | Expr]:
    if (known := x.graph.sizes(x)) is not None:
        return known
    count = fixed(x.buffer.size)
    require(count <= _MOST_SIZES, f"it takes {count} sizes from the data, and the limit is {_MOST_SIZES}")
    elements = _Elements(x.graph).of(x.buffer)
    values = (cast(elements[address], DType.I64) for address in range(count))
    return [indices[0] if (indices := symbolic.as_indices([value])) else value for value in values]


def _scalar(graph: Graph, value: Expr) -> Tensor:
    return graph.map((), lambda _: value, DType.I64)


def within_bound(size: Tensor, bound: int) -> Tensor:
    """`size`, and a fault of the call unless it lies from 0 to `bound`."""
    return combine(Op.AT_MOST, size, bound)


def _size_of(graph: Graph, value: Expr, most: int | None) -> Index:
    given = graph.given_bound()
    if (size := graph.scopes.found_size(value)) is not None:
        return size
    inferred = _Intervals(graph).of(value).high
    limits = [n for n in (given, most, inferred if inferred <= _LARGEST_INFERRED else None) if n is not None]
    if not limits:
        flag = shlex.quote(f"{graph.source.name if graph.source else '*'}=N")
        raise UnboundedSizeError(
            f"the data decide a size, and nothing bounds it; give the most that it may be, as --bound {flag}"
        )
    bound = max(int(min(limits)), 0)
    size = control.size_from(within_bound(_scalar(graph, value), bound), bound)
    graph.scopes.current.sizes[value] = size
    return size


class _Elements(dict[str, "list[Expr] | _Loads"]):
    """The elements of small tensors of integers, as expressions over sizes and loads of other tensors.

    A shape is often joined from sizes of several origins, and this tells them apart again.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def of(self, buffer: Buffer) -> list[Expr] | _Loads:
        def is_opaque(name: str) -> bool:
            nest = self._graph.definition(name)
            return name in self or nest is None or not _is_shape_arithmetic(nest)

        for nest in [] if is_opaque(buffer.name) else self._graph.definitions.cone([buffer.name], is_opaque):
            for read in nest.reads:
                self._settle(read.buffer)
            self[nest.buffer.name] = symbolic.elements(nest, {}, self) or _Loads(self._graph, nest.buffer)
        return self._settle(buffer)

    def _settle(self, buffer: Buffer) -> list[Expr] | _Loads:
        return self.setdefault(buffer.name, _Loads(self._graph, buffer))


def _is_shape_arithmetic(nest: Nest) -> bool:
    is_small = (
        all(isinstance(n, int) for n in extents(nest.all_axes)) and upper(volume(nest.axes)) <= _MOST_SIZES
    )
    return is_small and not (nest.over or as_rows(nest) or nest.buffer.dtype.is_float)


class _Loads:
    """The elements of a tensor that is not looked into, unless they follow from the dimensions alone."""

    def __init__(self, graph: Graph, buffer: Buffer) -> None:
        self._tensor = Tensor(graph, buffer)

    def __getitem__(self, address: int) -> Expr:
        known = self._tensor.graph.element(self._tensor, address)
        return known or self._tensor[unravel(address, self._tensor.shape)]


class _Intervals:
    """The least and the most that the graph's tensors can hold, whatever the inputs are."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._stored: dict[str, Interval] = {}

    def of(self, value: Expr) -> Interval:
        names = [node.buffer.name for node in postorder(value) if isinstance(node, Load | Gather)]
        for nest in self._graph.definitions.cone(names):
            self._stored[nest.buffer.name] = self._of_nest(nest).stored_in(nest.buffer.dtype)
        return self._of_value(value)

    def _of_nest(self, nest: Nest) -> Interval:
        low, high = self._of_value(nest.value)
        if nest.combiner is Op.ADD:
            terms = upper(volume(nest.over))
            return Interval(min(low * terms, 0), max(high * terms, 0))
        return Interval.of(nest.buffer.dtype) if nest.combiner is Op.MUL else Interval(low, high)

    def _of_value(self, value: Expr) -> Interval:
        found: dict[Expr, Interval] = {}
        for node in postorder(value):
            match node:
                case Const(value=number) if not math.isnan(number):
                    found[node] = Interval(number, number)
                case IndexValue(index):
                    found[node] = Interval(*bounds(index))
                case Load(guard=guard, fill=fill) if guard:
                    found[node] = self._of_buffer(node.buffer).joined(Interval(fill.value, fill.value))
                case Load() | Gather():
                    found[node] = self._of_buffer(node.buffer)
                case Apply():
                    found[node] = interval_of(node, [found[operand] for operand in node.operands])
                case _:
                    found[node] = Interval.of(node.dtype)
        return found[value]

    def _of_buffer(self, buffer: Buffer) -> Interval:
        if buffer.name not in self._stored:
            is_table = not self._graph.definition(buffer.name) and upper(buffer.size) > 0
            array = self._graph.known(Tensor(self._graph, buffer)) if is_table else None
            ends = Interval.of(buffer.dtype) if array is None else (array.min().item(), array.max().item())
            self._stored[buffer.name] = Interval(*ends)
        return self._stored[buffer.name]
