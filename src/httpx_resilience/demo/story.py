"""What happens when, and what is noted of each call."""

from typing import NamedTuple

RATE = 100  # Calls a second to each upstream.
SLOW_ANSWER = 10.0
SLOW_FROM, SLOW_UNTIL, END = 2, 10, 14
STRAGGLERS = 2.0  # Calls that are still open this long after the end have failed.

CLIENTS = {"stock": "stock httpx", "protected": "ResilientTransport"}


def act(second: float) -> str:
    if second < SLOW_FROM:
        return "healthy"
    return "slow" if second < SLOW_UNTIL else "recovered"


class Result(NamedTuple):
    upstream: str  # "checkout" or "recommendations"
    outcome: str  # "answered", "fallback" or "failed"
    started: float
    took: float
