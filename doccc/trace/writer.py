"""Writes iterations as traces of their own."""

import os
from array import array
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from doccc.trace.events import Kind
from doccc.trace.spans import Ints, Spans
from doccc.trace.timeline import Timeline

_ENCODER = msgspec.json.Encoder(decimal_format="number")
_DECODER = msgspec.json.Decoder(float_hook=Decimal)
_SEPARATOR = b",\n"
_BLOCK_BYTES = 1 << 22


class Spool:
    """The events' text, on disk, so that any of them can be copied out without parsing the trace again."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("q", [0])

    def add(self, event: Any) -> None:
        self._offsets.append(self._offsets[-1] + self._file.write(_SEPARATOR + _ENCODER.encode(event)))

    def text(self, rows: Ints) -> Iterator[bytes]:
        """The text of the events, each after a separator."""
        self._file.flush()
        offsets = np.asarray(self._offsets)
        first, last = rows[np.diff(rows, prepend=-2) != 1], rows[np.diff(rows, append=-2) != 1]
        for start, end in zip(offsets[first].tolist(), offsets[last + 1].tolist(), strict=True):
            for offset in range(start, end, _BLOCK_BYTES):
                yield os.pread(self._file.fileno(), min(_BLOCK_BYTES, end - offset), offset)

    def event(self, row: int) -> Any:
        start, end = self._offsets[row] + len(_SEPARATOR), self._offsets[row + 1]
        self._file.flush()
        return _DECODER.decode(os.pread(self._file.fileno(), end - start, start))


class Writer:
    """Gives each event to the one iteration that holds its host time.

    Python calls that reach across an iteration's edge are clipped to it, so that its stacks stay whole.
    """

    def __init__(self, timeline: Timeline, spans: Spans, spool: Spool) -> None:
        events = self._events = timeline.events
        self._spans, self._spool = spans, spool
        self._metadata = b"".join(spool.text(np.flatnonzero(events.of_kind(Kind.METADATA))))

        owner = spans.locate(timeline.time)
        frames = np.flatnonzero(events.of_kind(Kind.FRAME))
        crossing = frames[(owner[frames] < 0) | (events.end[frames] > spans.end[owner[frames]])]
        owner[crossing] = -1
        self._rows = np.argsort(owner, kind="stable")
        self._bounds = np.searchsorted(owner[self._rows], np.arange(len(spans) + 1))

        first = np.searchsorted(spans.end, events.start[crossing], side="right")
        last = np.searchsorted(spans.start, events.end[crossing])
        self._crossing = [array("q") for _ in range(len(spans))]
        for position in np.flatnonzero(last > first):
            for iteration in range(first[position], last[position]):
                self._crossing[iteration].append(crossing[position])

    def write(self, path: Path, iterations: Iterable[int]) -> None:
        with path.open("wb") as file:
            file.write(b"{")
            for key, value in self._events.header.items():
                file.write(_ENCODER.encode(key) + b":" + _ENCODER.encode(value) + _SEPARATOR)
            file.write(b'"traceEvents":[')
            blocks = filter(None, self._blocks(iterations))
            file.write(next(blocks, b"").removeprefix(b","))
            file.writelines(blocks)
            file.write(b"\n]}\n")

    def _blocks(self, iterations: Iterable[int]) -> Iterator[bytes]:
        yield self._metadata
        for iteration in iterations:
            for row in self._crossing[iteration]:
                yield _SEPARATOR + _ENCODER.encode(self._clipped(row, iteration))
            yield from self._spool.text(self._rows[self._bounds[iteration] : self._bounds[iteration + 1]])

    def _clipped(self, row: int, iteration: int) -> Any:
        start = int(max(self._events.start[row], self._spans.start[iteration]))
        end = int(min(self._events.end[row], self._spans.end[iteration]))
        return self._spool.event(row) | {"ph": "X", "ts": Decimal(start) / 1000, "dur": (end - start) / 1000}
