"""Grows a graph step by step. Each step is run at once at every call's sizes, which gives its shapes."""

import math
import random
from dataclasses import dataclass

import torch

from tests.fuzz.data import Mask, Measurements, planted, random_data, random_plants
from tests.fuzz.graph import Call, Dimension, Graph, Input, Rounding, Step

CALLS = 4
_MOST_ELEMENTS = 3_000_000


class UnsuitableError(Exception):
    """The step does not apply to this value, and another is drawn."""


def require(condition):
    if not condition:
        raise UnsuitableError


@dataclass(frozen=True, eq=False)
class Value:
    """It prints as its name, so that it can stand in the text of a step."""

    name: str
    samples: list[torch.Tensor]  # one for each set of sizes
    is_exact: bool

    def __str__(self):
        return self.name

    @property
    def dtype(self):
        return self.samples[0].dtype

    @property
    def rank(self):
        return self.samples[0].dim()

    @property
    def sizes(self):
        """Each axis's size in each sample."""
        return list(zip(*(sample.shape for sample in self.samples), strict=True))

    @property
    def shape(self):
        """None stands for an open size."""
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in self.sizes]

    @property
    def most_elements(self):
        return max(sample.numel() for sample in self.samples)

    def fixed(self, axis):
        require(-self.rank <= axis < self.rank and self.shape[axis])
        return self.shape[axis]


class Builder:
    def __init__(self, seed, kind):
        self.seed, self.kind = seed, kind
        self.draw, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.values, self.steps, self.inputs, self.weights, self.data = {}, [], {}, {}, {}
        self.results = []  # the values that further steps may start from
        self._sizes = {}  # of each open dimension, in each sample
        self._samples = CALLS if kind.is_ranged else 1

    def choice(self, *options):
        return self.draw.choice(options)

    def chance(self, probability):
        return self.draw.random() < probability

    def size(self):
        return self.choice(1, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 17, 32)

    def axis(self, x):
        require(x.rank)
        return self.draw.randrange(x.rank)

    def dimension(self, size):
        """A range around `size`. It is called at that size, at both ends, and at one more."""
        size = max(size, 3)
        low = self.choice(self.kind.least_size, max(size // 2, 2), size - 1)
        high = size + self.draw.randint(4, max(size // 2, 12))
        dimension = Dimension(f"g{self.seed}_n{len(self._sizes)}", low, high)
        self._sizes[dimension] = (size, low, high, self.draw.randint(low, high))
        return dimension

    def input(self, shape, dtype, data=None):
        name, data = f"x{len(self.inputs)}", data or random_data(self.draw, dtype)
        sizes = [self._sizes.get(size, [size] * self._samples) for size in shape]
        samples = [data.draw(own, self.generator).to(dtype) for own in zip(*sizes, strict=True)]
        self.inputs[name], self.data[name] = Input(tuple(shape), repr(data)), data
        self.values[name] = Value(name, samples, is_exact=True)
        return self.values[name]

    def input_like(self, x, data=None, ones=()):
        """An input of x's shape, but for the axes `ones`, and those whose sizes are formulas."""
        dimensions = {sizes: dimension for dimension, sizes in self._sizes.items()}
        shape = [size or dimensions.get(sizes, 1) for size, sizes in zip(x.shape, x.sizes, strict=True)]
        return self.input([1 if axis in ones else size for axis, size in enumerate(shape)], x.dtype, data)

    def some_axes(self, x):
        return [axis for axis in range(x.rank) if self.chance(0.5)]

    def constant(self, tensor):
        name = f"w{len(self.weights)}"
        self.weights[name] = tensor
        self.values[name] = Value(name, [tensor] * self._samples, is_exact=True)
        return self.values[name]

    def normal(self, x, shape, depth=1):
        """Weights of x's type, which keep the size of a sum of `depth` terms."""
        return self.constant(Measurements(0, depth**-0.5).draw(shape, self.generator).to(x.dtype))

    def uniform(self, x, shape, low=0.5, high=1.5):
        return self.constant((low + (high - low) * torch.rand(shape, generator=self.generator)).to(x.dtype))

    def let(self, expression, rounding=Rounding.RESULT):
        return self.define(f"{{result}} = {expression}", rounding)

    def view(self, expression):
        return self.let(expression, Rounding.NONE)

    def sum(self, expression):
        return self.let(expression, Rounding.TERMS)

    def define(self, text, rounding):
        """`text` is statements, in which `{result}` stands for the new value."""
        name = f"v{len(self.steps)}"
        step = Step(name, text.replace("{result}", name), rounding)
        operands = step.operands(self.values)
        has_exact_operands = all(operand.is_exact for operand in operands.values())
        # Two right implementations could fall on either side of a jump, unless they agree on its operands.
        require(has_exact_operands or rounding is not Rounding.EAGER)
        samples = []
        for number in range(self._samples):
            try:
                samples.append(step.apply({key: value.samples[number] for key, value in operands.items()}))
            except (RuntimeError, IndexError, ValueError) as error:
                raise UnsuitableError from error
            require(0 < samples[-1].numel() <= _MOST_ELEMENTS)
        value = Value(name, samples, has_exact_operands and rounding in (Rounding.NONE, Rounding.EAGER))
        require(value.rank <= 5)
        require(all(min(sizes) >= self.kind.least_size for sizes in value.sizes if len(set(sizes)) > 1))
        self.steps.append(step)
        self.values[name] = value
        return value

    def attempt(self, pattern, x):
        """Adds the pattern's steps after x, or leaves the graph as it was."""
        before = dict(self.values), list(self.steps)
        try:
            y = pattern(self, x)
            require(y.dtype.is_floating_point and y is not x)
            # Near the end of a type's range, one right implementation overflows and another does not.
            limit = 1e4 if y.dtype is torch.float16 else 1e14
            require(all(sample.abs().max() < limit for sample in y.samples))
        except UnsuitableError:
            self.values, self.steps = before
        else:
            self.results.append(y)

    def finish(self):
        read = {name for step in self.steps for name in step.operands(self.values)}
        # Later steps can hide a fault of the first, which is the one that meets the awkward data.
        shown = [y for y in self.results[1:] if self.chance(0.6 if y is self.results[1] else 0.1)]
        outputs = [y.name for y in self.results[1:] if y.name not in read or y in shown]
        inputs = {name: port for name, port in self.inputs.items() if name in read}
        weights = {name: tensor for name, tensor in self.weights.items() if name in read}
        dtypes = {name: value.dtype for name, value in self.values.items()}
        exact = {name for name, value in self.values.items() if value.is_exact}
        return Graph(self.seed, inputs, weights, self.steps, outputs, dtypes, exact, self._calls(inputs))

    def _calls(self, inputs):
        """The first is clean. A graph with ranges needs clean calls at its other sizes too."""
        candidates = [name for name in inputs if not isinstance(self.data[name], Mask)]
        name = self.choice(candidates[0], *candidates)
        values = random_plants(self.draw, self.values[name].dtype)
        self.draw.shuffle(values)
        calls = []
        for number, value in enumerate([None, *values]):
            clean = {key: self.values[key].samples[number % self._samples] for key in inputs}
            if value is None or (self.kind.is_ranged and self.chance(0.4)):
                calls.append(Call(clean))
            else:
                calls.append(Call(clean, planted(self.draw, name, clean[name].shape, value)))
        return calls


def with_size(shape, axis, size):
    return [size if number == axis % len(shape) else own for number, own in enumerate(shape)]


def divisors(number):
    return [n for n in range(1, math.isqrt(number) + 1) if number % n == 0] + [number]
