"""What a partition knows of its upstream's speed."""

from collections import deque

LEAST_LATENCY = 0.001  # uvloop's clock shows no less.
_SAMPLES = 256
_REFRESH = 20


class Latency:
    """A smoothed mean and deviation, weighted as TCP weighs round trips."""

    __slots__ = ("mean", "_deviation", "_recent", "_fresh", "_p95")

    def __init__(self) -> None:
        self.mean: float | None = None
        self._deviation = 0.0
        self._recent: deque[float] | None = None
        self._fresh = 0
        self._p95: float | None = None

    def add(self, seconds: float) -> None:
        mean = self.mean
        if mean is None:
            self.mean, self._deviation = seconds, seconds / 2
        else:
            self._deviation += (abs(seconds - mean) - self._deviation) * 0.25
            self.mean = mean + (seconds - mean) * 0.125
        if self._recent is not None:
            self._recent.append(seconds)
            self._fresh += 1

    def ample(self) -> float:
        """A wait that is long enough for a healthy answer."""
        return 1.0 if self.mean is None else max(0.1, self.mean + 4 * self._deviation)

    def p95(self) -> float | None:
        """The 95th percentile. Samples are kept only once someone has asked."""
        if self._recent is None:
            self._recent = deque(maxlen=_SAMPLES)
        if self._fresh >= _REFRESH:
            self._fresh = 0
            self._p95 = sorted(self._recent)[(len(self._recent) - 1) * 95 // 100]
        return self._p95
