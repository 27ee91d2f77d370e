"""The settings of each protection. Times are in seconds."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import httpx

from .. import _checks
from .._timers import jitter, whole_microseconds


@dataclass(frozen=True, kw_only=True, slots=True)
class Backoff:
    """A pause that doubles each time. Jitter takes off up to half of it.

    Attributes:
        initial: The first pause.
        maximum: The longest pause.
    """

    initial: float
    maximum: float

    def __post_init__(self) -> None:
        _checks.number("Backoff.initial", self.initial, zero=True)
        _checks.number("Backoff.maximum", self.maximum, zero=True)
        if self.maximum < self.initial:
            raise ValueError(
                f"Backoff.maximum must be at least initial ({self.initial!r}), "
                f"not {self.maximum!r}"
            )


def pause(setting: Backoff | float, step: int) -> float:
    """The pause after `step` earlier ones. A number is a fixed pause."""
    if not isinstance(setting, Backoff):
        return setting
    full = min(setting.maximum, setting.initial * 2.0 ** min(step, 64))
    return whole_microseconds(full * jitter.uniform(0.5, 1))


def _check_pause(field: str, value: object) -> None:
    if not isinstance(value, Backoff):
        _checks.number(field, value, zero=True)


class _Unnamed(int):
    """A default that can be told from the same number given by the user."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Breaker:
    """Stops calling an upstream that keeps failing, and probes until it is back.

    Attributes:
        failures: Opens on this many failures in a row. `None` drops the rule.
        failure_rate: Opens on this share of failures. `None` drops the rule.
        window: The seconds that `failure_rate` looks back over.
        min_calls: The attempts that the window must hold before the rate counts.
        grace: How long a rule must last while attempts overlap. Left out, it is 1, or
            0 if you give `failures`.
        slow_call: Headers that take longer than this count as a failure.
        probes: The calls let through after a cooldown. All must succeed.
        cooldown: How long the circuit stays open: a fixed time, or a `Backoff` that
            grows while probes keep failing.
        is_failure: Replaces the rule on which statuses are failures.
        enforce: With `False` the breaker reports its state and refuses nothing.
    """

    failures: int | None = _Unnamed(5)
    failure_rate: float | None = 0.5
    window: float = 10
    min_calls: int = 20
    grace: float = _Unnamed(1)
    slow_call: float | None = None
    probes: int = 1
    cooldown: Backoff | float = Backoff(initial=1, maximum=10)
    is_failure: Callable[[httpx.Response], bool] | None = None
    enforce: bool = True

    def __post_init__(self) -> None:
        if self.failures is not None:
            _checks.count("Breaker.failures", self.failures)
            if isinstance(self.grace, _Unnamed) and type(self.failures) is not _Unnamed:
                object.__setattr__(self, "grace", 0)
        if self.failure_rate is not None:
            _checks.share("Breaker.failure_rate", self.failure_rate)
        _checks.number("Breaker.window", self.window)
        _checks.count("Breaker.min_calls", self.min_calls)
        _checks.number("Breaker.grace", self.grace, zero=True)
        if self.slow_call is not None:
            _checks.number("Breaker.slow_call", self.slow_call)
        _checks.count("Breaker.probes", self.probes)
        _check_pause("Breaker.cooldown", self.cooldown)
        if self.is_failure is not None:
            _checks.sync_function("Breaker.is_failure", self.is_failure, "response")
        _checks.instance("Breaker.enforce", self.enforce, bool)


@dataclass(frozen=True, kw_only=True, slots=True)
class Adaptive:
    """Moves a bulkhead's limit with the upstream's latency and failures.

    Attributes:
        minimum: The limit never goes below this, nor above the bulkhead's `limit`.
    """

    minimum: int = 4

    def __post_init__(self) -> None:
        _checks.count("Adaptive.minimum", self.minimum)


@dataclass(frozen=True, kw_only=True, slots=True)
class Bulkhead:
    """Bounds what one partition can hold, so that it cannot starve the others.

    Attributes:
        limit: The most calls in flight, and the most connections.
        queue: The most calls that wait for a slot. Further ones are refused at once.
        max_wait: The longest wait. `None` takes httpx's pool timeout.
        reserved: Slots that serve only `Priority.CRITICAL`.
        adaptive: Lets the limit follow the upstream's capacity.
    """

    limit: int = 100
    queue: int = 100_000
    max_wait: float | None = None
    reserved: int = 0
    adaptive: Adaptive | None = None

    def __post_init__(self) -> None:
        _checks.count("Bulkhead.limit", self.limit)
        _checks.count("Bulkhead.queue", self.queue, minimum=0)
        if self.max_wait is not None:
            _checks.number("Bulkhead.max_wait", self.max_wait, zero=True)
        _checks.count("Bulkhead.reserved", self.reserved, minimum=0)
        if self.reserved >= self.limit:
            raise ValueError(
                f"Bulkhead.reserved must be below limit ({self.limit}), "
                f"not {self.reserved!r}"
            )
        if self.adaptive is not None:
            _checks.instance("Bulkhead.adaptive", self.adaptive, Adaptive)
            if self.adaptive.minimum > self.limit:
                raise ValueError(
                    f"Adaptive.minimum must be at most Bulkhead.limit ({self.limit}), "
                    f"not {self.adaptive.minimum!r}"
                )


@dataclass(frozen=True, kw_only=True, slots=True)
class RateLimit:
    """A token bucket that every attempt draws on as it is sent.

    Attributes:
        rate: Tokens a second.
        burst: The most tokens that can be saved up.
    """

    rate: float = 50
    burst: int = 10

    def __post_init__(self) -> None:
        _checks.number("RateLimit.rate", self.rate)
        _checks.count("RateLimit.burst", self.burst)


@dataclass(frozen=True, kw_only=True, slots=True)
class Retry:
    """Tries again after a transport error or one of `statuses`, where that is safe.

    Attributes:
        attempts: The most attempts, the first one included.
        backoff: The pause between them: a `Backoff` or a fixed time.
        statuses: The statuses worth another attempt.
        methods: Methods that are safe to send twice, besides the idempotent ones.
        budget: Retries and hedges as a share of the partition's recent calls. `None`
            lifts the bound.
    """

    attempts: int = 3
    backoff: Backoff | float = Backoff(initial=0.05, maximum=2)
    statuses: Collection[int] = frozenset({429, 502, 503, 504, 529})
    methods: Collection[str] | None = None
    budget: float | None = 0.2

    def __post_init__(self) -> None:
        _checks.count("Retry.attempts", self.attempts)
        _check_pause("Retry.backoff", self.backoff)
        statuses = _checks.collection("Retry.statuses", self.statuses)
        for status in statuses:
            _checks.status("Retry.statuses", status)
        object.__setattr__(self, "statuses", frozenset(statuses))
        methods = _checks.methods("Retry.methods", self.methods)
        object.__setattr__(self, "methods", methods)
        if self.budget is not None:
            _checks.number("Retry.budget", self.budget, zero=True)


@dataclass(frozen=True, kw_only=True, slots=True)
class Hedge:
    """Races a second attempt against a slow GET, HEAD or OPTIONS.

    Attributes:
        after: When to start it. `None` follows the partition's 95th percentile.
    """

    after: float | None = None

    def __post_init__(self) -> None:
        if self.after is not None:
            _checks.number("Hedge.after", self.after, zero=True)
