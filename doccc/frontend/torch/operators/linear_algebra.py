"""Inverses, solutions and determinants. Where PyTorch raises an error for a matrix, a call faults."""

import math

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import checks, contractions, linear_algebra, reductions, scalar, views
from doccc.frontend.sizes import same_shape
from doccc.frontend.torch.call import Call, Translation, translates
from doccc.ir.expr import where
from doccc.ir.operations import Op
from doccc.ir.types import DType


def _first_failure(is_sound: Tensor) -> Tensor:
    """LAPACK's `info`: the first unsound position along the last axis, counted from 1, or else 0."""
    padded = views.concat([is_sound.graph.full((*is_sound.shape[:-1], 1), True, DType.BOOL), is_sound], -1)
    return reductions.arg_extreme(Op.MIN, padded.to(DType.I32), -1, keep=False).to(DType.I32)


def _solved(
    matrices: Tensor, right: Tensor, left: bool = True, is_checked: bool = False
) -> tuple[Tensor, Tensor]:
    """The x of `matrices @ x = right`, or unless `left`, of `x @ matrices = right`; and its `info`."""
    if not left:
        flipped, info = _solved(views.swap(matrices, -2, -1), views.swap(right, -2, -1), True, is_checked)
        return views.swap(flipped, -2, -1), info
    pivots, _, solution = linear_algebra.eliminate(matrices, right)
    is_regular = pointwise(scalar.not_equal, pivots, 0)
    if is_checked:
        checks.check(is_regular, "the matrix is singular")
    if not same_shape(pivots.shape, matrices.shape[:-1]):  # `info` does not follow the batch of `right`
        is_regular = pointwise(scalar.not_equal, linear_algebra.eliminate(matrices).pivots, 0)
    return solution, _first_failure(is_regular)


@translates("linalg_inv_ex")
def _invert(call: Call, matrices: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return _solved(matrices, linear_algebra.identity_like(matrices), is_checked=check_errors)


@translates("linalg_solve_ex")
def _solve(
    call: Call, matrices: Tensor, right: Tensor, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    if right.rank == 1 or same_shape(right.shape, matrices.shape[:-1]):  # a vector for each matrix
        columns, info = _solved(matrices, views.unsqueeze(right, [-1]), is_checked=check_errors)
        return views.squeeze(columns, [-1]), info
    return _solved(matrices, right, left, check_errors)


@translates("linalg_solve_triangular")
def _solve_triangular(
    call: Call, matrices: Tensor, right: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    triangle = views.triangle(matrices, (1 if upper else -1) * unitriangular, upper)
    whole = triangle + linear_algebra.identity_like(matrices) if unitriangular else triangle
    return _solved(whole, right, left)[0]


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


@translates("linalg_cholesky_ex")
def _cholesky(
    call: Call, matrices: Tensor, upper: bool = False, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    factor = linear_algebra.cholesky(views.swap(matrices, -2, -1) if upper else matrices)
    is_positive = pointwise(scalar.greater, views.diagonal(factor, 0, -2, -1), 0)
    if check_errors:
        checks.check(is_positive, "the matrix is not positive definite")
    return views.swap(factor, -2, -1) if upper else factor, _first_failure(is_positive)


def _checked(translation: Translation) -> Translation:
    """The operator that raises an error, from its `_ex` twin that returns an `info`."""
    return lambda *arguments, **options: translation(*arguments, **options, check_errors=True)[0]


translates("linalg_inv inverse")(_checked(_invert))
translates("linalg_solve")(_checked(_solve))
translates("linalg_cholesky cholesky")(_checked(_cholesky))
translates("linalg_det det")(lambda call, x: linear_algebra.determinant(x))


@translates("cholesky_solve")
def _cholesky_solve(call: Call, right: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = views.triangle(views.swap(factor, -2, -1) if upper else factor, 0, upper=False).to(DType.F64)
    return _solved(contractions.matmul(lower, lower, transposed=True), right)[0]


translates("cholesky_inverse")(
    lambda call, factor, upper: _cholesky_solve(call, linear_algebra.identity_like(factor), factor, upper)
)
