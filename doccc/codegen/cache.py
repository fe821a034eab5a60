"""The build cache: bytes, found by a digest of everything that went into them."""

import hashlib
import io
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock
import platformdirs

from doccc.errors import CompileError, InputError
from doccc.files import remove_abandoned_drafts, replacing

_DEFAULT_LIMIT = "2GB"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?")
_ENTRIES = "build-v2"  # named for the format: a SHA-256 of the key and the payload, then the payload
_ENTRIES_OF_ANY_FORMAT = "build-v[0-9]*/???"
_PIECE_BYTES = 1 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: str | bytes) -> str:
    """A key for these parts, in this order."""
    hasher = hashlib.sha256()
    for part in parts:
        data = os.fsencode(part)
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


class Cache:
    """A folder of entries that any number of threads and processes may share."""

    def __init__(self, folder: Path | None = None, *, enabled: bool = True, limit: int | None = None) -> None:
        self.folder = folder or Path(
            os.environ.get("DOCCC_CACHE_DIR") or platformdirs.user_cache_dir("doccc")
        )
        self.enabled = enabled
        self.limit = _chosen_limit() if limit is None else limit

    def fetch(self, key: str, build: Callable[[], bytes]) -> bytes:
        """The entry for `key`, a `digest`. If it is missing or corrupt, `build` makes it."""
        if not self.enabled:
            return build()
        if (payload := self.find(key)) is not None:
            return payload
        # The lock only spares a second builder the work; the atomic write is what keeps entries whole.
        with self._writing(key) as entry, filelock.FileLock(entry.parent.with_suffix(".lock")):
            if (payload := self.find(key)) is None:
                payload = build()
                _write(entry, io.BytesIO(payload))
        return payload

    def find(self, key: str) -> bytes | None:
        """The entry for `key`, if it is there and whole."""
        with self.opened(key) as payload:
            return payload.read() if payload else None

    def add_file(self, key: str, path: Path) -> None:
        """Makes a copy of the file the entry for `key`, without holding it in memory."""
        if self.enabled:
            with self._writing(key) as entry, path.open("rb") as payload:
                _write(entry, payload)

    @contextmanager
    def opened(self, key: str) -> Iterator[BinaryIO | None]:
        """As `find`, but to be read piece by piece."""
        entry = self._entry(key)
        with ExitStack() as stack:
            payload = None
            with suppress(OSError):
                if self.enabled and _is_whole(key, file := stack.enter_context(entry.open("rb"))):
                    payload = file
                    os.utime(entry)  # marks it as lately used
            yield payload

    def size(self) -> int:
        return sum(status.st_size for _, status in self._entries())

    def trim(self) -> None:
        """Drop the entries that were used longest ago, until the rest fit the limit."""
        if not self.enabled:
            return
        remove_abandoned_drafts(self.folder, within=_ENTRIES_OF_ANY_FORMAT)
        kept = 0
        for entry, status in sorted(self._entries(), key=lambda pair: -pair[1].st_mtime_ns):
            kept += status.st_size
            if kept > self.limit:
                with suppress(OSError):  # a read-only cache still serves hits
                    entry.unlink()

    def clear(self) -> int:
        """Drop every entry, and nothing else that the folder holds. Returns the bytes freed."""
        remove_abandoned_drafts(self.folder, within=_ENTRIES_OF_ANY_FORMAT)
        entries = self._entries()
        for entry, _ in entries:
            entry.unlink(missing_ok=True)
        return sum(status.st_size for _, status in entries)

    def _entry(self, key: str) -> Path:
        return self.folder / _ENTRIES / key[:3] / key

    @contextmanager
    def _writing(self, key: str) -> Iterator[Path]:
        entry = self._entry(key)
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            yield entry
        except OSError as error:
            raise CompileError(
                f"cannot write to the cache in {self.folder}: {error.strerror}. "
                "Move it with DOCCC_CACHE_DIR, or build with --no-cache."
            ) from error

    def _entries(self) -> list[tuple[Path, os.stat_result]]:
        entries = []
        for entry in self.folder.glob(f"{_ENTRIES_OF_ANY_FORMAT}/[0-9a-f]*"):
            with suppress(FileNotFoundError):  # another process dropped it
                entries.append((entry, entry.stat()))
        return entries


def _chosen_limit() -> int:
    setting = os.environ.get("DOCCC_CACHE_SIZE") or _DEFAULT_LIMIT
    found = _SIZE.fullmatch(setting.strip().upper())
    if not found:
        raise InputError(f"DOCCC_CACHE_SIZE must be a size such as 500MB or 10GB, not {setting!r}")
    number, prefix, is_binary = found.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** " KMGT".index(prefix or " "))


def _checksum(key: str, payload: BinaryIO) -> bytes:
    """Of what is left to read, which it leaves to be read again."""
    start, hasher = payload.tell(), hashlib.sha256(key.encode())
    while piece := payload.read(_PIECE_BYTES):
        hasher.update(piece)
    payload.seek(start)
    return hasher.digest()


def _is_whole(key: str, entry: BinaryIO) -> bool:
    return entry.read(_CHECKSUM_BYTES) == _checksum(key, entry)


def _write(entry: Path, payload: BinaryIO) -> None:
    with replacing(entry) as draft, draft.open("wb") as file:
        file.write(_checksum(entry.name, payload))
        shutil.copyfileobj(payload, file)
