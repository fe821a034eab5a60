"""Horizontal fusion: merges sibling contractions, which multiply one left factor by different weights.

Attention's Q, K and V are such siblings, and one wide kernel reads their factor once. Only those merge
whose results are read as they are, or after a shift: any other map would lose its place as an epilogue
and need a kernel of its own.

Each column keeps its weights and its sum, so merging keeps the answer. A shift of several constants becomes
one, which keeps it only where the sum is rounded already, as in `shifts.py`.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from doccc.ir.expr import Buffer, Expr, Gather, Load, const
from doccc.ir.index import Axis, Index, total, upper
from doccc.ir.kinds import Contraction, as_contraction, as_sum_of_products, rereads
from doccc.ir.nests import Nest
from doccc.ir.quantized import as_quantized
from doccc.ir.traversal import accesses, axes_in
from doccc.ir.types import DType
from doccc.passes.algebra.affine import is_zero
from doccc.passes.algebra.constants import used_axes, with_weights
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.joined_codes import ByColumn, joined_codes
from doccc.passes.algebra.scales import affine_uses


@dataclass(frozen=True)
class _Sibling:
    """`result` is the nest that the rest of the program reads: the contraction, or the map that shifts it.

    It holds, at each of its points, the contraction's element at `indices` plus the shift.
    """

    products: Contraction
    weights: Expr
    shift: Expr
    result: Nest
    indices: tuple[Index, ...]

    @property
    def column(self) -> Axis:
        return self.products.columns[0]

    @property
    def codes(self) -> ByColumn | None:
        """None for weights that are not quantized."""
        return None if isinstance(self.weights, Load) else ByColumn.of(self.weights, self.column)

    @property
    def stored(self) -> DType:
        return accesses(self.weights)[0].buffer.dtype

    @property
    def family(self) -> Hashable:
        nest = self.products.nest
        others = [None if axis is self.column else axis for axis in nest.axes]
        types = (
            self.stored,
            self.result.buffer.dtype,
            self.codes and (self.codes.form, self.codes.dimensions),
        )
        return (
            self.products.left,
            tuple(others),
            self.products.batch,
            nest.over,
            axes_in(self.weights) - {self.column},
            types,
            nest.allows_tf32,
            nest.allows_int8,
        )


def fuse_horizontally(graph: Graph) -> None:
    families: dict[Hashable, list[str]] = {}
    for nest in graph.sweep():
        if sibling := _as_sibling(graph, nest):
            families.setdefault(sibling.family, []).append(nest.buffer.name)
    for names in families.values():
        # Looked at afresh, since an earlier merge may have changed what they read.
        siblings = [_as_sibling(graph, graph[name]) for name in names if len(names) > 1]
        if siblings and all(siblings):
            _merge(graph, [sibling for sibling in siblings if sibling])


def _as_sibling(graph: Graph, nest: Nest) -> _Sibling | None:
    products = None if nest.multiplies_bytes else as_sum_of_products(nest)
    if not products or not products.columns or graph.is_pinned(nest) or not _can_be_joined(products):
        return None
    weights = products.right
    if _is_only_multiplied(graph, nest):
        return _Sibling(products, weights, const(0, weights.dtype), nest, nest.axes)
    match affine_uses(graph, nest, used_axes(nest.axes, weights)):
        case [use] if use.node is use.reader.value and use.scale is const(1, weights.dtype):
            if use.reader.combiner or not _is_only_multiplied(graph, use.reader):
                return None
            is_one_step = use.node is use.access or use.access in use.node.operands
            if is_one_step or graph.exactness.is_rounded(use.access):
                return _Sibling(products, weights, use.shift, use.reader, use.access.indices)
            graph.refuse(nest, "not merged with any sibling", "its constants might not sum exactly")
    return None


def _can_be_joined(products: Contraction) -> bool:
    if found := with_weights(products.nest):
        return not rereads(found[1])
    return bool(as_quantized(products.right) and ByColumn.of(products.right, products.columns[0]))


def _is_only_multiplied(graph: Graph, nest: Nest) -> bool:
    """Whether the result is stored anyway, and would do as well as a slice of a larger buffer."""
    readers = graph.readers(nest)
    is_gathered = any(isinstance(read, Gather) for reader in readers for read in reader.reads)
    return not graph.is_pinned(nest) and not is_gathered and all(map(as_contraction, readers))


def _merge(graph: Graph, siblings: Sequence[_Sibling]) -> None:
    first = siblings[0]
    nest = first.products.nest
    column = Axis(first.column.name, total(sibling.column.extent for sibling in siblings))
    axes = tuple(column if axis is first.column else axis for axis in nest.axes)
    channels = [nest.axes.index(axis) for axis in used_axes(nest.axes, first.weights)]

    def joined(values: Sequence[Expr], depth: Sequence[Axis], is_wide: bool) -> Expr | None:
        parts: list[Buffer] = []
        for sibling, value in zip(siblings, values, strict=True):
            own = [sibling.products.nest.axes[d] for d in channels]
            part = graph.constants.table([*own, *depth], value, None if is_wide else first.stored)
            if part is None:
                return None
            parts.append(part)
        own = [axes[d] for d in channels]
        return graph.constants.concatenated(parts, own.index(column))[[*own, *depth]]

    weights: Expr | None
    if codes := [sibling.codes for sibling in siblings if sibling.codes]:
        weights = joined_codes(codes, column, graph.constants)
    else:
        weights = joined([sibling.weights for sibling in siblings], nest.over, is_wide=False)
    shift = joined([sibling.shift for sibling in siblings], (), is_wide=True)
    if weights is None or shift is None:
        return
    dtype = first.result.buffer.dtype
    merged = graph.add(
        axes, first.products.left * weights, [s.products.nest for s in siblings], dtype, nest.over
    )
    if not all(is_zero(sibling.shift) for sibling in siblings):
        merged = graph.add(axes, merged[axes] + shift, [sibling.result for sibling in siblings], dtype)
    starts = itertools.accumulate((upper(sibling.column.extent) for sibling in siblings[:-1]), initial=0)
    for sibling, start in zip(siblings, starts, strict=True):
        indices = [i + start if axis is column else i for axis, i in zip(axes, sibling.indices, strict=True)]
        graph.redefine(sibling.result, merged[indices])
    graph.remark(nest, f"merged {len(siblings)} contractions of one operand")
