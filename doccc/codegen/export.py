"""`--emit-source`: sources, weights and a Makefile, which build the same library without doccc."""

import os
import platform
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from doccc.codegen.linking import Blob, Data, blob_file, link_arguments
from doccc.codegen.toolchain import INCLUDE, Built, Toolchain, Unit, headers_in
from doccc.errors import CompileError, InputError
from doccc.files import replacing

_MARK = "# Written by doccc."
_MAKEFILE, _SOURCES, _HEADERS, _DATA = map(Path, ("Makefile", "src", "include", "data"))
_CUDA_SETTINGS = (
    "NVCC ?= $(if $(CUDA_HOME),'$(CUDA_HOME)/bin/nvcc',nvcc)",
    "CUDA_INCLUDES ?= $(shell $(NVCC) --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^.. INCLUDES=//p')",
    "# nvcc takes its host compiler as one word.",
    "NVCC_HOST = $(if $(word 2,$(CXX)),,-ccbin $(CXX))",
)


class _Source(NamedTuple):
    """A unit, the folder that it lies in, and the file that make compiles it to."""

    unit: Unit
    home: Path
    product: Path


class Export:
    """It is shown each unit as that is built, and then the link. With no folder, it does nothing."""

    def __init__(self, folder: Path | None, toolchain: Toolchain) -> None:
        self._folder = folder
        self._toolchain = toolchain
        self._units: dict[Path, Unit] = {}
        if folder:
            _claim(folder)

    def record(self, units: Sequence[Unit], built: list[Built]) -> list[Built]:
        self._units.update((one.path, unit) for one, unit in zip(built, units, strict=True))
        return built

    def write(
        self, library: Path, header: str, objects: Sequence[Path], blobs: Mapping[str, Blob], data: Data
    ) -> None:
        """Takes the files of `data` out of their folder."""
        if not (folder := self._folder):
            return
        code = [
            _Source(self._units[path], _SOURCES / str(number), _SOURCES / str(number) / "unit.o")
            for number, path in enumerate(objects)
        ]
        kernels = [
            _Source(self._units[blob], _SOURCES / symbol, _DATA / blob_file(symbol))
            for symbol, blob in blobs.items()
            if isinstance(blob, Path) and blob in self._units
        ]
        sources = code + kernels
        made = [*(source.product for source in sources), *(_DATA / name for name in data.steps)]
        stored = sorted({_DATA / path.name for path in data.folder.iterdir()} - set(made))
        lines = [
            *self._settings(needs_cuda=any(map(self._needs_cuda, sources))),
            *_link_rules(library.name, [source.product for source in code], data, made),
            *_data_rules(data, [*stored, *(source.product for source in kernels)]),
            *(line for source in sources for line in self._unit_rule(source)),
        ]
        with _writing(folder):
            # Until the last step, make stops rather than build from a mix of old and new files.
            _write(folder / _MAKEFILE, f"{_MARK}\n$(error These files are not whole: export them again)\n")
            self._write_sources(folder, sources)
            (folder / _DATA).mkdir(exist_ok=True)
            for path in stored:
                shutil.move(data.folder / path.name, folder / path)
            _write(folder / library.with_suffix(".h").name, header)
            _write(folder / _MAKEFILE, "\n".join(lines) + "\n")

    def _write_sources(self, folder: Path, sources: Sequence[_Source]) -> None:
        includes = {INCLUDE, *(path for source in sources for path in source.unit.includes)}
        for include in (path for path in includes if not self._toolchain.is_toolkits(path)):
            for path in headers_in(include):
                _write(folder / _HEADERS / path.relative_to(include), path.read_text(encoding="utf-8"))
        for unit, home, _ in sources:
            _write(folder / home / unit.file_name, unit.source)

    def _needs_cuda(self, source: _Source) -> bool:
        return source.unit.language == "cuda" or any(map(self._toolchain.is_toolkits, source.unit.includes))

    def _settings(self, needs_cuda: bool) -> list[str]:
        machine = self._toolchain.machine
        return [
            f"{_MARK} `make` builds the library for {machine}, with CXX{' and NVCC' * needs_cuda}.",
            *(() if machine == platform.machine() else [f"CXX = {machine}-linux-gnu-g++"]),
            *(_CUDA_SETTINGS if needs_cuda else ()),
            f"HEADERS := $(shell find {_HEADERS} -type f)",
        ]

    def _unit_rule(self, source: _Source) -> list[str]:
        """Compilers write a source's name into their output, so each runs in its source's folder."""
        unit, home, product = source
        if unit.language == "cuda":
            compiler = "TMPDIR=. $(NVCC) $(NVCC_HOST)"
        else:
            compiler = "$(CXX) -c $(CUDA_INCLUDES)" if self._needs_cuda(source) else "$(CXX) -c"
        include, output = (os.path.relpath(path, home) for path in (_HEADERS, product))
        arguments = _words([*unit.all_flags, f"-I{include}", unit.file_name, "-o", output])
        return [
            "",
            f"{product}: {home / unit.file_name} $(HEADERS)",
            f"\tcd {home} && {compiler} {arguments}",
        ]


def _claim(folder: Path) -> None:
    """Refuses a folder in which an export would replace somebody else's files."""
    with _writing(folder, InputError):
        folder.mkdir(parents=True, exist_ok=True)
        makefile = folder / _MAKEFILE
        if makefile.is_file() and makefile.read_bytes().startswith(_MARK.encode()):
            return
        for name in (_MAKEFILE, _SOURCES, _HEADERS, _DATA):
            if os.path.lexists(folder / name):
                raise InputError(f"{folder / name} is not from doccc: write the sources to another folder")


def _link_rules(name: str, objects: Sequence[Path], data: Data, made: Sequence[Path]) -> list[str]:
    """The library's own name is no target, because make cannot spell every file's."""
    if "\n" in name:
        raise InputError(f"a Makefile cannot name the library {name!r}: leave out the line break")
    return [
        "",
        ".PHONY: library clean",
        ".DELETE_ON_ERROR:",
        "",
        f"library: {' '.join(map(str, made))}",
        f"\t$(CXX) {_words(link_arguments(name, [*map(str, objects)], data, _DATA, f'./{name}'))}",
        "",
        "clean:",
        f"\trm -f {_words([f'./{name}', *map(str, made)])}",
    ]


def _data_rules(data: Data, files: Iterable[Path]) -> Iterator[str]:
    yield from ("", f"DATA = {' '.join(map(str, files))}")
    for name, arguments in data.steps.items():
        yield f"{_DATA / name}: $(DATA)"
        yield f"\tcd {_DATA} && $(CXX) {_words(arguments)}"


def _words(arguments: Iterable[str]) -> str:
    """Quoted for the shell, and then for make."""
    return shlex.join(arguments).replace("$", "$$")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")


@contextmanager
def _writing(folder: Path, kind: type[Exception] = CompileError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write the sources to {folder}: {error.strerror}") from error
