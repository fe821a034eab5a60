"""Stacks the vectors that multiply one matrix, so that one product reads the matrix once.

A complex matrix times a complex vector arrives as four real products, each a pass over the whole matrix.
They become one, with an axis for the vector's parts, and another for the matrix's if they are interleaved.

Each result keeps its terms, and a sign is exact wherever it goes, so the rule always keeps the answer.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Expr, Load, holds, where
from doccc.ir.index import Axis, Index, upper
from doccc.ir.kinds import as_contraction, is_constant, is_window
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import inlined
from doccc.ir.traversal import axes_in
from doccc.ir.types import DType
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.partial_sums import is_in_attention

_SMALLEST_MATRIX = 1 << 12
_MOST_VECTORS = 4


@dataclass(frozen=True)
class _Product:
    """The nest sums `matrix * vector`, or their negated product."""

    nest: Nest
    matrix: Load
    vector: Expr
    is_negated: bool

    @property
    def part(self) -> int | None:
        """Which of two interleaved matrices it reads, if there are two."""
        last = self.matrix.indices[-1]
        return last if isinstance(last, int) and self.matrix.buffer.shape[-1] == 2 else None

    @property
    def key(self) -> Hashable:
        place = self.matrix.indices if self.part is None else self.matrix.indices[:-1]
        return self.nest.axes, self.nest.over, self.matrix.buffer, place


def stack_vectors(graph: Graph) -> None:
    """Products with equally long chains of reductions before them cannot depend on each other."""
    levels: defaultdict[str, int] = defaultdict(int)
    families: defaultdict[tuple[int, Hashable], list[_Product]] = defaultdict(list)
    for nest in graph.program().nests:
        level = max((levels[read.buffer.name] for read in nest.reads), default=0) + bool(nest.combiner)
        levels[nest.buffer.name] = level
        if product := _as_product(graph, nest):
            families[level, product.key].append(product)
    # The latest go first, since stacking a family rewrites the nests that read its results.
    for key in sorted(families, key=lambda key: -key[0]):
        products = families[key]
        if len(products) > 1 and not any(is_in_attention(graph, each.nest) for each in products):
            _stack(graph, products)


def read_conjugates_in_place(graph: Graph, nest: Nest) -> None:
    """A dot product negates its terms itself, so that its four real sums can share a pass over memory."""
    if nest.sums_products and not nest.axes and nest.value.dtype.is_float:
        factors = (_unsigned(graph, factor) for factor in nest.value.operands)
        first, second = (-factor if is_negated else factor for factor, is_negated in factors)
        graph.update(replace(nest, value=first * second))


def _as_product(graph: Graph, nest: Nest) -> _Product | None:
    found = as_contraction(nest)
    if not found or found.rows or found.batch or nest.buffer.dtype not in (DType.F32, DType.F64):
        return None
    (matrix, is_negated), vector = _unsigned(graph, found.right), found.left
    if not isinstance(matrix, Load) or is_constant(matrix) or is_window(matrix):
        return None
    is_whole = axes_in(matrix) == set(nest.all_axes) and matrix.buffer.dtype is nest.buffer.dtype
    is_large = upper(volume(nest.all_axes)) >= _SMALLEST_MATRIX
    return _Product(nest, matrix, vector, is_negated) if is_whole and is_large else None


def _unsigned(graph: Graph, factor: Expr) -> tuple[Expr, bool]:
    """The factor without a conjugate's negation, and whether it had one."""
    producer = graph.producer(factor)
    value = factor
    if isinstance(factor, Load) and producer and not (producer.combiner or graph.is_pinned(producer)):
        value = inlined(producer, factor)
    match value:
        case Apply(op=Op.NEG, arguments=(Load() as plain,)):
            return plain, True
    return factor, False


def _stack(graph: Graph, products: Sequence[_Product]) -> None:
    first, origins = products[0], [each.nest for each in products]
    vectors = list(dict.fromkeys(each.vector for each in products))
    if len(vectors) > _MOST_VECTORS:
        return
    number, part = Axis("vector", len(vectors)), Axis("part", 2)
    numbers = (number,) if len(vectors) > 1 else ()
    parts = (part,) if len({each.part for each in products}) > 1 else ()

    stacked, depth = vectors[0], first.nest.over
    for position, vector in enumerate(vectors[1:], 1):
        stacked = where(holds([number - position]), vector, stacked)
    if numbers:
        stacked = graph.add((number, *depth), stacked, origins)[(number, *depth)]
    matrix = first.matrix.buffer[(*first.matrix.indices[:-1], part)] if parts else first.matrix
    sums = graph.add((*numbers, *first.nest.axes, *parts), stacked * matrix, origins, over=depth)

    for each in products:
        own: list[Index] = [vectors.index(each.vector)] if numbers else []
        own += [*each.nest.axes, *([each.part or 0] if parts else [])]
        graph.redefine(graph[each.nest.buffer.name], -sums[own] if each.is_negated else sums[own])
    graph.remark(first.nest, f"stacked {len(products)} products that read one matrix")
