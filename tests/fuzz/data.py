"""The awkward values that inputs hold, and the single elements that are planted in them."""

import math
from dataclasses import dataclass

import torch

from tests.fuzz.graph import Plant


@dataclass(frozen=True)
class Measurements:
    """Normally distributed, and whole numbers if they are a sensor's counts."""

    mean: float = 0.0
    spread: float = 1.0
    whole: bool = False

    def draw(self, shape, generator):
        values = self.mean + self.spread * torch.randn(shape, generator=generator)
        return values.round() if self.whole else values


@dataclass(frozen=True)
class Pixels:
    """Bytes over 255, which lie on the edges of a cast back to bytes."""

    mean = 0.5

    def draw(self, shape, generator):
        return torch.randint(256, shape, generator=generator) / 255


@dataclass(frozen=True)
class Mask:
    """Ones and zeros. A row of zeros alone would make a softmax meaningless, so each row has a one."""

    def draw(self, shape, generator):
        kept = torch.rand(shape, generator=generator) > 0.4
        return kept.scatter(-1, torch.randint(shape[-1], (*shape[:-1], 1), generator=generator), True).float()


_FLOAT32_DATA = {
    Measurements(): 10,
    Pixels(): 2,
    Measurements(30000, 20, whole=True): 4,
    Measurements(1e6, 1): 2,
    Measurements(288.15, 5): 2,
    Measurements(288.15, 0): 1,
    Measurements(0.1, 0): 1,
    Measurements(0, 1e-4): 1,
    Measurements(0, 300): 1,
}
_HALF_DATA = {Measurements(): 6, Pixels(): 3, Measurements(100, 4): 2, Measurements(0.1, 0): 1}


def random_data(draw, dtype):
    odds = _FLOAT32_DATA if dtype is torch.float32 else _HALF_DATA
    return draw.choices(list(odds), list(odds.values()))[0]


def large_mean(draw):
    return draw.choice([data for data in _FLOAT32_DATA if data.mean > 1])


def outlier_of(dtype):
    """Far from all data, yet small enough that arithmetic on it does not overflow."""
    return 1e3 if dtype is torch.float16 else 1e9


def random_plants(draw, dtype):
    """A NaN, a value that stands for missing data, and an outlier."""
    largest = torch.finfo(dtype).max
    missing = draw.choice([math.inf, -math.inf, -largest, largest / 32])
    return [math.nan, missing, draw.choice([1, -1]) * outlier_of(dtype)]


def planted(draw, name, shape, value):
    """Edges are where padding and the tails of tiles are, so they are taken more often than their share."""
    position = tuple(draw.choice([0, size - 1, *draw.choices(range(size), k=4)]) for size in shape)
    return Plant(name, position, value)
