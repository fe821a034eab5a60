"""Which values the source framework has already rounded.

A rewrite that rounds a weight, or adds in another order, errs in proportion to the terms of a sum and not to
its result. That is harmless where the model as written makes an error of the same size. It is not where the
model is exact, as in a difference of raw measurements: there the terms may be a million times the result.
"""

import numpy as np

from doccc.ir.expr import Apply, Expr, Gather, Load
from doccc.ir.kinds import is_constant
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.traversal import postorder
from doccc.ir.types import Array
from doccc.passes.algebra.constants import Constants, with_weights

_INEXACT = frozenset(
    {Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT, Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.ATAN, Op.ASINH}
)
_ARITHMETIC = frozenset(
    {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.ABS, Op.CAST, Op.ROUND_F16, Op.ROUND_BF16}
)

# Products with weights of this few bits are exact for whole numbers up to 65536, as raw samples are.
_MOST_EXACT_BITS = 8
# A weight this many times smaller than its column's largest adds too little error to count.
_NEGLIGIBLE = 16


class Exactness:
    """A value is rounded if it has an error of about its own last bit, however the framework computes it.

    Inputs are not, nor is plain arithmetic on them, which is exact for whole numbers.
    """

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._rounded: set[str] = set()

    def record(self, nest: Nest) -> None:
        """Learns of a nest, after those that it reads."""
        if self.is_rounded(nest.value) or self._has_inexact_products(nest):
            self._rounded.add(nest.buffer.name)

    def is_rounded(self, value: Expr) -> bool:
        return value in self.rounded_parts(value)

    def rounded_parts(self, value: Expr) -> set[Expr]:
        rounded: set[Expr] = set()
        for node in postorder(value):
            match node:
                case Load() | Gather():
                    is_rounded = node.buffer.name in self._rounded
                case Apply(op=Op.MAX | Op.MIN | Op.WHERE):
                    choices = [choice for choice in node.arguments[-2:] if not is_constant(choice)]
                    is_rounded = bool(choices) and rounded.issuperset(choices)
                case Apply(op=op) if op in _ARITHMETIC:
                    is_rounded = not rounded.isdisjoint(node.arguments)
                case _:
                    is_rounded = isinstance(node, Apply) and node.op in _INEXACT
            if is_rounded and node.dtype.is_float:
                rounded.add(node)
        return rounded

    def hides_rounded_weights(self, nest: Nest) -> bool:
        """Whether a contraction already errs by as much as rounding each of its weights would add.

        Products of 16-bit factors are summed in float32, so there only the operand's own error is as large.
        """
        if not (found := with_weights(nest)):
            return False
        products, weights = found
        if self.is_rounded(products.left):
            return True
        return not weights.buffer.dtype.is_half and self._has_inexact_products(nest)

    def _has_inexact_products(self, nest: Nest) -> bool:
        found = with_weights(nest)
        matrix = self._constants.matrix(nest.axes, nest.over, found[1]) if found else None
        return matrix is not None and not _has_exact_column(matrix)


def _has_exact_column(matrix: Array) -> bool:
    """Whether some column is small whole numbers times a power of two, as a difference or a selection is."""
    magnitudes = np.abs(matrix)
    maxima = magnitudes.max(axis=1, keepdims=True)
    steps = np.ldexp(magnitudes, _MOST_EXACT_BITS - np.frexp(maxima)[1])
    is_exact = (steps == np.rint(steps)) | (magnitudes < maxima / _NEGLIGIBLE)
    return bool((is_exact & (maxima > 0)).all(axis=1).any())
