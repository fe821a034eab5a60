"""Tables for the terminal: a split's outcome, and kernel time per steady iteration."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from doccc.trace.analysis import Analysis
from doccc.trace.annotations import Phase


class Cost(NamedTuple):
    """The mean of one iteration."""

    microseconds: float = 0
    calls: float = 0


def kernel_costs(analysis: Analysis, chosen: Sequence[int]) -> dict[str, Cost]:
    """The cost of each kernel and transfer in the chosen iterations, by name."""
    if not chosen:
        return {}
    timeline, events = analysis.timeline, analysis.timeline.events
    inside = analysis.found.spans[np.array(chosen)].locate(timeline.work_time) >= 0
    names = events.name[timeline.work[inside]]
    calls = np.bincount(names) / len(chosen)
    microseconds = np.bincount(names, timeline.work_duration[inside]) / 1000 / len(chosen)
    return {events.names[i]: Cost(float(microseconds[i]), float(calls[i])) for i in np.flatnonzero(calls)}


def format_kernels(analyses: Sequence[Analysis]) -> str:
    """A table of one trace, or of two side by side. Phases differ too much to share a mean."""
    steady = [_steady_by_phase(analysis) for analysis in analyses]
    labels = ["A ", "B "] if len(analyses) > 1 else [""]
    lines = [
        f"{label}{analysis.timeline.path}: {len(analysis.steady)} of {len(analysis.iterations)} iterations "
        f"are steady ({analysis.found.method})"
        for label, analysis in zip(labels, analyses, strict=True)
    ]
    if all(len(each) == 1 for each in steady) and len({phase for each in steady for phase in each}) > 1:
        # One trace may not tell its phase; the two are still what the user asked to compare.
        steady = [{None: next(iter(each.values()))} for each in steady]
    for phase in ("decode", "prefill", None):
        if any(phase in each for each in steady):
            costs = [kernel_costs(a, each.get(phase, [])) for a, each in zip(analyses, steady, strict=True)]
            lines += ["", f"Per steady {phase + ' ' if phase else ''}iteration:", *_table(labels, costs)]
    return "\n".join(lines)


def _steady_by_phase(analysis: Analysis) -> dict[Phase | None, list[int]]:
    numbers: dict[Phase | None, list[int]] = {}
    for number in analysis.steady:
        numbers.setdefault(analysis.iterations[number].phase, []).append(number)
    return numbers


def _table(labels: list[str], costs: list[dict[str, Cost]]) -> list[str]:
    totals = [Cost(*map(sum, zip(*each.values(), strict=True))) for each in costs]
    compared = len(costs) > 1

    def row(name: str, values: Sequence[Cost | None]) -> list[str]:
        cells = []
        for value, total in zip(values, totals, strict=True):
            if value is None:
                cells += ["-"] * 3
            else:
                share = value.microseconds / (total.microseconds or 1)
                cells += [f"{value.microseconds:,.1f}", f"{share:.1%}", f"{round(value.calls, 2):g}"]
        if compared:
            a, b = values
            cells.append(f"{b.microseconds / a.microseconds:.2f}" if a and b and a.microseconds else "-")
        return [*cells, "".join(letter if letter.isprintable() else "?" for letter in name)]

    names = sorted(
        {name for each in costs for name in each},
        key=lambda name: (-max(each.get(name, Cost()).microseconds for each in costs), name),
    )
    heading = [label + column for label in labels for column in ("us", "share", "calls")]
    rows = [
        [*heading, *(["B/A"] if compared else []), "kernel"],
        *(row(name, [each.get(name) for each in costs]) for name in names),
        row("total", [total if each else None for total, each in zip(totals, costs, strict=True)]),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([*map(str.rjust, cells[:-1], widths), cells[-1]]) for cells in rows]


def format_split(summary: dict[str, Any]) -> str:
    iterations, steady = summary["iterations"], summary["steady"]
    phases = Counter(each["phase"] for each in iterations if each["phase"])
    counts = ", ".join(f"{count} {phase}" for phase, count in phases.items())
    marker = f" {summary['marker']!r}" if summary["marker"] else ""
    unit = summary["unit"]
    return "\n".join(
        [
            f"iterations: {len(iterations)}" + (f" ({counts})" if counts else ""),
            f"found by: {summary['method']}{marker}",
            f"steady: {steady['first']} to {steady['last']}",
            f"{unit}: {summary['kernels']}, of which {summary['kernels_outside']} outside any iteration",
        ]
    )
