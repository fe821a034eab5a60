"""Gives each iteration its batch size and, for a language model, its phase."""

import numpy as np

from doccc.trace.annotations import Phase, annotation_rows, phase_named
from doccc.trace.operators import Role
from doccc.trace.spans import Ints, Spans, most_common, running_total
from doccc.trace.timeline import Timeline


def batch_sizes(timeline: Timeline, spans: Spans) -> list[int | None]:
    """The most common leading dimension of each iteration's operators, memory operations aside."""
    events = timeline.events
    leading = np.array([shape.leading for shape in events.shapes])[events.shape]
    # An operator's helpers see its inputs folded, with batch and sequence as one dimension.
    rows = events.outermost_by_thread(np.flatnonzero(leading > 0))
    times = events.start[rows]
    first, last = spans.bounds(times)
    # From the backward pass on, most operators work on parameters.
    backward = np.append(timeline.times_of(Role.BACKWARD), np.iinfo(np.int64).max)
    forward_end = np.searchsorted(times, backward[np.searchsorted(backward, spans.start)])
    last = np.where(forward_end > first, np.minimum(forward_end, last), last)
    return [most_common(leading[rows[i:j]]) if j > i else None for i, j in zip(first, last, strict=True)]


def phases(timeline: Timeline, spans: Spans, use_annotations: bool) -> list[Phase | None]:
    """Each iteration's phase, from the first source that tells: annotations, shapes or kernels' names."""
    unknown: list[Phase | None] = [None] * len(spans)
    annotated = _from_annotations(timeline, spans) if use_annotations else unknown
    if len(timeline.times_of(Role.BACKWARD)):
        return annotated
    inferred = [
        shape or name
        for shape, name in zip(_from_shapes(timeline, spans), _from_names(timeline, spans), strict=True)
    ]
    # With no decode anywhere, a pass over many tokens is as likely an encoder's.
    if "decode" not in inferred + annotated:
        inferred = unknown
    return [told or found for told, found in zip(annotated, inferred, strict=True)]


def _from_annotations(timeline: Timeline, spans: Spans) -> list[Phase | None]:
    events = timeline.events
    rows = annotation_rows(timeline)
    named = {name: phase_named(events.names[name]) for name in np.unique(events.name[rows])}
    first, last = spans.bounds(timeline.work_time)

    def marked_work(phase: Phase) -> Ints:
        marks = events.spans(rows[np.isin(events.name[rows], [n for n in named if named[n] == phase])])
        total = running_total((marks.locate(timeline.work_time) >= 0).astype(np.int64))
        return total[last] - total[first]

    prefill, decode = marked_work("prefill"), marked_work("decode")
    # An iteration that decodes an image along the way is not a decode step.
    marked = 2 * (prefill + decode) > last - first
    return _label(list(marked & (prefill > 0)), list(marked))


def _from_shapes(timeline: Timeline, spans: Spans) -> list[Phase | None]:
    """Decode feeds each sequence one token, and prefill more."""
    events = timeline.events
    length = np.array([shape.length for shape in events.shapes])[events.shape]
    rows = events.outermost(np.flatnonzero(length > 0))
    first, last = spans.bounds(events.start[rows])
    tokens = np.where(last > first, np.append(length[rows], 0)[first], 0)
    # A recommender looks up single ids too, but neither attends nor samples.
    tokens[spans.count(timeline.times_of(Role.MIXER, Role.SOFTMAX, Role.SAMPLING)) == 0] = 0
    return _label(list(tokens > 1), list(tokens == 1))


def _from_names(timeline: Timeline, spans: Spans) -> list[Phase | None]:
    """A graph replay records no shapes, but servers have an attention kernel for each phase."""
    prefill, decode = (list(spans.count(timeline.times_of(role)) > 0) for role in (Role.PREFILL, Role.DECODE))
    return _label(prefill, decode)


def _label(prefill: list[bool], decode: list[bool]) -> list[Phase | None]:
    return ["prefill" if p else "decode" if d else None for p, d in zip(prefill, decode, strict=True)]
