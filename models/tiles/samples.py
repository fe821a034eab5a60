"""Tiles that were timed in their places in networks, and a cost model's regret on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import msgspec

from doccc.backend_cuda.chip import chip_named
from doccc.backend_cuda.recipes.warpgroup import WarpgroupTiles
from doccc.backend_cuda.recipes.warpgroup_cost import Constants, GemmSizes, Shape, estimate
from doccc.tuner.workload import read_region

FILE = Path(__file__).with_name("samples.jsonl")
CHIP = chip_named("sm_90a")


class Sample(msgspec.Struct, frozen=True):
    """One region, as text. Each tile has its parameters, and its time over that of the first.

    That time includes the next region's, which a tile may delay. A sample that is `held_out` is never fitted.
    """

    network: str
    device: str
    held_out: bool
    region: str
    tiles: list[tuple[dict[str, Any], float]]


@dataclass(frozen=True)
class Timed:
    """A sample in the cost model's own terms."""

    gemm: GemmSizes
    shapes: Sequence[Shape]
    ratios: Sequence[float]

    def estimates(self, fit: Constants) -> list[float]:
        return [estimate(self.gemm, shape, CHIP, fit) for shape in self.shapes]


def write(samples: Sequence[Sample]) -> None:
    FILE.write_bytes(msgspec.json.Encoder().encode_lines(samples))


def read(held_out: bool) -> list[Timed]:
    samples = msgspec.json.Decoder(Sample).decode_lines(FILE.read_bytes())
    return [_timed(sample) for sample in samples if sample.held_out == held_out]


def _timed(sample: Sample) -> Timed:
    (region,) = read_region(sample.region).regions
    shapes = [WarpgroupTiles(**parameters).shape for parameters, _ in sample.tiles]
    return Timed(WarpgroupTiles.match(region, CHIP).gemm, shapes, [ratio for _, ratio in sample.tiles])


def regret(samples: Sequence[Timed], fit: Constants) -> float:
    """How much longer the tile that the model picks takes than the fastest that was timed, on average."""
    picks = (
        min(zip(each.estimates(fit), each.ratios, strict=True))[1] / min(each.ratios) for each in samples
    )
    return geometric_mean(picks) - 1


def regret_of_chance(samples: Sequence[Timed]) -> float:
    """The same for a pick at random among the tiles that were timed."""
    return geometric_mean(geometric_mean(each.ratios) / min(each.ratios) for each in samples) - 1
