"""Runs Python's signal handlers during a long call, so that Ctrl-C ends it.

Python runs a handler only between bytecodes of its main thread, and a call has none. So a library polls from
that thread now and then. If a handler raises, the library ends the call, and the exception is raised again
once the call has returned. If it does not raise, the call goes on.
"""

import ctypes
import threading
from typing import Any

import cffi

_ffi = cffi.FFI()
_raised: list[BaseException] = []


def _run_handlers() -> int:
    ctypes.pythonapi.PyErr_CheckSignals()
    return 0


def _keep(kind: Any, exception: BaseException, traceback: Any) -> None:
    _raised.append(exception)


_poll: Any = _ffi.callback("int (void)", _run_handlers, error=1, onerror=_keep)

POLL_ADDRESS = int(_ffi.cast("uintptr_t", _poll))


def exception_of_handler() -> BaseException | None:
    """What a signal's handler raised during the call that this thread has just made."""
    is_main = threading.current_thread() is threading.main_thread()
    return _raised.pop() if is_main and _raised else None
