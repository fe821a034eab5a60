"""Grouped matrix products: PyTorch's own, and the one that transformers defines for types other than bf16."""

from typing import Any

from doccc.errors import InputError
from doccc.frontend.graph import Tensor
from doccc.frontend.ops import contractions, grouped, views
from doccc.frontend.sizes import require
from doccc.frontend.torch.call import Call, translates


@translates("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_mm(
    call: Call, a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None = None, dtype: Any = None
) -> Tensor:
    """An operand of rank 3 has a matrix for each group, and one of rank 2 is cut into the groups."""
    require(bias is None, "it takes no bias, as in PyTorch")
    if a.rank == b.rank == 3:
        return contractions.matmul(a, b)
    if ends is None or not {a.rank, b.rank} <= {2, 3}:
        raise InputError("it needs operands of rank 2 or 3, and offsets if one has rank 2")
    if b.rank == 3:
        return grouped.matmul_by_rows(a, b, ends)
    if a.rank == 3:
        return views.swap(grouped.matmul_by_rows(views.swap(b, 0, 1), views.swap(a, 1, 2), ends), 0, 1)
    return grouped.matmul_by_depth(a, b, ends)
