"""Special functions, histograms, views of bits and small linear algebra, beside eager PyTorch."""

import math

import numpy as np
import pytest
import torch
from torch import linalg

import doccc
from doccc.errors import InputError
from doccc.ir.interpreter import run
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_matches_eager, normal

EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 1e-30, 1 - 2**-24, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize(
    "name", ["erfc", "erfcx", "erfinv", "ndtri", "gammaln", "digamma", "i0", "i0e", "i1", "i1e"]
)
def test_special_functions_are_right_to_the_last_digits(name):
    """PyTorch's own digamma loses digits just above -1, so only +1 is approached."""
    function = getattr(torch.special, name)
    sizes = torch.cat([torch.logspace(-8, 4, 150), torch.linspace(0, 27, 97)])
    x = torch.cat([torch.tensor(EDGES), sizes, -sizes, 1 - torch.logspace(-7, -1, 30)]).double()
    (result,) = run(imported(Function(function), (x,)), [x.numpy()])
    np.testing.assert_allclose(result, function(x).numpy(), rtol=1e-10, atol=1e-13 * (name != "erfc"))


def definite(*shape):
    x = normal(*shape)
    return x @ x.mT + torch.eye(shape[-1])


PLACES = torch.tensor([2, 0, 2, 5, 1])
CASES = {
    "copysign": (torch.copysign, normal(13, 1), torch.tensor(EDGES)),
    "signbit": (torch.signbit, torch.tensor(EDGES[:-1])),
    "log_ndtr": (torch.special.log_ndtr, normal(20) * 9),
    "take and put": (lambda x, i: (x.take(i - 3), x.put(i, x[0, :5], accumulate=True)), normal(2, 6), PLACES),
    "scatter": (lambda x, i: x.scatter(0, i, 2.0, reduce="multiply"), normal(6), PLACES),
    "nonzero_static": (lambda x: [x.nonzero_static(size=n, fill_value=-7) for n in (2, 9)], normal(2, 4) > 0),
    "distances": (lambda x: (torch.pdist(x), x[0].dist(x[1], 3)), normal(5, 3)),
    "ldexp": (torch.ldexp, normal(3), torch.tensor([-3, 0, 20])),
    "bilinear": (torch.bilinear, normal(2, 3), normal(2, 4), normal(5, 3, 4), normal(5)),
    "addbmm": (
        lambda x, a, b: x.addbmm(a, b, beta=2, alpha=0.5),
        normal(3),
        normal(4, 2, 5),
        normal(4, 5, 3),
    ),
    "histc": (lambda x: (x.histc(7), x.histc(4, -1, 1), (x * 0).histc(3)), normal(50)),
    "index_reduce": (
        lambda x, i, v: x.index_reduce(1, i, v, "mean", include_self=False),
        normal(2, 6),
        PLACES,
        normal(2, 5),
    ),
    "determinants": (lambda x: (linalg.det(x), *linalg.slogdet(x), x.logdet()), normal(4, 6, 6)),
    "singular": (lambda x: (linalg.det(x), *linalg.slogdet(x)), torch.tensor([[0.0, 1], [0, 2]])),
    "solve": (
        lambda a, b: (linalg.solve(a, b[0, :, 0]), linalg.solve(a, b.mT, left=False)),
        definite(5, 5),
        normal(2, 5, 3),
    ),
    "results with their info": (
        lambda a, b: (*linalg.inv_ex(a), *linalg.solve_ex(a, b), *linalg.cholesky_ex(a)),
        definite(5, 5),
        normal(2, 5, 3),
    ),
    "the info of failures": (
        lambda a: (linalg.inv_ex(a).info, linalg.solve_ex(a, a).info, linalg.cholesky_ex(a).info),
        torch.diag_embed(torch.tensor([[1.0, 0, 0], [1, 2, -3], [0, 1, 1], [1, 1, 1]])),
    ),
    "triangular": (
        lambda a, b: linalg.solve_triangular(a, b, upper=True, unitriangular=True),
        normal(3, 3),
        normal(3, 2),
    ),
    "cholesky": (
        lambda x: (linalg.cholesky(x), linalg.cholesky(x[0, :3, :3], upper=True)),
        definite(2, 6, 6),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operators(name):
    assert_matches_eager(*CASES[name])


def test_bincount_is_as_long_as_the_data_say():
    def counts(x, weights):
        return x.bincount(), x.bincount(weights, minlength=8)

    program = imported(Function(counts), (PLACES, normal(5)), bounds={"*": 9})
    for x in (PLACES, PLACES // 3):
        for result, wanted in zip(
            run(program, [x.numpy(), normal(5).numpy()]), counts(x, normal(5)), strict=True
        ):
            np.testing.assert_allclose(result, wanted.numpy(), rtol=1e-6, strict=True)


def test_a_library_views_bits_and_inverts_with_pivoting(target):
    def function(words, x, matrices):
        views = x.view(torch.int32), x.view(torch.uint8), x.view(torch.int64), words.view(torch.float32)
        return *views, linalg.inv(matrices), x.erfc()

    words = torch.tensor([0x7FA00001, -(1 << 31), 1, 0x3F800000] * 8, dtype=torch.int32)
    inputs = words, normal(3, 20), torch.stack([torch.eye(6).flip(0), definite(6, 6)])
    library = doccc.compile(Function(function), inputs, target=target)
    results, expected = library(*inputs), function(*inputs)
    torch.testing.assert_close(results, expected, equal_nan=True)
    assert results[3].view(torch.int32).equal(words)
    with pytest.raises(InputError, match=r"check .* failed at node 'linalg_inv'"):
        library(*inputs[:2], torch.ones(2, 6, 6))
