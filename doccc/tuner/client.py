"""Talks to a tuner's server. It trusts neither the server's pace nor its words."""

import os
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from doccc.errors import InputError
from doccc.tuner.messages import Answer, Job, Refusal

T = TypeVar("T")

TOKEN_VARIABLE = "DOCCC_TUNER_TOKEN"
REPLY_SECONDS = 15
OVERTIME_SECONDS = 600  # that a job may spend in the queue, and that it may run past its budget
_POLL_SECONDS, _RETRY_SECONDS = 0.5, 3
_LARGEST_REPLY = 16 << 20
_LONGEST_MESSAGE = 300


class Unanswered(Exception):
    """The server is down or slow, refuses, or talks nonsense."""


def printable(text: str) -> str:
    """Another machine's words, made safe for a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:_LONGEST_MESSAGE])


class Client:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            host, _ = parts.hostname, parts.port  # reading the port checks it
        except ValueError as error:
            raise InputError(f"the tuner's URL cannot be read: {error}") from error
        if parts.username is not None:
            raise InputError(f"the tuner's URL must hold no credentials: put the token in {TOKEN_VARIABLE}")
        if parts.scheme not in ("http", "https") or not host or parts.query or parts.fragment:
            raise InputError(f"the tuner's URL must be like http://host:port, not {url!r}")
        self.url, self._root = url, parts.geturl().rstrip("/") + "/v1"

    def look_up(self, request: bytes) -> Answer:
        return self._call("POST", "/schedules", Answer, request)

    def tune(self, request: bytes, seconds: float, report: Callable[[float], None]) -> Answer:
        """Follows the job to its end. One that is abandoned is cancelled."""
        job = self._call("POST", f"/jobs?seconds={seconds:f}", Job, request)
        path, deadline = f"/jobs/{job.id}", time.monotonic() + OVERTIME_SECONDS
        try:
            for state in ("queued", "running"):
                while job.state == state:
                    if time.monotonic() > deadline:
                        raise Unanswered(f"the job has been {state} for too long")
                    report(job.spent)
                    time.sleep(_POLL_SECONDS)
                    job = self._poll(path)
                deadline = time.monotonic() + seconds + OVERTIME_SECONDS
        except BaseException:
            with suppress(Unanswered):
                self._call("DELETE", path, Job, seconds=2)
            raise
        if job.answer is None:
            raise Unanswered(printable(job.error or "the job ended with no answer"))
        return job.answer

    def _poll(self, path: str) -> Job:
        """One lost reply should not cost a long search."""
        with suppress(Unanswered):
            return self._call("GET", path, Job)
        time.sleep(_RETRY_SECONDS)
        return self._call("GET", path, Job)

    def _call(
        self, method: str, path: str, kind: type[T], body: bytes | None = None, seconds: float = 0
    ) -> T:
        status, reply = _exchange(method, self._root + path, body, seconds or REPLY_SECONDS)
        try:
            if status in (200, 202):
                return msgspec.json.decode(reply, type=kind)
            detail = msgspec.json.decode(reply, type=Refusal).detail
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise Unanswered(printable(f"its reply (status {status}) cannot be read: {error}")) from error
        raise Unanswered(printable(f"it refused with status {status}: {detail}"))


def _exchange(method: str, url: str, body: bytes | None, seconds: float) -> tuple[int, bytes]:
    """The reply's status and contents.

    httpx times each read by itself, so a server that trickles could hold the build up for ever. The request
    therefore runs on another thread, and this one waits no longer than `seconds` for all of it.
    """
    # Every build imports this module, and few of them ask a server.
    import httpx

    headers, deadline = _headers(), time.monotonic() + seconds
    outcomes: SimpleQueue[tuple[int, bytes] | Exception] = SimpleQueue()

    def request() -> None:
        try:
            # A redirect would carry the token elsewhere.
            with (
                httpx.Client(timeout=seconds, verify=_system_certificates(), follow_redirects=False) as http,
                http.stream(method, url, content=body, headers=headers) as response,
            ):
                reply = bytearray()
                for chunk in response.iter_raw():
                    reply += chunk
                    if len(reply) >= _LARGEST_REPLY or time.monotonic() >= deadline:
                        break
            outcomes.put((response.status_code, bytes(reply[:_LARGEST_REPLY])))
        except Exception as error:
            outcomes.put(error)

    threading.Thread(target=request, daemon=True).start()
    with suppress(Empty):
        outcome = outcomes.get(timeout=seconds)
        if time.monotonic() < deadline:
            if isinstance(outcome, Exception):
                raise Unanswered(printable(str(outcome) or repr(outcome))) from outcome
            return outcome
    raise Unanswered(f"it did not answer within {seconds:g} s")


def _headers() -> dict[str, str]:
    # A compressed reply could unpack to far more than the limit on its size.
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        if not (token.isascii() and token.isprintable()):
            raise InputError(f"{TOKEN_VARIABLE} must be printable ASCII")
        headers["Authorization"] = f"Bearer {token}"
    return headers


@cache
def _system_certificates() -> ssl.SSLContext:
    """httpx would trust only its own list of authorities, which lacks an organization's private one."""
    return ssl.create_default_context()
