"""`Policy`, and the `Plan` that results when policies are laid over one another."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .. import _checks
from .._scopes import Priority
from .computed import Compute, Computed
from .protections import Breaker, Bulkhead, Hedge, RateLimit, Retry
from .provider import Provider

BUILT_IN_DEADLINE = 30.0
PARTITION_FIELDS = frozenset({"bulkhead", "breaker", "rate_limit"})


class Inherit(enum.Enum):
    """The value of a field that a policy leaves out."""

    INHERIT = enum.auto()

    def __repr__(self) -> str:
        return "INHERIT"


INHERIT = Inherit.INHERIT

_CHECKS: dict[str, Callable[[str, Any], None]] = {
    "deadline": _checks.number,
    "attempt_timeout": _checks.number,
    "deadline_header": _checks.token,
    "retry": partial(_checks.instance, kind=Retry),
    "hedge": partial(_checks.instance, kind=Hedge),
    "streaming": partial(_checks.instance, kind=bool),
    "priority": partial(_checks.instance, kind=Priority),
    "partition": partial(_checks.instance, kind=str),
    "bulkhead": partial(_checks.instance, kind=Bulkhead),
    "breaker": partial(_checks.instance, kind=Breaker),
    "rate_limit": partial(_checks.instance, kind=RateLimit),
}


def _provider(value: object) -> Provider:
    if isinstance(value, Provider):
        return value
    if callable(value) and not isinstance(value, type):
        return Computed(value)
    shown = _checks.shown(value)
    raise TypeError(f"Policy.fallback takes providers and functions, not {shown}")


@dataclass(frozen=True, kw_only=True, repr=False)
class Policy:
    """How calls are protected. A field left out is inherited; `None` turns it off.

    Attributes:
        deadline: Seconds for the whole call, body and redirects included.
        attempt_timeout: Seconds for each attempt, from when it gets its slot.
        deadline_header: A header that tells the upstream the milliseconds left.
        retry: Try again after a failure.
        hedge: Race a second attempt against a slow one.
        fallback: A provider or a function, or a list of them to try in order.
        streaming: End the deadline at the headers, and exempt the upload from it.
        priority: Who goes first in the queue.
        partition: A label that gets a partition of its own within the origin.
        bulkhead: The partition's slots and queue.
        breaker: The partition's circuit breaker.
        rate_limit: The partition's token bucket.
    """

    deadline: float | None | Inherit = INHERIT
    attempt_timeout: float | None | Inherit = INHERIT
    deadline_header: str | None | Inherit = INHERIT
    retry: Retry | None | Inherit = INHERIT
    hedge: Hedge | None | Inherit = INHERIT
    fallback: Provider | Compute | Sequence[
        Provider | Compute
    ] | None | Inherit = INHERIT
    streaming: bool | None | Inherit = INHERIT
    priority: Priority | None | Inherit = INHERIT
    partition: str | None | Inherit = INHERIT
    bulkhead: Bulkhead | None | Inherit = INHERIT
    breaker: Breaker | None | Inherit = INHERIT
    rate_limit: RateLimit | None | Inherit = INHERIT

    _given: dict[str, Any] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        given = {k: v for k, v in vars(self).items() if v is not INHERIT}
        for name, value in given.items():
            if value is None:
                continue
            if name != "fallback":
                _CHECKS[name](f"Policy.{name}", value)
            elif isinstance(value, (list, tuple)):
                given[name] = tuple(map(_provider, value))
                object.__setattr__(self, name, tuple(value))
            else:
                given[name] = (_provider(value),)
        object.__setattr__(self, "_given", given)

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)!r}" for name in self._given)
        return f"Policy({', '.join(fields)})"


class Plan:
    """A value for every field, and what follows from them."""

    __slots__ = (
        *_CHECKS,
        "fallback",
        "built_in_deadline",
        "patience",
        "fair_time",
        "is_failure",
        "slow_call",
        "resends",
        "reads_ahead",
        "_fields",
    )

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        get = fields.get
        self.deadline: float | None = get("deadline")
        self.attempt_timeout: float | None = get("attempt_timeout")
        self.deadline_header: str | None = get("deadline_header")
        self.retry: Retry | None = get("retry")
        self.hedge: Hedge | None = get("hedge")
        self.fallback: tuple[Provider, ...] = get("fallback") or ()
        self.streaming = bool(get("streaming"))
        priority = get("priority")
        self.priority: Priority = Priority.NORMAL if priority is None else priority
        self.partition: str | None = get("partition")
        self.bulkhead: Bulkhead | None = fields["bulkhead"]
        self.breaker: Breaker | None = fields["breaker"]
        self.rate_limit: RateLimit | None = get("rate_limit")

        self.built_in_deadline = "deadline" not in fields
        # The longest wait that the user has asked for by name.
        self.patience: float = self.deadline or self.attempt_timeout or 0
        # An attempt that is cut after this long has had a fair chance, at any latency.
        whole = BUILT_IN_DEADLINE if self.built_in_deadline else self.deadline
        self.fair_time = min((whole or math.inf) / 2, self.attempt_timeout or math.inf)
        self.is_failure = self.breaker.is_failure if self.breaker else None
        self.slow_call = self.breaker.slow_call if self.breaker else None
        self.resends = bool(self.retry or self.hedge)
        self.reads_ahead = not self.streaming and bool(
            self.resends or self.fallback or self.is_failure
        )

    def under(self, fields: dict[str, Any]) -> "Plan":
        """This plan with a stronger policy's fields laid over it."""
        return Plan(self._fields | fields)


BUILT_IN = Plan({"bulkhead": Bulkhead(), "breaker": Breaker()})
