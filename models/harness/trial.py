"""One benchmark case inside its worker process: doccc and its peers, built, checked and timed in turn."""

import math
import sys
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

from doccc.runtime.timing import repeat
from models.harness.accuracy import TOLERANCES, Array, relative_error
from models.harness.cases import Case
from models.harness.pool import describe
from models.harness.regions import Ceilings, RegionTime, region_times

DOCCC = "doccc"

Engine = Callable[[], Any]
"""Runs the model once on the case's inputs, and returns its output."""


class Unavailable(Exception):
    """A peer cannot take part in this case; the message says why."""


@dataclass(frozen=True)
class Settings:
    front_end: str
    archs: tuple[str, ...]
    peers: tuple[str, ...]
    rounds: int
    threads: int | None
    build_threads: int


@dataclass
class Timing:
    """One engine's result: `seconds` for a call in each round, or else a `note` on why there are none."""

    seconds: list[float] = field(default_factory=list)
    error: float | None = None
    prepare_seconds: float | None = None
    note: str | None = None
    spelling: str | None = None


@dataclass
class Outcome:
    device: str
    weights: str
    engines: dict[str, Timing]
    tolerance: float
    host_seconds: float | None = None

    def ratio(self) -> float | None:
        """doccc's speed over that of the fastest peer that ran."""
        medians = {name: median(timing.seconds) for name, timing in self.engines.items() if timing.seconds}
        ours = medians.pop(DOCCC)
        return min(medians.values()) / ours if medians else None


class Trial(ABC):
    """The method, which is the same on both targets. A subclass loads the case and knows the device."""

    round_seconds: float
    pause_seconds: float
    profile_seconds = 5.0  # in several turns, since a GPU's clock moves under load

    device: str
    weights: str
    source: tuple[object, ...]
    inputs: tuple[Any, ...]
    reference: Array
    spellings: dict[str, Any]
    """What a peer loads, for each way of writing the model. It is timed in the one that it runs fastest."""

    def __init__(self, case: Case, settings: Settings) -> None:
        self.case = case
        self.settings = settings
        self.engines: dict[str, Engine] = {}
        self.timings: dict[str, Timing] = {}
        self.candidates: dict[str, list[tuple[Engine, Timing]]] = {}
        self.load()

    @abstractmethod
    def load(self) -> None:
        """Sets `weights`, `source`, `inputs`, `reference` and `spellings`."""

    @abstractmethod
    def make_peer(self, name: str, model: Any) -> Engine: ...

    @abstractmethod
    def seconds_per_call(self, engine: Engine, calls: int) -> float: ...

    @abstractmethod
    def ceilings(self) -> Ceilings: ...

    def to_numpy(self, output: Any) -> Any:
        return output

    def options(self) -> dict[str, Any]:
        """What doccc needs to be told, besides the case's target and precision."""
        return {}

    def tolerance(self) -> float:
        return TOLERANCES[self.case.precision]

    def host_seconds(self) -> float | None:
        """The time that doccc's call keeps the host busy, where the work itself runs elsewhere."""
        return None

    def prepare_doccc(self) -> Timing:
        self.engines[DOCCC], self.timings[DOCCC] = self._prepare(self.make_doccc)
        return self.timings[DOCCC]

    def prepare_peers(self) -> None:
        for name in self.settings.peers:
            try:
                self.candidates[name] = [
                    self._prepare(partial(self.make_peer, name, model), spelling)
                    for spelling, model in self.spellings.items()
                ]
            except Unavailable as reason:
                self.timings[name] = Timing(note=str(reason))
            except Exception as error:
                print(f"{self.case}, {name}: {traceback.format_exc()}", file=sys.stderr, flush=True)
                self.timings[name] = Timing(note=f"failed: {describe(error)}")

    def measure(self) -> Outcome:
        """Time the engines in turn, round after round, so that a drifting clock affects all alike."""
        for name, candidates in self.candidates.items():
            self.engines[name], self.timings[name] = self._fastest(candidates)
        calls = {name: self._calls_per_round(engine) for name, engine in self.engines.items()}
        for _ in range(self.settings.rounds):
            for name, engine in self.engines.items():
                time.sleep(self.pause_seconds)
                self.seconds_per_call(engine, math.ceil(calls[name] / 4))  # Wakes threads, fills caches.
                self.timings[name].seconds.append(self.seconds_per_call(engine, calls[name]))
        # A race may show only under sustained load, so the error is the worse of before and after.
        for name, engine in self.engines.items():
            self.timings[name].error = max(self.timings[name].error or 0.0, self._error(engine))
        return Outcome(self.device, self.weights, self.timings, self.tolerance(), self.host_seconds())

    def profile(self) -> tuple[list[RegionTime], Ceilings]:
        time.sleep(self.pause_seconds)
        turns = repeat(lambda: self.model._time_regions(*self.inputs, repeats=4), self.profile_seconds, 3)
        seconds = [median(own) for own in zip(*turns, strict=True)]
        time.sleep(self.pause_seconds)
        ceilings = self.ceilings()
        return region_times(self.model.report["regions"], seconds, ceilings), ceilings

    def make_doccc(self) -> Engine:
        import doccc

        library, settings = self.case.file("bench.so"), self.settings
        model = self.case.compile(
            *self.source, library=library, jobs=settings.build_threads, archs=settings.archs, **self.options()
        )
        if settings.threads:
            model.close()
            model = doccc.load(library, threads=settings.threads)
        self.model, inputs = model, self.inputs
        return lambda: model(*inputs)

    def _prepare(self, make: Callable[[], Engine], spelling: str | None = None) -> tuple[Engine, Timing]:
        start = time.perf_counter()
        engine = make()
        seconds = time.perf_counter() - start
        return engine, Timing(error=self._error(engine), prepare_seconds=seconds, spelling=spelling)

    def _fastest(self, candidates: list[tuple[Engine, Timing]]) -> tuple[Engine, Timing]:
        def least_seconds(candidate: tuple[Engine, Timing]) -> float:
            engine, _ = candidate
            calls = self._calls_per_round(engine)
            return min(self.seconds_per_call(engine, calls) for _ in range(3))

        return min(candidates, key=least_seconds) if len(candidates) > 1 else candidates[0]

    def _error(self, engine: Engine) -> float:
        return relative_error(self.to_numpy(engine()), self.reference)

    def _calls_per_round(self, engine: Engine) -> int:
        """From the best of a few tries, since one stall would leave a round too short to hide its start."""
        time.sleep(self.pause_seconds)
        least = min(self.seconds_per_call(engine, calls) for calls in (1, 2, 3))
        return max(3, round(self.round_seconds / least))
