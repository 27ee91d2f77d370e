"""Measuring an upstream for as long as it takes to see through the noise."""

import math
from typing import NamedTuple

_FEWEST_SAMPLES = 20
_MOST_SAMPLES = 1000
_PRECISION = 0.07
_SHORTEST = 0.1
_LEAST_LATENCY = 0.001
# A sixth of the attempts failing weighs as much as latency up by two thirds.
_FAILURE_WEIGHT = 3


class Reading(NamedTuple):
    # The mean logarithm of the successes' latency, which a heavy tail hardly moves,
    # plus a penalty for failures.
    level: float
    error: float  # The standard error of the level.
    load: float  # The mean number in flight.
    full: float  # The share of the time that no slot was free.
    failing: float


class Round:
    __slots__ = (
        "_skip",
        "_began",
        "_samples",
        "_successes",
        "_sum",
        "_squares",
        "_load",
        "_full",
    )

    def __init__(self, skip: int) -> None:
        """The first `skip` outcomes are left out."""
        self._skip = skip
        self._began = self._sum = self._squares = 0.0
        self._samples = self._successes = self._load = self._full = 0

    def add(
        self, latency: float, failed: bool, in_flight: int, full: bool, now: float
    ) -> Reading | None:
        """The reading, if this outcome completes the round."""
        if self._skip:
            self._skip -= 1
            return None
        if not self._samples:
            self._began = now
        self._samples += 1
        self._load += in_flight
        self._full += full
        if not failed:
            level = math.log(max(_LEAST_LATENCY, latency))
            self._successes += 1
            self._sum += level
            self._squares += level * level
        lasted = now - self._began
        if self._samples < _FEWEST_SAMPLES or lasted < _SHORTEST:
            return None
        return self._read(lasted)

    def _read(self, lasted: float) -> Reading | None:
        samples, successes = self._samples, self._successes
        failing = 1 - successes / samples
        variance = _FAILURE_WEIGHT**2 * failing * (1 - failing) / samples
        mean = 0.0
        if successes:
            mean = self._sum / successes
            # Quick answers come in first, so a shorter round would flatter.
            if lasted < 2 * math.exp(mean):
                return None
            variance += max(0, self._squares / successes - mean * mean) / successes
        if variance > _PRECISION**2 and samples < _MOST_SAMPLES:
            return None
        level = mean + _FAILURE_WEIGHT * failing
        load, full = self._load / samples, self._full / samples
        return Reading(level, math.sqrt(variance), load, full, failing)
