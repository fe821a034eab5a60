"""Times a library's regions in their steady state, and sets each beside the machine's limits."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from doccc.profile.energy import Energy, measure_energy
from doccc.profile.peaks import Peaks, Unknown, measure_peaks
from doccc.report.appendix import RegionListing, read_appendix
from doccc.runtime.formulas import value_of
from doccc.runtime.metadata import Metadata
from doccc.runtime.model import load
from doccc.runtime.timing import prepared_calls, repeat

_SECONDS = 1.0
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 5, 20
# The runs behind one measurement. A GPU's region is a small difference between two graphs' times.
_REPEATS = {"cpu": 3, "cuda": 10}


@dataclass(frozen=True)
class RegionProfile:
    """`of_peak` is the least time that the bound allows, over the time taken. Both are None if unknown."""

    id: int
    kind: str
    nodes: Sequence[str]
    seconds: float
    flops: int
    bytes: int
    bound: Literal["arithmetic", "memory"] | None
    of_peak: float | None


@dataclass(frozen=True)
class Profile:
    target: str
    dims: Mapping[str, int]
    regions: Sequence[RegionProfile]  # with their median times
    iterations: Sequence[Sequence[float]]  # the seconds of each region
    call_seconds: float  # the median, with the wait for the result
    peaks: Peaks | Unknown
    energy: Energy | Unknown

    @property
    def seconds(self) -> float:
        return sum(region.seconds for region in self.regions)

    def share(self, region: RegionProfile) -> float:
        return region.seconds / self.seconds if region.seconds else 0


def profile_library(metadata: Metadata, inputs: Sequence[NDArray[Any]]) -> Profile:
    target, listings = metadata.signature.target, read_appendix(metadata).regions
    with prepared_calls(metadata, inputs) as (dims, time_calls):
        repeat(time_calls, _SECONDS / 4, fewest=2)
        call_seconds = statistics.median(repeat(time_calls, _SECONDS / 2, _FEWEST_ITERATIONS))
        energy = measure_energy(target, time_calls, call_seconds)
    iterations = _steady_iterations(metadata, inputs)
    peaks = measure_peaks(target, dict.fromkeys(listing.arithmetic for listing in listings))
    regions = [
        region_profile(record, listing, dims, statistics.median(seconds), peaks)
        for record, listing, *seconds in zip(metadata.report()["regions"], listings, *iterations, strict=True)
    ]
    return Profile(target, dims, regions, iterations, call_seconds, peaks, energy)


def _steady_iterations(metadata: Metadata, inputs: Sequence[NDArray[Any]]) -> list[list[float]]:
    with load(metadata.path).functions[metadata.signature.function] as model:

        def measure() -> list[float]:
            return model._time_regions(*inputs, repeats=_REPEATS[model.target])

        repeat(measure, _SECONDS / 4, fewest=1)  # maps the weights, starts the threads and raises the clock
        return repeat(measure, _SECONDS, _FEWEST_ITERATIONS)[-_MOST_ITERATIONS:]


def region_profile(
    record: Mapping[str, Any],
    listing: RegionListing,
    dims: Mapping[str, int],
    seconds: float,
    peaks: Peaks | Unknown,
) -> RegionProfile:
    runs = 1 if listing.runs is None else value_of(listing.runs, dims)
    flops, size = runs * value_of(listing.flops, dims), runs * value_of(listing.bytes, dims)
    bound: Literal["arithmetic", "memory"] | None = None
    of_peak = None
    if isinstance(peaks, Peaks):
        computing, moving = flops / peaks.flops_per_second[listing.arithmetic], size / peaks.bytes_per_second
        bound = "arithmetic" if computing > moving else "memory"
        of_peak = max(computing, moving) / seconds if seconds and listing.runs is not None else None
    return RegionProfile(record["id"], record["kind"], record["nodes"], seconds, flops, size, bound, of_peak)
