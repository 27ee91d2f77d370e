"""Spares quick attempts the cost of a timer.

Most attempts end long before any limit. They only pass through a dict here, and one
shared timer gives a timer of its own to each that is still running a while later.
"""

import asyncio
from typing import Protocol

from .._timers import call_at

_SWEEP = 0.05
# An attempt has its timer by this age. One with an earlier limit sets it at once.
YOUTH = 2 * _SWEEP
# A timer that is later than this shows that the loop was blocked.
BLOCKED = 0.1


class Sleeper(Protocol):
    started: float
    lost: float

    def schedule(self) -> None:
        ...


class Alarms:
    __slots__ = ("loop", "young", "sweeping", "_runtime")

    def __init__(self, loop: asyncio.AbstractEventLoop, runtime: object) -> None:
        # Every call holds this. A runtime that is collected closes its connections, and
        # must not do so under a response that has outlived its client.
        self._runtime = runtime
        self.loop = loop
        self.young: dict[Sleeper, None] = {}
        self.sweeping = False

    def sweep_soon(self, now: float) -> None:
        self.sweeping = True
        call_at(self.loop, now + _SWEEP, self._sweep, now + _SWEEP)

    def _sweep(self, due: float) -> None:
        self.sweeping = False
        now = self.loop.time()
        for sleeper in list(self.young):
            if now - due > BLOCKED:  # That time is not the upstream's to answer for.
                sleeper.lost += now - max(due, sleeper.started)
            if now - sleeper.started >= _SWEEP:
                sleeper.schedule()
        if self.young:
            self.sweep_soon(now)
