"""Where one response waits between the socket and the task that reads it."""

from collections import deque
from typing import Any, Protocol

import httpx

from ..._response import Fields, Headers, Received, Response
from ..interface import AWAITING, RECEIVING, Source, Watch

HIGH_WATER = 512 * 1024


class Sender(Protocol):
    def drained(self, inbox: "Inbox") -> None:
        """The reader has caught up."""

    def abandon(self, inbox: "Inbox") -> None:
        """Nobody wants the rest."""


class Inbox(Source):
    def __init__(self, watch: Watch, sender: Sender) -> None:
        self.watch = watch
        self.sender: Sender | None = sender  # Gone once nothing more will come.
        self.chunks: deque[bytes] = deque()
        self.size = 0
        self.status = 0
        self.whole = False
        self._head: tuple[Fields, dict[str, Any]] | None = None
        self._failure: tuple[type[Exception], str] | None = None

    def begin(self, status: int, fields: Fields, extensions: dict[str, Any]) -> None:
        self.status = status
        self._head = fields, extensions

    def fail(self, kind: type[Exception], message: str) -> None:
        # Not the exception itself: its traceback would lead back here, in a cycle.
        self._failure = (kind, message)
        self.sender = None
        self.watch.wake()

    async def head(self) -> httpx.Response:
        while self._head is None:
            self._raise_failure()
            await self.watch.wait(AWAITING)
        (fields, extensions), self._head = self._head, None
        stream = Received(self.chunks) if self.whole else self
        response = Response(self.status, stream=stream, extensions=extensions)
        response.headers = Headers.of(fields)
        return response

    async def read(self) -> bytes:
        chunks = self.chunks
        while not chunks:
            if self.whole:
                return b""
            self._raise_failure()
            await self.watch.wait(RECEIVING)
        chunk = chunks.popleft()
        self.size -= len(chunk)
        if not chunks and self.sender is not None:
            self.sender.drained(self)
        return chunk

    def abort(self) -> None:
        sender = self.sender
        self.chunks.clear()
        self._head = None
        self.whole = False
        self.fail(httpx.ReadError, "The response was closed")
        if sender is not None:
            sender.abandon(self)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            kind, message = self._failure
            raise kind(message)
