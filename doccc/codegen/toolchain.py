"""Finds g++ and nvcc, and builds translation units with them, in parallel and through the cache."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import msgspec

from doccc.codegen.cache import Cache, digest
from doccc.errors import CompileError
from doccc.options import Progress

INCLUDE = Path(__file__).parent / "include"

# What lets a library do without the C++ runtime, export nothing by accident, and be unloaded.
CXX_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fno-exceptions", "-fno-rtti", "-fvisibility=hidden")
NVCC_FLAGS = ("-std=c++17",)

_VARIABLES_THAT_COMPILERS_READ = ("CPATH", "CPLUS_INCLUDE_PATH", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS")


@dataclass(frozen=True)
class Unit:
    """One source file to compile. It sees `includes`, and the headers that all back ends share.

    A C++ unit gives an object file; its flags follow CXX_FLAGS, and so override them. A CUDA unit's flags
    say what it gives (-cubin, -fatbin). Flags must name the chip: `native` would defeat the cache's key.
    """

    source: str
    language: Literal["c++", "cuda"] = "c++"
    flags: tuple[str, ...] = ()
    includes: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Built:
    """The file that a unit compiled to, and what the compiler printed."""

    path: Path
    stderr: str


def environment_digest() -> str:
    return digest(*(os.environ.get(name, "") for name in _VARIABLES_THAT_COMPILERS_READ))


def find_nvcc() -> Path | None:
    """nvcc from CUDA_HOME, else from PATH, else from NVIDIA's wheels, else from its usual folder."""
    if home := os.environ.get("CUDA_HOME"):
        folders = [Path(home, "bin")]
    else:
        wheels = [path for root in sys.path for path in sorted(Path(root).glob("nvidia/*/bin"), reverse=True)]
        folders = [*map(Path, os.get_exec_path()), *wheels, Path("/usr/local/cuda/bin")]
    found = shutil.which("nvcc", path=os.pathsep.join(map(str, folders)))
    return Path(found).absolute() if found else None


