"""Random operators: their distributions and seeds, and that both targets draw the interpreter's numbers."""

import math

import numpy as np
import pytest
import torch

import doccc
from doccc.errors import InputError
from doccc.ir.interpreter import run
from tests.frontend.support import imported, parse
from tests.frontend.torch_support import Function

COUNT = 20_000
# By the DKW inequality, samples lie this far from their distribution once in a million tries.
FURTHEST = math.sqrt(math.log(2e6) / (2 * COUNT))
WEIGHTS = [0.0, 1.0, 3.0, 0.0, 4.0, 0.0]


def normal_below(x, mean=0.0, deviation=1.0):
    return torch.distributions.Normal(mean, deviation).cdf(torch.from_numpy(x)).numpy()


def weighted_below(x):
    return (np.cumsum(WEIGHTS) / sum(WEIGHTS))[x.astype(int)]


def assert_distributed(samples, share_below):
    """`share_below(x)` is the chance of a sample that is at most x."""
    assert samples.size == COUNT
    values, counts = np.unique(samples.astype(np.float64), return_counts=True)
    assert np.abs(np.cumsum(counts) / COUNT - share_below(values)).max() < FURTHEST


def weights_like(x):
    return torch.tensor(WEIGHTS).expand(len(x), -1)


DRAWS = {
    "rand": (lambda x: torch.rand(len(x)), lambda x: x),
    "rand in float64": (lambda x: torch.rand_like(x, dtype=torch.float64), lambda x: x),
    "uniform": (lambda x: x.clone().uniform_(-3, 5), lambda x: (x + 3) / 8),
    "randn": (torch.randn_like, normal_below),
    "randn in float16": (lambda x: torch.randn_like(x.half()), normal_below),
    "normal": (lambda x: torch.normal(x + 2, 0.5), lambda x: normal_below(x, 2.0, 0.5)),
    "normal in place": (lambda x: x.clone().normal_(-1, 3), lambda x: normal_below(x, -1.0, 3.0)),
    "a sum of two": (lambda x: torch.randn_like(x) + torch.randn_like(x), lambda x: normal_below(x / 2**0.5)),
    "exponential": (lambda x: x.clone().exponential_(4), lambda x: 1 - np.exp(-4 * x)),
    "randint": (lambda x: torch.randint(-3, 7, x.shape), lambda x: (x + 4) / 10),
    "randint_like": (lambda x: torch.randint_like(x, 5), lambda x: (x + 1) / 5),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.3), lambda x: np.where(x, 1, 0.7)),
    "bernoulli in place": (lambda x: x.clone().bernoulli_(0.9), lambda x: np.where(x, 1, 0.1)),
    "one of each row": (lambda x: torch.multinomial(weights_like(x), 1), weighted_below),
    "many of one row": (lambda x: torch.multinomial(weights_like(x)[0], len(x), True), weighted_below),
}


@pytest.fixture(scope="module")
def all_draws():
    module = Function(lambda x: [draw(x) for draw, _ in DRAWS.values()])
    inputs = (torch.zeros(COUNT),)
    return (
        module,
        inputs,
        dict(zip(DRAWS, run(imported(module, inputs), [inputs[0].numpy()], seed=7), strict=True)),
    )


@pytest.mark.parametrize("name", DRAWS)
def test_each_of_pytorchs_draws_has_its_distribution(all_draws, name):
    assert_distributed(all_draws[2][name], DRAWS[name][1])


def test_a_library_draws_what_the_interpreter_does(all_draws, target):
    module, inputs, expected = all_draws
    results = doccc.compile(module, inputs, target=target)(inputs[0].numpy(), seed=7)
    for (name, wanted), result in zip(expected.items(), results, strict=True):
        bound = 4e-3 if wanted.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(result, wanted, rtol=0, atol=bound, err_msg=name)


