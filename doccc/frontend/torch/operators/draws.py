"""The random operators. Each draws from the call's seed, and never from one of PyTorch's generators."""

from collections.abc import Sequence

from doccc.frontend.graph import Tensor
from doccc.frontend.ops import draws, views
from doccc.frontend.sizes import broadcast
from doccc.frontend.torch.call import Call, Scalar, translates
from doccc.ir.index import Index
from doccc.ir.types import DType


def _shape(given: Tensor | Sequence[Index]) -> Sequence[Index]:
    return given.shape if isinstance(given, Tensor) else given


@translates("rand rand_like uniform")
def _uniform(call: Call, like: Tensor | Sequence[Index], low: float = 0, high: float = 1) -> Tensor:
    return draws.uniform(call.graph, _shape(like), call.dtype, low, high)


@translates("randn randn_like normal normal_functional")
def _normal(
    call: Call, like: Tensor | Sequence[Index], mean: Tensor | Scalar = 0, deviation: Tensor | Scalar = 1
) -> Tensor:
    values = draws.normal(call.graph, _shape(like), call.dtype)
    return call.tensor(values * call.tensor(deviation, values.dtype) + call.tensor(mean, values.dtype))


@translates("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float")
def _normal_around(
    call: Call, mean: Tensor | Scalar, deviation: Tensor | Scalar, shape: Sequence[Index] = ()
) -> Tensor:
    shapes = (x.shape for x in (mean, deviation) if isinstance(x, Tensor))
    return _normal(call, broadcast(tuple(shape), *shapes), mean, deviation)


@translates("exponential")
def _exponential(call: Call, like: Tensor, rate: float) -> Tensor:
    return call.tensor(draws.exponential(call.graph, like.shape, call.dtype) / rate)


def _integers(call: Call, shape: Sequence[Index], *ends: Index) -> Tensor:
    low, high = (0, *ends)[-2:]
    return call.tensor(draws.integers(call.graph, shape, low, high))


translates("randint randint.low")(lambda call, *arguments: _integers(call, arguments[-1], *arguments[:-1]))
translates("randint_like randint_like.low_dtype")(lambda call, x, *ends: _integers(call, x.shape, *ends))
translates("randperm")(lambda call, length: call.tensor(draws.permutation(call.graph, length)))


@translates("bernoulli bernoulli.p bernoulli.float bernoulli.Tensor")
def _bernoulli(call: Call, x: Tensor, chance: Tensor | Scalar | None = None) -> Tensor:
    chances = x if chance is None else views.expand(call.tensor(chance, DType.F32), x.shape)
    return call.tensor(draws.bernoulli(chances))


@translates("multinomial")
def _multinomial(call: Call, weights: Tensor, count: Index, replacement: bool) -> Tensor:
    return (draws.with_replacement if replacement else draws.without_replacement)(weights, count)
