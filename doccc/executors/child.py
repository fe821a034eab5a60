"""Calls functions in a child process, so that a crash or a hang costs only that process.

A call and its outcome travel as pickle files, since either may hold gigabytes of weights. The parent tells
the child what to do next by writing one byte to its standard input.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import filelock

from doccc.codegen.cache import digest
from doccc.errors import Error
from doccc.executors.interface import Device, TaskFailed, WorkersLost

T = TypeVar("T")

_POLL_SECONDS = 0.02
_EXIT_SECONDS = 5  # that an idle child has to tidy up
_START = "from doccc.executors.child import serve; serve()"
_CALL, _EXIT = b"c", b"x"


def call_in_child(
    function: Callable[..., T],
    arguments: Sequence[Any],
    seconds: float | None,
    device: Device | None,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> T:
    """Makes one call in a process of its own. The time limit starts once the device is free."""
    with ExitStack() as held:
        if device:
            lock = _lock_of(device)
            while not lock.is_locked:
                _check(is_cancelled)
                with suppress(filelock.Timeout):
                    held.enter_context(lock.acquire(timeout=0.5))
        child = held.enter_context(closing(Child()))
        return child.call(function, arguments, seconds, is_cancelled)


class Child:
    """A process that makes the calls that it is sent, one at a time. It never outlives its parent.

    An isolated child prints to a log, and its temporary files are removed when it is closed. Any other
    prints to this process's standard error, and shares its temporary folder.
    """

    def __init__(self, is_isolated: bool = True) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="doccc-")
        self._folder = Path(self._temporary.name)
        self._is_busy = self._is_closed = False
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        if is_isolated:
            environment["TMPDIR"] = str(self._folder)
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, self._folder],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log if is_isolated else 2,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )

    def call(
        self,
        function: Callable[..., T],
        arguments: Sequence[Any],
        seconds: float | None,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> T:
        """An error of doccc's is raised again here. After a crash or a hang, the child can only be closed."""
        _dump((function, arguments), self._folder / "call")
        self._is_busy, start = True, time.monotonic()
        self._send(_CALL)
        while not (self._folder / "outcome").exists():
            if self._process.poll() is not None:
                raise TaskFailed(self._cause_of_death())
            _check(is_cancelled)
            if seconds is not None and time.monotonic() - start > seconds:
                raise TaskFailed(f"it ran for more than {seconds:.0f} s")
            time.sleep(_POLL_SECONDS)
        self._is_busy = False
        outcome: T | Error = _take(self._folder / "outcome")
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def close(self) -> None:
        """Ends the process, with any compilers that it started."""
        if self._is_closed:
            return
        self._is_closed = True
        with self._temporary, self._process:
            try:
                if not self._is_busy:
                    self._send(_EXIT)
                    with suppress(subprocess.TimeoutExpired):
                        self._process.wait(_EXIT_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    def _send(self, command: bytes) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the child has died, which its exit status will show
            self._process.stdin.write(command)

    def _cause_of_death(self) -> str:
        status = self._process.returncode
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last_words = (self._folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"its process ended ({ending})", *last_words])


def _lock_of(device: Device) -> filelock.BaseFileLock:
    """One for each of this machine's devices, which all of a user's processes share."""
    which = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if device.target == "cuda" else ""
    name = f"doccc-{os.getuid()}-{device.target}-{digest(which)[:8]}.lock"
    return filelock.FileLock(Path(tempfile.gettempdir(), name))


def _check(is_cancelled: Callable[[], bool]) -> None:
    if is_cancelled():
        raise WorkersLost("it was cancelled")


def _dump(value: object, path: Path) -> None:
    """The file gets its name only when it is whole, since the other process may be watching for it."""
    unfinished = path.with_suffix(".part")
    with unfinished.open("wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    unfinished.rename(path)


def _take(path: Path) -> Any:
    with path.open("rb") as file:
        path.unlink()
        return pickle.load(file)


def serve() -> None:
    """The child's side."""
    folder = Path(sys.argv[1])
    commands: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(commands,), daemon=True).start()
    while commands.get() == _CALL:
        function, arguments = _take(folder / "call")
        try:
            outcome = function(*arguments)
        except Error as error:
            outcome = error
        _dump(outcome, folder / "outcome")


def _listen(commands: SimpleQueue[bytes]) -> None:
    """Standard input ends only when the parent has. The child then ends too, even in the middle of a call."""
    while command := os.read(sys.stdin.fileno(), 1):
        commands.put(command)
    os.killpg(0, signal.SIGKILL)
