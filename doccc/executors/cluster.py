"""The executor that uses a Dask cluster. Its workers need this version of doccc, and share no files."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import distributed

from doccc.errors import CompileError, Error, InputError
from doccc.executors.child import call_in_child
from doccc.executors.interface import Device, TaskFailed, WorkersLost, device_here
from doccc.options import TargetName
from doccc.version import VERSION

T = TypeVar("T")

_CONNECTING_SECONDS = 10
_PATIENCE_SECONDS = 30  # for a worker to join, or to take the place of the last one


class Cluster:
    folder = None

    def __init__(self, address: str, is_cancelled: Callable[[], bool]) -> None:
        self.address, self._is_cancelled = address, is_cancelled
        try:
            self.client = distributed.Client(address, timeout=_CONNECTING_SECONDS, set_as_default=False)
        except ValueError as error:
            raise InputError(f"{address!r} is not the address of a Dask scheduler: {error}") from error
        except OSError as error:
            raise CompileError(f"the Dask scheduler at {address} cannot be reached: {error}") from error
        try:
            self.await_workers(None)
            self._check_versions()
        except BaseException:
            self.close()
            raise

    @property
    def width(self) -> int:
        with self.connected():
            return max(sum(self.client.nthreads().values()), 1)

    def devices(self, target: TargetName, arch: str) -> list[Device]:
        found = self._ask(device_here, target, arch).values()
        return sorted({device for device in found if isinstance(device, Device)}, key=str)

    def start(
        self, function: Callable[..., T], *arguments: Any, seconds: float | None, device: Device | None = None
    ) -> "_Task[T]":
        values = [value.future if isinstance(value, _Task) else value for value in arguments]

        def submit(workers: list[str] | None) -> Any:
            with self.connected():
                return self.client.submit(
                    _call, function, seconds, device, *values, workers=workers, pure=False
                )

        return _Task(self, submit, device)

    def close(self) -> None:
        self.client.close()

    def await_workers(self, device: Device | None) -> list[str]:
        """The addresses of the workers that have the device. It waits a while for there to be one."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (workers := self._workers(device)):
            if time.monotonic() > deadline:
                having = f" that has {device.name}" if device else ""
                raise WorkersLost(f"the cluster at {self.address} has no worker{having}")
            time.sleep(0.5)
        return workers

    def alive(self) -> set[str]:
        with self.connected():
            return set(self.client.nthreads())

    @contextmanager
    def connected(self) -> Iterator[None]:
        if self._is_cancelled():
            raise WorkersLost("it was cancelled")
        try:
            if self.client.status != "running":
                raise ConnectionError("its scheduler does not answer")
            yield
        except (OSError, CancelledError) as error:
            raise WorkersLost(f"the cluster at {self.address} was lost: {error}") from error

    def _workers(self, device: Device | None) -> list[str]:
        if device is None:
            return list(self.alive())
        found = self._ask(device_here, device.target, device.arch)
        return [worker for worker, own in found.items() if own == device]

    def _ask(self, function: Callable[..., object], *arguments: object) -> dict[str, object]:
        """What each worker answers, or the exception that it meets."""
        with self.connected():
            return dict(self.client.run(function, *arguments, on_error="return"))

    def _check_versions(self) -> None:
        for worker, version in self._ask(_version).items():
            if version != VERSION and not isinstance(version, OSError):  # that one has just left
                raise CompileError(f"the worker {worker} needs doccc {VERSION}, and answers: {version}")


class _Task(Generic[T]):
    """Dask moves a lost worker's tasks to the others that they may use. This finds more when none is left."""

    def __init__(
        self, cluster: Cluster, submit: Callable[[list[str] | None], Any], device: Device | None
    ) -> None:
        self._cluster, self._submit, self._device = cluster, submit, device
        self._workers = cluster.await_workers(device) if device else None
        self.future = submit(self._workers)

    def wait(self) -> None:
        while not self._has_ended():
            if self._workers is None:
                self._cluster.await_workers(None)
            elif self._cluster.alive().isdisjoint(self._workers):
                self._workers = self._cluster.await_workers(self._device)
                self.future = self._submit(self._workers)
        with self._cluster.connected():
            error = self.future.exception()
        if isinstance(error, distributed.KilledWorker):
            raise TaskFailed("each worker that ran it died") from error
        if isinstance(error, Error):
            raise error
        if error:
            raise WorkersLost(
                f"a worker of the cluster at {self._cluster.address} failed: {error}"
            ) from error

    def result(self) -> T:
        while True:
            self.wait()
            # If its worker dies now, the result is made again, which may take another worker.
            with self._cluster.connected(), suppress(TimeoutError):
                value: T = self.future.result(timeout=_PATIENCE_SECONDS)
                return value

    def _has_ended(self) -> bool:
        with self._cluster.connected(), suppress(TimeoutError):
            self.future.exception(timeout=1)
            return True
        return False


def _call(function: Callable[..., T], seconds: float | None, device: Device | None, *arguments: Any) -> T:
    """Dask cannot stop a task that runs. It marks one that no client wants any more."""
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    return call_in_child(function, arguments, seconds, device, lambda: task.state == "cancelled")


def _version() -> str:
    return VERSION
