"""Matrices that arrive with the call, times a few vectors."""

import numpy as np
import pytest

import doccc
from doccc.ir.interpreter import run
from doccc.options import Options
from tests.numpy_frontend.support import traced, uniform
from tests.support.planning import plan_for


def as_pairs(x):
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


def products(wide, tall, x, y, real):
    return wide @ x, y @ wide, tall.conj().T @ x, real @ x


def test_each_complex_product_reads_its_matrix_once():
    wide, tall = uniform(67, 1103, dtype=np.complex64), uniform(1103, 301, dtype=np.complex128)
    x, y = uniform(1103, dtype=np.complex64), uniform(67, dtype=np.complex64)
    arguments = wide, tall, x, y, uniform(71, 1103, dtype=np.float32)
    library = doccc.compile(products, arguments)

    contractions = [region for region in library.report["regions"] if region["kind"] == "contraction"]
    assert [region["variants"][0]["recipe"] for region in contractions] == ["gemv"] * 4
    for actual, expected in zip(library(*map(as_pairs, arguments)), products(*arguments), strict=True):
        np.testing.assert_allclose(actual, as_pairs(expected), atol=2e-6 * np.abs(expected).max())


def scheduled(function, *arguments):
    plan = plan_for(traced(function, *arguments).program, Options(archs=("x86-64-v4",)), cores=2)
    outputs = run(plan.program, list(map(as_pairs, arguments)))
    return outputs, [variant.schedule.recipe for (variant,) in plan.variants]


def test_a_product_is_not_stacked_with_one_that_it_needs():
    a, x = uniform(256, 256, dtype=np.complex128), uniform(256, dtype=np.complex128)
    (actual,), recipes = scheduled(lambda a, x: a @ (a @ x), a, x)

    assert recipes.count("gemv") == 2
    np.testing.assert_allclose(actual, as_pairs(a @ (a @ x)), rtol=1e-10)


@pytest.mark.parametrize("shape", [(16, 200_000), (20_000, 256)], ids=["dot products", "scaled rows"])
def test_long_sums_do_not_drift(shape):
    a, x = np.full(shape, 0.1, np.float32), np.ones(max(shape), np.float32)
    function = (lambda a, x: a @ x) if shape[0] < shape[1] else (lambda a, x: x @ a)
    library = doccc.compile(function, (a, x))

    np.testing.assert_allclose(library(a, x), len(x) * np.float64(a[0, 0]), rtol=3e-6)
