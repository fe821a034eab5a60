"""The executor that uses this machine's cores."""

import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from doccc.cores import usable_cores
from doccc.executors.child import call_in_child
from doccc.executors.interface import Device, device_here
from doccc.options import TargetName

T = TypeVar("T")


@dataclass(frozen=True)
class _Task(Generic[T]):
    future: Future[T]

    def wait(self) -> None:
        self.future.result()

    def result(self) -> T:
        return self.future.result()


class LocalPool:
    def __init__(self, jobs: int | None, is_cancelled: Callable[[], bool]) -> None:
        self.width = jobs or usable_cores()
        self._temporary = tempfile.TemporaryDirectory(prefix="doccc-")
        self.folder = Path(self._temporary.name)
        self._threads = ThreadPoolExecutor(self.width)
        self._closed = threading.Event()
        self._has_ended = lambda: self._closed.is_set() or is_cancelled()

    def devices(self, target: TargetName, arch: str) -> list[Device]:
        return [device] if (device := device_here(target, arch)) else []

    def start(
        self, function: Callable[..., T], *arguments: Any, seconds: float | None, device: Device | None = None
    ) -> _Task[T]:
        values = [value.result() if isinstance(value, _Task) else value for value in arguments]
        return _Task(self._threads.submit(call_in_child, function, values, seconds, device, self._has_ended))

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)
        self._temporary.cleanup()
