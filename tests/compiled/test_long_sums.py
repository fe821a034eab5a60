"""Long sums, deep contractions and the moments of normalizations are as accurate as eager PyTorch's.

The rounding errors of constant data do not cancel, and raw measurements have a large mean.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional

import doccc

ROUNDING = 2.0**-24


def constant(shape, _):
    return torch.full(shape, 288.15)


def raw(shape, generator):
    return (30000 + 20 * torch.randn(shape, generator=generator)).round()


def attend(x):
    keys = x[None, None] / 1024
    return functional.scaled_dot_product_attention(keys[:, :, :5] / 32, keys, x[None, None])


def bags(x):
    return functional.embedding_bag(torch.arange(2 * 2100).view(2, -1) % 7, x, mode="sum")


def batch_normalized(x):
    return functional.batch_norm(x, None, None, training=True)


SUMS = {
    "short rows": (lambda x: x.sum(1), (5, 1000)),
    "long rows": (lambda x: x.sum(1), (66, 9001)),
    "few long rows": (lambda x: x.mean(1), (2, 70001)),
    "short columns": (lambda x: x.sum(0), (131, 70)),
    "long columns": (lambda x: x.sum(0), (9001, 68)),
    "narrow columns": (lambda x: x.sum(0), (30011, 3)),
    "outer and inner axes": (lambda x: x.sum((0, 2)), (700, 3, 21)),
    "strided terms": (lambda x: x[::3, ::2].sum(0), (9000, 6)),
    "dot products": (lambda x: (x * x.flip(0)).sum(1), (2, 20000)),
    "softmax of columns": (lambda x: torch.cat([x[:1] + 1, x[1:]]).div(64).softmax(0), (20000, 4)),
    "average pool": (lambda x: functional.avg_pool2d(x, 70), (1, 3, 140, 140)),
    "moving sums": (lambda x: x.unfold(0, 1000, 10).sum(-1), (1100, 8)),
    "running totals": (lambda x: x.cumsum(0), (70000,)),
    "embedding bags": (bags, (7, 20)),
    "variance of columns": (lambda x: x.var(0), (9001, 68)),
    "variance of short columns": (lambda x: x.var(0), (100, 20)),
    "mean beside a variance": (lambda x: torch.var_mean(x, 0)[1], (100, 20)),
    "deviation of rows": (lambda x: x.std(1), (3, 1001)),
    "root mean square norm": (lambda x: functional.rms_norm(x, (8000,)), (2, 8000)),
}
NORMALIZATIONS = {
    "narrow layer norm": (lambda x: functional.layer_norm(x, (49,)), (9, 49)),
    "layer norm": (lambda x: functional.layer_norm(x, (3000,)), (3, 3000)),
    "layer norm of an image": (lambda x: functional.layer_norm(x, (150, 150)), (2, 150, 150)),
    "group norm": (lambda x: functional.group_norm(x, 1), (1, 3, 150, 150)),
    "small group norm": (lambda x: functional.group_norm(x, 2), (2, 6, 7, 7)),
    "batch statistics": (batch_normalized, (5, 3, 50, 50)),
}
CONTRACTIONS = {
    "product": (lambda x: x.T @ x, (8000, 16)),
    "deep product": (lambda x: x.T @ x, (300_001, 16)),
    "vector by matrix": (lambda x: x[:, 0] @ x, (30000, 20)),
    "huge windows": (lambda x: functional.conv1d(x[:1], x[..., :9000]), (4, 1, 9020)),
    "one huge window": (lambda x: functional.conv1d(x, x[..., :9000]), (1, 1, 9020)),
    "attention over many keys": (attend, (300_001, 8)),
}
RANGED = {
    "rows": lambda x: x.T.contiguous().sum(1),
    "columns": lambda x: x.sum(0),
    "variance": lambda x: x.var(0, correction=0),
    "half precision": lambda x: (x / 1024).half().mean(0),
}


class Together(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = list(functions)

    def forward(self, inputs):
        return [function(x) for function, x in zip(self.functions, inputs, strict=True)]


def drawn(data, shapes):
    generator = torch.Generator().manual_seed(0)
    return [data(shape, generator) for shape in shapes]


def outcomes_of(cases, target):
    """Each case's input and result for each kind of data, from one library."""
    functions, shapes = zip(*cases.values(), strict=True)
    outcomes = {}
    with doccc.compile(Together(functions), (drawn(raw, shapes),), target=target) as library:
        for data in (constant, raw):
            inputs = drawn(data, shapes)
            results = library(*inputs)
            outcomes |= {(name, data): pair for name, *pair in zip(cases, inputs, results, strict=True)}
    return outcomes


def assert_as_accurate_as_eager(result, function, x):
    """Eager counts as erring by at least one rounding, since it can be exact by luck."""
    exact = function(x.double()).double()
    eager_error = (function(x) - exact).abs().max()
    rounding = torch.finfo(result.dtype).eps / 2 * exact.abs().max()
    assert result.shape == exact.shape
    assert (result - exact).abs().max() <= 20 * max(eager_error, rounding)


@pytest.fixture(scope="module")
def reductions(target):
    return outcomes_of(SUMS | NORMALIZATIONS, target)


@pytest.fixture(scope="module")
def contractions():
    return outcomes_of(CONTRACTIONS, "cpu")


@pytest.mark.parametrize("data", [constant, raw])
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_does_not_drift(reductions, name, data):
    x, result = reductions[name, data]
    assert_as_accurate_as_eager(result, SUMS[name][0], x)


@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_raw_measurements_are_normalized_accurately(reductions, name):
    x, result = reductions[name, raw]
    assert_as_accurate_as_eager(result, NORMALIZATIONS[name][0], x)


@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_flat_data_normalize_to_zero(reductions, name):
    _, result = reductions[name, constant]
    assert result.abs().max() < 1e-6


@pytest.mark.parametrize("data", [constant, raw])
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_a_deep_contraction_does_not_drift_on_the_cpu(contractions, name, data):
    """Eager drifts in some of these itself, so the bound is the worst error of one chunk of 256 terms."""
    x, result = contractions[name, data]
    exact = CONTRACTIONS[name][0](x.double())
    torch.testing.assert_close(result.double(), exact, rtol=128 * ROUNDING, atol=0)


def test_sums_of_an_open_length_do_not_drift(target):
    module = Together(RANGED.values())
    examples = drawn(raw, [(9, 12)] * len(RANGED))
    length = torch.export.Dim("length", min=1, max=1 << 17)
    shapes = ([{0: length}] * len(RANGED),)
    exported = torch.export.export(module, (examples,), dynamic_shapes=shapes)
    with doccc.compile(exported, target=target) as library:
        for size, data in [(1, raw), (301, raw), (30011, constant)]:
            inputs = drawn(data, [(size, 12)] * len(RANGED))
            for result, function, x in zip(library(*inputs), RANGED.values(), inputs, strict=True):
                assert_as_accurate_as_eager(result, function, x)


def test_a_long_deviation_may_end_in_a_ragged_part():
    def deviation(x):
        return x.std([0, 1], unbiased=False)

    (x,) = drawn(raw, [(11793, 80)])
    assert_as_accurate_as_eager(doccc.compile(Together([deviation]), ([x],))(x), deviation, x)
