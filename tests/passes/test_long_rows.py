"""A softmax or an argmax over long rows goes in parts, and gives what it gave whole."""

import numpy as np
import pytest

from doccc.backends import backend_for
from doccc.frontend.ops import reductions
from doccc.ir.interpreter import run
from doccc.ir.operations import Op
from doccc.ir.types import DType
from doccc.options import Options
from doccc.passes.pipeline import optimize
from tests.support.programs import traced

PRIME = 16_411
FUNCTIONS = {
    "softmax": lambda x: reductions.softmax(x, [1]),
    "safe softmax": lambda x: reductions.softmax(x, [1], safe=True),
    "log-softmax": lambda x: reductions.log_softmax(x, [1]),
    "logsumexp": lambda x: reductions.log_sum_exp(x, [1]) * 2,
    "argmax": lambda x: reductions.arg_extreme(Op.MAX, x, 1),
    "last argmin": lambda x: reductions.arg_extreme(Op.MIN, x, 1, last=True),
}


def before_and_after(function, length, precision="fp32"):
    program = traced(function, ((7, length), DType.F32))
    backend = backend_for(Options("cpu", precision))
    return program, optimize(program, backend.limits, backend.multiply)


def awkward_rows(length):
    x = np.random.default_rng(0).normal(0, 4, (7, length)).round().astype(np.float32)
    x[1, : length // 2] = -np.inf
    x[2] = -np.inf
    x[3, [5000, 9000]] = np.nan
    x[4, [3000, -1]] = np.inf
    x[5, :-3] = -1e9
    x[6] += 30_000
    x[6, 7000] += 64  # a class whose log-probability is all but zero
    return x


@pytest.mark.parametrize("length", [20_000, PRIME])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_parts_give_the_answer_of_the_whole_row(name, length):
    before, after = before_and_after(lambda x: [FUNCTIONS[name](x)], length)
    x = awkward_rows(length)

    np.testing.assert_allclose(run(after, [x])[0], run(before, [x])[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("names", "regions", "reductions"),
    [(["softmax"], 3, 2), (["argmax"], 2, 2), (["log-softmax", "argmax"], 3, 4)],
)
def test_one_region_does_all_reductions_of_a_part(names, regions, reductions):
    _, after = before_and_after(lambda x: [FUNCTIONS[name](x) for name in names], 20_000)

    assert len(after.regions) == regions
    assert sum(bool(nest.combiner) for nest in after.regions[0].nests) == reductions


def test_a_maximum_that_is_sought_is_not_stored_narrower_than_its_terms():
    def election(x):
        weights = x.graph.constant(np.random.default_rng(0).normal(size=(4, PRIME)), DType.F32)
        logits = x.graph.reduce(
            Op.ADD, (7, PRIME), [4], lambda i, r: x[i[0], r[0]] * weights[r[0], i[1]], x.dtype
        )
        votes = reductions.reduce(Op.ADD, logits, [0])  # A plain sum stays wide.
        return [votes, FUNCTIONS["argmax"](votes)]

    _, after = before_and_after(election, 4, "bf16")
    votes, choices = run(after, [np.random.default_rng(1).normal(size=(7, 4)).astype(np.float32)])

    np.testing.assert_array_equal(choices[:, 0], votes.argmax(1))
