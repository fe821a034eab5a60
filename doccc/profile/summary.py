"""A profile in words and cells, for the terminal and for the page."""

from doccc.profile.energy import Energy
from doccc.profile.measure import Profile, RegionProfile
from doccc.profile.peaks import Peaks
from doccc.report.text import quantity


def totals(profile: Profile) -> list[tuple[str, str]]:
    sizes = "".join(f", {name}={size}" for name, size in profile.dims.items())
    count, peaks, energy = len(profile.iterations), profile.peaks, profile.energy
    lines = [
        ("call", f"{quantity(profile.call_seconds, 's')} on {profile.target}{sizes}"),
        ("regions", f"{quantity(profile.seconds, 's')} in all, by medians of {count} steady iterations"),
    ]
    if isinstance(peaks, Peaks):
        rates = [f"{quantity(rate, 'FLOP/s')} in {name}" for name, rate in peaks.flops_per_second.items()]
        lines.append(("peaks", ", ".join([*rates, quantity(peaks.bytes_per_second, "B/s")])))
    else:
        lines.append(("peaks", f"unknown: {peaks.reason}"))
    if isinstance(energy, Energy):
        figures = f"{quantity(energy.joules_per_call, 'J')} a call, at {quantity(energy.watts, 'W')}"
        lines.append(("energy", f"{figures} ({energy.meter})"))
    else:
        lines.append(("energy", f"unknown: {energy.reason}"))
    return lines


def figures(profile: Profile, region: RegionProfile) -> dict[str, str]:
    """A region's cells, by their columns' titles."""
    cells = {
        "time": quantity(region.seconds, "s"),
        "share": f"{profile.share(region):.1%}",
        "work": quantity(region.flops, "FLOP"),
        "traffic": quantity(region.bytes, "B"),
    }
    if region.bound:
        cells |= {
            "bound": region.bound,
            "of peak": "-" if region.of_peak is None else f"{region.of_peak:.0%}",
        }
    return cells
