"""Stores what depends only on the distance from a query to a key once for each distance.

Causal masks, sliding windows, ALiBi and T5's buckets are all such Toeplitz matrices. Exporters often store
them whole, so a constant is judged by its values.
"""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from doccc.ir.expr import Buffer, Const, Expr, Gather, IndexValue, Load, Space, const, holds, where
from doccc.ir.index import Axis, Index, axes_of, is_nonnegative, upper
from doccc.ir.nests import Nest
from doccc.ir.transform import Names, define
from doccc.ir.traversal import axes_in, postorder, replace_nodes, rewrite, substitute_axes
from doccc.ir.types import Array
from doccc.passes.masks.hiding import hides


class Distances:
    """It adds its tables to `constants`. All layers share the table of one constant."""

    def __init__(self, constants: dict[str, Array], names: Names) -> None:
        self.constants = constants
        self._names = names
        self._tables: dict[tuple[Buffer, int, int], Buffer | None] = {}

    def without_constants(self, logit: Expr, queries: Set[Axis], keys: Set[Axis]) -> Expr:
        """The logit with a formula or a table by distance for each constant Toeplitz matrix."""

        def rule(node: Expr) -> Expr:
            if not isinstance(node, Load) or node.buffer.space is not Space.CONSTANT or node.guard:
                return node
            rows, columns = (
                [n for n, index in enumerate(node.indices) if axes_of(index) & axes]
                for axes in (queries, keys)
            )
            if len(columns) != 1 or rows[-1:] == columns:
                return node
            if not rows:  # all queries share it, so a key's position will do for the distance
                by_key = np.moveaxis(self._array(node.buffer), columns[0], -1)
                return _banded(node, node.indices[columns[0]], by_key) if by_key.size else node
            row, column = rows[-1], columns[0]
            if (node.buffer, row, column) not in self._tables:
                self._tables[node.buffer, row, column] = self._table_of(node.buffer, row, column)
            if not (table := self._tables[node.buffer, row, column]):
                return node
            others = [index for n, index in enumerate(node.indices) if n not in (row, column)]
            distance = node.indices[column] - node.indices[row] + node.buffer.shape[row] - 1
            return _banded(table[(*others, distance)], distance, self.constants[table.name])

        return rewrite(logit, rule)

    def tabulated(self, logit: Expr, queries: Set[Axis], keys: Set[Axis]) -> tuple[list[Nest], Expr]:
        """Nests that compute the logit's biases for each distance, and the logit that reads those."""
        tables: list[Nest] = []
        reads: dict[Expr, Expr] = {}
        waiting, seen = [logit], set()
        while waiting and len(keys) == 1:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            found = (self._by_distance(node, query, *keys) for query in sorted(queries, key=str))
            if _is_computed_bias(node) and (table := next(filter(None, found), None)):
                tables.append(table[0])
                reads[node] = table[1]
            else:
                waiting += node.operands
        return tables, replace_nodes(logit, reads)

    def _by_distance(self, bias: Expr, query: Axis, key: Axis) -> tuple[Nest, Expr] | None:
        if not ({query, key} <= axes_in(bias) and is_nonnegative(query.extent + key.extent - 1)):
            return None
        distance = Axis("distance", query.extent + key.extent - 1)
        value = substitute_axes(bias, {key: distance + query - (query.extent - 1)})
        if query in axes_in(value):
            return None
        others = sorted(axes_in(value) - {distance}, key=str)
        table = define(self._names.fresh("bias"), (*others, distance), value, Space.GLOBAL)
        return table, table.buffer[(*others, key - query + query.extent - 1)]

    def _array(self, buffer: Buffer) -> Array:
        return self.constants[buffer.name].reshape([upper(size) for size in buffer.shape])

    def _table_of(self, buffer: Buffer, row: int, column: int) -> Buffer | None:
        matrices = np.moveaxis(self._array(buffer), (row, column), (-2, -1))
        if not matrices.size or not np.array_equal(matrices[..., 1:, 1:], matrices[..., :-1, :-1]):
            return None
        table = np.concatenate([matrices[..., :0:-1, 0], matrices[..., 0, :]], axis=-1)
        result = replace(buffer, name=self._names.fresh("diagonals"), shape=table.shape)
        self.constants[result.name] = table
        return result


def _is_computed_bias(node: Expr) -> bool:
    """A choice between numbers under a guard is as cheap as a load."""
    if not node.dtype.is_float or isinstance(node, Load | Const):
        return False
    return any(isinstance(part, IndexValue | Gather) for part in postorder(node))


def _banded(read: Expr, distance: Index, table: Array) -> Expr:
    """The read of a table, with guards in place of the runs at its ends that are a mask."""
    columns = table.reshape(-1, table.shape[-1])
    first, last = columns[0, 0], columns[0, -1]
    start = _run_length(columns, first)
    if start == columns.shape[1]:
        return const(first.item(), read.dtype)
    stop = columns.shape[1] - _run_length(columns[:, ::-1], last)
    middle = columns[:, start:stop]
    is_band = not middle.size or bool((middle == middle[0, 0]).all())
    result = const(columns[0, start].item(), read.dtype) if is_band else read
    if is_band or hides(float(first)):
        result = where(holds([distance - start]), result, const(first.item(), read.dtype))
    if is_band or hides(float(last)):
        result = where(holds([stop - 1 - distance]), result, const(last.item(), read.dtype))
    return result


def _run_length(columns: Array, value: np.generic) -> int:
    """How many of the leading columns hold nothing but `value`."""
    return int(np.cumprod((columns == value).all(axis=0)).sum())
