"""Models that a careless rewrite gets wrong. Each goes through the mid-end, and is judged by float64."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from doccc.directives.entries import Entry
from doccc.directives.matching import Directives
from doccc.frontend.torch.call import array_of
from doccc.ir.interpreter import run
from doccc.ir.kinds import as_contraction
from doccc.ir.types import DType
from doccc.passes.pipeline import optimize
from tests.frontend.support import imported
from tests.passes.models import Limits


class Model(nn.Module):
    """`function` takes the layers, and then the inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.eval().requires_grad_(False)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def holding(layer, **tensors):
    for name, values in tensors.items():
        getattr(layer, name).data[...] = values
    return layer


def raw(*shape, mean=30000):
    return (mean + 20 * torch.randn(shape)).round()


def differences(step=1.0):
    return holding(nn.Linear(32, 32, bias=False), weight=step * (torch.eye(32) - torch.eye(32).roll(1, 1)))


def laplacian():
    return holding(nn.Conv2d(4, 4, 3, bias=False), weight=torch.tensor([[0, 1, 0], [1, -4, 1], [0, 1, 0]]))


def balanced():
    """Its weights are ordinary, but each column's sum to zero."""
    weights = torch.randn(32, 32) / 4
    return holding(nn.Linear(32, 32), weight=weights - weights.mean(1, keepdim=True))


def norm(channels, mean=0.0):
    scale = torch.linspace(-1.3, 1.7, channels)
    return holding(nn.BatchNorm2d(channels), running_mean=mean, running_var=390.0, weight=scale, bias=0.3)


def enlarged(x, mode="bilinear"):
    return functional.interpolate(x, scale_factor=2.0, mode=mode)


def mask():
    return (torch.rand(64, 32) > 0.3).float()


def in_turn(first, second, x):
    return second(first(x))


CASES = {
    "mask after a bias": lambda: (
        Model(lambda f, x, m: (f(x) + (m * 1e9 - 1e9)).softmax(-1), nn.Linear(32, 32)),
        (torch.randn(64, 32), mask()),
    ),
    "mask between two products": lambda: (
        Model(lambda f, g, x, m: (f(x) - (1e9 - m * 1e9) + g(x)).softmax(-1), nn.Linear(32, 32), balanced()),
        (torch.randn(64, 32), mask()),
    ),
    "centred residual": lambda: (
        Model(lambda f, x, r: f(x) + (r - 30000) + 0.1, nn.Linear(32, 32)),
        (torch.randn(64, 32), raw(64, 32)),
    ),
    "difference as a residual": lambda: (
        Model(lambda f, x, r: f(x) + (r - r.flip(0)) + 0.1, nn.Linear(32, 32)),
        (torch.randn(64, 32), raw(64, 32)),
    ),
    "centred selection": lambda: (
        Model(lambda f, x: (f(x) - 30000) * 0.25 + 0.001, holding(differences(), weight=torch.eye(32))),
        (raw(64, 32),),
    ),
    "scaled differences": lambda: (Model(lambda f, x: f(x) / 0.3, differences()), (raw(64, 32),)),
    "edges before a batch norm": lambda: (Model(in_turn, laplacian(), norm(4)), (raw(1, 4, 12, 12),)),
    "batch norm of a large mean": lambda: (
        Model(in_turn, holding(nn.Conv2d(4, 4, 3), weight=torch.rand(4, 4, 3, 3) / 18), norm(4, 30000.0)),
        (raw(1, 4, 12, 12),),
    ),
    "normalized input": lambda: (
        Model(lambda f, x: f((x - 30000) / 20), nn.Conv2d(4, 4, 3, padding=1)),
        (raw(1, 4, 12, 12),),
    ),
    "centred before nearest": lambda: (
        Model(lambda f, x: f(enlarged(x - 30000, "nearest")), nn.Conv2d(16, 16, 1)),
        (raw(1, 16, 6, 6),),
    ),
    "centred after bilinear": lambda: (
        Model(lambda f, x: f(enlarged(x) - 30000), nn.Conv2d(16, 16, 1)),
        (raw(1, 16, 6, 6),),
    ),
    "pairwise differences": lambda: (
        Model(lambda f, x: f(x[:, None] - x[None]), nn.Linear(32, 32)),
        (raw(12, 32),),
    ),
    "differences before a product": lambda: (
        Model(in_turn, differences(), nn.Linear(32, 32)),
        (1e6 + torch.randn(64, 32),),
    ),
    "centring layer before a product": lambda: (
        Model(in_turn, holding(nn.Linear(32, 32), weight=torch.eye(32), bias=-30000), nn.Linear(32, 32)),
        (raw(64, 32),),
    ),
    "balanced layer before a product": lambda: (
        Model(in_turn, balanced(), nn.Linear(32, 32)),
        (raw(64, 32),),
    ),
    "tiny factor of huge values": lambda: (
        Model(lambda x, s: (x * s) @ (x * s).T),
        (1e25 * torch.randn(16, 32), torch.full((16, 1), 1e-25)),
    ),
    "zero factor of no data": lambda: (
        Model(lambda f, x, kept: f(x * kept), holding(nn.Linear(32, 32), weight=torch.rand(32, 32))),
        (
            torch.randn(16, 32).index_fill(0, torch.tensor(3), -3.4e38),
            (torch.arange(16.0) != 3)[:, None] * 1.0,
        ),
    ),
    "negative scale before a pool": lambda: (
        Model(lambda f, x: functional.max_pool2d(f(x).tanh(), 2), norm(4)),
        (10 * torch.randn(1, 4, 12, 12),),
    ),
    "balanced float16 weights": lambda: (
        Model(lambda f, x: f(x) * 0.3, balanced()).half(),
        (raw(64, 32, mean=1500).half(),),
    ),
    "float16 chain": lambda: (
        Model(in_turn, balanced(), nn.Linear(32, 32)).half(),
        (raw(64, 32, mean=1500).half(),),
    ),
}


