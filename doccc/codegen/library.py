"""Links a back end's objects, its weights and the C ABI into one shared library."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from doccc.codegen.cache import Cache, digest
from doccc.codegen.entry import EXPORTS, entry_source
from doccc.codegen.export import Export
from doccc.codegen.glibc import Stub
from doccc.codegen.header import describe, header_text
from doccc.codegen.linking import Blob, Data, link_arguments, write_data
from doccc.codegen.names import check_name, name_for
from doccc.codegen.state import state_blobs
from doccc.codegen.toolchain import Toolchain, Unit, run, scratch_folder
from doccc.errors import CompileError
from doccc.files import remove_abandoned_drafts, replacing_both
from doccc.ir.program import Signature
from doccc.options import TargetName
from doccc.runtime.metadata import APPENDIX_SECTION, REPORT_SECTION, SIGNATURE_SECTION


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
    fault_places: Sequence[str] = (),
    valid_values: dict[str, tuple[int, int]] | None = None,
    key: str | None = None,
    export: Export | None = None,
) -> None:
    """Write the library `output`, and its header beside it. On failure, the old files stay as they were.

    `objects` implement engine.h, and see each blob as `extern "C" const unsigned char SYMBOL[]`. With a
    `key`, both files also go into the cache, for `restore_library`. `fault_places` end the error messages of
    the engine's checks.
    """
    name = name_for(output) if name is None else check_name(name)
    export = export or Export(None, toolchain)
    record = describe(signature, name, target, toolchain.machine, archs)
    record = msgspec.structs.replace(record, valid_values=valid_values or {})
    entry = Unit(entry_source(signature, record, len(report["regions"]), fault_places))
    declarations, blobs = header_text(record), {**blobs, **state_blobs(signature)}
    sections = {SIGNATURE_SECTION: msgspec.json.encode(record), REPORT_SECTION: msgspec.json.encode(report)}
    sections |= {APPENDIX_SECTION: appendix} if appendix else {}
    with _publishing(output) as (header, library):
        header.write_text(declarations, encoding="utf-8")
        with scratch_folder() as folder, scratch_folder() as home:
            (built,) = export.record([entry], toolchain.build([entry], folder, cache))
            files = [built.path, *dict.fromkeys(objects)]
            data = write_data(home, blobs, sections, [f"{name}_{s}" for s in EXPORTS], toolchain.machine)
            prepare_link(data, toolchain, cache)
            inputs = [str(path.absolute()) for path in files]
            run([*toolchain.cxx, *link_arguments(output.name, inputs, data, Path(), str(library))], home)
            export.write(output, declarations, files, blobs, data)
        # From the drafts, since another build may replace `output` at any time.
        if key and library.stat().st_size < cache.limit // 4:
            cache.add_file(digest(key, "header"), header)
            cache.add_file(key, library)
        cache.trim()


def prepare_link(data: Data, toolchain: Toolchain, cache: Cache) -> None:
    """Take the steps of `data`. Every link has the same stubs, so those go through the cache."""

    def made(stub: Stub) -> bytes:
        run([*toolchain.cxx, *stub.arguments], data.folder, keep=list(stub.files))
        return (data.folder / stub.soname).read_bytes()

    for arguments in data.objects.values():
        run([*toolchain.cxx, *arguments], data.folder, keep=data.sources)
    for stub in data.stubs:
        key = digest(toolchain.cxx_version, *stub.arguments, *stub.files.values())
        (data.folder / stub.soname).write_bytes(cache.fetch(key, partial(made, stub)))


def restore_library(output: Path, cache: Cache, key: str) -> bool:
    """Write the library `output` and its header from the cache, if they are there."""
    declarations = cache.find(digest(key, "header"))
    with cache.opened(key) as code:
        if declarations is None or code is None:
            return False
        write_library(output, code, declarations)
    return True


def write_library(output: Path, code: BinaryIO, declarations: bytes) -> None:
    """Write a library that was linked before, and its header."""
    with _publishing(output) as (header, library), library.open("wb") as file:
        header.write_bytes(declarations)
        shutil.copyfileobj(code, file)
        mode = library.stat().st_mode
        library.chmod(mode | (mode & 0o444) >> 2)  # as the linker leaves it: readers may run it


@contextmanager
def _publishing(output: Path) -> Iterator[tuple[Path, Path]]:
    """Drafts of the header and the library."""
    remove_abandoned_drafts(output.parent)
    try:
        with replacing_both(output.absolute().with_suffix(".h"), output.absolute()) as drafts:
            yield drafts
    except OSError as error:
        raise CompileError(f"cannot write {output}: {error.strerror}") from error
