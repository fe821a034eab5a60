"""Links a back end's objects, its weights and the C ABI into one shared library."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from doccc.codegen.cache import Cache
from doccc.codegen.entry import EXPORTS, entry_source
from doccc.codegen.header import describe, header_text
from doccc.codegen.names import check_name, name_for
from doccc.codegen.toolchain import Toolchain, Unit, run
from doccc.errors import CompileError
from doccc.files import replacing
from doccc.ir.program import Signature
from doccc.ir.types import Array
from doccc.options import TargetName
from doccc.runtime.metadata import APPENDIX_SECTION, REPORT_SECTION, SIGNATURE_SECTION

# A file, or pieces at byte offsets with zeros between them. Pieces are taken one at a time.
Blob = Path | Iterable[tuple[int, bytes | bytearray | memoryview | Array]]

_PAGE_BYTES = 4096
_LINK_FLAGS = ("-shared", "-static-libgcc", "-Wl,--as-needed,-z,defs,-z,noexecstack,-z,relro")
_SYSTEM_LIBRARIES = ("-lm", "-ldl", "-pthread")


def link_library(
    output: Path,
    *,
    name: str | None,
    target: TargetName,
    archs: Sequence[str],
    signature: Signature,
    report: Mapping[str, Any],
    objects: Sequence[Path],
    blobs: Mapping[str, Blob],
    toolchain: Toolchain,
    cache: Cache,
    appendix: bytes = b"",
) -> None:
    """Write the library `output`, and its header beside it. On failure, the old files stay as they were.

    `objects` implement engine.h, and see each blob as `extern "C" const unsigned char SYMBOL[]`.
    """
    name = name_for(output) if name is None else check_name(name)
    record = describe(signature, name, target, toolchain.machine, archs)
    entry = Unit(entry_source(signature, record, len(report["regions"])))
    sections = {SIGNATURE_SECTION: msgspec.json.encode(record), REPORT_SECTION: msgspec.json.encode(report)}
    sections |= {APPENDIX_SECTION: appendix} if appendix else {}
    exports = " ".join(f"{name}_{suffix};" for suffix in EXPORTS)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="doccc-") as temporary,
            replacing(output.absolute()) as library,
            replacing(output.with_suffix(".h")) as header,
        ):
            folder = Path(temporary)
            header.write_text(header_text(record), encoding="utf-8")
            (folder / "exports.map").write_text(f"{{ global: {exports} local: *; }};\n")
            (built,) = toolchain.build([entry], folder, cache)
            data = _assemble(folder, blobs, sections, toolchain)
            inputs = [str(path.absolute()) for path in (built.path, *dict.fromkeys(objects), data)]
            # -Xlinker passes the file's name whole, where -Wl would split it at commas.
            naming = ["-Wl,--version-script=exports.map", "-Xlinker", f"-soname={output.name}"]
            run(
                [*toolchain.cxx, *_LINK_FLAGS, *naming, *inputs, *_SYSTEM_LIBRARIES, "-o", str(library)],
                folder,
            )
    except OSError as error:
        raise CompileError(f"cannot write {output}: {error.strerror}") from error


def _assemble(
    folder: Path, blobs: Mapping[str, Blob], sections: Mapping[str, bytes], toolchain: Toolchain
) -> Path:
    """An object file that holds the blobs as hidden symbols, and the sections, which are never loaded."""
    lines = ['.file "data.s"', '.section .note.GNU-stack, "", %progbits']
    for section, contents in sections.items():
        (folder / section).write_bytes(contents)
        lines += [f'.section {section}, "", %progbits', f'.incbin "{section}"']

    # Code reaches only 2 GB on x86-64. There the linker puts .lrodata after all else, and with the
    # largest blob last, the start of every blob stays in reach.
    lines.append(
        '.section .lrodata, "al", %progbits' if toolchain.machine == "x86_64" else ".section .rodata"
    )
    sizes = {symbol: _write_blob(folder / f"{symbol}.blob", blob) for symbol, blob in blobs.items()}
    for symbol in sorted(sizes, key=sizes.__getitem__):
        lines += [
            f".balign {_PAGE_BYTES}",
            f".globl {symbol}",
            f".hidden {symbol}",
            f".type {symbol}, %object",
        ]
        lines += [f"{symbol}:", f'.incbin "{symbol}.blob"', f".size {symbol}, {sizes[symbol]}"]

    (folder / "data.s").write_text("\n".join(lines) + "\n")
    run([*toolchain.cxx, "-c", "data.s", "-o", "data.o"], folder, keep=["data.s"])
    return folder / "data.o"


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
