"""Operators that sort, or whose results have a size that the data decide."""

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.ops import checks, indexing, scalar, selection, sorting, views
from doccc.frontend.sizes import axis_of, require
from doccc.ir.expr import Expr, holds, where
from doccc.ir.index import minimum, upper
from doccc.ir.types import DType


@translates("TopK")
def _top_k(node: Node, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    length = x.shape[axis_of(node.get("axis"), x.rank)]
    (count,) = node.found_sizes(k, upper(length)) if k else [node.get("k")]
    if k and node.graph.sizes(k) is None and not isinstance(length, int):
        checks.check(pointwise(scalar.less_equal, k, node.graph.size(length)), "k is more than the elements")
        count = minimum(count, length)
    return sorting.sort(x, node.get("axis"), bool(node.get("largest", 1)), count)


@translates("NonZero")
def _nonzero(node: Node, x: Tensor) -> Tensor:
    if x.rank:
        return views.stack(selection.nonzero(x), 0)
    return node.graph.full((0, *selection.positions_of(x).shape), 0, DType.I64)


@translates("Compress")
def _compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    table = x if node.get("axis") is not None else views.flatten(x)
    return indexing.take(table, selection.positions_of(condition), node.get("axis", 0))


@translates("Unique")
def _unique(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    if node.get("axis") is None:
        return selection.unique(views.flatten(x), 0, bool(node.get("sorted")))
    return selection.unique(x, axis_of(node.get("axis"), x.rank), bool(node.get("sorted")))


@translates("NonMaxSuppression")
def _suppress(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
) -> Tensor:
    require(boxes.shape[2:] == (4,), "each box must have four numbers")

    def corner(i: Point) -> Expr:
        first, second = (boxes[(*i[:2], i[2] % 2 + start)] for start in (0, 2))
        if node.get("center_point_box"):
            return where(holds([i[2] - 2]), first + second / 2, first - second / 2)
        return where(holds([i[2] - 2]), scalar.larger(first, second), scalar.smaller(first, second))

    graph = node.graph
    corners = graph.map(boxes.shape, corner, boxes.dtype)
    overlap = overlap or graph.full((), 0, boxes.dtype)
    return views.stack(selection.suppress(corners, scores, most or graph.size(0), overlap, least_score), 1)
