"""Work in child processes, so that a crash or a hang costs one row of a table and not the others."""

import contextlib
import copy
import math
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

CORES = len(os.sched_getaffinity(0))


class WorkerError(Exception):
    """A worker raised, died or ran out of time. The first line says which; a traceback may follow."""

    @property
    def summary(self) -> str:
        return str(self).partition("\n")[0]


class Worker:
    """A process that makes `factory(*arguments)` and then runs that object's methods on request."""

    def __init__(self, factory: Callable[..., object], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")  # Neither CUDA nor OpenMP survives a fork.
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, factory, arguments))
        self._process.start()
        self._busy = self._closed = False
        far_end.close()

    def call(self, method: str, timeout: float) -> Any:
        self._busy = True
        try:
            self._pipe.send(method)
            if not self._pipe.poll(timeout):
                self.close()
                raise WorkerError(f"no result in {timeout:g} s")
            succeeded, result = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(5)
            raise WorkerError(f"the process died with exit code {self._process.exitcode}") from None
        self._busy = False
        if not succeeded:
            raise WorkerError(result)
        return result

    def close(self) -> None:
        """End the process, and the compilers that it started."""
        if self._closed or self._process.pid is None:
            return
        self._closed = True
        if not self._busy:  # An idle worker leaves when its pipe closes, and tidies up on the way.
            self._pipe.close()
            self._process.join(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


class Pool:
    """Threads that drive workers. Closing it ends every worker."""

    def __init__(self, tasks: int, jobs: int | None) -> None:
        width = min(tasks, jobs or CORES)
        self.share = math.ceil(CORES / width)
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
def pool(tasks: int, jobs: int | None) -> Iterator[Pool]:
    """A pool for `tasks` pieces of work, `jobs` at a time, whose workers share the cores between them."""
    result = Pool(tasks, jobs)
    # Children read these as they import torch. No engine that is timed on the CPU looks at them.
    os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(result.share)
    with contextlib.closing(result):
        yield result


def describe(error: BaseException) -> str:
    """One line about an exception."""
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def _serve(pipe: Connection, factory: Callable[..., object], arguments: tuple[object, ...]) -> None:
    os.setpgid(0, 0)
    os.dup2(2, 1)  # Standard output is for the table; libraries' chatter goes to standard error.
    subject = None
    while True:
        try:
            method = pipe.recv()
        except EOFError:
            return
        try:
            if subject is None:
                subject = factory(*arguments)
            pipe.send((True, getattr(subject, method)()))
        except Exception as error:
            pipe.send((False, f"{describe(error)}\n{traceback.format_exc()}"))
