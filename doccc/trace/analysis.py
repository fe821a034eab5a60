"""From a trace file to its iterations."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doccc.trace.events import load_events
from doccc.trace.layers import Evidence
from doccc.trace.phases import batch_sizes, phases
from doccc.trace.search import Candidate, find_iterations
from doccc.trace.steady import Iteration, steady_window
from doccc.trace.timeline import Timeline


@dataclass(frozen=True)
class Analysis:
    timeline: Timeline
    found: Candidate
    iterations: list[Iteration]
    steady: range

    @property
    def notes(self) -> list[str]:
        """What the user should know before trusting the result."""
        notes = [self.found.doubt] if self.found.doubt else []
        told = any(each.phase or each.batch for each in self.iterations)
        if self.found.evidence == Evidence.TOKENS and not told:
            notes.append(
                "nothing tells prefill from decode; record with record_shapes=True, or annotate them"
            )
        return [f"{self.timeline.path}: {note}" for note in notes]


def analyse(path: Path, use_annotations: bool = True, keep: Callable[[Any], None] | None = None) -> Analysis:
    """Finds and describes a trace's iterations. `keep` sees each event as it is read."""
    timeline = Timeline(path, load_events(path, keep))
    found = find_iterations(timeline, use_annotations)
    spans = found.spans
    kernels = spans.count(timeline.work_time[timeline.is_kernel[timeline.work]])
    iterations = [
        Iteration(int(count), int(nanoseconds) / 1000, batch, phase)
        for count, nanoseconds, batch, phase in zip(
            kernels,
            timeline.device_time(spans),
            batch_sizes(timeline, spans),
            phases(timeline, spans, use_annotations),
            strict=True,
        )
    ]
    return Analysis(timeline, found, iterations, steady_window(iterations))
