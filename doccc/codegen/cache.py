"""The build cache: bytes, found by a digest of everything that went into them."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock
import platformdirs

from doccc.errors import CompileError, InputError
from doccc.files import remove_abandoned_drafts, replacing

_DEFAULT_LIMIT = "2GB"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?")
_ENTRIES = "build-v1"  # named for the format: a SHA-256 of the key and the payload, then the payload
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
        entry = self._entry(key)
        if (payload := _read(entry)) is not None:
            return payload
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            # The lock only spares a second builder the work; the atomic write is what keeps entries whole.
            with filelock.FileLock(entry.parent.with_suffix(".lock")):
                if (payload := _read(entry)) is None:
                    payload = build()
                    with replacing(entry) as draft:
                        draft.write_bytes(_checksum(key, payload) + payload)
        except OSError as error:
            raise CompileError(
                f"cannot write to the cache in {self.folder}: {error.strerror}. "
                "Move it with DOCCC_CACHE_DIR, or build with --no-cache."
            ) from error
        return payload

    def find(self, key: str) -> bytes | None:
        """The entry for `key`, if it is there and whole."""
        return _read(self._entry(key)) if self.enabled else None

    def size(self) -> int:
        return sum(status.st_size for _, status in self._entries())

    def trim(self) -> None:
        """Drop the entries that were used longest ago, until the rest fit the limit."""
        if not self.enabled:
            return
        remove_abandoned_drafts(self.folder / _ENTRIES, within="*")
        kept = 0
        for entry, status in sorted(self._entries(), key=lambda pair: -pair[1].st_mtime_ns):
            kept += status.st_size
            if kept > self.limit:
                with suppress(OSError):  # a read-only cache still serves hits
                    entry.unlink()

    def clear(self) -> int:
        """Drop every entry, and nothing else that the folder holds. Returns the bytes freed."""
        remove_abandoned_drafts(self.folder / _ENTRIES, within="*")
        entries = self._entries()
        for entry, _ in entries:
            entry.unlink(missing_ok=True)
        return sum(status.st_size for _, status in entries)

    def _entry(self, key: str) -> Path:
        return self.folder / _ENTRIES / key[:3] / key

    def _entries(self) -> list[tuple[Path, os.stat_result]]:
        entries = []
        for entry in (self.folder / _ENTRIES).glob("*/[0-9a-f]*"):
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


def _checksum(key: str, payload: bytes) -> bytes:
    return bytes.fromhex(digest(key, payload))


def _read(entry: Path) -> bytes | None:
    try:
        data = entry.read_bytes()
    except OSError:
        return None
    checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if checksum != _checksum(entry.name, payload):
        return None
    with suppress(OSError):
        os.utime(entry)  # marks it as lately used
    return payload
