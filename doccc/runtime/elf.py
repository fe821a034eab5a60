"""Reads the sections of a shared library without loading it."""

import os
import struct
from typing import BinaryIO

from doccc.errors import InputError

_MAGIC = b"\x7fELF"
_LITTLE_ENDIAN_64 = b"\x02\x01"
# Class and order; where the segments and the sections are listed; their counts; the section of names.
_HEADER = struct.Struct("<4x2s26xQQ8xH2xHH")
_SEGMENT = struct.Struct("<8xQ16xQ16x")  # offset, size
_SECTION = struct.Struct("<I20xQQ24x")  # name, offset, size


def read_sections(file: BinaryIO, prefix: str) -> dict[str, bytes]:
    """The contents of the sections whose names start with `prefix`. A file cut short is refused."""
    length = os.fstat(file.fileno()).st_size

    def require(offset: int, size: int) -> None:
        if offset + size > length:
            raise InputError(f"{file.name} is cut short or damaged")

    def read(offset: int, size: int) -> bytes:
        require(offset, size)
        file.seek(offset)
        return file.read(size)

    if file.read(len(_MAGIC)) != _MAGIC:
        raise InputError(f"{file.name} is not a shared library")
    kind, segments, table, segment_count, count, names_at = _HEADER.unpack(read(0, _HEADER.size))
    if kind != _LITTLE_ENDIAN_64 or names_at >= count:
        return {}
    for segment in _SEGMENT.iter_unpack(read(segments, segment_count * _SEGMENT.size)):
        require(*segment)  # linkers put the list of sections last, but tools that patch a library do not
    sections = list(_SECTION.iter_unpack(read(table, count * _SECTION.size)))
    names = read(*sections[names_at][1:])
    named = {names[start:].partition(b"\0")[0].decode("latin-1"): place for start, *place in sections}
    return {name: read(*place) for name, place in named.items() if name.startswith(prefix)}
