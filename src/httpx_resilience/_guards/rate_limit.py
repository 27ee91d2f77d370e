"""A token bucket. Waiters get tokens as they accrue, so late timers bunch nothing."""

import asyncio
import math

from .._settings.protections import RateLimit
from .._timers import call_at
from .line import Line, Verdict

_ONE = 1 - 1e-9  # A whole token, allowing for the noise in floats.


class TokenBucket:
    __slots__ = ("settings", "rate", "burst", "line", "_tokens", "_filled_at", "_timer")

    def __init__(self, settings: RateLimit) -> None:
        self.settings = settings
        self.rate: float = settings.rate
        self.burst: float = settings.burst
        self.line = Line(self._serve, self.give_back)
        self._tokens = float(settings.burst)
        self._filled_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def configure(self, settings: RateLimit, now: float) -> None:
        self.settings = settings
        self.resize(settings.rate, settings.burst, now)

    def resize(self, rate: float, burst: float, now: float) -> None:
        self._fill(now)
        self.rate, self.burst = rate, burst
        self._restart()

    def reset(self) -> None:
        self._tokens = self.burst
        self._restart()

    def is_full(self, now: float) -> bool:
        self._fill(now)
        return self._tokens >= self.burst and not self.line.size

    def take(self, now: float) -> bool:
        """Take a token if one is there and nobody waits for it."""
        self._fill(now)
        if self.line.size or self._tokens < _ONE:
            return False
        self._tokens -= 1
        return True

    def delay(self, rank: int, now: float) -> float:
        """How long a new waiter of this rank would wait."""
        self._fill(now)
        missing = self.line.ahead_of(rank) + 1 - self._tokens
        return max(0.0, missing / self.rate)

    async def wait(self, rank: int, until: float) -> Verdict:
        return await self.line.wait(rank, math.inf, until)

    def give_back(self) -> None:
        self._tokens = min(self.burst, self._tokens + 1)
        self._restart()

    def _fill(self, now: float) -> None:
        if now > self._filled_at:
            self._tokens += (now - self._filled_at) * self.rate
            self._filled_at = now
        self._tokens = min(self.burst, self._tokens)

    def _restart(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self.line.size:
            self._serve()

    def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        self._fill(now)
        while self.line.size and self._tokens >= _ONE:
            self._tokens -= self.line.grant()
        if self.line.size and self._timer is None:
            due = now + max(1e-6, (1 - self._tokens) / self.rate)
            self._timer = call_at(loop, due, self._restart)
