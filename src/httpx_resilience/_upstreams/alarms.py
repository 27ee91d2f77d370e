"""Spares quick attempts the cost of a timer.

Most attempts end long before any limit. They only pass through a dict here, and one
shared timer gives a timer of its own to each that is still running a moment later.
"""

import asyncio
from typing import Protocol

from .._timers import call_at

SWEEP = 0.05


class Sleeper(Protocol):
    def schedule(self) -> None:
        ...


class Alarms:
    __slots__ = ("loop", "young", "sweeping")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.young: dict[Sleeper, None] = {}
        self.sweeping = False

    def sweep_soon(self, now: float) -> None:
        self.sweeping = True
        call_at(self.loop, now + SWEEP, self._sweep)

    def _sweep(self) -> None:
        self.sweeping = False
        for sleeper in list(self.young):
            sleeper.schedule()
