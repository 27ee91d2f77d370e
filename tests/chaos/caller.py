"""A caller that carries out one order, and notes what came of it and when."""

import asyncio
import contextlib
import math

import anyio
import httpx

from httpx_resilience import Policy, Static, deadline, degraded, priority
from tests.chaos.upstream import body_of
from tests.support.clients import now


async def reach(moment):
    if moment.seconds:
        await asyncio.sleep(moment.seconds)
    for _ in range(moment.turns):
        await asyncio.sleep(0)


class Call:
    def __init__(self, number, order):
        self.number = number
        self.order = order
        self.visits = []
        self.lost = False  # Its last visit met a reset on a reused connection.
        self.began = self.answered = self.ended = self.left_block = math.inf
        self.cancelled = math.inf
        self.error = None  # Its class, and for a deadline its budget.
        self.budget = 0
        self.kept = None
        self.task = None

    def __repr__(self):
        times = f"{self.began}, answered {self.answered}, ended {self.ended}"
        return f"<Call {self.number} began {times}, {self.error}, {self.order}>"

    async def run(self, client):
        order = self.order
        await reach(order.start)
        level = order.priority
        with contextlib.nullcontext() if level is None else priority(level):
            with deadline(order.block):
                self.block_began = now()
                self.task = asyncio.create_task(self._cancellable(client))
                if order.cancel_by in ("task", "scope"):
                    canceller = asyncio.create_task(self._cancel_later())
                    self.task.add_done_callback(lambda _: canceller.cancel())
                await asyncio.wait([self.task], timeout=order.leaves_block)
            self.left_block = now()
        await asyncio.wait([self.task])
        if self.task.cancelled():
            assert self.cancelled < math.inf, f"nobody cancelled {self}"
        else:
            self.task.result()
        if self.cancelled < math.inf:
            assert (
                now() == self.cancelled or self.left_block == now()
            ), f"{self} lingered"

    def cancel(self):
        if self.task is not None and self.task.cancel():
            self.cancelled = min(self.cancelled, now())
            self.task.add_done_callback(self._check_cancelled)

    def _check_cancelled(self, task):
        # anyio's scope takes any cancellation in the tick of its own for its own.
        assert task.cancelled() or self._scope.cancel_called, f"{self} swallowed it"

    async def _cancel_later(self):
        await reach(self.order.cancel_at)
        if self.order.cancel_by == "task":
            self.cancel()
        elif not self.task.done():
            self.cancelled = min(self.cancelled, now())
            self._scope.cancel()

    async def _cancellable(self, client):
        order = self.order
        self._scope = anyio.CancelScope()
        self.began = now()
        patience = order.cancel_at.seconds if order.cancel_by == "timeout" else None
        try:
            with self._scope:
                async with asyncio.timeout(patience):
                    await self._call(client)
                if self.cancelled == math.inf:
                    assert not asyncio.current_task().cancelling()
        except TimeoutError:
            assert math.isclose(now(), self.began + patience, abs_tol=1e-5)
        except httpx.TransportError as error:
            self.error, self.budget = type(error), getattr(error, "budget", 0)
        finally:
            self.ended = now()

    async def _call(self, client):
        order = self.order
        headers = {"x-call": str(self.number)}
        if order.keyed:
            headers["idempotency-key"] = str(self.number)
        request = client.build_request(
            order.method,
            f"http://{order.host}{order.path}",
            headers=headers,
            content=None if order.method == "GET" else b"data",
            timeout=order.timeout,
            extensions={"resilience": Policy(**order.own)} if order.own else None,
        )
        response = await client.send(request, stream=True)
        self.answered = now()
        if order.reading == "keep":
            self.kept = response
        elif order.reading != "drop":
            try:
                await self._read(response)
            finally:
                await response.aclose()

    async def _read(self, response):
        order, body = self.order, b""
        mark = degraded(response)
        if mark is not None and "x-call" not in response.headers:
            assert order.method == "GET" or order.own.get("fallback")
            whole = b"static" if isinstance(mark.provider, Static) else b"computed"
        else:
            assert response.headers["x-call"] == str(self.number)
            whole = body_of(self, response.headers["x-shape"])
        if order.reading == "close":
            return
        async with contextlib.aclosing(response.aiter_raw()) as pieces:
            async for piece in pieces:
                body += piece
                if order.reading == "first":
                    assert whole.startswith(body)
                    return
                if order.reading == "slowly" and len(body) < 100:
                    await asyncio.sleep(0.3)
        assert body == whole, f"{self} got another's body, or part of its own"
