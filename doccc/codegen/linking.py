"""The files and flags of a link, which a build and an exported Makefile share."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from doccc.codegen.glibc import Stub, stubs_for
from doccc.ir.types import Array

# A file, or pieces at byte offsets with zeros between them. Pieces are taken one at a time.
Blob = Path | Iterable[tuple[int, bytes | bytearray | memoryview | Array]]

_PAGE_BYTES = 4096
_BYTES_IN_AN_OBJECT = 1 << 27  # the assembler and the linker each hold an object's section in memory
_LINK_FLAGS = (
    "-shared",
    "-static-libgcc",
    "-Wl,--as-needed,-z,defs,-z,noexecstack,-z,relro",
    "-Wl,--build-id=none",  # to hash the library, the linker would read all the weights into memory
)
_SYSTEM_LIBRARIES = ("-lm", "-ldl", "-pthread")

# Code reaches only 2 GB. So blobs lie after all else, with the largest last, which keeps the start of each
# in reach. On x86-64 the linker does that for .lrodata by itself.
_PLACEMENT = """SECTIONS {
  .lrodata ALIGN(CONSTANT(MAXPAGESIZE)) + (. & (CONSTANT(MAXPAGESIZE) - 1)) : { *(.lrodata) }
} INSERT AFTER .bss;
"""


@dataclass(frozen=True)
class Data:
    """What a link takes besides code, by the names of files in `folder`."""

    folder: Path
    sources: Sequence[str]  # assembly, in the order of the link
    scripts: Mapping[str, str]  # by the linker's option
    stubs: Sequence[Stub]

    @property
    def objects(self) -> dict[str, list[str]]:
        """What the sources assemble to, each with the compiler's arguments."""
        names = {source: f"{Path(source).stem}.o" for source in self.sources}
        return {name: ["-c", source, "-o", name] for source, name in names.items()}

    @property
    def steps(self) -> dict[str, list[str]]:
        """All the files to make before the link, in its order, each with the compiler's arguments."""
        return self.objects | {stub.soname: stub.arguments for stub in self.stubs}


def blob_file(symbol: str) -> str:
    return f"{symbol}.blob"


def link_arguments(soname: str, code: Sequence[str], data: Data, place: Path, output: str) -> list[str]:
    """`place` is where the linker finds what the steps of `data` made."""
    scripts = [f"-Wl,{option}={place / name}" for option, name in data.scripts.items()]
    objects = [*code, *(str(place / name) for name in data.steps)]
    # -Xlinker passes the file's name whole, where -Wl would split it at commas.
    return [
        *_LINK_FLAGS,
        *scripts,
        "-Xlinker",
        f"-soname={soname}",
        *objects,
        *_SYSTEM_LIBRARIES,
        "-o",
        output,
    ]


def write_data(
    folder: Path,
    blobs: Mapping[str, Blob],
    sections: Mapping[str, bytes],
    exports: Iterable[str],
    machine: str,
) -> Data:
    """Writes assembly that holds the blobs as hidden symbols, and the sections, which are never loaded."""
    scripts = {"--version-script": "exports.map"}
    (folder / "exports.map").write_text(f"{{ global: {' '.join(f'{s};' for s in exports)} local: *; }};\n")
    if machine != "x86_64":
        scripts["--script"] = "placement.ld"
        (folder / "placement.ld").write_text(_PLACEMENT)

    sizes = {symbol: _write_blob(folder / blob_file(symbol), blob) for symbol, blob in blobs.items()}
    bodies = _in_objects(sizes)
    for section, contents in sections.items():
        file = f"{section.lstrip('.')}.section"
        (folder / file).write_bytes(contents)
        bodies[0] += [f'.section {section}, "", %progbits', f'.incbin "{file}"']
    sources = [f"data{number}.s" for number in range(len(bodies))]
    for source, body in zip(sources, bodies, strict=True):
        head = [
            f'.file "{source}"',
            '.section .note.GNU-stack, "", %progbits',
            '.section .lrodata, "a", %progbits',
        ]
        (folder / source).write_text("\n".join([*head, *body]) + "\n")
    stubs = stubs_for(machine)
    for stub in stubs:
        for name, text in stub.files.items():
            (folder / name).write_text(text)
    return Data(folder, sources, scripts, stubs)


def _in_objects(sizes: Mapping[str, int]) -> list[list[str]]:
    """The assembly of each object. A large blob goes on in the next ones, which follow with no gap."""
    bodies: list[list[str]] = [[]]
    for symbol in sorted(sizes, key=sizes.__getitem__):
        size, file = sizes[symbol], blob_file(symbol)
        bodies[-1] += [
            f".balign {_PAGE_BYTES}",
            f".globl {symbol}",
            f".hidden {symbol}",
            f".type {symbol}, %object",
            f"{symbol}:",
        ]
        if size <= _BYTES_IN_AN_OBJECT:
            bodies[-1] += [f'.incbin "{file}"', f".size {symbol}, . - {symbol}"]
            continue
        parts = (
            f'.incbin "{file}", {start}, {min(size - start, _BYTES_IN_AN_OBJECT)}'
            for start in range(0, size, _BYTES_IN_AN_OBJECT)
        )
        bodies[-1] += [f".size {symbol}, {size}", next(parts)]
        bodies += ([part] for part in parts)
    return bodies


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
