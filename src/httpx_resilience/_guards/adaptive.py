"""A limit that follows an upstream's capacity."""

import math

_TOLERANCE = 1.5
_ROUND = 30


class AdaptiveLimit:
    """Shrinks while latency is above its baseline, and grows while it is in use."""

    def __init__(self, minimum: int, maximum: int) -> None:
        self.limit = maximum
        self._minimum = minimum
        self._maximum = maximum
        self._baseline = math.inf
        self._latencies: list[float] = []
        self._failures = self._peak = 0

    def record(self, latency: float, failed: bool, in_flight: int, now: float) -> int:
        """Take in one outcome that is not neutral, and return the limit."""
        self._latencies.append(latency)
        self._failures += failed
        self._peak = max(self._peak, in_flight)
        samples = len(self._latencies)
        if samples >= max(_ROUND, self.limit):
            mean = sum(self._latencies) / samples
            self._baseline = min(self._baseline * 1.01, mean)
            ratio = _TOLERANCE * self._baseline / mean * (1 - self._failures / samples)
            if ratio < 1 or self._peak >= self.limit:
                wanted = round(self.limit * max(0.5, ratio))
                self.limit = max(self._minimum, min(self._maximum, wanted))
            self._latencies.clear()
            self._failures = self._peak = 0
        return self.limit
