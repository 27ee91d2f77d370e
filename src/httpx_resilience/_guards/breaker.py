"""A circuit's states and the moves between them.

An admitted attempt gets a ticket and brings it back with its outcome. A ticket belongs
to one state, so a result from before the last change finds nothing to act on.
"""

import math
from collections.abc import Callable

from .._events import State
from .._settings.protections import Backoff, Breaker, pause
from .tripping import EPSILON, Tally

_PROBE_LEASE = 30.0

# The ticket of an attempt whose outcome will not count.
_UNCOUNTED = object()


class Closed(Tally):
    __slots__ = ()
    name: State = "closed"


class Open:
    """When `shared`, the fleet says who probes, so it does not turn half open."""

    __slots__ = ("since", "cooldown", "failed_probes", "shared")
    name: State = "open"

    def __init__(
        self, since: float, cooldown: float, failed_probes: int, shared: bool = False
    ) -> None:
        self.since = since
        self.cooldown = cooldown
        self.failed_probes = failed_probes
        self.shared = shared

    def time_left(self, now: float) -> float:
        left = self.cooldown - (now - self.since)
        return left if left > EPSILON else 0.0


class HalfOpen:
    __slots__ = ("failed_probes", "passed", "leases")
    name: State = "half_open"

    def __init__(self, failed_probes: int, passed: int = 0) -> None:
        self.failed_probes = failed_probes
        self.passed = passed
        self.leases: dict[object, float] = {}

    def running(self, now: float) -> int:
        return sum(now < ends for ends in self.leases.values())

    def lend(self, probes: int, now: float) -> object | None:
        # A lapsed lease makes room for another probe, but its result still counts:
        # otherwise an upstream that is slower than the lease could never recover.
        # Those that passed may have counted towards a higher setting than this one.
        if min(self.passed, probes - 1) + self.running(now) >= probes:
            return None
        ticket = object()
        self.leases[ticket] = now + _PROBE_LEASE
        return ticket


class Held:
    """A state that no outcome changes: forced by hand, or the breaker is off."""

    __slots__ = ("name", "forced")

    def __init__(self, name: State, *, forced: bool) -> None:
        self.name = name
        self.forced = forced


AnyState = Closed | Open | HalfOpen | Held


class Circuit:
    __slots__ = ("settings", "state", "overlapped_at", "_on_change")

    def __init__(
        self, settings: Breaker | None, on_change: Callable[[AnyState], None]
    ) -> None:
        """`on_change` gets the old state, after each change."""
        self.settings = settings
        self.state = self.clean_state()
        self.overlapped_at = -math.inf
        self._on_change = on_change

    @property
    def forced(self) -> bool:
        return isinstance(self.state, Held) and self.state.forced

    @property
    def refusing(self) -> bool:
        enforced = self.forced or (self.settings is not None and self.settings.enforce)
        return enforced and self.state.name == "open"

    def cooldown_left(self, now: float) -> float:
        return self.state.time_left(now) if isinstance(self.state, Open) else 0.0

    def admit(self, now: float) -> object | None:
        """A ticket, or `None` for a refusal."""
        state = self.state
        if isinstance(state, Closed):
            return state
        if isinstance(state, Held):
            return None if state.name == "open" else state
        assert self.settings is not None
        if isinstance(state, Open) and not (state.shared or state.time_left(now)):
            self.become(HalfOpen(state.failed_probes))
        if isinstance(self.state, HalfOpen):
            ticket = self.state.lend(self.settings.probes, now)
            if ticket is not None:
                return ticket
        return None if self.settings.enforce else _UNCOUNTED

    def honours(self, ticket: object) -> bool:
        """Whether a ticket is from the present state."""
        state = self.state
        return ticket is state or (
            isinstance(state, HalfOpen) and ticket in state.leases
        )

    def succeed(self, ticket: object, now: float) -> None:
        state = self.state
        if isinstance(state, Closed):
            if ticket is state:
                state.succeed(now)
        elif isinstance(state, HalfOpen) and ticket in state.leases:
            assert self.settings is not None
            del state.leases[ticket]
            state.passed += 1
            if state.passed >= self.settings.probes:
                self.reset()

    def fail(self, ticket: object, started: float, now: float) -> None:
        state, settings = self.state, self.settings
        if settings is None or not self.honours(ticket):
            return
        if isinstance(state, HalfOpen):
            step = state.failed_probes + 1
            self.become(Open(now, pause(settings.cooldown, step), step))
        elif isinstance(state, Closed):
            if state.fail(settings, started, now, self.overlapped_at):
                first = settings.cooldown
                cooldown = first.initial if isinstance(first, Backoff) else first
                self.become(Open(now, cooldown, 0))

    def hand_back(self, ticket: object) -> None:
        """End a ticket with no outcome, so that another call can be the probe."""
        if isinstance(self.state, HalfOpen):
            self.state.leases.pop(ticket, None)

    def force(self, name: State) -> None:
        self.become(Held(name, forced=True))

    def reset(self) -> None:
        self.become(self.clean_state())

    def configure(self, settings: Breaker | None) -> None:
        switched = (settings is None) != (self.settings is None)
        self.settings = settings
        if switched and not self.forced:
            self.reset()
        elif settings is not None and isinstance(self.state, Closed):
            self.state.window.span = settings.window
        elif settings is not None and isinstance(self.state, HalfOpen):
            if self.state.passed >= settings.probes:  # No other probe would be let in.
                self.reset()

    def clean_state(self) -> AnyState:
        if self.settings is None:
            return Held("closed", forced=False)
        return Closed(self.settings.window)

    def become(self, state: AnyState) -> None:
        old, self.state = self.state, state
        self._on_change(old)
