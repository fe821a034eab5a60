"""A profile as a Chrome trace, which Perfetto and `doccc trace` read."""

from collections.abc import Iterator
from typing import Any

from doccc.profile.measure import Profile

TRACE_VERSION = 1
_GAP_NANOSECONDS = 1000  # around each iteration's regions, so that every viewer nests them in it


def chrome_trace(profile: Profile, name: str) -> dict[str, Any]:
    titles = {"process_name": name, "thread_name": profile.target}
    names = [{"ph": "M", "name": key, "pid": 1, "tid": 1, "args": {"name": t}} for key, t in titles.items()]
    return {
        "doccc": {"version": TRACE_VERSION, "target": profile.target, "dims": profile.dims},
        "displayTimeUnit": "ns",
        "traceEvents": [*names, *_events(profile)],
    }


def _events(profile: Profile) -> Iterator[dict[str, Any]]:
    """Regions lie end to end. The clock counts whole nanoseconds, so that rounding makes none overlap."""
    now = 0
    for iteration in profile.iterations:
        lengths = [round(seconds * 1e9) for seconds in iteration]
        yield _span("iteration", "user_annotation", now, sum(lengths) + 2 * _GAP_NANOSECONDS, {})
        now += _GAP_NANOSECONDS
        for region, length in zip(profile.regions, lengths, strict=True):
            name = " ".join((str(region.id), region.kind, *region.nodes[:1]))
            details = {
                "region": region.id,
                "nodes": region.nodes,
                "flops": region.flops,
                "bytes": region.bytes,
            }
            yield _span(name, "kernel", now, length, details)
            now += length
        now += 2 * _GAP_NANOSECONDS


def _span(name: str, category: str, start: int, length: int, details: dict[str, Any]) -> dict[str, Any]:
    place = {"pid": 1, "tid": 1, "ts": start / 1e3, "dur": length / 1e3}
    return {"ph": "X", "cat": category, "name": name, **place, "args": details}
