"""The bytes of a library's file as they were when it was loaded, whatever has happened to its path since."""

import hashlib
import mmap
import os
import weakref
from functools import cached_property
from pathlib import Path
from typing import Any

import cffi

from doccc.errors import DeviceError, InputError
from doccc.runtime.metadata import Metadata

# Python's own mmap would keep a file descriptor open for each model, and a process has few of those.
_ffi = cffi.FFI()
_ffi.cdef("""
    intptr_t mmap(intptr_t address, size_t length, int protection, int flags, int descriptor, long offset);
    int munmap(intptr_t address, size_t length);
""")
_libc: Any = _ffi.dlopen(None)
_MAP_FAILED = -1

Stamp = tuple[int, int, int, int]
"""A file's device, inode, size and time of change."""


class Image:
    """A mapping of the file, which takes no memory until it is read."""

    def __init__(self, metadata: Metadata) -> None:
        self.path = metadata.path
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                address = _libc.mmap(0, status.st_size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from error
        if address == _MAP_FAILED:
            raise DeviceError(f"cannot load {self.path}: {os.strerror(_ffi.errno)}")
        weakref.finalize(self, _libc.munmap, address, status.st_size).atexit = False
        if status.st_ino != metadata.inode:
            raise InputError(f"{self.path} was replaced while it was being loaded: load it again")
        self.stamp = _stamp(status)
        self._data: Any = _ffi.buffer(_ffi.cast("char *", address), status.st_size)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._data).hexdigest()

    def contents(self) -> bytes:
        return bytes(self._data)

    def is_at(self, path: Path) -> bool:
        try:
            return _stamp(path.stat()) == self.stamp
        except OSError:
            return False


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
