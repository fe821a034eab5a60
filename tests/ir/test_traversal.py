import pytest

from doccc.ir.expr import Buffer, cast, holds, index_value, where
from doccc.ir.index import Axis
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType

I, J = Axis("i", 4), Axis("j", 4)
X = Buffer("x", (8,), DType.F32)


@pytest.mark.parametrize(
    "value",
    [X[I] / cast(index_value(J), DType.F32), where(holds([J - 1]), X[I], X[0])],
    ids=["unit", "choice"],
)
def test_what_a_fold_leaves_is_substituted_only_once(value):
    assert substitute_axes(value, {I: I + 1, J: 1}) is X[I + 1]
