"""Where, and the `atan2` that PyTorch's exporter spells with it.

That spelling is `Where(x < 0, Where(y > 0, a + pi, a - pi), a)`, with `a = Atan(y / x)`. Where y is exactly
0 it gives NaN or -pi, and PyTorch gives 0 or pi. The phases of an exact Fourier transform often lie there:
those of silence, and those of the first and last frequency.
"""

import math

import numpy as np

from doccc.frontend.graph import Tensor, combine, pointwise
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.ops import scalar
from doccc.ir.expr import Apply, Expr, Load, where
from doccc.ir.operations import Op


@translates("Where")
def _where(node: Node, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    def mended(angle: Expr, y: Expr, x: Expr) -> Expr:
        on_axis = where(scalar.less(x, 0), -angle, where(scalar.equal(x, 0), 0, angle))
        return where(scalar.equal(y, 0), on_axis, angle)

    result = combine(Op.WHERE, condition, chosen, otherwise)
    point = _point_of_atan2(condition, chosen, otherwise)
    return pointwise(mended, result, *point) if point else result


def _point_of_atan2(is_left: Tensor, left: Tensor, angle: Tensor) -> tuple[Tensor, Tensor] | None:
    slopes = [_operands(slope, Op.DIV) for slope in _operands(angle, Op.ATAN)]
    match slopes, _operands(left, Op.WHERE):
        case [[y, x]], [is_up, up, down]:
            steps = (
                _are(_operands(is_left, Op.LT), x, 0.0),
                _are(_operands(is_up, Op.LT), 0.0, y),
                _are(_operands(up, Op.ADD), angle, math.pi),
                _are(_operands(down, Op.SUB), angle, math.pi),
            )
            return (y, x) if all(steps) else None
    return None


def _operands(result: Tensor, op: Op) -> list[Tensor]:
    """The tensors that `op` made this one of, if it did."""
    nest = result.graph.definition(result.buffer.name)
    if not nest or nest.combiner or not isinstance(nest.value, Apply) or nest.value.op is not op:
        return []
    return [Tensor(result.graph, each.buffer) for each in nest.value.operands if isinstance(each, Load)]


def _are(operands: list[Tensor], *wanted: Tensor | float) -> bool:
    def is_that(own: Tensor, other: Tensor | float) -> bool:
        if isinstance(other, Tensor):
            return own.buffer == other.buffer
        values = own.graph.known(own)
        return values is not None and np.allclose(values, other, rtol=1e-3, atol=0)

    return len(operands) == len(wanted) and all(map(is_that, operands, wanted))
