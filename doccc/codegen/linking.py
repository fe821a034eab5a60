"""The files and flags of a link, which a build and an exported Makefile share."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from doccc.ir.types import Array

# A file, or pieces at byte offsets with zeros between them. Pieces are taken one at a time.
Blob = Path | Iterable[tuple[int, bytes | bytearray | memoryview | Array]]

DATA_SOURCE, DATA_OBJECT, EXPORT_LIST = "data.s", "data.o", "exports.map"
ASSEMBLE_ARGUMENTS = ("-c", DATA_SOURCE, "-o", DATA_OBJECT)

_PAGE_BYTES = 4096
_LINK_FLAGS = ("-shared", "-static-libgcc", "-Wl,--as-needed,-z,defs,-z,noexecstack,-z,relro")
_SYSTEM_LIBRARIES = ("-lm", "-ldl", "-pthread")


def link_arguments(soname: str, objects: Sequence[str], data: Path, output: str) -> list[str]:
    """`data` is the folder that `write_data` filled, once it is assembled."""
    # -Xlinker passes the file's name whole, where -Wl would split it at commas.
    naming = [f"-Wl,--version-script={data / EXPORT_LIST}", "-Xlinker", f"-soname={soname}"]
    return [*_LINK_FLAGS, *naming, *objects, str(data / DATA_OBJECT), *_SYSTEM_LIBRARIES, "-o", output]


def blob_file(symbol: str) -> str:
    return f"{symbol}.blob"


def write_data(
    folder: Path,
    blobs: Mapping[str, Blob],
    sections: Mapping[str, bytes],
    exports: Iterable[str],
    machine: str,
) -> None:
    """Writes assembly that holds the blobs as hidden symbols, and the sections, which are never loaded."""
    (folder / EXPORT_LIST).write_text(
        f"{{ global: {' '.join(f'{name};' for name in exports)} local: *; }};\n"
    )
    lines = [f'.file "{DATA_SOURCE}"', '.section .note.GNU-stack, "", %progbits']
    for section, contents in sections.items():
        file = f"{section.lstrip('.')}.section"
        (folder / file).write_bytes(contents)
        lines += [f'.section {section}, "", %progbits', f'.incbin "{file}"']

    # Code reaches only 2 GB on x86-64. There the linker puts .lrodata after all else, and with the
    # largest blob last, the start of every blob stays in reach.
    lines.append('.section .lrodata, "al", %progbits' if machine == "x86_64" else ".section .rodata")
    sizes = {symbol: _write_blob(folder / blob_file(symbol), blob) for symbol, blob in blobs.items()}
    for symbol in sorted(sizes, key=sizes.__getitem__):
        lines += [
            f".balign {_PAGE_BYTES}",
            f".globl {symbol}",
            f".hidden {symbol}",
            f".type {symbol}, %object",
            f"{symbol}:",
            f'.incbin "{blob_file(symbol)}"',
            f".size {symbol}, . - {symbol}",
        ]
    (folder / DATA_SOURCE).write_text("\n".join(lines) + "\n")


def _write_blob(path: Path, blob: Blob) -> int:
    if isinstance(blob, Path):
        shutil.copyfile(blob, path)
    else:
        with path.open("wb") as file:
            for offset, piece in blob:
                file.seek(offset)
                # An array of bfloat16 has no buffer format, but its bytes do.
                file.write(np.ravel(piece).view(np.uint8).data if isinstance(piece, np.ndarray) else piece)
    return path.stat().st_size
