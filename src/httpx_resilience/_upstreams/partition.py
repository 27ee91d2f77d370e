"""One upstream's guards and connections, and the events that they give rise to."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from .._engines.interface import Origin
from .._engines.pool import Dock, Pool
from .._events import (
    Event,
    LimitChanged,
    Listener,
    Outcome,
    Snapshot,
    StateChanged,
    emit,
    logger,
)
from .._guards.breaker import AnyState, Circuit
from .._guards.budget import Budget
from .._guards.bulkhead import SharedCap, Slots
from .._guards.latency import Latency
from .._guards.rate_limit import TokenBucket
from .._settings.patterns import Segments
from .._settings.policy import Plan
from .._settings.protections import RateLimit
from .peers import Peers


class Address(NamedTuple):
    origin: Origin
    prefix: Segments
    label: str | None


class Partition:
    def __init__(
        self,
        name: str,
        address: Address,
        plan: Plan,
        dock: Dock,
        listeners: Sequence[Listener],
        peers: Peers | None,
    ) -> None:
        self.name = name
        self.address = address
        self.plan = plan
        self.listeners = listeners
        self.peers = peers
        self.circuit = Circuit(plan.breaker, self._circuit_changed)
        self.bucket: TokenBucket | None = None
        self.slots = Slots(plan.bulkhead, self.fair_time)
        self.pool = Pool(dock, self.slots.settings.limit)
        self.visitors = 0  # Calls that are between attempts, or may soon be.
        self._start_counting()

    def __repr__(self) -> str:
        return f"<Partition {self.name} {self.snapshot()}>"

    def configure(
        self, plan: Plan, cap: SharedCap | None, dock: Dock, now: float
    ) -> None:
        self.plan = plan
        self.circuit.configure(plan.breaker)
        self.slots.configure(plan.bulkhead, cap)
        self.pool.configure(dock, self.slots.settings.limit)
        self._limit_rate(plan.rate_limit, now)
        if self.peers is not None:
            self.peers.join(self)

    def fair_time(self) -> float:
        """How long an attempt must have had for a cut to count as a failure."""
        return min(self.latency.ample(), self.plan.fair_time)

    def record(
        self,
        ticket: object,
        outcome: Outcome,
        latency: float,
        started: float,
        now: float,
    ) -> None:
        """Tell the guards of an attempt's outcome, while it still holds its slot."""
        circuit, slots = self.circuit, self.slots
        if slots.in_flight > 1:
            circuit.overlapped_at = now
        if outcome == "success":
            self.successes += 1
            self.latency.add(latency)
            circuit.succeed(ticket, now)
        elif outcome == "failure":
            self.failures += 1
            circuit.fail(ticket, started, now)
        else:
            self.neutrals += 1
            circuit.hand_back(ticket)
            return
        if slots.adaptive is not None:
            old = slots.limit
            slots.adapt(latency, outcome == "failure", now)
            if slots.limit != old:
                self.emit(LimitChanged(self.name, old, slots.limit))

    def emit(self, event: Event) -> None:
        emit(self.listeners, event)

    def is_idle(self, now: float) -> bool:
        return not (
            self.slots.in_flight
            or self.slots.line.size
            or self.visitors
            or self.circuit.forced
            or self.circuit.cooldown_left(now)
            or (self.bucket is not None and not self.bucket.is_full(now))
        )

    def snapshot(self) -> Snapshot:
        return Snapshot(
            state=self.circuit.state.name,
            forced=self.circuit.forced,
            in_flight=self.slots.in_flight,
            queued=self.slots.line.size + (self.bucket.line.size if self.bucket else 0),
            limit=self.slots.limit if self.plan.bulkhead else None,
            connections=len(self.pool.members),
            successes=self.successes,
            failures=self.failures,
            neutrals=self.neutrals,
            refusals=self.refusals,
            retries=self.retries,
            hedges=self.hedges,
            fallbacks=self.fallbacks,
            latency=self.latency.mean,
        )

    def reset(self) -> None:
        """Forget all that was learnt. Calls in flight keep their slots."""
        self.circuit.reset()
        self.slots.reset()
        if self.bucket is not None:
            self.bucket.reset()
        self._start_counting()

    def dismiss(self) -> None:
        self.slots.line.dismiss()
        if self.bucket is not None:
            self.bucket.line.dismiss()

    def close(self) -> None:
        self.pool.retire()
        if self.peers is not None:
            self.peers.leave(self)

    def _limit_rate(self, limit: RateLimit | None, now: float) -> None:
        if limit is None:
            while self.bucket is not None and self.bucket.line.size:
                self.bucket.line.grant()
            self.bucket = None
        elif self.bucket is not None:
            self.bucket.configure(limit, now)
        elif self.peers is not None:
            self.bucket = self.peers.bucket(self.name, limit)
        else:
            self.bucket = TokenBucket(limit)

    def _start_counting(self) -> None:
        self.latency = Latency()
        self.budget = Budget()
        self.last_failure: str | None = None  # The name of an error, or a status.
        self.successes = self.failures = self.neutrals = self.refusals = 0
        self.retries = self.hedges = self.fallbacks = 0

    def _circuit_changed(self, old: AnyState) -> None:
        circuit = self.circuit
        if self.peers is not None:
            self.peers.changed(self, old)
        if circuit.refusing:
            self.dismiss()
            self.pool.retire()  # So that the probe resolves and dials afresh.
        new, forced = circuit.state.name, circuit.forced
        if new != old.name or forced != getattr(old, "forced", False):
            level = logging.WARNING if new == "open" else logging.INFO
            why = ""
            if forced:
                why = " (forced)"
            elif new == "open" and self.last_failure:
                why = f" (last failure: {self.last_failure})"
            logger.log(level, "The circuit of %s is %s%s", self.name, new, why)
            self.emit(StateChanged(self.name, old.name, new, forced))