def optimized(model, inputs, multiply=DType.F32, **keywords):
    program = optimize(imported(model, inputs), Limits(), multiply, **keywords)
    (result,) = run(program, [array_of(x) for x in inputs])
    return program, result.astype(np.float64)


def truth(model, inputs):
    return copy.deepcopy(model).double()(*(x.double() for x in inputs)).numpy()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CASES)
def test_the_error_is_within_twenty_times_eagers(name):
    model, inputs = CASES[name]()
    true = truth(model, inputs)
    eager_error = np.abs(model(*inputs).double().numpy() - true).max()
    assert np.abs(optimized(model, inputs)[1] - true).max() <= 20 * eager_error


@pytest.mark.parametrize(
    "statistic", [lambda t: t.mean(0), lambda t: (t * t).sum(0)], ids=["sum", "products"]
)
def test_a_long_sum_of_constants_is_folded_without_drift(statistic):
    table = holding(nn.Embedding(1 << 16, 4), weight=raw(1 << 16, 4))
    model, inputs = Model(lambda f, x: x + statistic(f.weight), table), (torch.zeros(4),)
    program, result = optimized(model, inputs)
    assert not any(nest.combiner for nest in program.nests)
    np.testing.assert_allclose(result, truth(model, inputs), rtol=2e-7)


def test_a_batch_norm_takes_off_a_large_mean_before_it_scales():
    """Eager does so only on a GPU, so here its error is no bound."""
    model, inputs = Model(lambda f, x: f(x), norm(4, 30000.0)), (raw(1, 4, 12, 12),)
    np.testing.assert_allclose(optimized(model, inputs)[1], truth(model, inputs), rtol=0, atol=2e-6)


NARROWING = {
    "option": {"multiply": DType.F16},
    "directive": {"directives": Directives([Entry(1, "test", "*", precision="fp16")])},
}


