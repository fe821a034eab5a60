"""Calls a function in a child process, so that a crash or a hang costs only that call."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock

from doccc.codegen.cache import digest
from doccc.errors import Error
from doccc.executors.interface import Device, TaskFailed, WorkersLost

T = TypeVar("T")

_POLL_SECONDS = 0.02
_START = "from doccc.executors.child import serve; serve()"


def call_in_child(
    function: Callable[..., T],
    arguments: Sequence[Any],
    seconds: float | None,
    device: Device | None,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> T:
    """The time limit starts once the device is free."""
    with tempfile.TemporaryDirectory(prefix="doccc-") as name, ExitStack() as held:
        folder = Path(name)
        with (folder / "call").open("wb") as file:
            pickle.dump((function, arguments), file, pickle.HIGHEST_PROTOCOL)
        if device:
            lock = _lock_of(device)
            while not lock.is_locked:
                _check(is_cancelled)
                with suppress(filelock.Timeout):
                    held.enter_context(lock.acquire(timeout=0.5))
        if status := _run(folder, seconds, is_cancelled):
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            last_words = (folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
            raise TaskFailed(": ".join([f"its process ended ({ending})", *last_words]))
        with (folder / "outcome").open("rb") as file:
            outcome: T | Error = pickle.load(file)
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def _lock_of(device: Device) -> filelock.BaseFileLock:
    """One for each of this machine's devices, which all of a user's processes share."""
    which = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if device.target == "cuda" else ""
    name = f"doccc-{os.getuid()}-{device.target}-{digest(which)[:8]}.lock"
    return filelock.FileLock(Path(tempfile.gettempdir(), name))


def _check(is_cancelled: Callable[[], bool]) -> None:
    if is_cancelled():
        raise WorkersLost("it was cancelled")


def _run(folder: Path, seconds: float | None, is_cancelled: Callable[[], bool]) -> int:
    environment = {**os.environ, "TMPDIR": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    command, start = [sys.executable, "-P", "-c", _START, str(folder)], time.monotonic()
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        ) as child,
    ):
        try:
            while child.poll() is None:
                _check(is_cancelled)
                if seconds is not None and time.monotonic() - start > seconds:
                    raise TaskFailed(f"it ran for more than {seconds:.0f} s")
                time.sleep(_POLL_SECONDS)
            return child.returncode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with any compilers that it started


def serve() -> None:
    """The child's side."""
    folder = Path(sys.argv[1])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with (folder / "call").open("rb") as file:
        function, arguments = pickle.load(file)
    try:
        outcome = function(*arguments)
    except Error as error:
        outcome = error
    with (folder / "outcome").open("wb") as file:
        pickle.dump(outcome, file, pickle.HIGHEST_PROTOCOL)


def _end_with_parent() -> None:
    """The parent never writes to this pipe, so reading it ends only when the parent has."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)
