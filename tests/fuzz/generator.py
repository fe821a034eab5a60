"""The graph of each seed."""

from dataclasses import dataclass

import torch

from tests.fuzz import layers, operators, pytorch
from tests.fuzz.builder import Builder
from tests.fuzz.data import large_mean

GRAPHS_IN_A_LIBRARY = 20


@dataclass(frozen=True)
class Kind:
    """What the graphs of one library share. One write through a view has PyTorch decompose them all."""

    route: str
    is_ranged: bool = False
    has_writes: bool = False

    @property
    def least_size(self):
        """Of an open axis. torch.export takes a size of 1 for a special case."""
        return 2 if self.route == "torch" else 1

    def __str__(self):
        return f"{self.route}, {'ranged' if self.is_ranged else 'static'}{', writes' * self.has_writes}"


KINDS = (
    Kind("onnx"),
    Kind("torch"),
    Kind("onnx", is_ranged=True),
    Kind("torch", has_writes=True),
    Kind("torch", is_ranged=True),
    Kind("onnx"),
    Kind("torch"),
    Kind("onnx", is_ranged=True),
    Kind("torch", has_writes=True),
    Kind("torch", is_ranged=True, has_writes=True),
    Kind("onnx"),
    Kind("torch"),
    Kind("onnx"),
    Kind("torch", has_writes=True),
)
"""The kinds that libraries take in turn. Ranges cost several times as much, above all in torch.export."""


def kind_of(seed):
    return KINDS[seed // GRAPHS_IN_A_LIBRARY % len(KINDS)]


def random_graph(seed):
    b = Builder(seed, kind_of(seed))
    patterns = [*operators.VIEWS, *operators.MAPS, *operators.REDUCTIONS, *layers.PRODUCTS]
    dtype = torch.float32
    if b.kind.route == "torch":
        patterns += pytorch.MEANINGS * 2 + pytorch.WRITES * b.kind.has_writes
        dtype = b.choice(dtype, dtype, dtype, torch.float16, torch.bfloat16)

    start = b.draw.choices(list(_STARTS), list(_STARTS.values()))[0]
    shape, open_axes, openings = start(b)
    if b.kind.is_ranged:
        for axis in b.draw.sample(open_axes, min(len(open_axes), b.choice(1, 1, 2))):
            shape[axis] = b.dimension(shape[axis])
    # A long sum drifts most where its terms are alike.
    data = large_mean(b.draw) if start is _long and dtype is torch.float32 and b.chance(0.5) else None
    b.results.append(b.input(shape, dtype, data))

    # The data are most awkward before any step has mixed them, so the patterns that they test come first.
    for _ in range(8 if openings else 0):
        if len(b.results) == 1:
            b.attempt(b.choice(*openings), b.results[0])
    length = b.choice(2, 3, 4) if openings else b.choice(3, 4, 5, 6)
    while len(b.results) <= length:
        b.attempt(b.choice(*patterns), b.results[-1] if b.chance(0.75) else b.choice(*b.results))
    return b.finish()


# Each start gives the first input's shape, its axes that may be open, and the patterns that suit it.


def _small(b):
    rank = b.choice(1, 2, 3, 3, 4, 4)
    return [min(b.size(), 17) for _ in range(rank)], list(range(rank)), []


def _tokens(b):
    return [b.choice(1, 2, 3), b.draw.randint(2, 70), b.choice(16, 24, 32, 64)], [0, 1], layers.PRODUCTS


def _image(b):
    shape = [b.choice(1, 1, 2), b.choice(3, 8, 16, 16), b.draw.randint(4, 16), b.draw.randint(4, 16)]
    return shape, [0, 2, 3], layers.PRODUCTS + [layers.resampled_product] * 4


def _feature_map(b):
    shape = [1, b.choice(32, 32, 64), b.draw.randint(12, 28), b.draw.randint(12, 28)]
    if b.chance(0.4):
        return [1, *shape[2:], shape[1]], [1, 2], [layers.channels_last_convolution]
    return shape, [2, 3], [layers.wide_convolution] * 3 + [layers.transposed_convolution]


def _signal(b):
    shape = [1, b.choice(32, 64, 128), b.draw.randint(100, 400)]
    return shape, [2], [layers.wide_convolution] * 3 + [layers.transposed_convolution]


def _long(b):
    width = b.choice(1, 3, 16, 16, 80, 80)
    length = b.draw.randint(200_000, 1_200_000) // max(width, 4)
    side = b.draw.randint(100, 300)
    shape, open_axes = b.choice(([length, width], [0]), ([width, length], [1]), ([1, 3, side, side], [2, 3]))
    sums = [operators.reduce, operators.reduce, operators.standardize, operators.normalize, operators.softmax]
    return shape, open_axes, [*sums, operators.reduce, layers.gram, layers.gram, layers.linear]


_STARTS = {_small: 36, _tokens: 20, _image: 20, _feature_map: 10, _signal: 4, _long: 10}