@pytest.mark.parametrize("narrowing", NARROWING)
@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda f, x: f(x) * torch.tensor([1.0, 1e-7] * 16), 1.0),
        (lambda f, x: f(x) * torch.tensor([-0.3, 1e7] * 16), 1.0),
        (lambda f, x: f(x / 200), 1e5),
        (lambda f, x: functional.max_pool1d((f(x.abs()) * 4e-6).tanh().T, 3, 2).T, 1.5e4),
    ],
    ids=["small scales", "large scales", "operand that fits once it is scaled", "scaled before a pool"],
)
def test_float16_products_keep_every_column(function, size, narrowing):
    layer = holding(nn.Linear(32, 32, bias=False), weight=torch.rand(32, 32))
    model, inputs = Model(function, layer), (size * torch.randn(64, 32).clamp(-4, 4),)
    program, result = optimized(model, inputs, **NARROWING[narrowing])
    true = truth(model, inputs)
    assert DType.F16 in {nest.multiply for nest in program.nests}
    assert (np.linalg.norm(result - true, axis=0) < 2e-3 * np.linalg.norm(true, axis=0)).all()


def decoding_head():
    """Projects two normalized levels, joins them at the finer one, and mixes them. Some channels are dead."""

    def forward(norm_fine, norm_coarse, project_fine, project_coarse, mix, batch_norm, fine, coarse):
        fine = project_fine(norm_fine(fine)).permute(0, 3, 1, 2)
        coarse = project_coarse(norm_coarse(coarse)).permute(0, 3, 1, 2)
        return batch_norm(mix(torch.cat([enlarged(coarse), fine], dim=1))).relu()

    alive = (torch.arange(16) % 5 != 0).float().clamp(min=1e-12)
    projections = [holding(nn.Linear(n, 16), weight=torch.randn(16, n) * alive[:, None]) for n in (8, 12)]
    mix = holding(
        nn.Conv2d(32, 16, 1, bias=False), weight=torch.randn(16, 32, 1, 1) * alive.view(16, 1, 1, 1)
    )
    return Model(forward, nn.LayerNorm(8), nn.LayerNorm(12), *projections, mix, norm(16))


@pytest.mark.parametrize(("multiply", "tolerance"), [(DType.F32, 1e-3), (None, 3e-3), (DType.F16, 3e-3)])
def test_a_decoding_head_multiplies_once_at_each_resolution(multiply, tolerance):
    model, inputs = decoding_head(), (raw(1, 8, 8, 8, mean=300), raw(1, 4, 4, 12, mean=300))
    program, result = optimized(model, inputs, multiply)
    products = [nest for nest in program.nests if as_contraction(nest)]
    narrowed = None if multiply is DType.F32 else multiply or DType.TF32
    assert sorted((nest.over[0].extent, nest.multiply) for nest in products) == [
        (8, narrowed),
        (12, narrowed),
    ]
    assert not [remark for remark in program.remarks if remark.kind == "missed"]
    true = truth(model, inputs)
    assert np.abs(result - true).max() <= tolerance * np.abs(true).max()


def test_a_head_in_halves_is_split_though_it_resizes_a_level_to_its_own_size():
    def forward(mix, *levels):
        return mix(torch.cat([functional.interpolate(x, (8, 8), mode="bilinear") for x in levels], dim=1))

    model = Model(forward, nn.Conv2d(32, 8, 1, bias=False)).half()
    inputs = torch.randn(1, 16, 8, 8).half(), torch.randn(1, 16, 4, 4).half()
    program, result = optimized(model, inputs, None)
    assert [nest.over[0].extent for nest in program.nests if as_contraction(nest)] == [16, 16]
    true = truth(model, inputs)
    assert np.abs(result - true).max() <= 1e-3 * np.abs(true).max()


@pytest.mark.parametrize("missing", [np.nan, np.inf, -3.4e38, 1e9])
def test_a_missing_pixel_reaches_only_the_outputs_that_blend_it(missing):
    model = Model(lambda f, g, x: g(f(enlarged(x))), nn.Conv2d(8, 8, 1), norm(8))
    x = torch.randn(1, 8, 6, 6)
    clean, at = model(x).numpy(), (0, 2, 3, 3)
    x[at] = torch.nan
    outside = ~model(x).isnan().numpy()
    x[at] = missing
    program, result = optimized(model, (x,))
    assert any("before a resampling" in remark.message for remark in program.remarks)
    np.testing.assert_allclose(result[outside], clean[outside], rtol=1e-5, atol=1e-6)
