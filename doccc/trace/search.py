"""Finds a trace's iterations: from its annotations, or else from what repeats in its call tree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from doccc.errors import InputError
from doccc.trace.annotations import families
from doccc.trace.events import Kind, grouped
from doccc.trace.layers import Evidence, Judge, passes_by_pauses
from doccc.trace.runs import Calls
from doccc.trace.spans import Ints, Spans, disjoint, most_common
from doccc.trace.timeline import Timeline

#: A thread that launches less of the work than this is a helper, whose timing says nothing of iterations.
_HELPER_SHARE = 0.02
#: A trace with fewer of a model's operators than this, and no repetition, is not a model's run.
_SMALLEST_MODEL = 4
_REMEDY = "to be sure, annotate each step or record with with_stack=True"


@dataclass(frozen=True)
class Candidate:
    method: str
    marker: str | None  # The annotation or the call that marks an iteration.
    spans: Spans
    coverage: float
    evidence: Evidence
    doubt: str | None = None  # What the user should know before trusting it.


def find_iterations(timeline: Timeline, use_annotations: bool) -> Candidate:
    return _Search(timeline).best(use_annotations)


class _Search:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._judge = Judge(timeline)

    def best(self, use_annotations: bool) -> Candidate:
        steps, others = self._annotated() if use_annotations else ([], [])
        if steps:
            return _finest(steps, slack=0.2)
        repeated = list(self._repeated(_top_level_rows(self._timeline)))
        found = _choose(repeated)
        if found and found.evidence == Evidence.REPEATS and self._judge.may_be_layer(found.spans):
            found = self._passes_of(found, repeated)
        # Other annotations may mark only a part of each iteration, such as its forward pass.
        others = [other for other in others if other.coverage >= (0.9 * found.coverage if found else 0.5)]
        return _choose(others) or found or self._single_pass()

    def _passes_of(self, layer: Candidate, repeated: list[Candidate]) -> Candidate:
        """Settles repeats that may be a stack of identical layers, with no stem or head to mark a pass."""
        calls = [each for each in repeated if each.method == "repeated-call"]
        callers = [each for each in calls if len(each.spans) < len(layer.spans)]
        if callers := [each for each in callers if each.coverage >= 0.98 * layer.coverage]:
            return _finest(callers, slack=0.02)
        count = len(layer.spans)
        if passes := passes_by_pauses(layer.spans):
            doubt = f"only the host's pauses group {count} identical layers into {len(passes)} iterations"
            return replace(
                layer, method="repeated-run", marker=None, spans=passes, doubt=f"{doubt}; {_REMEDY}"
            )
        if self._judge.is_transformer_block(layer.spans):
            return self._whole(f"{count} identical transformer blocks are taken as one iteration; {_REMEDY}")
        return replace(layer, doubt=f"the {count} iterations may be a model's identical layers; {_REMEDY}")

    def _candidate(self, method: str, marker: str | None, spans: Spans) -> Candidate:
        return Candidate(method, marker, spans, self._timeline.coverage(spans), self._judge.evidence(spans))

    def _annotated(self) -> tuple[list[Candidate], list[Candidate]]:
        """The annotations that call themselves steps, and the others that repeat."""
        steps, others = [], []
        for name, spans, names_a_step, names_a_layer in families(self._timeline):
            if len(spans) < (1 if names_a_step else 2):
                continue
            candidate = self._candidate("annotations", name, spans)
            if name.startswith("ProfilerStep#") or (names_a_step and candidate.coverage >= 0.5):
                steps.append(candidate)
            elif len(spans) > 1 and candidate.evidence > (
                Evidence.REPEATS if names_a_layer else Evidence.LAYERS
            ):
                others.append(candidate)
        return steps, others

    def _repeated(self, rows: Ints) -> Iterator[Candidate]:
        events = self._timeline.events
        times = events.start[rows]
        work = self._timeline.device_time(disjoint(times, events.end[rows]))
        calls = Calls(_tokens(self._timeline, rows), work)
        for method, marker, spans in self._proposals(rows, calls):
            spans = self._timeline.without_idle(spans)
            if len(spans) < 2 or self._timeline.coverage(spans) < 0.1:
                continue
            candidate = self._candidate(method, marker, spans)
            if candidate.evidence > Evidence.REPEATS or (
                candidate.evidence == Evidence.REPEATS
                and candidate.coverage >= 0.5
                and _is_uniform(calls, *spans.bounds(times))
            ):
                yield candidate

    def _proposals(self, rows: Ints, calls: Calls) -> Iterator[tuple[str, str | None, Spans]]:
        timeline, events = self._timeline, self._timeline.events
        frames = timeline.searched & events.of_kind(Kind.FRAME)
        frames &= ~events.named(lambda name: name.startswith("<built-in"))  # These only wrap an operator.
        chosen = np.flatnonzero(frames)
        callers = events.name[chosen].astype(np.int64) * len(events.threads) + events.thread[chosen]
        for group in grouped(chosen, callers):
            if len(group) > 1:
                yield "repeated-call", events.names[events.name[group[0]]], events.spans(group)
        for first, last in calls.runs():
            yield "repeated-run", None, disjoint(events.start[rows[first]], events.end[rows[last - 1]])

    def _single_pass(self) -> Candidate:
        if len(self._judge.model_times) < _SMALLEST_MODEL:
            raise InputError(
                f"{self._timeline.path} has no repetition: no annotation marks a step, and no repeating "
                "calls carry half of its work; record several iterations, or annotate each step"
            )
        return self._whole("no repetition found but a model's layers, so the whole trace is one iteration")

    def _whole(self, doubt: str) -> Candidate:
        events, calls = self._timeline.events, self._timeline.searched
        whole = Spans(events.start[calls].min(keepdims=True), events.end[calls].max(keepdims=True) + 1)
        return replace(self._candidate("single-pass", None, whole), doubt=doubt)


def _choose(candidates: list[Candidate]) -> Candidate | None:
    """The candidate that covers the most device time, unless it only groups the passes of another.

    A request groups its tokens, and a log line every tenth step groups ten steps. Either covers a little
    more than the iterations themselves.
    """
    if not candidates:
        return None
    most = max(candidate.coverage for candidate in candidates)
    for evidence, slack in ((Evidence.TOKENS, 0.5), (Evidence.PASSES, 0.02)):
        close = [
            each for each in candidates if each.evidence == evidence and each.coverage >= most * (1 - slack)
        ]
        if close:
            return _finest(close, slack)
    return _finest(candidates, slack=0)


def _finest(candidates: list[Candidate], slack: float) -> Candidate:
    """Of the candidates within `slack` of the best coverage, the one with the most iterations."""
    least = max(candidate.coverage for candidate in candidates) * (1 - slack)
    close = [candidate for candidate in candidates if candidate.coverage >= least]
    return max(close, key=lambda candidate: (len(candidate.spans), candidate.coverage))


def _is_uniform(calls: Calls, first: Ints, last: Ints) -> bool:
    """Whether most repeats make the same calls, and the rest only make more, as a warm-up does."""
    prints = calls.fingerprints(first, last)
    usual = prints == most_common(prints)
    lengths = last - first
    return bool(2 * usual.sum() > len(usual) and lengths.min() == lengths[usual][0])


def _top_level_rows(timeline: Timeline) -> Ints:
    """The top of the call tree once plain Python calls are dissolved: modules, operators and launches.

    A loop's body is a run of these however it is divided into functions, and with no Python stacks too.
    """
    events = timeline.events
    share = np.bincount(events.thread[timeline.launch], timeline.work_duration, len(events.threads))
    busy = share >= _HELPER_SHARE * share.max()
    calls = timeline.is_module | (timeline.searched & ~events.of_kind(Kind.FRAME))
    if not timeline.on_device:
        calls &= timeline.is_module | timeline.is_kernel
    return events.outermost(np.flatnonzero(calls & busy[events.thread]).astype(np.int32))


def _tokens(timeline: Timeline, rows: Ints) -> Ints:
    """Calls are equal if their names are, and the shapes of their weights. A launch goes by its kernel."""
    events = timeline.events
    name = events.name.copy()
    bare = events.kind[timeline.launch] == Kind.RUNTIME
    launches, first = np.unique(timeline.launch[bare], return_index=True)
    name[launches] = events.name[timeline.work[bare][first]]
    weights: dict[tuple[int, ...], int] = {}
    weight = np.array([weights.setdefault(shape.weight, len(weights)) for shape in events.shapes])
    return np.asarray(weight[events.shape[rows]] * len(events.names) + name[rows])
