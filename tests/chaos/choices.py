"""What chance may choose: policies, orders and the upstream's moods.

Each function takes `pick`, which chooses from a sequence. Times lie on a coarse grid,
so that answers, deadlines, cancellations and changes often fall in the same instant.
"""

import asyncio
from dataclasses import dataclass

import httpx

from httpx_resilience import (
    Adaptive,
    Backoff,
    Breaker,
    Bulkhead,
    Failover,
    Hedge,
    LastGood,
    Priority,
    RateLimit,
    Retry,
    Static,
)

HOSTS = ("a.test", "b.test", "backup.test")
PREFIX = "/special"
PATTERNS = ("a.test", "a.test" + PREFIX, "b.test", "backup.test")
TIMES = (0, 0.01, 0.1, 0.1, 0.2, 0.3, 0.5, 1)
COOLDOWNS = (0.2, 1, Backoff(initial=0.4, maximum=2))
SHORTEST_COOLDOWN, LONGEST_COOLDOWN = 0.2, 2

_LIMITS = (0.01, 0.1, 0.2, 0.3, 0.5, 1, 2)
_FAULTS = ("503", "429", "hang", "reset", "cut", "stall", "drip")


async def ponder(request, cause):
    await asyncio.sleep(0.3)
    return httpx.Response(200, text="computed")


def decline(request, cause):
    return None


def is_server_error(response):
    return response.status_code >= 500


def _bulkhead(pick):
    limit = pick((1, 2, 2, 3, 6))
    return Bulkhead(
        limit=limit,
        queue=pick((100, 100, 0, 1, 3)),
        max_wait=pick((None, None, 0, 0.1, 0.5)),
        reserved=pick((0, 0, limit // 2)),
        adaptive=pick((None, None, Adaptive(minimum=1))),
    )


def _breaker(pick):
    return Breaker(
        failures=pick((1, 2, 4, None)),
        min_calls=pick((20, 3)),
        grace=pick((0, 0, 0.2)),
        slow_call=pick((None, None, 0.15)),
        probes=pick((1, 2)),
        cooldown=pick(COOLDOWNS),
        is_failure=pick((None, None, is_server_error)),
        enforce=pick((True, True, True, False)),
    )


def _fallback(pick):
    failover = Failover(f"http://{HOSTS[-1]}")
    providers = (failover, failover, Static(text="static"), LastGood(), ponder, decline)
    return [pick(providers) for _ in range(pick((1, 2)))]


_CALL_FIELDS = {
    "deadline": lambda pick: pick(_LIMITS),
    "attempt_timeout": lambda pick: pick(_LIMITS),
    "deadline_header": lambda pick: "X-Left",
    "retry": lambda pick: Retry(
        attempts=pick((2, 3)),
        backoff=pick((0, 0.1, Backoff(initial=0.05, maximum=1))),
        budget=pick((0.2, None)),
    ),
    "hedge": lambda pick: Hedge(after=pick((0.1, 0, 0.2, None))),
    "fallback": _fallback,
    "streaming": lambda pick: pick((False, True)),
    "priority": lambda pick: pick(tuple(Priority)),
}
_PARTITION_FIELDS = {
    "bulkhead": _bulkhead,
    "breaker": _breaker,
    "rate_limit": lambda pick: RateLimit(rate=pick((5, 10, 100)), burst=pick((1, 3))),
}


def _some(pick, makers, odds):
    """Most fields are inherited, some are set, and a few are switched off."""
    given = [name for name in makers if pick(odds)]
    return {name: makers[name](pick) if pick(range(7)) else None for name in given}


def policy(pick):
    call_fields = _some(pick, _CALL_FIELDS, (0, 0, 0, 1))
    return call_fields | _some(pick, _PARTITION_FIELDS, (0, 1))


def policies(pick):
    """The fields of each policy by pattern, with the default under `None`."""
    default = {"bulkhead": _bulkhead(pick), "breaker": _breaker(pick)} | policy(pick)
    return {None: default} | {p: policy(pick) for p in PATTERNS if pick((0, 1))}


def limits(pick):
    return {
        "max_connections": pick((1000, 1, 3, 6)),
        "max_hosts": pick((1024, 1024, 1, 3)),
    }


@dataclass(frozen=True)
class Moment:
    """Some time from now, and then some turns of the loop."""

    seconds: float | None
    turns: int


def moment(pick):
    return Moment(pick(TIMES), pick((0, 0, 1, 2, 3, 5)))


def cue(pick):
    """A moment, or with `None` for its seconds one just after the next attempt ends."""
    return pick((moment(pick), Moment(None, pick((0, 0, 1, 2)))))


@dataclass(frozen=True)
class Reply:
    """How the upstream treats one attempt."""

    fault: str | None
    after: float
    shape: str


def reply(pick, faults=(None,) * 8 + _FAULTS):
    shapes = ("whole",) * 20 + ("slow", "chunked", "events") * 5 + ("large",)
    return Reply(pick(faults), pick(TIMES[:-1]), pick(shapes))


def mood(pick):
    """A fault that a host shows to every attempt, or `None`."""
    return pick((None, None, *_FAULTS))


@dataclass(frozen=True)
class Order:
    """One call: what it asks for, how it is treated, and what its caller does."""

    start: Moment
    method: str
    keyed: bool
    host: str
    path: str
    own: dict
    timeout: float
    replies: tuple[Reply, ...]  # For each attempt in turn.
    block: float | None
    leaves_block: float | None  # When the block exits, if a child task makes the call.
    priority: Priority | None
    reading: str
    cancel_by: str | None
    cancel_at: Moment


def place(pick):
    """A host, a path and a label."""
    label = pick((None,) * 6 + ("x", "y"))
    return pick(HOSTS[:1] * 2 + HOSTS), pick(("/", "/", "/", PREFIX)), label


def order(pick):
    host, path, label = place(pick)
    own = _some(pick, _CALL_FIELDS, (0,) * 9 + (1,))
    return Order(
        start=moment(pick),
        method=pick(("GET", "GET", "GET", "POST", "POST", "PUT")),
        keyed=pick((False, False, True)),
        host=host,
        path=path,
        own=own if label is None else own | {"partition": label},
        timeout=pick((5, 5, 5, 0.3)),
        replies=tuple(reply(pick) for _ in range(pick((1, 2, 3)))),
        block=pick((None,) * 14 + _LIMITS),
        leaves_block=pick((None, None, 0.05, 0.25)),
        priority=pick((None, None, None, *Priority)),
        reading=pick(("all",) * 6 + ("slowly", "first", "close", "keep", "drop")),
        cancel_by=pick((None,) * 5 + ("task", "scope", "timeout")),
        cancel_at=moment(pick),
    )
