"""What a trace's annotations say about its iterations and their phases."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from doccc.trace.events import Kind, grouped
from doccc.trace.spans import Ints, Spans
from doccc.trace.timeline import Timeline

Phase = Literal["prefill", "decode"]

_DETAILS = re.compile(r"\[.*?\]|\(.*?\)")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_STEP_WORDS = {"step", "iter", "iteration", "batch"}
_LAYER_WORDS = {"layer", "layers", "block", "blocks"}
# Inference servers count the requests of each phase in a step's name.
_REQUESTS = re.compile(r"context_(\d+).*generation_(\d+)")


class Family(NamedTuple):
    """Annotations whose names differ only in their numbers, their details or their phase."""

    name: str
    spans: Spans
    names_a_step: bool
    names_a_layer: bool


def families(timeline: Timeline) -> Iterator[Family]:
    events = timeline.events
    rows = annotation_rows(timeline)
    names, which = np.unique(events.name[rows], return_inverse=True)
    numbers: dict[str, int] = {}
    family = np.array([numbers.setdefault(_stem(events.names[name]), len(numbers)) for name in names])
    for members in grouped(rows, family[which]):
        name = events.names[events.name[members[0]]]
        words = _words(name)
        is_step = phase_named(name) is not None or not _STEP_WORDS.isdisjoint(words)
        spans = timeline.without_idle(events.spans(members))
        yield Family(name, spans, is_step and "optimizer" not in words, not _LAYER_WORDS.isdisjoint(words))


def annotation_rows(timeline: Timeline) -> Ints:
    """The annotations on the clock that the work is placed by."""
    rows = np.flatnonzero(timeline.events.of_kind(Kind.ANNOTATION))
    if len(rows) or timeline.has_launches:
        return rows
    return np.flatnonzero(timeline.events.of_kind(Kind.DEVICE_ANNOTATION))


def phase_named(name: str) -> Phase | None:
    """The phase that an annotation names. A step that does both counts as prefill."""
    if requests := _REQUESTS.search(name):
        return "prefill" if int(requests[1]) else "decode"
    words = _words(name)
    if "prefill" in words or "EXTEND" in name:
        return "prefill"
    return "decode" if "decode" in words else None


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _stem(name: str) -> str:
    stem = re.sub(r"\d+", "", _DETAILS.sub("", name)).strip(" _#:-")
    plain = set(_words(stem)) <= {"prefill", "decode", "token", *_STEP_WORDS}
    if plain and phase_named(stem):
        return "prefill or decode"
    return re.sub("(?i)prefill|decode", "prefill or decode", stem)
