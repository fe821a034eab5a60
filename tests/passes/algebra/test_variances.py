import numpy as np
import pytest

import doccc
from tests.frontend.support import parse

VARIANCE = "m = ReduceMean(x, axes)  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean(s, axes)"


def model_of(rows, result):
    return parse(f"(float[{rows}, 16] x) => (y) <int64[1] axes = {{0}}> {{ {VARIANCE}  y = {result} }}")


def is_corrected(library):
    return any("out of its variance" in remark["message"] for remark in library.report["remarks"])


@pytest.mark.parametrize(("rows", "dims"), [(30, {}), ("n", {"n": (2, 70000)})])
def test_flat_data_have_no_variance(rows, dims):
    library = doccc.compile(model_of(rows, "Identity(v)"), dims=dims)
    x = np.tile(np.float32([0.1, 288.15, 1e6 + 0.3, 0]), (48771 if dims else rows, 4))
    x[:, 3] = np.random.default_rng(0).normal(1e6, 1, len(x))
    x[0, 7], x[:2, 11] = np.nan, (1e30, -1e30)

    with np.errstate(over="ignore"):
        want = x.astype(float).var(0, keepdims=True).astype(np.float32)
    assert is_corrected(library)
    assert np.isclose(library(x), want, rtol=1e-5, atol=(1e-9 * x[-1]) ** 2, equal_nan=True).all()


def test_a_written_out_normalization_keeps_the_variance_of_its_own_deviations():
    assert not is_corrected(doccc.compile(model_of(30, "Div(d, v)")))
