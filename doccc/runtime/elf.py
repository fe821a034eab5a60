"""Reads the sections of a shared library without loading it."""

import os
import struct
from typing import BinaryIO

from doccc.errors import InputError

_MAGIC = b"\x7fELF"
_LITTLE_ENDIAN_64 = b"\x02\x01"
_HEADER = struct.Struct("<4s2s34xQ12xHH")  # magic, class and order, table offset, count, names' position
_SECTION = struct.Struct("<I20xQQ24x")  # name, offset, size


def read_sections(file: BinaryIO, prefix: str) -> dict[str, bytes]:
    """The contents of the sections whose names start with `prefix`.

    Linkers put the table of sections last, so a file that passes here has not been cut short.
    """
    length = os.fstat(file.fileno()).st_size

    def read(offset: int, size: int) -> bytes:
        if offset + size > length:
            raise InputError(f"{file.name} is cut short or damaged")
        file.seek(offset)
        return file.read(size)

    if file.read(len(_MAGIC)) != _MAGIC:
        raise InputError(f"{file.name} is not a shared library")
    _, kind, table, count, names_at = _HEADER.unpack(read(0, _HEADER.size))
    if kind != _LITTLE_ENDIAN_64 or names_at >= count:
        return {}
    sections = list(_SECTION.iter_unpack(read(table, count * _SECTION.size)))
    names = read(*sections[names_at][1:])
    named = {names[start:].partition(b"\0")[0].decode("latin-1"): place for start, *place in sections}
    return {name: read(*place) for name, place in named.items() if name.startswith(prefix)}
