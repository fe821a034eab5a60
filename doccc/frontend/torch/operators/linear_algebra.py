"""Inverses, solutions and determinants. Where PyTorch raises an error for a matrix, a call faults."""

import math

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import checks, contractions, linear_algebra, reductions, scalar, views
from doccc.frontend.sizes import same_shape
from doccc.frontend.torch.call import Call, translates
from doccc.ir.expr import where
from doccc.ir.operations import Op
from doccc.ir.types import DType


def _solved(matrices: Tensor, right: Tensor, left: bool = True, is_checked: bool = True) -> Tensor:
    """The x of `matrices @ x = right`, or unless `left`, of `x @ matrices = right`."""
    if not left:
        flipped = _solved(views.swap(matrices, -2, -1), views.swap(right, -2, -1), True, is_checked)
        return views.swap(flipped, -2, -1)
    pivots, _, solution = linear_algebra.eliminate(matrices, right)
    if is_checked:
        checks.check(pointwise(scalar.not_equal, pivots, 0), "the matrix is singular")
    return solution


translates("linalg_inv inverse")(lambda call, x: _solved(x, linear_algebra.identity_like(x)))
translates("linalg_det det")(lambda call, x: linear_algebra.determinant(x))


@translates("linalg_solve")
def _solve(call: Call, matrices: Tensor, right: Tensor, left: bool = True) -> Tensor:
    if right.rank == 1 or same_shape(right.shape, matrices.shape[:-1]):  # a vector for each matrix
        return views.squeeze(_solved(matrices, views.unsqueeze(right, [-1])), [-1])
    return _solved(matrices, right, left)


@translates("linalg_solve_triangular")
def _solve_triangular(
    call: Call, matrices: Tensor, right: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    triangle = views.triangle(matrices, (1 if upper else -1) * unitriangular, upper)
    whole = triangle + linear_algebra.identity_like(matrices) if unitriangular else triangle
    return _solved(whole, right, left, is_checked=False)


@translates("linalg_slogdet slogdet")
def _signed_log_determinant(call: Call, matrices: Tensor) -> tuple[Tensor, Tensor]:
    pivots, sign, _ = linear_algebra.eliminate(matrices)
    signs = reductions.reduce(Op.MUL, pointwise(scalar.sign, pivots), [-1], keep=False)
    logarithms = pointwise(lambda pivot: scalar.log(scalar.absolute(pivot)), pivots)
    return signs * sign, reductions.reduce(Op.ADD, logarithms, [-1], keep=False)


@translates("logdet")
def _log_determinant(call: Call, matrices: Tensor) -> Tensor:
    sign, logarithm = _signed_log_determinant(call, matrices)
    return pointwise(lambda sign, value: where(scalar.less(sign, 0), math.nan, value), sign, logarithm)


@translates("linalg_cholesky cholesky")
def _cholesky(call: Call, matrices: Tensor, upper: bool = False) -> Tensor:
    factor = linear_algebra.cholesky(views.swap(matrices, -2, -1) if upper else matrices)
    is_positive = pointwise(scalar.greater, views.diagonal(factor, 0, -2, -1), 0)
    checks.check(is_positive, "the matrix is not positive definite")
    return views.swap(factor, -2, -1) if upper else factor


@translates("cholesky_solve")
def _cholesky_solve(call: Call, right: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = views.triangle(views.swap(factor, -2, -1) if upper else factor, 0, upper=False).to(DType.F64)
    return _solved(contractions.matmul(lower, lower, transposed=True), right, is_checked=False)


translates("cholesky_inverse")(
    lambda call, factor, upper: _cholesky_solve(call, linear_algebra.identity_like(factor), factor, upper)
)
