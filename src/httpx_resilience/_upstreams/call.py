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
from .hop import HOP, SCREEN, Hop
from .registry import Registry

_INF = math.inf
_IDEMPOTENT = READS | {"PUT", "DELETE", "TRACE"}
_HTTPX_TIMEOUT = 5.0
_HTTPX_TIMEOUTS = httpx.Timeout(_HTTPX_TIMEOUT).as_dict()
_NO_TIMEOUTS: Timeouts = {}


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
        if len(extensions) > ("timeout" in extensions):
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

    def pass_on(self, redirect: httpx.Response) -> None:
        """Let the request that follows a redirect go on with this call."""
        request, before = self.request, self._hop()
        write = request.method not in READS and redirect.status_code != 303
        hop = Hop(
            weakref.ref(request),
            self.expires + self.slack,
            self.budget,
            self.timeouts,
            write or bool(before and before.write_in_doubt),
            before.screen
            if before and before.screen
            else redirect.extensions.get(SCREEN),
        )
        # A copy, as the dict may be the user's own.
        request.extensions = {**request.extensions, HOP: hop}

    def _hop(self) -> Hop | None:
        """The redirect that led to this request, if one did."""
        hop: Hop | None = self.request.extensions.get(HOP)
        return hop if hop is not None and hop.led_to(self.request) else None

    def _read_extensions(self, plan: Plan) -> Plan:
        request = self.request
        hop: Hop | None = request.extensions.get(HOP)
        if hop is not None and hop.pass_to(request):
            self.expires, self.budget = hop.expires, hop.budget
            if self.timeouts == _HTTPX_TIMEOUTS:
                self.timeouts = hop.timeouts
        hop = self._hop()
        plan = self._own_policy(plan, redirected=hop is not None)
        if hop is not None:
            if hop.screen is not None:
                self.prepared = hop.screen(request)
            if hop.write_in_doubt and request.method in READS:
                return plan.under({"fallback": None})  # It would make it look done.
        return plan

    def _own_policy(self, plan: Plan, *, redirected: bool) -> Plan:
        request = self.request
        policy = request.extensions.get("resilience")
        if policy is None:
            for key, value in request.extensions.items():
                if isinstance(value, Policy):
                    raise ValueError(f'A Policy goes under "resilience", not {key!r}')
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
            if fields["fallback"] and redirected:
                fields = {k: v for k, v in fields.items() if k != "fallback"}
            else:
                self.own_fallback = True
        plan = plan.under(fields)
        if "priority" in fields:
            self.priority = plan.priority
        return plan
