"""The checks that a model makes on its data. One that fails is a fault of the call."""

from dataclasses import replace

from doccc.frontend.graph import Tensor, combine
from doccc.frontend.ops import reductions
from doccc.frontend.sizes import is_empty, require
from doccc.ir.operations import Op
from doccc.ir.types import DType


def check(condition: Tensor, complaint: str) -> None:
    """Makes a call fail unless all of `condition` is true, whether or not any output depends on it.

    `complaint` says what is wrong then. It is also the error for a check that no call could pass.
    """
    graph = condition.graph
    if is_empty(condition.shape):
        return
    holds = reductions.reduce(Op.MIN, condition.to(DType.BOOL), range(condition.rank), keep=False)
    if (known := graph.known(holds)) is not None:
        if known.item():
            return
        is_in_body = graph.scopes.depth > 0  # A branch or a loop may never run.
        require(is_in_body, complaint)
    node = graph.source
    graph.source = node and replace(node, complaint=complaint)
    graph.scopes.current.checks.append(combine(Op.CHECK, holds).buffer.name)
    graph.source = node
