"""A limit that follows an upstream's capacity.

Past its capacity an upstream only queues, so latency grows in step with the load. But
latency also rises when an upstream just gets slower, and there a lower limit would cost
throughput and cure nothing. A *trial* tells the two apart: halve the load for a round,
and see whether latency follows.
"""

import math
from typing import NamedTuple

from .rounds import Reading, Round

# Levels are logarithms, so each of these is a multiple of the unloaded latency.
_ROOMY = math.log(1.25)  # Below this the limit may grow,
_AIM = math.log(1.4)  # as far as would bring latency to this.
_CROWDED = math.log(1.65)
_FASTER = math.log(0.85)  # Below this the baseline is out of date.

_SMALLEST_CUT = 1.3  # The effect of a smaller one would be lost in the noise.
_ROUNDS_BETWEEN_TRIALS = 60
_ROUNDS_AFTER_OVERSHOOT = 8
_OFTEN_FULL = 0.25
_MOSTLY_FAILING = 0.75


class _Trial(NamedTuple):
    """How things stood before the cut."""

    limit: int
    reading: Reading


class AdaptiveLimit:
    def __init__(self, minimum: int, maximum: int) -> None:
        self.limit = maximum
        self._minimum = minimum
        self._maximum = maximum
        self._round = Round(skip=0)
        self._baseline = math.inf  # The level of the unloaded upstream.
        self._trial: _Trial | None = None
        self._suspicious = False  # The last round was crowded.
        self._grown_from: int | None = None  # Until the step has proved harmless.
        self._stride = maximum  # The longest step up.
        self._rounds = self._trial_due = self._growth_due = 0

    def record(
        self,
        latency: float,
        failed: bool,
        in_flight: int,
        now: float,
        full: bool = False,
    ) -> int:
        """Take in an outcome that is not neutral, and return the limit."""
        reading = self._round.add(latency, failed, in_flight, full, now)
        if reading is not None:
            self._rounds += 1
            old = self.limit
            self.limit = max(self._minimum, min(self._maximum, self._decide(reading)))
            # Those in flight tell of the old limit, or of the same passing hiccup.
            unsettled = self.limit != old or self._suspicious
            self._round = Round(skip=in_flight if unsettled else 0)
        return self.limit

    def _decide(self, reading: Reading) -> int:
        trial, self._trial = self._trial, None
        if reading.failing >= _MOSTLY_FAILING:
            return self._step_back() or min(self.limit, round(reading.load / 2))
        if trial is not None:
            return self._conclude(trial, reading)
        excess = reading.level - self._baseline
        if excess > _CROWDED:
            # One round proves nothing: the caller's own loop may have been blocked.
            self._suspicious = not self._suspicious
            if self._suspicious:
                return self._step_back() or self.limit
            return self._try_cut(reading)

        self._suspicious = False
        self._grown_from = None
        if excess < _FASTER:
            self._trial_due = 0  # Lower, but it may still not be the unloaded level.
        # With a margin, or the luckiest of many noisy rounds would set it.
        self._baseline = min(self._baseline, reading.level + 2 * reading.error)
        if reading.full >= _OFTEN_FULL and self._rounds >= self._trial_due:
            return self._try_cut(reading)
        if reading.full and excess < _ROOMY and self._rounds >= self._growth_due:
            return self._grow(max(0, excess))
        return self.limit

    def _grow(self, excess: float) -> int:
        step = max(1, int(self.limit * math.expm1(_AIM - excess)))
        step = min(step, self._stride)
        self._stride = min(2 * self._stride, self._maximum)
        if self.limit < self._maximum:
            self._grown_from = self.limit
        return self.limit + step

    def _step_back(self) -> int | None:
        """Undo a step up that went over an edge, and come at it slowly next time."""
        limit, self._grown_from = self._grown_from, None
        if limit is not None:
            self._stride = 1
            self._growth_due = self._rounds + _ROUNDS_AFTER_OVERSHOOT
        return limit

    def _try_cut(self, reading: Reading) -> int:
        self._trial_due = self._rounds + _ROUNDS_BETWEEN_TRIALS
        if reading.load < self._minimum * _SMALLEST_CUT:
            self._baseline = reading.level  # It is as unloaded as we can make it.
            return self.limit
        self._trial = _Trial(self.limit, reading)
        return round(min(self.limit, reading.load) / 2)

    def _conclude(self, trial: _Trial, reading: Reading) -> int:
        cut = min(2, max(_SMALLEST_CUT, trial.reading.load / reading.load))
        excess = reading.level - self._baseline
        if trial.reading.level - reading.level < math.log(cut) / 2:
            # Latency did not follow, so the load was not the cause.
            self._baseline = reading.level
            return trial.limit
        if _FASTER < excess < _CROWDED:
            return self.limit
        return self._try_cut(reading)
