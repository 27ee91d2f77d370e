"""What passes between an attempt and the engine that carries it.

The attempt keeps the time. An engine says what it is waiting for, and the attempt
cancels the task when a limit passes, so an engine must clean up after any exception.
"""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import httpx

from .pool import Pool

Timeouts = Mapping[str, float | None]

# Up to this size a body goes out with its head, and counts as sent at once.
SMALL_BODY = 64 * 1024


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @property
    def secure(self) -> bool:
        return self.scheme in ("https", "wss")

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}"


class Phase(NamedTuple):
    """Something to wait for, with the httpx timeout that bounds it."""

    doing: str
    timeout: str = ""
    error: type[httpx.TimeoutException] = httpx.TimeoutException


CONNECTING = Phase("connecting", "connect", httpx.ConnectTimeout)
TUNNELLING = Phase("waiting for the proxy", "read", httpx.ReadTimeout)
SENDING = Phase("sending the request", "write", httpx.WriteTimeout)
AWAITING = Phase("waiting for the response", "read", httpx.ReadTimeout)
RECEIVING = Phase("reading the body", "read", httpx.ReadTimeout)
CALLER = Phase("waiting for the caller")


class Watch(Protocol):
    """An attempt, as its engine sees it."""

    origin: Origin
    pool: Pool
    timeouts: Timeouts
    phase: Phase
    since: float  # When the present phase began.

    def enter(self, phase: Phase) -> None:
        """Begin a phase, or begin it again after progress."""

    def wait(self, phase: Phase) -> asyncio.Future[None]:
        """Enter a phase, and wait in it for `wake`."""

    def wake(self) -> None:
        ...

    def delegate(self) -> None:
        """Another transport now sends the request, and keeps httpx's timeouts."""

    def takes_turn(self) -> bool:
        """A deferred write is due, so the wait starts anew. False if cancelled."""

    def sending(self) -> None:
        """From here on the upstream may have seen the request."""

    def unsent(self) -> None:
        """It turned out that the upstream did not take the request."""

    def uploading(self) -> None:
        """A body that may take long is about to be sent."""

    def sent(self) -> None:
        """Nothing more will be sent."""

    def announce_deadline(self, request: httpx.Request) -> httpx.Request:
        """The request with the time that is left now, if its policy has a header."""

    def may_resend(self) -> bool:
        """Whether a request lost on a reused connection may go again. True once."""


class Source(httpx.AsyncByteStream):
    """A body that may still be arriving. Only the attempt reads it."""

    whole = False  # All that is left of it is in memory.
    upgraded = False  # The connection has left HTTP.

    async def read(self) -> bytes:
        """The next piece, or nothing at the end. A cut body raises."""
        raise NotImplementedError

    def abort(self) -> None:
        """Let go of the connection now. `aclose` then waits for what is left to do."""
        raise NotImplementedError


class Engine(Protocol):
    async def send(self, request: httpx.Request, watch: Watch) -> httpx.Response:
        """A response whose stream is a `Source`, or `Received` if it is all there."""

    async def aclose(self) -> None:
        ...


class Unanswered(Exception):
    """A connection failed before the upstream took part. The request may go again."""


class Stale(Exception):
    """An idle connection proved unfit before the request was touched."""
