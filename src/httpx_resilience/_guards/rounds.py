"""Measuring an upstream for as long as it takes to see through the noise."""

import math
from typing import NamedTuple

from .latency import LEAST_LATENCY

_FEWEST_SAMPLES = 20
_MOST_SAMPLES = 600
_PRECISION = 0.07
_SHORTEST = 0.1
_OUTLIER = 6  # No latency counts as more than this many times the mean.
# A sixth of the attempts failing weighs as much as latency up by two thirds.
_FAILURE_WEIGHT = 3
_TREND_ROUNDS = 3

MOSTLY_FAILING = 0.75  # Such a round needs no precision.


class Reading(NamedTuple):
    # The logarithm of the successes' mean latency, plus a penalty for failures. The
    # mean is what ties load to throughput. A median leaps as soon as quick answers
    # queue behind slow ones, long before the upstream is used in full.
    level: float
    error: float  # The standard error of the level.
    trend: float  # The level, smoothed over the last rounds at this limit.
    load: float  # The mean number in flight.
    full: float  # The share of outcomes that came while no slot was free.
    failing: float
    lasted: float
    ended: float


class Rounds:
    """A round lasts two mean latencies at least, and until its level is known to 7%."""

    def __init__(self) -> None:
        self._changed_at: float | None = None
        self._stragglers = self._patience = 0
        self._needed: float = _FEWEST_SAMPLES
        self._usual: float = _FEWEST_SAMPLES
        self._trend = 0.0
        self._in_trend = 0
        self._clear()

    def start_afresh(self, in_flight: int, now: float) -> None:
        """Drop the trend, and measure nothing until those in flight have ended."""
        self._in_trend = 0
        self._changed_at = now
        # Not all of them will report: some end as neutral, and some never end.
        self._stragglers = in_flight * 9 // 10
        self._patience = 4 * in_flight

    def add(
        self, latency: float, failed: bool, in_flight: int, full: bool, now: float
    ) -> Reading | None:
        """The reading, if this outcome completes a round."""
        if self._changed_at is None:
            # The very first found the upstream's queue empty, which flatters it.
            self.start_afresh(in_flight, now)
            return None
        if self._stragglers and self._patience:
            self._stragglers -= now - latency <= self._changed_at
            self._patience -= 1
            return None
        if not self._samples:
            self._began = now
        self._samples += 1
        self._load += in_flight
        self._full += full
        if not failed:
            self._latencies.append(latency)
            self._total += latency
        if self._samples < self._needed:
            return None
        mean = max(LEAST_LATENCY, self._total / (len(self._latencies) or 1))
        if now - self._began < max(_SHORTEST, 2 * mean):
            return None
        return self._read(_OUTLIER * mean, now)

    def _read(self, ceiling: float, now: float) -> Reading | None:
        samples = self._samples
        failing = 1 - len(self._latencies) / samples
        level = _FAILURE_WEIGHT * failing
        spread = 0.0  # The variance of one sample.
        if self._latencies:
            times = [min(ceiling, max(LEAST_LATENCY, t)) for t in self._latencies]
            mean = sum(times) / len(times)
            level += math.log(mean)
            spread = sum((t / mean - 1) ** 2 for t in times) / len(times)
        variance = spread + _FAILURE_WEIGHT**2 * failing * (1 - failing)

        enough = _samples_for(variance)
        if samples < enough and failing < MOSTLY_FAILING:
            self._needed = enough * 1.1
            return None
        # This carries over, or a round that happened to miss the tail would end early.
        self._needed = self._usual = max(_samples_for(spread), self._usual * 0.7)
        self._in_trend = min(_TREND_ROUNDS, self._in_trend + 1)
        self._trend += (level - self._trend) / self._in_trend
        reading = Reading(
            level=level,
            error=math.sqrt(variance / samples),
            trend=self._trend,
            load=self._load / samples,
            full=self._full / samples,
            failing=failing,
            lasted=now - self._began,
            ended=now,
        )
        self._clear()
        return reading

    def _clear(self) -> None:
        self._began = 0.0
        self._total: float = 0
        self._latencies: list[float] = []
        self._samples: int = 0
        self._load: int = 0
        self._full: int = 0


def _samples_for(variance: float) -> float:
    return min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, variance / _PRECISION**2))
