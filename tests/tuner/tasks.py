"""Functions for other processes to call."""

import os
import signal
import subprocess
import time
from pathlib import Path

import doccc


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def refuse():
    raise doccc.InputError("it is bad")


def hang(note):
    """With a child of its own, as a build has its compilers."""
    Path(note).write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}\n")
    time.sleep(600)


def interval():
    start = time.monotonic()
    time.sleep(0.3)
    return start, time.monotonic(), os.environ.get("WORKER")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result
