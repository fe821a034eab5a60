"""Which sums of a product are needed. `optimized` also compares each program with ONNX Runtime."""

import numpy as np
import pytest

from doccc.analysis.needs import needed_where
from doccc.ir.addressing import evaluate
from tests.passes.models import model_of, optimized

ALL = np.ones((6, 6), bool)
PRODUCT = "(float[6, 3] a, float[3, 6] b) => ({}) {{ m = MatMul(a, b) {} }}"


def needed(nodes, outputs="float[6, 6] y", **limits):
    region = optimized(model_of(PRODUCT.format(outputs, nodes)), **limits).regions[0]
    places = dict(zip(region.nests[0].axes, np.indices(ALL.shape), strict=True))
    return np.logical_and.reduce([ALL, *(evaluate(each, places) >= 0 for each in needed_where(region))])


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("y = Trilu<upper=0>(m)", np.tril(ALL)),
        ("e = Exp(m) y = Trilu(e)", np.triu(ALL)),
        ("t = Transpose(m) y = Trilu(t)", np.tril(ALL)),
        ("l = Trilu<upper=0>(m) t = Transpose(l) y = Add(l, t)", np.tril(ALL)),
        ("l = Trilu<upper=0>(m) u = Trilu(m) y = Sub(l, u)", ALL),
        ("l = Trilu<upper=0>(m) y = Add(l, m)", ALL),
        ("s = Softmax(m) y = Trilu(s)", ALL),
    ],
)
def test_a_sum_is_needed_wherever_any_reader_takes_it(nodes, wanted):
    assert np.array_equal(needed(nodes), wanted)


def test_an_output_is_needed_whole():
    assert needed("y = Trilu(m)", outputs="float[6, 6] y, float[6, 6] m").all()


def test_a_target_that_skips_nothing_gets_no_mask():
    assert needed("y = Trilu(m)", skips_unread=False).all()
