"""Work in child processes, so that a crash or a hang costs one row of a table and not the others."""

import contextlib
import copy
import math
import os
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from doccc.cores import usable_cores
from doccc.errors import Error
from doccc.executors.child import Child
from doccc.executors.interface import TaskFailed

_held: list[object] = []
"""In a worker's process: the object whose methods it runs, once that has been made."""


class WorkerError(Error):
    """A worker raised, died or ran out of time. The first line says which; a traceback may follow."""

    @property
    def summary(self) -> str:
        return str(self).partition("\n")[0]


class Worker:
    """A process that makes `factory(*arguments)` and then runs that object's methods on request."""

    def __init__(self, factory: Callable[..., object], *arguments: object) -> None:
        self._factory, self._arguments = factory, arguments
        self._child = Child(is_isolated=False)  # so that Inductor finds its cache from earlier runs
        self.close = self._child.close

    def call(self, method: str, timeout: float) -> Any:
        try:
            return self._child.call(_call_method, (self._factory, self._arguments, method), timeout)
        except TaskFailed as error:
            self.close()
            raise WorkerError(str(error)) from None


class Pool:
    """Threads that drive workers. Closing it ends every worker."""

    def __init__(self, tasks: int, jobs: int | None) -> None:
        width = min(tasks, jobs or usable_cores())
        self.share = math.ceil(usable_cores() / width)
        """How many threads one worker may use while the others are busy."""
        self._threads = ThreadPoolExecutor(width)
        self._workers: list[Worker] = []
        self.submit = self._threads.submit

    def start(self, factory: Callable[..., object], *arguments: object) -> Worker:
        worker = Worker(factory, *arguments)
        self._workers.append(worker)
        return worker

    def run(self, job: Any, timeout: float) -> Any:
        """The result of `job.run()`, from a worker of its own."""
        with contextlib.closing(self.start(copy.copy, job)) as worker:
            return worker.call("run", timeout)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()


@contextlib.contextmanager
def pool_for(tasks: int, jobs: int | None) -> Iterator[Pool]:
    """A pool for `tasks` pieces of work, `jobs` at a time, whose workers share the cores between them."""
    result = Pool(tasks, jobs)
    # Children read these as they import torch. No engine that is timed on the CPU looks at them.
    os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(result.share)
    with contextlib.closing(result):
        yield result


def describe(error: BaseException) -> str:
    """One line about an exception."""
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def _call_method(factory: Callable[..., object], arguments: tuple[object, ...], method: str) -> Any:
    """The worker's side. The object outlives an exception in one of its methods."""
    try:
        if not _held:
            _held.append(factory(*arguments))
        return getattr(_held[0], method)()
    except Exception as error:
        raise WorkerError(f"{describe(error)}\n{traceback.format_exc()}") from None
