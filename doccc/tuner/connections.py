"""Keeps idle clients from using up the server's connections.

uvicorn times a connection out only between a reply and the next byte. One that never sends anything, stops
halfway through a request, or never reads its reply would stay for ever, and count towards the limit.
"""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from doccc.tuner.client import REPLY_SECONDS

MOST_CONNECTIONS = 256
REQUEST_SECONDS = REPLY_SECONDS  # for all of a request to arrive: by then doccc's own client has given up


class Connection(H11Protocol):
    """It is closed if it is idle at its deadline, or sooner if a new one needs its place."""

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()
        if len(self.connections) > MOST_CONNECTIONS:
            idle = (other for other in self.connections if isinstance(other, Connection) and other._is_idle())
            min(idle, key=lambda other: other._timer.when())._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._start_timer()
        super().on_response_complete()

    def _is_idle(self) -> bool:
        """Whether the server is waiting for the client, and not the other way round."""
        is_receiving = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return is_receiving or self.transport.get_write_buffer_size() > 0

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(REQUEST_SECONDS, self._time_out)

    def _time_out(self) -> None:
        if self._is_idle():
            self._drop()
        else:
            self._start_timer()

    def _drop(self) -> None:
        self.connections.discard(self)  # its place is free at once, though the socket closes a little later
        self.transport.abort()