@pytest.mark.parametrize(
    ("node", "share_below"),
    [
        (f"RandomUniform<shape=[{COUNT}], low=2.0, high=4.0>()", lambda x: x / 2 - 1),
        ("RandomUniformLike<dtype=11>(x)", lambda x: x),
        (f"RandomNormal<shape=[2, {COUNT // 2}], mean=1.0>()", lambda x: normal_below(x, 1.0)),
        ("RandomNormalLike<scale=3.0, seed=5.0>(x)", lambda x: normal_below(x / 3)),
        ("Bernoulli<dtype=7>(x)", lambda x: np.where(x, 1, 0.75)),
        (f"Multinomial<sample_size={COUNT}>(logits)", weighted_below),
    ],
)
def test_each_of_onnxs_draws_has_its_distribution(node, share_below):
    model = parse(f"(float[{COUNT}] x, float[1,6] logits) => (y) {{ y = {node} }}")
    inputs = [np.full(COUNT, 0.25, np.float32), torch.tensor([WEIGHTS]).log().numpy()]
    assert_distributed(run(imported(model), inputs)[0], share_below)


def test_a_seed_repeats_a_call_and_no_seed_draws_anew(target):
    model = parse("(float[n] x) => (y) { y = RandomUniformLike(x) }")
    library, x = doccc.compile(model, target=target, dims={"n": (1, COUNT)}), np.zeros(COUNT, np.float32)
    seeded = [library(x, seed=seed) for seed in (0, 1, 1 << 32, 2**64 - 1)]
    together = np.corrcoef([*seeded, library(x), library(x), np.roll(seeded[0], 1)])

    assert library.is_random
    assert [tensor.name for tensor in library.inputs] == ["x"]
    np.testing.assert_array_equal(library.run({"x": x}, seed=1)["y"], seeded[1])
    assert np.abs(together - np.eye(7)).max() < 5 / math.sqrt(COUNT)
    for seed in (-1, 2**64, 0.5):
        with pytest.raises(InputError, match="seed= takes an integer"):
            library(x, seed=seed)


def test_the_generator_is_splitmix64():
    def word(key, place):
        z = (key + (place + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    (y,) = run(imported(parse("() => (y) { y = RandomUniform<shape=[5]>() }")), [], seed=3)
    assert list(y * 2**24) == [word(word(word(3, 0), 0), place) >> 40 for place in range(5)]


def test_each_turn_of_a_loop_draws_anew():
    model = parse("""(int64 turns) => (y) <bool go = {1}> {
        y = Loop<body = turn(int64 n, bool going) => (bool on, float[3] row) {
            on = Identity(going)  row = RandomNormal<shape=[3]>() }>(turns, go) }""")
    y = doccc.compile(model, bounds={"*": 50})(np.array(40))
    assert len(np.unique(y)) == y.size == 120


def test_draws_without_replacement_do_not_repeat():
    module = Function(lambda x: (torch.randperm(500), torch.multinomial(weights_like(x), 3)))
    order, drawn = run(imported(module, (torch.zeros(50),)), [np.zeros(50, np.float32)])
    assert sorted(order) == list(range(500)) != list(order)
    assert (np.sort(drawn) == [1, 2, 4]).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_type_never_rounds_up_to_the_open_end(dtype):
    x = torch.zeros(COUNT, dtype=dtype)
    unit, shifted = doccc.compile(Function(lambda x: (torch.rand_like(x), x.clone().uniform_(6, 7))), (x,))(x)
    assert (0 <= unit.min() < unit.max() < 1) & (6 <= shifted.min() < shifted.max() < 7)


def test_weights_that_are_no_distribution_are_a_fault():
    library = doccc.compile(Function(lambda x: torch.multinomial(x, 1)), (torch.ones(3),))
    for weights in ([1, -1, 1], [1, math.nan, 1], [0, 0, 0]):
        with pytest.raises(InputError, match="a check that the model makes"):
            library(np.array(weights, np.float32))


def test_torch_compile_follows_pytorchs_seed():
    noisy, x = torch.compile(lambda x: x + torch.randn_like(x), backend="doccc"), torch.zeros(9)
    torch.manual_seed(1)
    first, second = noisy(x), noisy(x)
    torch.manual_seed(1)
    assert torch.equal(noisy(x), first)
    assert not torch.equal(first, second)
