"""Sequences and optional values. They exist only during the import, so their lengths must be known then."""

from doccc.frontend import limits
from doccc.frontend.graph import Tensor
from doccc.frontend.onnx.node import TRANSLATIONS, Node, translates
from doccc.frontend.ops import views
from doccc.frontend.sizes import fixed, require
from doccc.ir.types import DType

TRANSLATIONS["SequenceConstruct"] = lambda node, *parts: list(parts)
TRANSLATIONS["SequenceEmpty"] = lambda node: []
TRANSLATIONS["SequenceLength"] = lambda node, parts: node.graph.size(len(parts))
TRANSLATIONS["SequenceAt"] = lambda node, parts, position: parts[node.array(position).item()]
TRANSLATIONS["OptionalHasElement"] = lambda node, x=None: node.graph.full((), x is not None, DType.BOOL)
TRANSLATIONS["OptionalGetElement"] = lambda node, x: x


@translates("SequenceInsert")
def _insert(node: Node, parts: list[Tensor], part: Tensor, position: Tensor | None = None) -> list[Tensor]:
    where = node.array(position).item() if position else len(parts)
    require(abs(where) <= len(parts), f"a sequence of {len(parts)} has no position {where}")
    return [*parts[:where], part, *parts[where:]]


@translates("SequenceErase")
def _erase(node: Node, parts: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    rest = list(parts)
    del rest[node.array(position).item() if position else -1]
    return rest


@translates("ConcatFromSequence")
def _concat(node: Node, parts: list[Tensor]) -> Tensor:
    return (views.stack if node.get("new_axis") else views.concat)(parts, node.get("axis"))


@translates("SplitToSequence")
def _split(node: Node, x: Tensor, split: Tensor | None = None) -> list[Tensor]:
    axis = node.get("axis")
    if split and split.rank:
        return views.split(x, axis, node.sizes(split))
    length, each = fixed(x.shape[axis]), node.array(split).item() if split else 1
    starts = range(0, length, each)
    limits.check_nodes(len(starts))
    parts = views.split(x, axis, [min(each, length - start) for start in starts])
    return parts if split or node.get("keepdims") else [views.squeeze(part, [axis]) for part in parts]
