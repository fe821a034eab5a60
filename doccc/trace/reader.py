"""Streams the events of a Chrome trace, holding one of them at a time."""

import codecs
import gzip
import json
import re
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedIOBase
from itertools import filterfalse, takewhile
from pathlib import Path
from typing import Any

import ijson

from doccc.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
_NOT_FINITE = re.compile(rb'": ?-?(?:inf|nan|Infinity|NaN)(?= *[,}])')


def read_events(path: Path, header: dict[str, Any]) -> Iterator[Any]:
    """Yields the trace's events, and puts its other top-level members into `header`.

    Fractions come as decimals, because a float cannot hold a timestamp to the nanosecond.
    """
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            zipped = file.peek(2).startswith(_GZIP_MAGIC)
            text = _Text(stack.enter_context(gzip.GzipFile(fileobj=file)) if zipped else file)
            yield from _events(path, text, header)
    except EOFError:
        raise InputError(f"{path} is cut off: its gzip stream ends early; copy or record it again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


class _Text:
    """A file as strict JSON in UTF-8.

    Profilers copy names unescaped, control characters and stray bytes included, and print the bandwidth
    of an instant copy as `inf`.
    """

    def __init__(self, file: BufferedIOBase) -> None:
        self._file = file
        start = file.read(4)
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(start))("replace")
        self._pending = self._decoder.decode(start).encode()
        self.empty = not start
        self.opens_json = self._pending.lstrip()[:1] in (b"", b"{", b"[")
        self.exhausted = False

    def read(self, size: int) -> bytes:
        if size == 0:
            return b""
        data = self._file.read(size)
        text = self._pending + self._decoder.decode(data).encode()
        # Stop after a comma, so that no number is divided between two reads.
        stop = (text.rfind(b",") + 1 if data else 0) or len(text)
        text, self._pending = text[:stop], text[stop:]
        self.exhausted = not text
        return _NOT_FINITE.sub(b'": null', text.translate(_CONTROLS_TO_SPACES))


def _events(path: Path, text: _Text, header: dict[str, Any]) -> Iterator[Any]:
    if text.empty:
        raise InputError(f"{path} is not a trace: the file is empty")
    latest: deque[tuple[str, str, Any]] = deque(maxlen=1)
    tokens = filterfalse(latest.append, ijson.parse(text))
    found = begun = False
    try:
        for prefix, token, value in tokens:
            if token == "start_array" and prefix in ("", "traceEvents"):
                found = True
                inside = takewhile((prefix, "end_array", None).__ne__, tokens)
                for event in ijson.items(inside, f"{prefix}.item".lstrip(".")):
                    begun = True
                    yield event
            elif token == "map_key" and prefix == "":
                begun = True
                if value != "traceEvents":
                    header[value] = next(ijson.items(tokens, value))
    except ijson.JSONError as error:
        if text.exhausted and ("item", "end_map", None) in latest:
            return  # The format lets a bare list of events stay open, so that a process may end at any time.
        if text.exhausted and text.opens_json:
            raise InputError(f"{path} is cut off: its JSON ends early; copy or record it again") from None
        if not begun:
            raise InputError(f"{path} is not a trace: it is neither JSON nor gzipped JSON") from None
        reason = " ".join(str(error).split()).partition(" (right here)")[0]
        raise InputError(f"{path} is damaged: {reason}") from None
    if not found:
        raise InputError(f'{path} is not a trace: its JSON has no list of "traceEvents"')
