"""Runs and times the proxy benchmark's libraries.

Each measurement has a process of its own. This module imports nothing of the compiler, so that such a process
starts quickly.
"""

import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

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
"""Over how many consecutive regions a schedule is timed.

On a GPU, a kernel that fills the chip can keep the next one from starting early, so that one counts too.
"""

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
    """A trial beside the baseline. The arrays have a row for each point, and a column for each region.

    `seconds` are the baseline's. `ratios` are the trial's times over the baseline's, for the span that
    starts at each region.
    """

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
    paths = [_file(libraries.joined) for libraries in (baseline, trial)]
    models = [load(path) for path in paths]
    sketches = _results_of(trial)  # with those loaded, a GPU's context is made only once
    times, ratios, wholes = [], [], []
    for shapes in baseline.joined.shapes:
        inputs, share = _inputs(models[0], shapes), seconds / len(baseline.joined.shapes)
        calls = _calls_in_a_turn(models[0], inputs)
        repeats = _GPU_REPEATS if models[0].target == "cuda" else calls
        turns = repeat(partial(_region_seconds, models, inputs, repeats), share, _FEWEST_TURNS)
        times.append(np.median(turns, axis=0)[0] + _TICK_SECONDS)
        before, after = over_spans(np.array(turns), SPANS[models[0].target]).swapaxes(0, 1)
        # A region that showed no time at all tells nothing.
        each_turn = np.divide(after, before, np.ones_like(after), where=after * before > 0)
        ratios.append(np.median(each_turn, axis=0))
        wholes.append(float(_whole_ratios(paths, inputs, calls, share)[0]) if times_whole else math.nan)
    whole_ratio = math.prod(wholes) ** (1 / len(wholes))
    return Comparison(np.array(times), np.array(ratios), whole_ratio, sketches)


def race(seconds: float, baseline: Libraries, *trials: Libraries) -> list[float]:
    """Each trial's whole time over the baseline's. They all take turns, and no result is checked."""
    paths, points = [_file(libraries.joined) for libraries in (baseline, *trials)], baseline.joined.shapes
    with load(paths[0]) as model:
        ratios = [
            _whole_ratios(paths, inputs, _calls_in_a_turn(model, inputs), seconds / len(points))
            for inputs in (_inputs(model, shapes) for shapes in points)
        ]
    return [geometric_mean(own) for own in zip(*ratios, strict=True)]


def over_spans(seconds: Array, span: int) -> Array:
    """Along the last axis, the sums of `span` regions from each one on."""
    sums = seconds.copy()
    for offset in range(1, span):
        sums[..., :-offset] += seconds[..., offset:]
    return sums


def _region_seconds(models: Sequence[Model], inputs: Sequence[Array], repeats: int) -> list[list[float]]:
    return [model._time_regions(*inputs, repeats=repeats) for model in models]


def _calls_in_a_turn(model: Model, inputs: Sequence[Array]) -> int:
    call = sum(model._time_regions(*inputs, repeats=2)) + _TICK_SECONDS
    return min(max(round(_TURN_SECONDS / call), _FEWEST_CALLS), _MOST_CALLS)


def _whole_ratios(paths: Sequence[Path], inputs: Sequence[Array], calls: int, seconds: float) -> Array:
    """The time of each library after the first, over the first's."""
    with ExitStack() as stack:
        timers = [stack.enter_context(prepared_calls(read_metadata(path), inputs))[1] for path in paths]

        def turn(timer: Callable[..., float]) -> float:
            timer()  # brings its own data back into the caches
            return timer(calls)

        turns = np.array(repeat(lambda: list(map(turn, timers)), seconds, _FEWEST_TURNS))
    return np.asarray(np.median(turns[:, 1:] / turns[:, :1], axis=0))


def _inputs(model: Model, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    pairs = zip(model.inputs, shapes, strict=True)
    return [noise(tensor.name, math.prod(shape), tensor.dtype).reshape(shape) for tensor, shape in pairs]


def _file(library: Library) -> Path:
    """The executor removes the temporary folder when this process ends."""
    if isinstance(library.code, Path):
        return library.code
    path = Path(tempfile.mkdtemp(), "trial.so")
    path.write_bytes(library.code)
    return path
