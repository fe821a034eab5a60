"""Finds g++ and nvcc, and builds translation units with them, in parallel and through the cache."""

import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import msgspec

from doccc.codegen.cache import Cache, digest
from doccc.cores import usable_cores
from doccc.errors import CompileError
from doccc.options import Progress

INCLUDE = Path(__file__).parent / "include"

# What lets a library do without the C++ runtime, export nothing by accident, and be unloaded.
CXX_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fno-exceptions", "-fno-rtti", "-fvisibility=hidden")
NVCC_FLAGS = ("-std=c++17",)

_CAUSE = re.compile("error|undefined|No space left", re.IGNORECASE)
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

    @property
    def file_name(self) -> str:
        return "unit.cu" if self.language == "cuda" else "unit.cc"

    @property
    def all_flags(self) -> tuple[str, ...]:
        return (*(NVCC_FLAGS if self.language == "cuda" else CXX_FLAGS), *self.flags)


@dataclass(frozen=True)
class Built:
    """The file that a unit compiled to, and what the compiler printed."""

    path: Path
    stderr: str


def environment_digest() -> str:
    return digest(*(os.environ.get(name, "") for name in _VARIABLES_THAT_COMPILERS_READ))


def headers_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in (".h", ".cuh", ".hpp", ".cc"))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, which is blamed for whatever the block cannot write."""
    try:
        with tempfile.TemporaryDirectory(prefix="doccc-") as name:
            yield Path(name)
    except OSError as error:
        raise CompileError(
            f"cannot write temporary files: {error.strerror}. Make room for them, or move them with TMPDIR."
        ) from error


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
        if words := _command_in(os.environ.get("CXX", "")):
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

    def require_release(self, oldest_gcc: int, oldest_clang: int) -> None:
        is_clang = "clang" in self.cxx_version
        name, oldest = ("clang", oldest_clang) if is_clang else ("g++", oldest_gcc)
        release = run([*self.cxx, "-dumpversion"]).stdout.strip()
        if int(release.partition(".")[0]) < oldest:
            raise CompileError(
                f"{self.cxx[0]} is {name} {release}, and this target needs {oldest} or newer: "
                "install one, and name it in CXX"
            )

    @cached_property
    def nvcc_version(self) -> str:
        return run([str(self.nvcc), "--version"]).stdout

    @cached_property
    def nvcc_archs(self) -> frozenset[str]:
        """The GPUs that nvcc knows, such as sm_80."""
        return frozenset(run([str(self.nvcc), "--list-gpu-code"]).stdout.split())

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

        # No compiler starts until every future is recorded, or an interrupt could lose one that is running.
        recorded = threading.Event()
        pool = ThreadPoolExecutor(jobs or usable_cores(), initializer=recorded.wait)
        futures: dict[str, Future[Built]] = {}
        try:
            for key in distinct:
                futures[key] = pool.submit(build_one, key)
            recorded.set()
            if progress:
                progress("build", 0, len(futures))
            for done, future in enumerate(as_completed(futures.values()), start=1):
                future.result()
                if progress:
                    progress("build", done, len(futures))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            recorded.set()
            # Python takes a thread whose join is interrupted for ended, and would exit before it cleans up.
            wait([future for future in futures.values() if not future.cancelled()])
            pool.shutdown()
        cache.trim()
        return [futures[key].result() for key in keys]

    def is_toolkits(self, folder: Path) -> bool:
        """No unit can name that folder before `cuda_include` is read, so a CPU build never looks for nvcc."""
        return folder == vars(self).get("cuda_include")

    def _digest_headers(self, folder: Path) -> str:
        if self.is_toolkits(folder):
            return self.nvcc_version  # its thousands of headers change only with that
        files = headers_in(folder)
        return digest(*(digest(str(path.relative_to(folder)), path.read_bytes()) for path in files))

    def _key(self, unit: Unit, headers: dict[Path, str]) -> str:
        return digest(
            unit.source,
            self.nvcc_version if unit.language == "cuda" else "",
            self.cxx_version,
            digest(*self.cxx[1:], *unit.all_flags),
            environment_digest(),
            *(headers[include] for include in (*unit.includes, INCLUDE)),
        )

    def _compile(self, unit: Unit) -> bytes:
        # Compilers write the names of files into their output, so every name that they see is relative.
        with scratch_folder() as folder:
            command = [*self._command(unit), *unit.all_flags]
            for position, include in enumerate((*unit.includes, INCLUDE)):
                (folder / f"include{position}").symlink_to(include.absolute())
                command.append(f"-Iinclude{position}")
            source = unit.file_name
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
            command,
            cwd=folder,
            # nvcc hands the paths of its own temporary files to a shell, which would read quotes in them.
            env=os.environ | {"TMPDIR": "."} if folder else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode == 0:
        return result
    program = Path(command[0]).name
    if result.returncode == -signal.SIGINT:
        raise CompileError(f"{program} was interrupted")
    output = result.stdout + result.stderr
    lines = output.splitlines() or [f"exit status {result.returncode}"]
    cause = next((line for line in lines if _CAUSE.search(line)), lines[0])
    kept = [path for pattern in keep if folder for path in folder.glob(pattern)]
    raise CompileError(f"{program} failed: {cause.strip()}\n{_save_log(command, output, kept)}")


def _save_log(command: Sequence[str], output: str, files: Sequence[Path]) -> str:
    """Gives a sentence that says where it is."""
    try:
        log = Path(tempfile.mkdtemp(prefix="doccc-failed-")) / "build.log"
        log.write_text(f"{shlex.join(command)}\n\n{output}", encoding="utf-8", errors="replace")
        for path in files:
            shutil.copy(path, log.parent / path.name, follow_symlinks=False)
    except OSError as error:
        return f"Its log could not be saved: {error.strerror}"
    return f"The whole log is in {log}"


def _command_in(setting: str) -> list[str]:
    """One program's path, whatever it holds, or else a shell's words."""
    try:
        return [setting] if shutil.which(setting) else shlex.split(setting)
    except ValueError as error:
        raise CompileError(f"CXX is not a command ({error}): correct or unset it") from error


def _locate(program: str, advice: str) -> str:
    found = shutil.which(program)
    if found is None:
        raise CompileError(f"{program} was not found: {advice}")
    return str(Path(found).absolute())
