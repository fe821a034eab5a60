"""Links a back end's objects, its weights and the C ABI into one shared library."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from doccc.codegen.cache import Cache, digest
from doccc.codegen.entry import EXPORTS, entry_source
from doccc.codegen.export import Export
from doccc.codegen.glibc import Stub
from doccc.codegen.header import describe_functions, header_text
from doccc.codegen.linking import Blob, Data, link_arguments, write_data
from doccc.codegen.names import check_name, name_for
from doccc.codegen.state import shared_state, state_blobs
from doccc.codegen.toolchain import Toolchain, Unit, run, scratch_folder
from doccc.errors import CompileError
from doccc.files import remove_abandoned_drafts, replacing_both
from doccc.ir.signature import Signature
from doccc.options import TargetName
from doccc.runtime.metadata import SignatureRecord, sections_of


@dataclass(frozen=True)
class Function:
    """What a library says of one function. `fault_places` end the error messages of the engine's checks."""

    signature: Signature
    report: Mapping[str, Any]
    appendix: bytes = b""
    fault_places: Sequence[str] = ()
    valid_values: dict[str, tuple[int, int]] = field(default_factory=dict)


def link_library(
    output: Path,
    *,
    name: str | None,
    target: TargetName,
    archs: Sequence[str],
    functions: Mapping[str, Function],
    objects: Sequence[Path],
    blobs: Mapping[str, Blob],
    toolchain: Toolchain,
    cache: Cache,
    sections: Mapping[str, bytes] | None = None,
    key: str | None = None,
    export: Export | None = None,
) -> None:
    """Write the library `output`, and its header beside it. On failure, the old files stay as they were.

    `objects` implement engine.h, and see each blob as `extern "C" const unsigned char SYMBOL[]`. With a
    `key`, both files also go into the cache, for `restore_library`. `sections` are more ELF sections.
    """
    name = name_for(output) if name is None else check_name(name)
    export = export or Export(None, toolchain)
    signatures = {title: function.signature for title, function in functions.items()}
    records = describe_functions(signatures, name, target, toolchain.machine, archs)
    most_regions = max(len(function.report["regions"]) for function in functions.values())
    fault_places = [place for function in functions.values() for place in function.fault_places]
    entry = Unit(entry_source(list(signatures.values()), records, most_regions, fault_places))
    declarations, blobs = header_text(records), {**blobs, **state_blobs(shared_state(signatures))}
    sections = {**_descriptions(records, functions.values()), **(sections or {})}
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


def _descriptions(records: Sequence[SignatureRecord], functions: Iterable[Function]) -> dict[str, bytes]:
    sections: dict[str, bytes] = {}
    for number, (record, function) in enumerate(zip(records, functions, strict=True)):
        signature = msgspec.json.encode(msgspec.structs.replace(record, valid_values=function.valid_values))
        contents = signature, msgspec.json.encode(function.report), function.appendix
        sections |= {name: data for name, data in zip(sections_of(number), contents, strict=True) if data}
    return sections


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
