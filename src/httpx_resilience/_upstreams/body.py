"""The body that is handed to the caller while its attempt still holds a slot."""

import math
import warnings
from typing import TYPE_CHECKING, NamedTuple

import httpx

from .._engines.interface import Source
from .._messages import header

if TYPE_CHECKING:
    from .attempt import Attempt

_LINE_BY_LINE = (b"ndjson", b"jsonl", b"json-seq", b"stream+json", b"x-mixed-replace")


class Shape(NamedTuple):
    """What a head says about its body."""

    length: float  # Infinite if none is declared.
    upgraded: bool
    events: bool
    live: bool  # Each piece matters as it comes, and there may be no end.

    @classmethod
    def of(cls, response: httpx.Response) -> "Shape":
        length = header(response.headers, b"content-length")
        kind = header(response.headers, b"content-type")
        upgraded = response.status_code == 101 or getattr(
            response.stream, "upgraded", False
        )
        events = kind.startswith(b"text/event-stream")
        return cls(
            float(length) if length.isdigit() and not upgraded else math.inf,
            upgraded,
            events,
            upgraded or events or any(mark in kind for mark in _LINE_BY_LINE),
        )


class Body(httpx.AsyncByteStream):
    def __init__(self, attempt: "Attempt", source: Source, ahead: list[bytes]) -> None:
        self._attempt = attempt
        self._source = source
        self._ahead = ahead[::-1]

    def __aiter__(self) -> "Body":
        return self

    async def __anext__(self) -> bytes:
        if self._ahead:
            return self._ahead.pop()
        chunk = await self._attempt.read(self._source)
        if not chunk:
            raise StopAsyncIteration
        return chunk

    def discard(self) -> None:
        self._ahead.clear()
        self._attempt.close()
        self._source.abort()

    async def aclose(self) -> None:
        self.discard()
        await self._source.aclose()

    def __del__(self) -> None:
        attempt = self._attempt
        if attempt.finished or attempt.loop.is_closed():
            return
        # The collector may run on any thread, and in the midst of our own bookkeeping.
        attempt.loop.call_soon_threadsafe(attempt.close)
        warnings.warn(
            f"A response from {attempt.call.partition.name} was never closed",
            ResourceWarning,
            stacklevel=1,
        )


def discard(response: httpx.Response) -> None:
    """Free the slot and the connection of a response that nobody will read."""
    if isinstance(response.stream, Body):
        response.stream.discard()
