"""The geometry of the page's timeline and roofline. A coordinate is a fraction of its plot."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from doccc.profile.measure import Profile
from doccc.profile.peaks import Peaks
from doccc.profile.summary import figures, totals
from doccc.report.text import quantity

_MOST_TIME_TICKS = 10
_LABELLED_POINTS = 6
_LABEL_ROOM = 0.06
_LEAST_RADIUS, _WHOLE_RADIUS = 3.5, 30  # pixels


@dataclass(frozen=True)
class _LogAxis:
    """From one power of ten to another."""

    low: int
    high: int

    @staticmethod
    def around(values: Iterable[float]) -> "_LogAxis":
        powers = [math.log10(value) for value in values]
        return _LogAxis(math.floor(min(powers) - 0.1), math.ceil(max(powers) + 0.1))

    def at(self, value: float) -> float:
        return (math.log10(value) - self.low) / (self.high - self.low)

    def ticks(self, unit: str) -> list[tuple[float, str]]:
        values = (10.0**power for power in range(self.low, self.high + 1))
        return [(self.at(value), quantity(value, unit) if unit else f"{value:g}") for value in values]


def page_parts(profile: Profile) -> dict[str, Any]:
    """What the page's template shows of a profile."""
    return {
        "totals": totals(profile),
        "figures": [figures(profile, region) for region in profile.regions],
        "timeline": _timeline(profile),
        "roofline": _roofline(profile, profile.peaks) if isinstance(profile.peaks, Peaks) else None,
    }


def _timeline(profile: Profile) -> dict[str, Any] | None:
    whole = profile.seconds
    if not whole:
        return None
    shares = [profile.share(region) for region in profile.regions]
    unit = 10.0 ** math.floor(math.log10(whole / _MOST_TIME_TICKS))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if whole / (unit * n) <= _MOST_TIME_TICKS)
    return {
        "bars": list(zip(profile.regions, accumulate(shares, initial=0), shares, strict=False)),
        "ticks": [(n * step / whole, quantity(n * step, "s")) for n in range(int(whole / step) + 1)],
    }


def _roofline(profile: Profile, peaks: Peaks) -> dict[str, Any] | None:
    """A region that computes nothing, or takes no time, has no place on logarithmic axes."""
    regions = [region for region in profile.regions if region.flops and region.bytes and region.seconds]
    if not regions:
        return None
    regions.sort(key=lambda region: -region.seconds)
    rates, bandwidth = peaks.flops_per_second, peaks.bytes_per_second
    across = _LogAxis.around(
        [*(r.flops / r.bytes for r in regions), *(r / bandwidth for r in rates.values())]
    )
    up = _LogAxis.around([*(region.flops / region.seconds for region in regions), *rates.values()])

    points: list[dict[str, Any]] = []
    for region in regions:
        x, y = across.at(region.flops / region.bytes), up.at(region.flops / region.seconds)
        labelled = [(point["x"], point["y"]) for point in points if point["is_labelled"]]
        has_room = all(math.dist((x, y), other) > _LABEL_ROOM for other in labelled)
        is_labelled = has_room and len(labelled) < _LABELLED_POINTS
        radius = round(max(_WHOLE_RADIUS * math.sqrt(profile.share(region)), _LEAST_RADIUS), 1)
        points.append({"region": region, "x": x, "y": y, "radius": radius, "is_labelled": is_labelled})

    start, top = max(10.0**across.low, 10.0**up.low / bandwidth), max(rates.values())
    return {
        "points": points,
        "slope": (across.at(start), up.at(start * bandwidth), across.at(top / bandwidth), up.at(top)),
        "bandwidth": quantity(bandwidth, "B/s"),
        "roofs": [
            (across.at(rate / bandwidth), up.at(rate), f"{name}: {quantity(rate, 'FLOP/s')}")
            for name, rate in rates.items()
        ],
        "x_ticks": across.ticks(""),
        "y_ticks": up.ticks("FLOP/s"),
    }
