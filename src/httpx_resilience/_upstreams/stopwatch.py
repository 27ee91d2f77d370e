"""Keeping an attempt's time: its phases, and the one timer behind all its limits."""

import asyncio
import math
from contextvars import copy_context
from typing import NamedTuple

from .._engines.interface import AWAITING, CALLER, CONNECTING, Phase, Timeouts
from .._settings.policy import BUILT_IN_DEADLINE
from .._timers import call_at
from .alarms import YOUTH
from .call import Call

_INF = math.inf
_UNKEPT: Timeouts = {}
# Limits that are meant to be equal start microseconds apart. uvloop counts in ms.
TICK = 0.001


class Limit(NamedTuple):
    at: float
    name: str  # Empty for one of httpx's timeouts.
    budget: float


class Stopwatch:
    """The timer is set only to wake earlier. When it fires early, it is set again."""

    __slots__ = (
        "call",
        "loop",
        "timeouts",
        "started",
        "phase",
        "since",
        "lost",
        "waiter",
        "_kept",
        "_expires",
        "_bounded",
        "_sent_at",
        "_lost_uploading",
        "_upload_began",
        "_young",
        "_timer",
        "_armed",
        "_context",
    )

    def __init__(self, call: Call, now: float) -> None:
        alarms = call.alarms
        self.call = call
        self.loop = alarms.loop
        self.timeouts = self._kept = call.timeouts
        self.started = self.since = now
        self.phase = CONNECTING
        self.lost = self._lost_uploading = 0.0  # Time spent waiting for the caller.
        self.waiter: asyncio.Future[None] | None = None
        self._bounded = True  # Whether the deadline and the attempt's timeout apply.
        self._sent_at = self._upload_began = self._armed = _INF
        self._timer: asyncio.TimerHandle | None = None
        # The sweep runs in another call's context, and a listener may seek our span.
        self._context = copy_context() if call.partition.listeners else None

        soonest = call.deadline()
        if call.plan.attempt_timeout is not None:
            self._expires = now + call.plan.attempt_timeout
        else:
            self._expires = (now + soonest) / 2 if call.saves_time else _INF
        self._young = soonest > now + YOUTH < self._expires
        if self._young:
            alarms.young[self] = None
            if not alarms.sweeping:
                alarms.sweep_soon(now)
        else:
            self.schedule()

    def expire(self, limit: Limit) -> None:
        raise NotImplementedError

    def enter(self, phase: Phase) -> None:
        now = self.loop.time()
        if self.phase is CALLER:
            self.lost += now - self.since
        self.phase, self.since, self.waiter = phase, now, None
        timeout = self._kept.get(phase.timeout)
        if timeout is not None:
            if timeout < YOUTH if self._young else now + timeout < self._armed:
                self.schedule()

    def wait(self, phase: Phase) -> asyncio.Future[None]:
        self.enter(phase)
        waiter = self.waiter = self.loop.create_future()
        return waiter

    def wake(self) -> None:
        waiter = self.waiter
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def delegate(self) -> None:
        self.call.sent += 1
        self._kept = _UNKEPT
        self.phase = AWAITING
        self._sent_at = self.since
        if not self._young:
            self.schedule()

    def takes_turn(self) -> bool:
        self.since = self.loop.time()
        return self.waiter is None or not self.waiter.cancelled()

    def sending(self) -> None:
        self.call.sent += 1

    def unsent(self) -> None:
        self.call.sent -= 1

    def uploading(self) -> None:
        self._sent_at = _INF
        if self.call.plan.streaming and self._upload_began == _INF:
            self._upload_began = self.loop.time()

    def sent(self) -> None:
        if self.phase is CALLER:
            self.enter(AWAITING)
        self._sent_at = now = self.loop.time()
        self._lost_uploading = self.lost
        if self._upload_began < _INF:
            self.call.slack += now - self._upload_began
            self._expires += now - self._upload_began
            self._upload_began = _INF
        if not self._young:
            self.schedule()

    def ends(self) -> float:
        return min(self.call.deadline(), self._expires)

    def lift(self, *, named: bool) -> None:
        """End the built-in deadline and, with `named`, those that the user set."""
        self._sent_at = _INF
        self._bounded = self._bounded and not named

    def stop_saving_time(self) -> None:
        """No provider can step in any more, so the attempt may use all that is left."""
        if self.call.plan.attempt_timeout is None:
            self._expires = _INF

    def stop(self) -> None:
        if self._young:
            self._young = False
            del self.call.alarms.young[self]
        elif self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._armed = -_INF  # No limit is earlier, so the timer is never set again.

    def schedule(self) -> None:
        if self._young:
            self._young = False
            self.call.alarms.young.pop(self, None)
        at = self._next_limit().at
        if at < self._armed:
            if self._timer is not None:
                self._timer.cancel()
            self._armed = at
            self._timer = call_at(self.loop, at, self._ring, context=self._context)

    def _ring(self) -> None:
        if self.waiter is not None and self.waiter.done():
            self.since = self.loop.time()  # The wait is over. Its task has yet to run.
        limit = self._next_limit()
        if limit.at <= self._armed:
            self.stop()
            self.expire(limit)
        else:
            self._timer, self._armed = None, _INF
            self.schedule()

    def _next_limit(self) -> Limit:
        call = self.call
        limit = Limit(_INF, "", _INF)
        timeout = self._kept.get(self.phase.timeout)
        if timeout is not None:
            limit = Limit(self.since + timeout, "", timeout)
        if call.plan.built_in_deadline:
            read = self.timeouts.get("read", 0)
            budget = _INF if read is None else max(read, BUILT_IN_DEADLINE)
            at = self._sent_at + budget
            if self._kept is _UNKEPT:  # Then a body arrives only while it is read.
                at += self.lost - self._lost_uploading
                at += self.loop.time() - self.since if self.phase is CALLER else 0
            if at < limit.at - TICK:
                limit = Limit(at, "built-in deadline", budget)
        if self._bounded and self._upload_began == _INF:
            if self._expires < limit.at + TICK:
                budget = call.plan.attempt_timeout or self._expires - self.started
                limit = Limit(self._expires, "attempt timeout", budget)
            if (deadline := call.deadline()) < limit.at + TICK:
                limit = Limit(deadline, "deadline", call.allowance())
        return limit
