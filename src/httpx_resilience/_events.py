"""What listeners and `snapshot()` are told.

No field holds a query string, userinfo or a header value.
"""

import asyncio
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

logger = logging.getLogger("httpx_resilience")

State = Literal["closed", "open", "half_open"]
Outcome = Literal["success", "failure", "neutral"]
Reason = Literal["circuit_open", "bulkhead_full", "rate_limited", "deadline"]
Delivery = Literal["delivered", "postponed", "dead"]


@dataclass(frozen=True, slots=True)
class Event:
    """The base of all events.

    Attributes:
        partition: The partition's name, such as `https://host:443`.
    """

    partition: str


@dataclass(frozen=True, slots=True)
class AttemptFinished(Event):
    """An attempt got its outcome.

    Attributes:
        outcome: How the breaker counts it.
        latency: Seconds to the headers or, without headers, to the error.
        status: The response's status, if headers arrived.
        error: The name of the exception's class, if there was one.
    """

    outcome: Outcome
    latency: float
    status: int | None
    error: str | None


@dataclass(frozen=True, slots=True)
class Refused(Event):
    """An attempt was not sent. `"deadline"` means that its time ran out first."""

    reason: Reason


@dataclass(frozen=True, slots=True)
class StateChanged(Event):
    """A circuit changed state. `forced` tells that the new state is held by hand."""

    old: State
    new: State
    forced: bool


@dataclass(frozen=True, slots=True)
class LimitChanged(Event):
    """An adaptive limit moved."""

    old: int
    new: int


@dataclass(frozen=True, slots=True)
class Retried(Event):
    """Attempt number `attempt` (2 for the first retry) follows in `pause` seconds."""

    attempt: int
    pause: float


@dataclass(frozen=True, slots=True)
class Hedged(Event):
    """A second attempt was started, `after` seconds behind the first."""

    after: float


@dataclass(frozen=True, slots=True)
class FallbackUsed(Event):
    """A provider answered a call. Both fields are names of classes."""

    provider: str
    cause: str


@dataclass(frozen=True, slots=True)
class LetterSettled(Event):
    """An outbox tried to deliver a stored request, or gave up on it.

    Attributes:
        outcome: `"postponed"` is tried again, and `"dead"` only once it is requeued.
        age: The seconds since the outbox accepted the request.
    """

    outcome: Delivery
    age: float


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One partition at one moment. Counters start when the partition does.

    Attributes:
        state: The circuit's state.
        forced: Whether that state is held by hand.
        in_flight: Attempts that hold a slot.
        queued: Calls that wait for a slot or a token.
        limit: The bulkhead's present limit, or `None` without a bulkhead.
        connections: Open connections, busy and idle.
        successes: Attempts that succeeded.
        failures: Attempts that failed.
        neutrals: Attempts that counted as neither.
        refusals: Attempts that were not sent.
        retries: Retries made.
        hedges: Hedges made.
        fallbacks: Calls that a provider answered.
        latency: Smoothed seconds to the headers, or `None` before the first success.
    """

    state: State
    forced: bool
    in_flight: int
    queued: int
    limit: int | None
    connections: int
    successes: int
    failures: int
    neutrals: int
    refusals: int
    retries: int
    hedges: int
    fallbacks: int
    latency: float | None


Listener = Callable[[Event], object]


def emit(listeners: Sequence[Listener], event: Event) -> None:
    handled = sys.exception()
    for listener in listeners:
        try:
            listener(event)
        # A plain function is never cancelled, but it may ask a cancelled future.
        except (Exception, asyncio.CancelledError) as error:
            _unchain(error, handled)
            logger.exception("A listener raised on %r", event)


def _unchain(error: BaseException, handled: BaseException | None) -> None:
    """Keep the call's own error out of the log: h11's quote whole header values."""
    link: BaseException | None = error
    while link is not None:
        if link.__context__ is handled:
            link.__context__ = None
        link = link.__context__
