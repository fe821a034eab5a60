"""Fit the tile model's constants to the samples, and print them with their regret. It needs no GPU.

New constants are worth taking only if they also do better on the samples that were held out.
"""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, astuple

import numpy as np
from scipy.optimize import least_squares

from doccc.backend_cuda.recipes.warpgroup_cost import FITTED, Constants
from doccc.ir.types import Array
from models.harness import tables
from models.tiles import samples
from models.tiles.samples import Timed, regret, regret_of_chance

_LAUNCH_CYCLES = 2500  # which every tile spends alike, and the model leaves out
_NOISE = 0.03  # of a ratio. A larger miss counts less than its square.


def fitted(timed: Sequence[Timed], start: Constants, pull: float) -> Constants:
    """Least squares on the logarithms of the ratios. `pull` keeps each constant near its `start`."""

    def constants(logarithms: Array) -> Constants:
        return Constants(*map(float, np.array(astuple(start)) * np.exp(logarithms)))

    def misses(logarithms: Array) -> Array:
        fit = constants(logarithms)
        return np.concatenate([*(_misses(each, fit) for each in timed), pull * _NOISE * logarithms])

    return constants(least_squares(misses, np.zeros(len(astuple(start))), loss="soft_l1", f_scale=_NOISE).x)


def _misses(sample: Timed, fit: Constants) -> Array:
    """The next region, which a ratio includes, is taken to last as long as the first tile."""
    cycles = np.array(sample.estimates(fit)) + _LAUNCH_CYCLES
    return np.asarray(np.log((cycles + cycles[0]) / (2 * cycles[0]) / sample.ratios)[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pull", type=float, default=2, help="towards the present constants")
    parts = samples.read(held_out=False), samples.read(held_out=True)
    new = fitted(parts[0], FITTED, parser.parse_args().pull)

    print(tables.header(["Constant", "Present", "New"]))
    for (name, present), value in zip(asdict(FITTED).items(), astuple(new), strict=True):
        print(tables.row([name, present, f"{value:.3g}"]))
    print(f"\n{tables.header(['Samples', 'Regions', 'Tiles', 'Regret: at random', 'Present', 'New'])}")
    for name, own in zip(("Fitted", "Held out"), parts, strict=True):
        regrets = regret_of_chance(own), regret(own, FITTED), regret(own, new)
        counts = len(own), sum(len(each.shapes) for each in own)
        print(tables.row([name, *counts, *(f"{each:.1%}" for each in regrets)]))
