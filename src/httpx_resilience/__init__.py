"""Stop one slow service from taking down everything that calls it."""

from ._errors import (
    BulkheadFull,
    CircuitOpen,
    DeadlineExceeded,
    FailureStatus,
    RateLimited,
    Rejected,
    Unconfirmed,
)
from ._events import (
    AttemptFinished,
    Event,
    FallbackUsed,
    Hedged,
    LetterSettled,
    LimitChanged,
    Refused,
    Retried,
    Snapshot,
    StateChanged,
)
from ._fallbacks.chain import Degraded, degraded
from ._fallbacks.failover import Failover
from ._fallbacks.last_good import LastGood
from ._fallbacks.outbox.provider import Outbox
from ._fallbacks.outbox.store import OutboxError
from ._fallbacks.static import Static
from ._scopes import Priority, deadline, priority, time_left
from ._settings.computed import Computed
from ._settings.policy import Policy
from ._settings.protections import (
    Adaptive,
    Backoff,
    Breaker,
    Bulkhead,
    Hedge,
    RateLimit,
    Retry,
)
from ._steering import CircuitControl
from ._transport import ResilientTransport

__all__ = [
    "Adaptive",
    "AttemptFinished",
    "Backoff",
    "Breaker",
    "Bulkhead",
    "BulkheadFull",
    "CircuitControl",
    "CircuitOpen",
    "Computed",
    "DeadlineExceeded",
    "Degraded",
    "Event",
    "Failover",
    "FailureStatus",
    "FallbackUsed",
    "Hedge",
    "Hedged",
    "LastGood",
    "LetterSettled",
    "LimitChanged",
    "Outbox",
    "OutboxError",
    "Policy",
    "Priority",
    "RateLimit",
    "RateLimited",
    "Refused",
    "Rejected",
    "ResilientTransport",
    "Retried",
    "Retry",
    "Snapshot",
    "StateChanged",
    "Static",
    "Unconfirmed",
    "deadline",
    "degraded",
    "priority",
    "time_left",
]