class Toolchain:
    """The compilers for one kind of machine, such as x86_64 or aarch64. Each is found when first needed."""

    def __init__(self, machine: str | None = None) -> None:
        self.machine = machine or platform.machine()

    @cached_property
    def cxx(self) -> tuple[str, ...]:
        """The C++ compiler's command: CXX if it builds for this toolchain's machine, or else g++."""
        native = self.machine == platform.machine()
        if words := shlex.split(os.environ.get("CXX", "")):
            command = (_locate(words[0], "CXX names it; correct or unset CXX"), *words[1:])
            if native or run([*command, "-dumpmachine"]).stdout.startswith(self.machine):
                return command
        if native:
            return (_locate("g++", "install it (apt install g++), or name another compiler in CXX"),)
        triple = f"{self.machine}-linux-gnu"
        package = f"g++-{triple.replace('_', '-')}"
        return (_locate(f"{triple}-g++", f"install it (apt install {package}), or name another in CXX"),)

    @cached_property
    def nvcc(self) -> Path:
        if nvcc := find_nvcc():
            return nvcc
        if home := os.environ.get("CUDA_HOME"):
            raise CompileError(f"nvcc was not found in CUDA_HOME ({home}): correct or unset CUDA_HOME")
        raise CompileError(
            "nvcc was not found: install the CUDA toolkit and set CUDA_HOME, or run "
            '`pip install "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"`'
        )

    @cached_property
    def cuda_include(self) -> Path:
        """The folder that holds cuda.h. nvcc is asked, because the one on PATH may be only a script."""
        plan = run([str(self.nvcc), "--dryrun", "-E", "-x", "cu", os.devnull]).stderr
        settings = [line for line in plan.splitlines() if line.startswith("#$ INCLUDES=")]
        words = [word for line in settings for word in shlex.split(line.partition("=")[2])]
        folders = [Path(word.removeprefix("-I")) for word in words if word.startswith("-I")]
        for folder in [*folders, self.nvcc.parent.parent / "include"]:
            if (folder / "cuda.h").is_file():
                return folder.resolve()
        raise CompileError(f"cuda.h was not found beside {self.nvcc}: install the CUDA runtime's headers")

    @cached_property
    def cxx_version(self) -> str:
        return run([*self.cxx, "--version"]).stdout + run([*self.cxx, "-dumpmachine"]).stdout

    @cached_property
    def nvcc_version(self) -> str:
        return run([str(self.nvcc), "--version"]).stdout

    def build(
        self,
        units: Sequence[Unit],
        folder: Path,
        cache: Cache,
        *,
        jobs: int | None = None,
        progress: Progress | None = None,
    ) -> list[Built]:
        """Compile `units` to files in `folder`, and return them in order. Equal units share one file."""
        folders = {include for unit in units for include in (INCLUDE, *unit.includes)}
        headers = {include: self._digest_headers(include) for include in folders}
        keys = [self._key(unit, headers) for unit in units]
        distinct = dict(zip(keys, units, strict=True))

        def build_one(key: str) -> Built:
            entry = cache.fetch(key, partial(self._compile, distinct[key]))
            output, stderr = msgspec.msgpack.decode(entry, type=tuple[bytes, str])
            path = folder / f"{key[:32]}.{'o' if distinct[key].language == 'c++' else 'bin'}"
            path.write_bytes(output)
            return Built(path, stderr)

        pool = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))
        try:
            futures = {key: pool.submit(build_one, key) for key in distinct}
            if progress:
                progress("build", 0, len(futures))
            for done, future in enumerate(as_completed(futures.values()), start=1):
                future.result()
                if progress:
                    progress("build", done, len(futures))
        finally:
            pool.shutdown(cancel_futures=True)
        cache.trim()
        return [futures[key].result() for key in keys]

    def _digest_headers(self, folder: Path) -> str:
        # The toolkit's thousands of headers change only with its version. No unit can name their folder
        # before `cuda_include` has been read, and a CPU build must not look for nvcc.
        if folder == vars(self).get("cuda_include"):
            return self.nvcc_version
        files = sorted(path for path in folder.rglob("*") if path.suffix in (".h", ".cuh", ".hpp", ".cc"))
        return digest(*(digest(str(path.relative_to(folder)), path.read_bytes()) for path in files))

    def _key(self, unit: Unit, headers: dict[Path, str]) -> str:
        return digest(
            unit.source,
            self.nvcc_version if unit.language == "cuda" else "",
            self.cxx_version,
            digest(*self.cxx[1:], *_flags(unit)),
            environment_digest(),
            *(headers[include] for include in (*unit.includes, INCLUDE)),
        )

    def _compile(self, unit: Unit) -> bytes:
        # Compilers write the names of files into their output, so every name that they see is relative.
        with tempfile.TemporaryDirectory(prefix="doccc-") as name:
            folder = Path(name)
            command = [*self._command(unit), *_flags(unit)]
            for position, include in enumerate((*unit.includes, INCLUDE)):
                (folder / f"include{position}").symlink_to(include.absolute())
                command.append(f"-Iinclude{position}")
            source = "unit.cu" if unit.language == "cuda" else "unit.cc"
            (folder / source).write_text(unit.source, encoding="utf-8")
            stderr = run([*command, source, "-o", "unit.out"], folder, keep=[source, "include*"]).stderr
            return msgspec.msgpack.encode(((folder / "unit.out").read_bytes(), stderr))

    def _command(self, unit: Unit) -> tuple[str, ...]:
        if unit.language == "c++":
            return (*self.cxx, "-c")
        # nvcc takes its host compiler as one word, which rules out a CXX such as `ccache g++`.
        return (str(self.nvcc), "-ccbin", self.cxx[0]) if len(self.cxx) == 1 else (str(self.nvcc),)


def run(
    command: Sequence[str], folder: Path | None = None, keep: Sequence[str] = ()
) -> subprocess.CompletedProcess[str]:
    """Run a compiler in `folder`. If it fails, its log is saved, with the files that match `keep`."""
    try:
        result = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode == 0:
        return result

    log = Path(tempfile.mkdtemp(prefix="doccc-failed-")) / "build.log"
    output = result.stdout + result.stderr
    log.write_text(f"{shlex.join(command)}\n\n{output}", encoding="utf-8", errors="replace")
    for path in (path for pattern in keep if folder for path in folder.glob(pattern)):
        shutil.copy(path, log.parent / path.name, follow_symlinks=False)
    lines = output.splitlines() or [f"exit status {result.returncode}"]
    cause = next((line for line in lines if "error" in line or "undefined" in line), lines[0])
    raise CompileError(f"{Path(command[0]).name} failed: {cause.strip()}\nThe whole log is in {log}")


def _flags(unit: Unit) -> tuple[str, ...]:
    return (*(NVCC_FLAGS if unit.language == "cuda" else CXX_FLAGS), *unit.flags)


def _locate(program: str, advice: str) -> str:
    found = shutil.which(program)
    if found is None:
        raise CompileError(f"{program} was not found: {advice}")
    return str(Path(found).absolute())
