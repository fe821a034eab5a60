"""A trace's events as columns of numbers: some 50 bytes an event, whatever its size in the file."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.trace.operators import Shape, shape_of
from doccc.trace.reader import read_events
from doccc.trace.spans import Ints, Mask, Spans, disjoint

NO_ID = -1


class Kind(IntEnum):
    OTHER = 0
    METADATA = 1
    ANNOTATION = 2
    FRAME = 3  # A Python call.
    OPERATOR = 4
    RUNTIME = 5  # A call of the device's API, such as a launch.
    KERNEL = 6
    TRANSFER = 7
    DEVICE_ANNOTATION = 8


_KINDS = {
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.FRAME,
    "gpu_user_annotation": Kind.DEVICE_ANNOTATION,
    "kernel": Kind.KERNEL,
    **dict.fromkeys(("cpu_op", "operator"), Kind.OPERATOR),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "hip_runtime", "xpu_runtime", "runtime"), Kind.RUNTIME),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.TRANSFER),
}
_LAUNCH_ARROWS = ("ac2g", "async_cpu_to_gpu", "async_gpu")


@dataclass(frozen=True)
class Events:
    """One row for each event, in the file's order. `name`, `thread` and `shape` index the lists below."""

    kind: Ints
    name: Ints
    thread: Ints
    shape: Ints
    start: Ints
    end: Ints
    correlation: Ints  # Shared by a launch and what it starts on the device.
    external: Ints  # Shared by an operator or an annotation and what it starts.
    names: list[str]
    threads: list[tuple[Hashable, Hashable]]  # (pid, tid)
    shapes: list[Shape]
    header: dict[str, Any]

    def of_kind(self, *kinds: Kind) -> Mask:
        return np.isin(self.kind, kinds)

    def named(self, test: Callable[[str], object]) -> Mask:
        passed = np.array([bool(test(name)) for name in self.names])
        return np.asarray(passed[self.name])

    def outermost(self, rows: Ints) -> Ints:
        """Those of `rows` that lie inside no other, in order of time, whatever their threads."""
        rows = rows[np.lexsort((-self.end[rows], self.start[rows]))]
        # By the midpoint, since rounded timestamps let a call outlast its caller a little.
        middle = self.start[rows] + (self.end[rows] - self.start[rows]) // 2
        keep = np.ones(len(rows), dtype=bool)
        keep[1:] = middle[1:] >= np.maximum.accumulate(self.end[rows])[:-1]
        return rows[keep]

    def outermost_by_thread(self, rows: Ints) -> Ints:
        """Those of `rows` that lie inside no other on their own thread, in order of time."""
        rows = np.concatenate([self.outermost(group) for group in grouped(rows, self.thread[rows])] or [rows])
        return rows[np.argsort(self.start[rows], kind="stable")]

    def spans(self, rows: Ints) -> Spans:
        """The time that `rows` take."""
        rows = self.outermost(rows)
        return disjoint(self.start[rows], self.end[rows])


def grouped(rows: Ints, keys: Ints) -> list[Ints]:
    """`rows`, divided by equal keys."""
    order = np.argsort(keys, kind="stable")
    return np.split(rows[order], np.flatnonzero(np.diff(keys[order])) + 1) if len(rows) else []


def load_events(path: Path, keep: Callable[[Any], None] | None = None) -> Events:
    """Reads a trace in one pass. `keep` sees each event whole."""
    header: dict[str, Any] = {}
    table = _Table()
    for number, event in enumerate(read_events(path, header), start=1):
        if not isinstance(event, dict) or "ph" not in event:
            raise InputError(f'{path} is not a trace: event {number} is not an object with a "ph"')
        try:
            table.add(event)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            raise InputError(
                f"{path} is damaged: event {number} ({event.get('name')!r}) lacks a valid time, thread or id"
            ) from None
        if keep:
            keep(event)
    if not table.kind:
        raise InputError(f"{path} holds no events")
    return table.finish(header)


def _nanoseconds(microseconds: Any) -> int:
    return int(Decimal(microseconds) * 1000)


class _Table:
    def __init__(self) -> None:
        self.kind = array("b")
        self.name, self.thread, self.shape = array("i"), array("i"), array("i")
        self.start, self.end, self.correlation, self.external = (array("q") for _ in range(4))
        self.names: dict[str, int] = {}
        self.threads: dict[tuple[Hashable, Hashable], int] = {}
        self.shapes = {Shape(): 0}
        self.unfinished: defaultdict[int, list[int]] = defaultdict(list)

    def add(self, event: dict[str, Any]) -> None:
        phase, name, args = event["ph"], str(event.get("name", "")), event.get("args") or {}
        category = str(event.get("cat", "")).lower()
        thread = self.threads.setdefault((event.get("pid"), event.get("tid")), len(self.threads))
        start = end = 0 if phase == "M" else _nanoseconds(event.get("ts", None if phase == "X" else 0))
        correlation = args.get("correlation", NO_ID)
        kind, shape = Kind.OTHER, 0
        if phase in ("X", "B"):
            kind = _KINDS.get(category, Kind.OTHER)
            end += max(_nanoseconds(event.get("dur", 0)), 0)
            if phase == "B":
                self.unfinished[thread].append(len(self.kind))
        elif phase == "E" and self.unfinished[thread]:
            begin = self.unfinished[thread].pop()
            self.end[begin] = end
            # An end goes wherever its beginning goes.
            start, correlation = self.start[begin], self.correlation[begin]
        elif phase == "M":
            kind = Kind.METADATA
        elif category in _LAUNCH_ARROWS:
            correlation = event.get("id", NO_ID)
        if kind == Kind.OPERATOR and name.startswith("ProfilerStep#"):  # As PyTorch 1 files its steps.
            kind = Kind.ANNOTATION
        elif kind == Kind.OPERATOR:
            shape = self.shapes.setdefault(shape_of(name, args.get("Input Dims")), len(self.shapes))

        self.kind.append(kind)
        self.name.append(self.names.setdefault(name, len(self.names)))
        self.thread.append(thread)
        self.shape.append(shape)
        self.start.append(start)
        self.end.append(end)
        self.correlation.append(int(correlation))
        self.external.append(int(args.get("External id") or NO_ID))

    def finish(self, header: dict[str, Any]) -> Events:
        return Events(
            kind=np.asarray(self.kind),
            name=np.asarray(self.name),
            thread=np.asarray(self.thread),
            shape=np.asarray(self.shape),
            start=np.asarray(self.start),
            end=np.asarray(self.end),
            correlation=np.asarray(self.correlation),
            external=np.asarray(self.external),
            names=list(self.names),
            threads=list(self.threads),
            shapes=list(self.shapes),
            header=header,
        )
