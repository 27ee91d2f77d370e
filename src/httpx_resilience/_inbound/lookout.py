"""Noticing that a client has hung up while its request waits for a slot."""

import asyncio
from collections import deque
from collections.abc import Awaitable

from .._guards.line import Verdict
from .headers import expects_continue
from .protocol import Message, Receive

_READ_AHEAD = 64 * 1024
_MESSAGE_OVERHEAD = 256


class Lookout:
    """ASGI tells of a hang-up only after the body, so this reads ahead and replays."""

    __slots__ = ("_scope", "_receive", "_messages", "_reader", "_wait")

    def __init__(self, scope: Message, receive: Receive) -> None:
        self._scope = scope
        self._receive = receive
        self._messages: deque[Message | Exception] = deque()
        self._reader: asyncio.Task[None] | None = None
        self._wait: asyncio.Timeout | None = None

    def __enter__(self) -> "Lookout":
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._reader is not None:
            self._reader.cancel()

    async def during(self, wait: Awaitable[Verdict]) -> Verdict:
        """The verdict of `wait`, which is cancelled if the client hangs up."""
        # Reading would make the server ask for a body that may yet be refused.
        if expects_continue(self._scope):
            return await wait
        try:
            async with asyncio.timeout(None) as self._wait:
                self._reader = asyncio.create_task(self._read())
                return await wait
        except TimeoutError:
            return Verdict.DISMISSED
        finally:
            self._wait = None

    async def receive(self) -> Message:
        reader = self._reader
        if not self._messages and reader is not None and not reader.done():
            # Its read is left to finish, since cancelling one could lose a message.
            await asyncio.wait([reader])
        if not self._messages:
            return await self._receive()
        message = self._messages.popleft()
        if isinstance(message, Exception):
            raise message
        return message

    async def _read(self) -> None:
        size = 0
        while self._wait is not None and size <= _READ_AHEAD:
            try:
                message = await self._receive()
            except Exception as error:
                self._messages.append(error)  # It is the application's to handle.
                return
            self._messages.append(message)
            if message["type"] == "http.disconnect":
                if self._wait is not None:
                    self._wait.reschedule(0)
                return
            size += len(message.get("body", b"")) + _MESSAGE_OVERHEAD
