"""What a library says about itself in its ELF sections: its signature, its report and its appendix."""

import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec

from doccc.errors import InputError
from doccc.runtime.elf import read_sections
from doccc.runtime.formulas import Formula

ABI_VERSION = 1
MAIN = "main"  # the name of a function that was given none

DTypeName: TypeAlias = Literal[
    "bool",
    "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64",
    "int4", "int8", "int16", "int32", "int64",
    "uint4", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip


class DimRecord(msgspec.Struct, frozen=True):
    name: str
    min: int
    max: int


class TensorRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """An open size is a dimension's name, or a formula over such names."""

    name: str
    shape: tuple[int | str, ...]
    dtype: DTypeName
    is_bounded: bool = False  # the data decide a size, which reads `at most N`
    is_written: bool = False


class StateRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A cache has its capacity in `shape`, and is filled along `axis` up to the dimension `length`."""

    name: str
    shape: tuple[int, ...]
    dtype: DTypeName
    length: str = ""
    axis: int = 0


class Versioned(msgspec.Struct, frozen=True):
    """The part of a signature that no later version may change."""

    abi_version: int


class SignatureRecord(Versioned, frozen=True):
    """One function of a library."""

    name: str
    target: Literal["cpu", "cuda"]
    machine: str
    archs: tuple[str, ...]
    dims: tuple[DimRecord, ...]
    inputs: tuple[TensorRecord, ...]
    outputs: tuple[TensorRecord, ...]
    formulas: dict[str, Formula] = {}  # what each open size of an input stands for
    valid_values: dict[str, tuple[int, int]] = {}  # a range for making up each input that is no float
    conditions: tuple[str, ...] = ()  # what each call's sizes must meet besides their ranges, in words
    passing_sizes: dict[str, int] = {}  # small sizes that meet them, of the dimensions that they read
    state: tuple[StateRecord, ...] = ()  # all of the library's
    uses_state: bool = False
    lengths: dict[str, int] = {}  # for each dimension that the state gives, a cache of that length
    is_random: bool = False
    function: str = MAIN
    functions: tuple[str, ...] = (MAIN,)


@dataclass(frozen=True)
class Metadata:
    """What a library says of one of its functions. `sections` are all that doccc wrote."""

    path: Path
    inode: int
    signature: SignatureRecord
    report_json: bytes
    appendix: bytes  # as doccc.report.appendix packs it
    sections: Mapping[str, bytes] = field(repr=False)

    def report(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.report_json, type=dict[str, Any])
        except ValueError as error:
            raise InputError(f"{self.path} has a damaged report: {error}") from error

    def of_function(self, name: str) -> "Metadata":
        names = self.signature.functions
        if name not in names:
            raise InputError(f"{self.path} has no function {name!r}; it has {', '.join(map(repr, names))}")
        return _decoded(self.path, self.inode, self.sections, names.index(name))

    def of_each_function(self) -> list["Metadata"]:
        return [self.of_function(name) for name in self.signature.functions]


def sections_of(function: int) -> tuple[str, ...]:
    """Where the function at this position has its signature, its report and its appendix."""
    suffix = f".{function}" if function else ""
    return tuple(f".doccc.{part}{suffix}" for part in ("signature", "report", "appendix"))


def read_metadata(path: Path, function: str | None = None) -> Metadata:
    """Read a library's sections, running none of its code. Any file but a whole doccc library is refused.

    With no `function`, it describes the first.
    """
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise InputError(f"{path} is not a shared library")
        with path.open("rb") as file:
            inode = os.fstat(file.fileno()).st_ino
            sections = read_sections(file, ".doccc.")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"cannot read {str(path)!r}: {error}") from error
    first = _decoded(path, inode, sections, 0)
    return first if function is None else first.of_function(function)


def _decoded(path: Path, inode: int, sections: Mapping[str, bytes], function: int) -> Metadata:
    described, report, appendix = map(sections.get, sections_of(function))
    if described is None or report is None:
        raise InputError(f"{path} is not a library that doccc compiled")

    try:
        version = msgspec.json.decode(described, type=Versioned).abi_version
        if version > ABI_VERSION:
            raise InputError(
                f"{path} has ABI version {version}, and this doccc knows only {ABI_VERSION}: upgrade doccc"
            )
        signature = msgspec.json.decode(described, type=SignatureRecord)
    except ValueError as error:
        raise InputError(f"{path} has a damaged signature: {error}") from error
    return Metadata(path.absolute(), inode, signature, report, appendix or b"", sections)
