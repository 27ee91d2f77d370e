"""The traffic: calls that are checked, cancelled and abandoned at random."""

import asyncio
import errno
import functools
import itertools
import random
import time
from collections import Counter

import anyio
import httpx

from httpx_resilience import (
    Adaptive,
    AttemptFinished,
    Bulkhead,
    Failover,
    Hedge,
    Policy,
    RateLimit,
    Rejected,
    Retry,
    StateChanged,
    Static,
    deadline,
    degraded,
)

from .upstreams import FAULTS, KINDS, body_for

_CALLERS = 6  # For each upstream.
_SIZES = (20,) * 150 + (1000,) * 45 + (30_000,) * 4 + (300_000,)
_PAUSE = 0.3  # After a call that went wrong, or refusals would take all the time.
_STUCK = 60


def policies(urls):
    """Each fault meets each of three policies. Limits are low, so that calls queue."""
    narrow = Bulkhead(limit=4, max_wait=30)
    healthy = [
        Policy(),
        Policy(),
        Policy(deadline=30, bulkhead=narrow),
        Policy(deadline=30, retry=Retry(), bulkhead=narrow),
        Policy(deadline=30, hedge=Hedge()),
    ]
    faulty = [
        Policy(deadline=0.5, bulkhead=Bulkhead(limit=4)),
        Policy(
            deadline=0.5,
            attempt_timeout=0.3,
            retry=Retry(),
            rate_limit=RateLimit(rate=200),
            fallback=Static(text="stand-in"),
        ),
        Policy(
            deadline=0.5,
            hedge=Hedge(after=0.05),
            bulkhead=Bulkhead(limit=10, adaptive=Adaptive()),
            fallback=Failover(urls[1]),
        ),
    ]
    chosen = healthy + [policy for policy in faulty for _ in FAULTS]
    return dict(zip(urls, chosen, strict=True))


@functools.cache  # Parsing a URL costs more than the transport does.
def _target(url, size):
    return httpx.URL(f"{url}/{size}")


class Callers:
    def __init__(self, client, urls, seed):
        self.endings = {kind: Counter() for kind in KINDS}
        self.problems = Counter()
        self.checked = 0
        self.short_of_descriptors = False
        self._client = client
        self._kinds = dict(zip(urls, KINDS, strict=True))
        self._chance = random.Random(seed)
        self._numbers = itertools.count(1)
        self._usual = dict.fromkeys(urls, 0.01)  # How long the last whole call took.

    async def run(self, responses):
        """Call until that many more responses have been checked, or a check fails."""
        goal = self.checked + responses
        async with asyncio.TaskGroup() as group:
            for url in [*self._kinds] * _CALLERS:
                group.create_task(self._keep_calling(url, goal))

    def hear(self, event):
        if isinstance(event, StateChanged) and event.new == "open":
            kind = self._kinds[event.partition]
            self.endings[kind]["opened"] += 1
            if kind == "healthy":
                self.problems["The circuit of a healthy upstream opened"] += 1
        elif isinstance(event, AttemptFinished) and event.outcome == "failure":
            # A caller that gives up after fair time does count against the upstream.
            gave_up = event.error in ("CancelledError", "DeadlineExceeded")
            if self._kinds[event.partition] == "healthy" and not gave_up:
                self.problems[f"A healthy upstream was blamed for {event.error}"] += 1

    async def _keep_calling(self, url, goal):
        kind = self._kinds[url]
        while self.checked < goal and not self.problems:
            try:
                async with asyncio.timeout(_STUCK):
                    ending = await self._call_or_give_up(url)
            except httpx.TransportError as error:
                ending = self._judge(error, kind)
            except Exception as error:
                self.problems[f"A call to {kind} ended in {error!r}"] += 1
                return
            self.endings[kind][ending] += 1
            if ending not in ("checked", "cancelled"):
                await asyncio.sleep(_PAUSE)

    def _judge(self, error, kind):
        cause = error
        while cause is not None and getattr(cause, "errno", None) != errno.EMFILE:
            cause = cause.__cause__
        if cause is not None and self.short_of_descriptors:
            return "emfile"
        if kind == "healthy":
            self.problems[f"A call to a healthy upstream ended in {error!r}"] += 1
        return "refused" if isinstance(error, Rejected) else "failed"

    async def _call_or_give_up(self, url):
        roll = self._chance.randrange(100)
        patience = self._chance.random() * self._usual[url]
        if roll == 0:
            task = asyncio.create_task(self._call(url))
            await asyncio.wait([task], timeout=patience)
            if not task.cancel():
                return task.result()
            await asyncio.wait([task])
            if not task.cancelled():
                self.problems["A cancellation was swallowed"] += 1
        elif roll == 1:
            with anyio.move_on_after(patience):
                return await self._call(url)
        elif roll == 2:
            try:
                with deadline(patience):
                    ends = asyncio.get_running_loop().time() + patience
                    return await self._call(url)
            except httpx.TimeoutException:
                # uvloop's timers may be a millisecond early.
                if asyncio.get_running_loop().time() < ends - 0.002:
                    raise
        elif roll == 3:
            target = _target(url, _SIZES[-1])
            async with self._client.stream("GET", target, headers={"x-number": "0"}):
                pass
        else:
            began = time.monotonic()
            ending = await self._call(url)
            self._usual[url] = time.monotonic() - began
            return ending
        return "cancelled"

    async def _call(self, url):
        number, size = next(self._numbers), self._chance.choice(_SIZES)
        expected, target = body_for(number, size), _target(url, size)
        headers = {"x-number": str(number)}
        if number % 7:
            response = await self._client.get(target, headers=headers)
        else:
            response = await self._client.post(
                target, headers=headers, content=expected
            )
        mark = degraded(response)
        if mark is not None and isinstance(mark.provider, Static):
            return "replaced"
        self.checked += 1
        found = response.headers.get("x-number"), response.content
        if response.status_code != 200 or found != (str(number), expected):
            self.problems["A response was not the one for its request"] += 1
        return "checked"
