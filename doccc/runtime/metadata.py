"""What a library says about itself in its ELF sections: its signature, its report and its appendix."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec

from doccc.errors import InputError
from doccc.runtime.elf import read_sections
from doccc.runtime.formulas import Formula

ABI_VERSION = 1
SIGNATURE_SECTION = ".doccc.signature"
REPORT_SECTION = ".doccc.report"
APPENDIX_SECTION = ".doccc.appendix"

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
    state: tuple[StateRecord, ...] = ()
    is_random: bool = False


@dataclass(frozen=True)
class Metadata:
    path: Path
    inode: int
    signature: SignatureRecord
    report_json: bytes
    appendix: bytes  # as doccc.report.appendix packs it

    def report(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.report_json, type=dict[str, Any])
        except ValueError as error:
            raise InputError(f"{self.path} has a damaged report: {error}") from error


def read_metadata(path: Path) -> Metadata:
    """Read a library's sections, running none of its code. Any file but a whole doccc library is refused."""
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
    if SIGNATURE_SECTION not in sections or REPORT_SECTION not in sections:
        raise InputError(f"{path} is not a library that doccc compiled")

    try:
        version = msgspec.json.decode(sections[SIGNATURE_SECTION], type=Versioned).abi_version
        if version > ABI_VERSION:
            raise InputError(
                f"{path} has ABI version {version}, and this doccc knows only {ABI_VERSION}: upgrade doccc"
            )
        signature = msgspec.json.decode(sections[SIGNATURE_SECTION], type=SignatureRecord)
    except ValueError as error:
        raise InputError(f"{path} has a damaged signature: {error}") from error
    appendix = sections.get(APPENDIX_SECTION, b"")
    return Metadata(path.absolute(), inode, signature, sections[REPORT_SECTION], appendix)
