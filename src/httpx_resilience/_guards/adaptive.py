"""A limit that follows an upstream's capacity.

Past its capacity an upstream only queues, so latency grows in step with the load. But
latency also rises when an upstream just gets slower, and there a lower limit would cost
throughput and cure nothing. A *trial* tells the two apart: halve the load for a round,
and see whether latency follows.
"""

import math
from typing import NamedTuple

from .rounds import MOSTLY_FAILING, Reading, Rounds

# Levels are logarithms, so each of these is a multiple of the unloaded latency.
_FASTER = math.log(0.8)  # Below this the baseline is out of date.
_ROOMY = math.log(1.25)  # Below this the limit may grow,
_AIM = math.log(1.4)  # as far as would bring latency to this.
_CROWDED = math.log(1.7)
_SWAMPED = math.log(2.4)

_SMALLEST_CUT = 1.3  # The effect of a smaller one would be lost in the noise.
_FOLLOWS = 0.6
_REST = 40  # A routine trial is followed by this many times its length without one.
_ROUNDS_AFTER_FAILURES = 8
_OFTEN_FULL = 0.25
_FAILING = 0.1


class _Trial(NamedTuple):
    """How things stood before the cut."""

    limit: int
    reading: Reading
    routine: bool  # It only checks the baseline. Nothing was amiss.


class AdaptiveLimit:
    def __init__(self, minimum: int, maximum: int) -> None:
        self.limit = maximum
        self._minimum = minimum
        self._maximum = maximum
        self._rounds = Rounds()
        self._baseline = math.inf  # The level of the unloaded upstream.
        self._checked = math.inf  # The baseline as the last trial found it.
        self._trial: _Trial | None = None
        self._trial_due = -math.inf
        self._unloaded: Reading | None = None  # A trial's result, until confirmed.
        self._strikes = 0  # Crowded rounds in a row.
        self._grown_from: int | None = None  # Until the step has proved harmless.
        self._stride = maximum  # The longest step up.
        self._pause = 0  # Rounds without growth that are still to come.

    def record(
        self, latency: float, failed: bool, in_flight: int, now: float, full: bool
    ) -> int:
        """Take in an outcome that is not neutral, and return the limit."""
        reading = self._rounds.add(latency, failed, in_flight, full, now)
        if reading is not None:
            old = self.limit
            self.limit = max(self._minimum, min(self._maximum, self._decide(reading)))
            if self.limit != old or self._strikes:
                # Those in flight tell of the old limit, or of the same passing hiccup.
                self._rounds.start_afresh(in_flight, now)
        return self.limit

    def _decide(self, reading: Reading) -> int:
        trial, self._trial = self._trial, None
        unloaded, self._unloaded = self._unloaded, None
        grown_from, self._grown_from = self._grown_from, None
        strikes, self._strikes = self._strikes + 1, 0
        excess = reading.level - self._baseline
        if grown_from and excess > _CROWDED and reading.failing >= _FAILING:
            # The last step went over an edge, so the next ones near it slowly.
            self._stride, self._pause = 1, _ROUNDS_AFTER_FAILURES
            return grown_from
        if reading.failing >= MOSTLY_FAILING:
            return self._half(reading)
        if trial is not None:
            return self._conclude(trial, reading)
        if unloaded is not None and _follows(reading, unloaded):
            # Latency came back with the load. So it was still climbing when the trial
            # began, which hid the effect of the cut.
            self._baseline, self._trial_due = math.inf, -math.inf
            return self._cut(reading, routine=False)
        if excess > _CROWDED:
            return self._back_off(reading, excess, strikes)
        return self._cruise(reading)

    def _cruise(self, reading: Reading) -> int:
        # With a margin, or the luckiest of many noisy rounds would set it.
        self._baseline = min(self._baseline, reading.trend + 2 * reading.error)
        # What seems unloaded may not be: we may have begun in an overload.
        due = reading.ended >= self._trial_due
        due = due or self._baseline - self._checked < _FASTER
        if due and reading.full >= _OFTEN_FULL:
            return self._cut(reading, routine=True)
        excess = max(0, reading.trend - self._baseline)
        self._pause = max(0, self._pause - 1)
        if self._pause or not reading.full or excess >= _ROOMY:
            return self.limit
        step = min(self._stride, max(1, int(self.limit * math.expm1(_AIM - excess))))
        self._stride = min(2 * self._stride, self._maximum)
        if self.limit < self._maximum:
            self._grown_from = self.limit
        return self.limit + step

    def _back_off(self, reading: Reading, excess: float, strikes: int) -> int:
        if strikes == 1:
            # One round proves nothing: the caller's own loop may have been blocked.
            self._strikes = 1
            return self.limit
        if strikes == 2 and excess < _SWAMPED and reading.full:
            # Most likely our own step was too long, and a trial would be dear.
            self._strikes = 2
            return round(self.limit * math.exp(_ROOMY - excess))
        return self._cut(reading, routine=False)

    def _cut(self, reading: Reading, routine: bool) -> int:
        if reading.load < self._minimum * _SMALLEST_CUT:
            self._adopt(reading.level, reading)  # It is as unloaded as we can make it.
            return self.limit
        self._trial = _Trial(self.limit, reading, routine)
        return self._half(reading)

    def _conclude(self, trial: _Trial, reading: Reading) -> int:
        relief = trial.reading.level - reading.level
        if relief < -_AIM:
            # The upstream changed during the trial, which therefore shows nothing.
            return trial.limit
        if not _follows(trial.reading, reading):
            # Latency did not follow all the way, so this is the unloaded upstream.
            self._adopt(reading.level + min(0, relief) / 2, reading)
            self._unloaded = reading
            return trial.limit
        if not _FASTER < reading.level - self._baseline < _AIM:
            return self._cut(reading, routine=False)
        self._adopt(min(self._baseline, reading.level), reading)
        return trial.limit if trial.routine else self.limit

    def _adopt(self, baseline: float, reading: Reading) -> None:
        self._baseline = self._checked = baseline
        self._trial_due = reading.ended + _REST * reading.lasted

    def _half(self, reading: Reading) -> int:
        return round(min(self.limit, reading.load) / 2)


def _follows(heavy: Reading, light: Reading) -> bool:
    """Whether latency differs between two rounds about as their load does."""
    ratio = min(2, max(_SMALLEST_CUT, heavy.load / light.load))
    return heavy.level - light.level >= _FOLLOWS * math.log(ratio)
