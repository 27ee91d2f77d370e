"""Rate limits for a whole fleet.

A worker takes its tokens a batch at a time: the next period's worth, as a share of the
rate. Its ordinary bucket hands them out evenly, so no call waits for Redis.
"""

import asyncio
import math
from collections.abc import Callable

from .._guards.rate_limit import TokenBucket
from .._settings.protections import RateLimit
from ._link import Link, Unavailable
from ._shares import Bid, Grant, divide
from ._waiting import wait_for_event

_PERIOD = 0.25
_FLEET_BIDS = 10_000  # A second. A fleet that would make more takes longer periods.
_GATHERING = 0.02  # Buckets that wake within this time share one command.
_IDLE = 2.0
# After an outage, Redis may have forgotten workers that are still using their share.
_CAUTION = 1.5
_LEAST = 1e-6  # A share is a divisor.


class SharedBucket(TokenBucket):
    __slots__ = (
        "key",
        "share",
        "_granted",
        "_held",
        "_prospect",
        "_served",
        "_missed",
        "_spilled",
        "_demand",
        "_counted_at",
        "_used_at",
        "_wake",
        "_awake",
    )

    def __init__(
        self,
        settings: RateLimit,
        key: str,
        share: float,
        wake: Callable[["SharedBucket"], None],
    ) -> None:
        super().__init__(settings)
        self.key = key
        self.share = self._prospect = share
        self._granted: float | None = None
        self._held = 0.0  # The share that it kept through the last outage.
        self._served = self._missed = 0
        self._spilled = 0.0
        self._demand = 0.0
        self._counted_at = self._used_at = -math.inf
        self._wake = wake
        self._awake = False
        self._rescale(share, -math.inf)
        self.reset()

    def configure(self, settings: RateLimit, now: float) -> None:
        self.settings = settings
        self._rescale(self.share, now)

    def take(self, now: float) -> bool:
        if not self._awake:
            self._fill(now)
            self._spilled = 0.0  # A share at rest is not the fleet's to hand on.
            self._awake, self._counted_at, self._used_at = True, now, now
            self._wake(self)
        if TokenBucket.take(self, now):
            self._served += 1
            return True
        self._missed += 1
        return False

    def give_back(self) -> None:
        self._served -= 1
        super().give_back()

    def delay(self, rank: int, now: float) -> float:
        """At the share that waiting will bring, or calls would be refused too soon."""
        return super().delay(rank, now) * self.share / max(self.share, self._prospect)

    def bid(self, period: float, ceiling: float, now: float) -> Bid:
        """For the share that recent calls would have used; none once they stop."""
        full = self.is_full(now)
        # A call that finds no token looks twice. If none found one, callers may be held
        # back by their own waiting, so then the bid doubles.
        missed = self._missed / 2 if self._served > 0 else self._missed
        asked = max(0, self._served) + missed + self.line.size / 2
        demand = asked / max(period, now - self._counted_at)
        self._demand += (demand - self._demand) / 2
        want = min(1, max(_LEAST, self._demand / self.settings.rate))
        if asked:
            self._used_at = now
        elif full and now - self._used_at >= _IDLE:
            want = 0
        unused = min(1, self._spilled / self.settings.rate / period)
        self._served = self._missed = 0
        self._spilled, self._counted_at = 0.0, now
        return Bid(self.key, want, max(self._held, ceiling), unused)

    def accept(self, grant: Grant, now: float) -> None:
        first, burst = self._granted is None, self.burst
        self._granted, self._prospect = grant.share, grant.prospect
        self._fill(now)
        if first:
            # Its first burst was a guess. What it spent beyond its part is a debt.
            self._tokens -= max(0, burst - self._burst_at(grant.share))
        self._rescale(grant.share + grant.bonus, now)

    def rest(self, even: float, now: float) -> bool:
        """Go quiet, with a share to wake to. False if a call came in the meantime."""
        self._awake = self._served + self._missed > 0
        self.share = self._prospect = self._granted = even
        burst = min(self.burst, self._burst_at(even))  # No new tokens for nothing.
        self.resize(self.settings.rate * even, burst, now)
        return not self._awake

    def carry_on(self, want: float, even: float, now: float) -> None:
        """Keep the last share. One that was all but idle may grow to an even one."""
        last = self.share if self._granted is None else self._granted
        self._prospect, self._held = even, max(last, min(want, even))
        self._rescale(self._held, now)

    def _fill(self, now: float) -> None:
        if now > self._filled_at:
            over = self._tokens + (now - self._filled_at) * self.rate - self.burst
            if over > 0:
                self._spilled += over
        TokenBucket._fill(self, now)

    def _rescale(self, share: float, now: float) -> None:
        self.share = share = max(_LEAST, share)
        self.resize(self.settings.rate * share, self._burst_at(share), now)

    def _burst_at(self, share: float) -> float:
        return 1 + (self.settings.burst - 1) * share


class Rates:
    def __init__(self, worker: str, channel: str) -> None:
        self.workers = 1
        self._worker = worker
        self._channel = channel
        self._active: dict[str, SharedBucket] = {}
        self._woken: set[str] = set()
        self._wake = asyncio.Event()
        self._cautious_until = -math.inf

    def bucket(self, key: str, settings: RateLimit) -> SharedBucket:
        return SharedBucket(settings, key, 1 / self.workers, self._activate)

    async def keep_bidding(self, link: Link) -> None:
        time, due = asyncio.get_running_loop().time, -math.inf
        while True:
            await wait_for_event(self._wake, due - time() if self._active else None)
            period = max(_PERIOD, self.workers * len(self._active) / _FLEET_BIDS)
            keys, self._woken = self._woken, set()
            if time() >= due:
                keys, due = set(self._active), time() + period
            if keys:
                await self._bid(link, [self._active[key] for key in keys], period)
                await asyncio.sleep(_GATHERING)

    async def give_up(self, link: Link) -> None:
        """Hand every share back, so that nobody has to wait for it to lapse."""
        if self._active and link.up:
            bids = [Bid(key, 0, 0, 0) for key in self._active]
            await divide(link, self._worker, self._channel, _PERIOD, bids)

    async def _bid(
        self, link: Link, buckets: list[SharedBucket], period: float
    ) -> None:
        time = asyncio.get_running_loop().time
        now = time()
        cautious = now < self._cautious_until
        ceiling = 1 / self.workers if cautious else 1
        bids = [bucket.bid(period, ceiling, now) for bucket in buckets]
        try:
            workers, grants = await divide(
                link, self._worker, self._channel, period, bids
            )
        except Unavailable:
            self._cautious_until = time() + period + _CAUTION
            for bucket, bid in zip(buckets, bids, strict=True):
                bucket.carry_on(bid.want, 1 / self.workers, time())
            return
        self.workers = max(workers, self.workers if cautious else 1)
        for bucket, bid, grant in zip(buckets, bids, grants, strict=True):
            if bid.want:
                bucket.accept(grant, time())
            elif bucket.rest(1 / self.workers, time()):
                if self._active[bucket.key] is bucket:
                    del self._active[bucket.key]

    def _activate(self, bucket: SharedBucket) -> None:
        self._active[bucket.key] = bucket
        self._woken.add(bucket.key)
        self._wake.set()
