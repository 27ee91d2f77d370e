"""Upstreams and networks for virtual time."""

import asyncio
import contextvars
import random
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import httpx

from httpx_resilience.testing._virtual import make_virtual, seeded_jitter

T = TypeVar("T")


def on_virtual_time(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(debug=False) as runner, seeded_jitter(0):
        make_virtual(runner.get_loop(), noop_cycles=0)
        return runner.run(main)


class Workers(httpx.AsyncBaseTransport):
    """Serves `count` at once and queues the rest, even those whose caller has left."""

    def __init__(self, count: int, seconds: Callable[[random.Random], float]) -> None:
        self.count = count
        self.seconds = seconds
        self._busy = 0
        self._queue: deque[asyncio.Event] = deque()
        self._random = random.Random(0)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._queue.append(done := asyncio.Event())
        self._work()
        await done.wait()
        return httpx.Response(200)

    def _work(self) -> None:
        while self._queue and self._busy < self.count:
            self._busy += 1
            seconds = round(self.seconds(self._random), 6)
            loop = asyncio.get_running_loop()
            loop.call_later(seconds, self._finish, self._queue.popleft())

    def _finish(self, done: asyncio.Event) -> None:
        self._busy -= 1
        done.set()
        self._work()


class Wire(httpx.AsyncBaseTransport):
    """Reaches an ASGI application as a network would.

    The application shares no context with its caller, and is not cancelled with it.
    """

    def __init__(self, app: Any, transit: float) -> None:
        self.handlers: list[asyncio.Task[httpx.Response]] = []
        self._inner = httpx.ASGITransport(app)
        self._transit = transit

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        task = asyncio.create_task(self._carry(request), context=contextvars.Context())
        self.handlers.append(task)
        return await asyncio.shield(task)

    async def _carry(self, request: httpx.Request) -> httpx.Response:
        await asyncio.sleep(self._transit)
        response = await self._inner.handle_async_request(request)
        await asyncio.sleep(self._transit)
        return response
