"""Load shedding for the requests that a service receives."""

import asyncio
import math
from collections.abc import Mapping

import anyio

from . import _checks
from ._errors import DeadlineExceeded, Rejected
from ._guards.bulkhead import Slots
from ._guards.latency import Latency
from ._guards.line import Verdict
from ._inbound.headers import header_deadline
from ._inbound.lookout import Lookout
from ._inbound.paths import Paths
from ._inbound.protocol import App, Message, Receive, Send, reply
from ._scopes import Priority, Scope
from ._settings.protections import Adaptive, Bulkhead

__all__ = ["LoadShedder"]

_INF = math.inf
_WAY_BACK = 0.1
_NORMAL = Priority.NORMAL
_BODIES = {"http.response.body", "http.response.zerocopysend", "http.response.pathsend"}
_GROUPS = (ExceptionGroup, anyio.ExceptionGroup)


class LoadShedder:
    """ASGI middleware that admits what a service can take and refuses the rest.

    The excess gets 503 with `Retry-After`. An admitted request passes its deadline and
    its priority to every call that it makes through a `ResilientTransport`. Both end,
    and the slot is freed, when the response is complete.

    An unhandled `Rejected` becomes 503 and a `DeadlineExceeded` 504. Under Starlette
    and FastAPI that needs `app.add_middleware(LoadShedder, ...)`.

    Args:
        app: The application to protect.
        limit: The most requests that it handles at once.
        queue: The most requests that wait for a slot.
        max_wait: The longest wait, in seconds. With `None` only a deadline ends it.
        reserved: Slots that serve only `Priority.CRITICAL`.
        adaptive: Lets the limit follow the application's capacity.
        priorities: Priorities by path prefix. Other paths wait as `Priority.NORMAL`,
            and their calls keep the priority that their host's policy gives.
        deadline: Seconds for each request, from its arrival. No handler is cancelled.
        deadline_header: A header in which a caller gives the whole milliseconds that
            it will wait. It can only shorten the deadline.
        health: A path that is answered here with 200, whatever the load.
    """

    def __init__(
        self,
        app: App,
        *,
        limit: int = 100,
        queue: int = 100,
        max_wait: float | None = 1,
        reserved: int = 0,
        adaptive: Adaptive | None = None,
        priorities: Mapping[str, Priority] | None = None,
        deadline: float | None = None,
        deadline_header: str | None = None,
        health: str | None = None,
    ) -> None:
        if not callable(app):
            raise TypeError(f"LoadShedder.app must be an ASGI application, not {app!r}")
        if deadline is not None:
            _checks.number("LoadShedder.deadline", deadline)
        if deadline_header is not None:
            _checks.token("LoadShedder.deadline_header", deadline_header)
        try:
            bulkhead = Bulkhead(
                limit=limit,
                queue=queue,
                max_wait=max_wait,
                reserved=reserved,
                adaptive=adaptive,
            )
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("Bulkhead.", "LoadShedder.")) from None
        self.app = app
        self._slots = Slots(bulkhead, self._fair_time)
        self._latency = Latency()
        by_path = priorities is not None or health is not None
        self._paths = Paths(priorities, health) if by_path else None
        self._max_wait = _INF if max_wait is None else max_wait
        self._budget = _INF if deadline is None else deadline
        self._header = deadline_header.lower().encode() if deadline_header else None

    def __repr__(self) -> str:
        slots = self._slots
        return (
            f"<LoadShedder limit={slots.limit} in_flight={slots.in_flight}"
            f" queued={slots.line.size}>"
        )

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        priority = None
        if self._paths is not None:
            is_health, priority = self._paths.look_up(scope["path"])
            if is_health:
                return await reply(send, 200, "ok")
        budget = self._budget
        if self._header is not None:
            budget = min(budget, header_deadline(scope, self._header))
            if not budget:
                return await reply(send, 504, "The caller's deadline has passed")

        loop = asyncio.get_running_loop()
        now = loop.time()
        block = Scope(now + budget, budget, priority)
        rank = _NORMAL if priority is None else priority
        if self._slots.take(rank):
            await _Visit(self, block, send, loop, now).run(scope, receive)
        elif self._max_wait and self._slots.make_way(rank):
            await self._wait_and_run(scope, receive, send, block, rank)
        else:
            await _shed(send)

    async def _wait_and_run(
        self, scope: Message, receive: Receive, send: Send, block: Scope, rank: int
    ) -> None:
        loop, slots = asyncio.get_running_loop(), self._slots
        # A refusal must leave early enough to reach a caller who is still there.
        deadline = block.expires - min(_WAY_BACK, block.budget / 10)
        until = min(deadline, loop.time() + self._max_wait)
        with Lookout(scope, receive) as lookout:
            verdict = await lookout.during(slots.line.wait(rank, deadline, until))
            if verdict is Verdict.ADMITTED:
                now = loop.time()
                if now < block.expires:
                    visit = _Visit(self, block, send, loop, now)
                    return await visit.run(scope, lookout.receive)
                slots.release()
        # Even to a client that has gone: middleware further out expects a response.
        await _shed(send)

    def _fair_time(self) -> float:
        return min(self._latency.ample(), self._budget / 2)

    def _learn(self, status: int, latency: float, now: float) -> None:
        failed = status >= 500
        if not failed:
            self._latency.add(latency)
        # A quick failure is a bug or an upstream that is down. Shedding cures neither.
        if self._slots.adaptive and not (failed and latency < self._fair_time()):
            self._slots.adapt(latency, failed, now)


class _Visit:
    """An admitted request. It owns a slot, and gives it back just once."""

    __slots__ = (
        "_shedder",
        "_block",
        "_send",
        "_loop",
        "_began",
        "_answered",
        "_ended",
    )

    def __init__(
        self,
        shedder: LoadShedder,
        block: Scope,
        send: Send,
        loop: asyncio.AbstractEventLoop,
        now: float,
    ) -> None:
        self._shedder = shedder
        self._block = block
        self._send = send
        self._loop = loop
        self._began = now
        self._answered = self._ended = False

    async def run(self, scope: Message, receive: Receive) -> None:
        try:
            with self._block:
                await self._shedder.app(scope, receive, self.send)
        except (Rejected, DeadlineExceeded, *_GROUPS) as error:
            ours = None if self._answered else _our_error(error)
            if ours is None:
                raise
            if isinstance(ours, Rejected):
                text = "An upstream is unavailable"
                await reply(self.send, 503, text, ours.retry_after or 1)
            else:
                await reply(self.send, 504, "An upstream did not answer in time")
        finally:
            self._end()

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            self._answered = True
            now = self._loop.time()
            self._shedder._learn(message["status"], now - self._began, now)
        elif kind in _BODIES and not message.get("more_body"):
            self._end()
        await self._send(message)

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._block.end()
            self._shedder._slots.release()


async def _shed(send: Send) -> None:
    await reply(send, 503, "The service is overloaded", retry_after=1)


def _our_error(error: BaseException) -> Rejected | DeadlineExceeded | None:
    """The error itself, or the first of a task group's if that hides no other kind."""
    if isinstance(error, _GROUPS):
        found = [_our_error(inner) for inner in error.exceptions]
        return None if None in found else found[0]
    return error if isinstance(error, (Rejected, DeadlineExceeded)) else None
