"""What the pipeline asks of a back end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from doccc.codegen.faults import Check
from doccc.codegen.launches import Launch
from doccc.codegen.linking import Blob
from doccc.codegen.memory import MemoryPlan
from doccc.codegen.toolchain import Built, Toolchain, Unit
from doccc.ir.program import Remark
from doccc.ir.types import DType
from doccc.passes.fusion import FusionLimits
from doccc.schedule.architecture import Architecture
from doccc.schedule.plan import Plan

Compile = Callable[[Sequence[Unit]], list[Built]]
"""Builds units in parallel, through the cache."""


@dataclass(frozen=True)
class Account:
    """What a back end tells the report of one launch. The remarks name no source: they are its region's."""

    arch: str
    launch: Launch
    code: str
    remarks: Sequence[Remark]
    workers: int  # the cores or multiprocessors that share out its steps
    registers: int | None = None


@dataclass(frozen=True)
class Emission:
    """What a back end made of one function. Its checks are numbered after those of the functions before."""

    workspace_bytes: int
    accounts: Sequence[Account]
    memory: Sequence[MemoryPlan]  # for each plan
    checks: Sequence[Check]


@dataclass(frozen=True)
class Objects:
    """What is linked into the library besides the C ABI."""

    files: Sequence[Path]
    blobs: Mapping[str, Blob]
    functions: Sequence[Emission]


class Backend(Protocol):
    """One target, set up from the user's options. Its constructor refuses those that it cannot serve."""

    toolchain: Toolchain
    architectures: Sequence[Architecture[Any]]  # the most demanding first

    @property
    def limits(self) -> FusionLimits:
        """The architecture whose recipes say what to fuse. All of a library's share the same regions."""

    @property
    def multiply(self) -> DType | None:
        """What float32 contractions may round their factors to. None follows PyTorch's defaults on a GPU."""

    @property
    def archs(self) -> tuple[str, ...]: ...

    @property
    def key(self) -> str:
        """Everything about the chips and the compilers that changes the library."""

    def device(self, arch: str) -> str | None:
        """The name of this machine's processor, if that can run the architecture's code."""

    def build(self, functions: Sequence[Sequence[Plan]], compile_units: Compile) -> Objects:
        """Emits and compiles the kernels, and the engine of doccc/engine.h that runs them.

        Each function has a plan for each architecture.
        """


def label_of(arch: str, function: int) -> str:
    """Tells the symbols of one function's plan for one architecture from all others in the library."""
    return f"{arch}_function{function}" if function else arch
