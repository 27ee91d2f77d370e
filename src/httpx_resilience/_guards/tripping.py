"""The rules by which a closed circuit opens."""

import math

from .._settings.protections import Breaker
from .window import Window

# Times are sums of floats, so one that is due may fall short by a hair.
EPSILON = 1e-9
_OVERLAP_MEMORY = 1.0


class Tally:
    __slots__ = (
        "window",
        "_run",
        "_run_began",
        "_succeeded_at",
        "_failed_at",
        "_rate_met_at",
    )

    def __init__(self, span: float) -> None:
        self.window = Window(span)
        self._run = 0
        self._run_began = self._succeeded_at = self._failed_at = -math.inf
        self._rate_met_at = math.inf

    def succeed(self, now: float) -> None:
        window = self.window
        if now >= window.bucket_ends:
            window.advance(now)
        window.total += 1
        self._run = 0
        self._succeeded_at = now

    def fail(
        self, rules: Breaker, started: float, now: float, overlapped_at: float
    ) -> bool:
        """Count a failure, and tell whether the circuit must open."""
        self.window.advance(now)
        self.window.total += 1
        self.window.marked += 1
        if not self._run:
            self._run_began = max(self._succeeded_at, started)
        self._run += 1

        if not self._rate_is_met(rules):
            self._rate_met_at = math.inf
        elif self._rate_met_at == math.inf or now - self._failed_at > rules.window:
            self._rate_met_at = now
        self._failed_at = now

        met_at = self._rate_met_at
        if rules.failures is not None and self._run >= rules.failures:
            met_at = min(met_at, self._run_began)
        # A busy host has runs of failures by chance, so there a rule has to last.
        grace = rules.grace if now - overlapped_at <= _OVERLAP_MEMORY else 0
        return now - met_at + EPSILON >= grace

    def _rate_is_met(self, rules: Breaker) -> bool:
        window = self.window
        return (
            rules.failure_rate is not None
            and window.total >= rules.min_calls
            and window.marked / window.total >= rules.failure_rate
        )
