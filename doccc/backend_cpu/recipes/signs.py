"""Gives a product of bytes the pair of signs that its instruction takes.

It is always the left factor that moves by 128, because the correction is then a sum over the right one:

    sum(a * w) = sum((a - 128) * w) + 128 * sum(w)

For weights that is worked out at build time.
"""

from dataclasses import replace

from doccc.backend_cpu.recipes.blocks import in_default_blocks
from doccc.backend_cpu.recipes.operands import Operand
from doccc.backend_cpu.recipes.problems import GemmProblem
from doccc.ir.expr import Space, apply, cast
from doccc.ir.folding import is_static
from doccc.ir.kinds import is_constant
from doccc.ir.operations import Op
from doccc.ir.products import BYTES, multiplied
from doccc.ir.program import Region, Stmt
from doccc.ir.transform import define, result_of
from doccc.ir.traversal import axes_in
from doccc.ir.types import DType


def with_native_signs(problem: GemmProblem) -> tuple[GemmProblem, tuple[Stmt, ...]]:
    """The same region with a left factor that the instruction takes, and what must run before it."""
    contraction, wanted = problem.contraction, problem.microkernel.left
    if wanted not in BYTES or wanted is contraction.left.dtype:
        return problem, ()
    anchor, *epilogue = problem.region.nests
    left = apply(Op.XOR, cast(contraction.left, wanted), 128)
    accumulator = replace(anchor.buffer, name=f"{anchor.buffer.name}_shifted")
    shifted = replace(anchor, buffer=accumulator, value=multiplied(left, contraction.right))
    correction = _column_sums(problem, times=128 if wanted is DType.I8 else -128)
    corrected = replace(anchor, value=result_of(shifted) + correction.value, over=(), combiner=None)
    region = Region((shifted, corrected, *epilogue))
    contraction = replace(contraction, nest=shifted, left=left)
    return GemmProblem(region, problem.chip, contraction), correction.preparation


def _column_sums(problem: GemmProblem, times: int) -> Operand:
    anchor, right = problem.contraction.nest, problem.contraction.right
    axes = [axis for axis in anchor.axes if axis in axes_in(right)]
    terms = cast(right, DType.I32) * times
    known = define("correction", axes, terms, Space.CONSTANT, over=anchor.over, combiner=Op.ADD)
    if is_static(known) and is_constant(right):
        return Operand(result_of(known), (known,))
    summed = define("column_sums", axes, cast(right, DType.I32), over=anchor.over, combiner=Op.ADD)
    stored = define("correction", axes, result_of(summed) * times, Space.GLOBAL)
    return Operand(result_of(stored), in_default_blocks(Region((summed, stored)), problem.chip))
