"""The server's searches. They run one at a time, since each wants its devices to itself."""

import logging
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from doccc.errors import Error
from doccc.executors import executor_for
from doccc.tuner import service
from doccc.tuner.messages import Answer, Job, Request
from doccc.tuner.store import Store

_REMEMBERED = 256  # jobs that have ended
_ABANDONED_SECONDS = 120  # with no one asking after a job

_log = logging.getLogger(__name__)


class QueueFull(Exception):
    pass


@dataclass
class _Entry:
    id: str
    seconds: float
    asked: float = field(default_factory=time.monotonic)
    started: float | None = None
    outcome: Answer | str | None = None

    @property
    def job(self) -> Job:
        if isinstance(self.outcome, Answer):
            return Job(self.id, "done", self.seconds, answer=self.outcome)
        if self.outcome is not None:
            return Job(self.id, "failed", error=self.outcome)
        if self.started is None:
            return Job(self.id, "queued")
        return Job(self.id, "running", min(time.monotonic() - self.started, self.seconds))


class Jobs:
    def __init__(self, store: Store, cluster: str | None, longest_queue: int) -> None:
        self._store, self._cluster, self._longest_queue = store, cluster, longest_queue
        self._entries: dict[str, _Entry] = {}
        self._changing = threading.Lock()
        self._runner = ThreadPoolExecutor(1)

    def add(self, request: Request, seconds: float) -> Job:
        entry = _Entry(secrets.token_hex(16), seconds)
        with self._changing:
            ended = [name for name, other in self._entries.items() if other.outcome is not None]
            if len(self._entries) - len(ended) >= self._longest_queue:
                raise QueueFull
            for name in ended[:-_REMEMBERED]:
                del self._entries[name]
            self._entries[entry.id] = entry
        self._runner.submit(self._run, entry, request)
        return entry.job

    def find(self, name: str) -> Job:
        """Raises KeyError."""
        entry = self._entries[name]
        entry.asked = time.monotonic()
        return entry.job

    def cancel(self, name: str) -> Job:
        """Its search keeps what it has measured. Raises KeyError."""
        entry = self._entries[name]
        entry.outcome = entry.outcome or "the job was cancelled"
        return entry.job

    def close(self) -> None:
        with self._changing:
            for name in self._entries:
                self.cancel(name)
        self._runner.shutdown(cancel_futures=True)

    def _run(self, entry: _Entry, request: Request) -> None:
        def is_cancelled() -> bool:
            if time.monotonic() - entry.asked > _ABANDONED_SECONDS:
                entry.outcome = entry.outcome or "the job was cancelled, because no one was following it"
            return entry.outcome is not None

        if is_cancelled():
            return
        entry.started = time.monotonic()
        try:
            with executor_for(self._cluster, is_cancelled=is_cancelled) as executor:
                answer = service.tune(request, entry.seconds, self._store, executor)
            entry.outcome = entry.outcome or answer
        except Error as error:
            entry.outcome = entry.outcome or str(error)
        except Exception as error:
            _log.exception("job %s failed", entry.id)
            entry.outcome = f"internal error, {type(error).__name__}: {error}"
