"""Failing upstreams for tests, drills and simulations.

The faults, `Recorder` and `Drill` need no extra. `simulate` needs `testing` or `plot`.
"""

from ._drill import Drill
from ._faults import (
    Capacity,
    Cut,
    Down,
    Dripping,
    Fails,
    Flaky,
    Hung,
    Outage,
    Slow,
    Throttled,
    Unreachable,
)
from ._recorder import Recorder
from ._report import Report, Tally
from ._simulate import simulate
from ._visit import Fault

__all__ = [
    "Capacity",
    "Cut",
    "Down",
    "Drill",
    "Dripping",
    "Fails",
    "Fault",
    "Flaky",
    "Hung",
    "Outage",
    "Recorder",
    "Report",
    "Slow",
    "Tally",
    "Throttled",
    "Unreachable",
    "simulate",
]
