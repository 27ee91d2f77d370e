"""One call: the request, and all that applies to it across its attempts."""

import math
import weakref

import anyio
import httpx

from .._engines.interface import Engine, Timeouts
from .._errors import DeadlineExceeded
from .._messages import READS, header, replayable
from .._scopes import current_scope
from .._settings.policy import PARTITION_FIELDS, Plan, Policy
from .alarms import Alarms
from .registry import Registry

_INF = math.inf
_IDEMPOTENT = READS | {"PUT", "DELETE", "TRACE"}
_HTTPX_TIMEOUT = 5.0
_HTTPX_TIMEOUTS = httpx.Timeout(_HTTPX_TIMEOUT).as_dict()
_NO_TIMEOUTS: Timeouts = {}
_HOP = "resilience.hop"


class _Hop:
    """What a redirect hands to the request that follows it, through `extensions`."""

    def __init__(self, call: "Call") -> None:
        self.owner = weakref.ref(call.request)
        self.heir: weakref.ref[httpx.Request] | None = None
        self.expires = call.expires + call.slack
        self.budget = call.budget
        self.spent = False


class Call:
    __slots__ = (
        "request",
        "prepared",
        "engine",
        "alarms",
        "origin",
        "partition",
        "host_plan",
        "plan",
        "own_fallback",
        "priority",
        "timeouts",
        "scope",
        "expires",
        "budget",
        "slack",
        "enclosing",
        "saves_time",
        "attempts",
        "sent",
        "race_won",
    )

    def __init__(
        self, request: httpx.Request, registry: Registry, engine: Engine, alarms: Alarms
    ) -> None:
        self.request = request
        self.prepared = request  # What is sent: a provider may have added to it.
        self.engine = engine
        self.alarms = alarms
        self.expires = self.budget = _INF
        self.slack = 0.0  # Time that does not count towards the deadline.
        self.own_fallback = False
        self.saves_time = False  # For a provider, by cutting attempts short.
        self.race_won = False  # So an attempt that is cancelled now is a hedge's loser.
        self.attempts = 0
        self.sent = 0  # Attempts that an upstream may have seen.

        place = registry.place(request.url)
        self.origin = place.origin
        plan, prefix, _ = place.route(request.url) if place.depth else place.root
        self.host_plan = plan
        self.priority = plan.priority
        self.scope = scope = current_scope.get()
        if scope is not None and (priority := scope.innermost_priority()) is not None:
            self.priority = priority

        extensions = request.extensions
        self.timeouts: Timeouts = extensions.get("timeout") or _NO_TIMEOUTS
        if "resilience" in extensions or _HOP in extensions:
            plan = self._read_extensions(plan)
        self.plan = plan

        now = alarms.loop.time()
        if plan.deadline is not None and now + plan.deadline < self.expires:
            self.expires, self.budget = now + plan.deadline, plan.deadline
        if plan.patience > _HTTPX_TIMEOUT and self.timeouts == _HTTPX_TIMEOUTS:
            self.timeouts = {**self.timeouts, "read": plan.patience}
        if plan.deadline_header is not None:
            # Read here, since a hedge's tasks do not see the caller's anyio scope.
            self.enclosing = float(anyio.current_effective_deadline())
        self.partition = registry.partition(place, prefix, plan.partition, now)

    def deadline(self) -> float:
        """When the call must end. It can move later: a `deadline()` block may exit."""
        if self.scope is None:
            return self.expires + self.slack
        return min(self.expires, self.scope.tightest().expires) + self.slack

    def allowance(self) -> float:
        """The seconds that `deadline` stands for."""
        scope = self.scope and self.scope.tightest()
        return scope.budget if scope and scope.expires < self.expires else self.budget

    def exceeded(self, limit: str, budget: float, phase: str) -> DeadlineExceeded:
        name = self.partition.name
        message = f"The {limit} of {budget:.4g} s for {name} ran out while {phase}"
        return DeadlineExceeded(message, upstream=name, budget=budget, phase=phase)

    def may_resend(self, status: int | None = None) -> bool:
        """The resend rule, after an attempt that ended in `status` or an error."""
        request, retry = self.request, self.plan.retry
        return replayable(request) and (
            request.method in _IDEMPOTENT
            or not self.sent
            or status in (429, 529)
            or (retry is not None and request.method in (retry.methods or ()))
            or bool(header(request.headers, b"idempotency-key"))
        )

    def pass_on(self) -> None:
        """Let the request that follows this call's redirect inherit its deadline."""
        if self.expires < _INF or self.own_fallback:
            # A copy, as the dict may be the user's own.
            self.request.extensions = {**self.request.extensions, _HOP: _Hop(self)}

    def _read_extensions(self, plan: Plan) -> Plan:
        request = self.request
        hop: _Hop | None = request.extensions.get(_HOP)
        if hop is not None and not hop.spent:
            hop.spent = True
            if hop.owner() is not request:
                hop.heir = weakref.ref(request)
                self.expires, self.budget = hop.expires, hop.budget

        policy = request.extensions.get("resilience")
        if policy is None:
            return plan
        if not isinstance(policy, Policy):
            raise TypeError(
                f'extensions["resilience"] must be a Policy, not {policy!r}'
            )
        fields = policy._given
        if not PARTITION_FIELDS.isdisjoint(fields):
            names = " and ".join(sorted(PARTITION_FIELDS.intersection(fields)))
            raise ValueError(
                f"A request's policy cannot set {names}: that belongs to the whole "
                "partition, so give it in default= or hosts="
            )
        if "fallback" in fields:
            # It was written for the first URL. Switching fallbacks off does carry over.
            if fields["fallback"] and hop and hop.heir and hop.heir() is request:
                fields = {k: v for k, v in fields.items() if k != "fallback"}
            else:
                self.own_fallback = True
        plan = plan.under(fields)
        if "priority" in fields:
            self.priority = plan.priority
        return plan
