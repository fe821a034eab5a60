"""The tasks that run a rehearsal's libraries. They import nothing of the compiler, and so start quickly."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from doccc.ir.types import Array
from doccc.runtime.metadata import read_metadata
from doccc.runtime.model import Model, load
from doccc.runtime.timing import prepared_calls, repeat
from doccc.tuner.noise import noise, sketch

_TURN_SECONDS = 0.02  # one library's turn, before the other has its own
_FEWEST_CALLS, _MOST_CALLS = 2, 50
_GPU_REPEATS = 4  # a GPU replays graphs for each region, so each repeat is many calls
_FEWEST_TURNS = 5
_TICK_SECONDS = 1e-7

SPANS = {"cpu": 1, "cuda": 2}
"""Over how many regions a schedule is judged. A GPU's kernel decides how early the next one can start."""

Sketches = dict[tuple[int, str], Array]
"""By the point at which they were taken, and the name of the output."""


@dataclass(frozen=True)
class Library:
    """A file, or its contents where machines share none. `shapes` has its inputs' at each point."""

    code: Path | bytes
    shapes: Sequence[Sequence[tuple[int, ...]]]


@dataclass(frozen=True)
class Libraries:
    joined: Library
    apart: Library


@dataclass(frozen=True)
class Comparison:
    """By point and by region: the baseline's seconds, and the trial's time over it for the region's span."""

    seconds: Array
    ratios: Array
    whole_ratio: float
    sketches: Sketches


def _results_of(libraries: Libraries) -> Sketches:
    sketches: Sketches = {}
    with load(_file(libraries.apart)) as model:
        for point, shapes in enumerate(libraries.apart.shapes):
            outputs = model.run(
                {t.name: x for t, x in zip(model.inputs, _inputs(model, shapes), strict=True)}
            )
            sketches |= {(point, name): sketch(values) for name, values in outputs.items()}
    return sketches


def compare(baseline: Libraries, trial: Libraries, seconds: float, times_whole: bool) -> Comparison:
    """The two take turns, so that whatever else the machine does falls on both."""
    models = [load(_file(libraries.joined)) for libraries in (baseline, trial)]
    sketches = _results_of(trial)  # with those loaded, a GPU's context is made only once
    times, ratios, wholes = [], [], []
    for shapes in baseline.joined.shapes:
        inputs, share = _inputs(models[0], shapes), seconds / len(baseline.joined.shapes)
        call = sum(models[0]._time_regions(*inputs, repeats=2)) + _TICK_SECONDS
        calls = min(max(round(_TURN_SECONDS / call), _FEWEST_CALLS), _MOST_CALLS)
        repeats = _GPU_REPEATS if models[0].target == "cuda" else calls
        turns = repeat(partial(_region_seconds, models, inputs, repeats), share, _FEWEST_TURNS)
        times.append(np.median(turns, axis=0)[0] + _TICK_SECONDS)
        before, after = over_spans(np.array(turns), SPANS[models[0].target]).swapaxes(0, 1)
        # A region that showed no time at all tells nothing.
        ratios.append(
            np.median(np.divide(after, before, np.ones_like(after), where=after * before > 0), axis=0)
        )
        wholes.append(_whole_ratio(models, inputs, calls, share) if times_whole else math.nan)
    return Comparison(np.array(times), np.array(ratios), math.prod(wholes) ** (1 / len(wholes)), sketches)


def over_spans(seconds: Array, span: int) -> Array:
    """Along the last axis, the sums of `span` regions from each one on."""
    sums = seconds.copy()
    for offset in range(1, span):
        sums[..., :-offset] += seconds[..., offset:]
    return sums


def _region_seconds(models: Sequence[Model], inputs: Sequence[Array], repeats: int) -> list[list[float]]:
    return [model._time_regions(*inputs, repeats=repeats) for model in models]


def _whole_ratio(models: Sequence[Model], inputs: Sequence[Array], calls: int, seconds: float) -> float:
    first, second = (prepared_calls(read_metadata(model.path), inputs) for model in models)
    with first as (_, time_baseline), second as (_, time_trial):

        def turn() -> float:
            # Each one's first call brings its own data back into the caches.
            _, before, _, after = time_baseline(), time_baseline(calls), time_trial(), time_trial(calls)
            return after / before

        return float(np.median(repeat(turn, seconds, _FEWEST_TURNS)))


def _inputs(model: Model, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    pairs = zip(model.inputs, shapes, strict=True)
    return [noise(tensor.name, math.prod(shape), tensor.dtype).reshape(shape) for tensor, shape in pairs]


def _file(library: Library) -> Path:
    """A task's temporary folder goes when the task ends."""
    if isinstance(library.code, Path):
        return library.code
    path = Path(tempfile.mkdtemp(), "trial.so")
    path.write_bytes(library.code)
    return path
