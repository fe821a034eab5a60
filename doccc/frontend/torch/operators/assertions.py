"""Assertions, and the operators that check their operands."""

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import indexing, scalar
from doccc.frontend.ops.checks import check
from doccc.frontend.torch.call import Call, Scalar, translates
from doccc.ir.expr import Expr, index_value
from doccc.ir.index import Index
from doccc.ir.types import DType


@translates("_assert_async _assert_async.msg _assert_scalar")
def _assert(call: Call, condition: Tensor | Scalar, message: str = "no message") -> None:
    check(call.tensor(condition, DType.BOOL), f"the assertion is false: {message}")


@translates("one_hot")
def _one_hot(call: Call, labels: Tensor, classes: Index) -> Tensor:
    def is_class(label: Expr) -> Expr:
        return scalar.both(scalar.less_equal(0, label), scalar.less(label, index_value(classes)))

    check(pointwise(is_class, labels), "a label is negative, or not below num_classes")
    return indexing.one_hot(labels, classes, -1)
