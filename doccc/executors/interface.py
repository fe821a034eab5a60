"""What the local pool and a cluster have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from doccc.errors import CompileError
from doccc.options import Options, TargetName

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class TaskFailed(CompileError):
    """A task crashed, or ran past its time limit."""


class WorkersLost(CompileError):
    """No worker is left that could run a task, or it was cancelled. The task itself is not at fault."""


@dataclass(frozen=True)
class Device:
    """A kind of processor, by its name, and the architecture whose code it is to run."""

    target: TargetName
    arch: str
    name: str


def device_here(target: TargetName, arch: str) -> Device | None:
    from doccc.backends import backend_for  # here, so that a task which only measures starts quickly

    name = backend_for(Options(target, archs=(arch,))).device(arch)
    return None if name is None else Device(target, arch, name)


class Task(Protocol[T_co]):
    def wait(self) -> None:
        """Raises what the task raised. Its result stays where it is."""

    def result(self) -> T_co: ...


class Executor(Protocol):
    @property
    def width(self) -> int:
        """How many tasks can run at once."""

    @property
    def folder(self) -> Path | None:
        """A temporary folder that the caller and all tasks share, if they are on one machine."""

    def devices(self, target: TargetName, arch: str) -> list[Device]:
        """The kinds of device at hand that can run this architecture's code."""

    def start(
        self, function: Callable[..., T], *arguments: Any, seconds: float | None, device: Device | None = None
    ) -> Task[T]:
        """Calls a module's function in a child process, for at most `seconds`.

        An argument that is a finished task stands for its result. With a `device`, the call is made on a
        machine that has one, and while no other task is using it.
        """
