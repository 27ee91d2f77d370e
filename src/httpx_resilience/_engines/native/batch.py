"""Sending the requests of one turn of the loop together, at the start of the next.

System calls that run back to back take markedly less CPU than when they are mixed in
with httpx's code.
"""

import asyncio
from collections.abc import Callable

import httpx

from .inbox import Inbox

# With more connections busy than this, a turn is likely to start several calls.
CROWD = 4

Send = Callable[[httpx.Request, bytes, Inbox], None]


class Batch:
    def __init__(self) -> None:
        self._waiting: list[tuple[Send, httpx.Request, bytes, Inbox]] = []

    def add(
        self, send: Send, request: httpx.Request, data: bytes, inbox: Inbox
    ) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._flush)
        self._waiting.append((send, request, data, inbox))

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for send, request, data, inbox in waiting:
            if inbox.watch.takes_turn():
                send(request, data, inbox)
