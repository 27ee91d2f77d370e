"""A partition's slots, and the cap that several partitions borrow from."""

import asyncio
import sys
from collections import OrderedDict
from collections.abc import Callable

from .._scopes import Priority
from .._settings.protections import Bulkhead
from .adaptive import AdaptiveLimit
from .line import Line

_CRITICAL = Priority.CRITICAL
_UNBOUNDED = Bulkhead(limit=sys.maxsize, queue=sys.maxsize)


class Slots:
    """A freed slot passes straight to a waiter, so no newcomer can jump the line."""

    __slots__ = (
        "settings",
        "limit",
        "in_flight",
        "line",
        "adaptive",
        "_unreserved",
        "_cap",
        "_fair_time",
    )

    def __init__(
        self,
        settings: Bulkhead | None,
        fair_time: Callable[[], float],
        cap: "SharedCap | None" = None,
    ) -> None:
        """`fair_time` tells how long a call needs to have a fair chance."""
        self.settings = _UNBOUNDED
        self.in_flight = 0
        self.line = Line(self._serve, self.release)
        self.adaptive: AdaptiveLimit | None = None
        self._cap: SharedCap | None = None
        self._fair_time = fair_time
        self.configure(settings, cap)

    def configure(self, settings: Bulkhead | None, cap: "SharedCap | None") -> None:
        """Take new settings. Those in flight or waiting stay, even above a bound."""
        old, self.settings = self.settings, settings or _UNBOUNDED
        ceiling, adaptive = self.settings.limit, self.settings.adaptive
        if (adaptive, ceiling) != (old.adaptive, old.limit):
            self.adaptive = (
                AdaptiveLimit(adaptive.minimum, ceiling) if adaptive else None
            )
        if cap is not self._cap:
            if self._cap is not None:
                self._cap.leave(self)
            self._cap = cap
            if cap is not None:
                cap.used += self.in_flight
        self.resize(self.adaptive.limit if self.adaptive else ceiling)

    def reset(self) -> None:
        """Forget what an adaptive limit has learnt."""
        settings, self.settings = self.settings, _UNBOUNDED
        self.configure(settings, self._cap)

    def resize(self, limit: int) -> None:
        self.limit = limit
        # The reserve shrinks with an adaptive limit, or it would be all that is left.
        settings = self.settings
        unreserved = limit * (settings.limit - settings.reserved) // settings.limit
        self._unreserved = max(1, unreserved)
        self._serve()

    def adapt(self, latency: float, failed: bool, now: float) -> None:
        """Tell the adaptive limit of an outcome, while its slot is still held."""
        assert self.adaptive is not None
        held = self.in_flight
        limit = self.adaptive.record(
            latency, failed, held, now, held >= self._unreserved
        )
        if limit != self.limit:
            self.resize(limit)

    def has_room(self, priority: int) -> bool:
        held, cap = self.in_flight, self._cap
        limit = self.limit if priority == _CRITICAL else self._unreserved
        return held < limit and (cap is None or cap.allows(held))

    def take(self, priority: int) -> bool:
        """Take a slot if one is free now."""
        if not self.has_room(priority):
            return False
        self.in_flight += 1
        if self._cap is not None:
            self._cap.used += 1
        return True

    def make_way(self, priority: int) -> bool:
        """Whether a call may wait in `line`, if need be in a lower waiter's place."""
        line = self.line
        return line.size < self.settings.queue or line.displace_below(priority)

    def release(self) -> None:
        self.in_flight -= 1
        cap = self._cap
        if cap is not None:
            cap.used -= 1
        if self.line.size or (cap is not None and cap.hungry):
            self._serve()

    def wants(self) -> bool:
        """Whether a waiter could go, as far as this partition's own limit goes."""
        if not self.line.size or self.in_flight >= self.limit:
            return False
        return self.in_flight < self._unreserved or self.line.top_rank() == _CRITICAL

    def grant(self) -> None:
        if self.line.grant(asyncio.get_running_loop().time() + self._fair_time()):
            self.in_flight += 1
            if self._cap is not None:
                self._cap.used += 1

    def _serve(self) -> None:
        cap = self._cap
        if cap is None or not cap.hungry:
            while self.wants() and (cap is None or cap.allows(self.in_flight)):
                self.grant()
        if cap is not None:
            cap.file(self)
            cap.serve()


class SharedCap:
    """Lends out what is idle, yet keeps hung hosts from shutting out a healthy one."""

    __slots__ = ("size", "used", "hungry", "_lendable", "_filed")

    def __init__(self, size: int) -> None:
        self.used = 0
        # Partitions that only this cap holds back, by the slots that they hold.
        self.hungry: dict[int, OrderedDict[Slots, None]] = {}
        self._filed: dict[Slots, int] = {}
        self.resize(size)

    def resize(self, size: int) -> None:
        self.size = size
        self._lendable = size - size // 3  # The rest is for those that hold nothing.
        self.serve()

    def allows(self, held: int) -> bool:
        return held < self._lendable - self.used if held else self.used < self.size

    def file(self, slots: Slots) -> None:
        """Bring a partition's entry in `hungry` up to date."""
        held = slots.in_flight if slots.wants() else None
        if self._filed.get(slots) != held:
            self._unfile(slots)
            if held is not None:
                self._filed[slots] = held
                self.hungry.setdefault(held, OrderedDict())[slots] = None

    def serve(self) -> None:
        while self.hungry:
            fewest = min(self.hungry)
            if not self.allows(fewest):
                return
            slots = next(iter(self.hungry[fewest]))
            # Otherwise the entry is stale: its waiters have given up since.
            if slots.in_flight == fewest and slots.wants():
                slots.grant()
            self.file(slots)

    def leave(self, slots: Slots) -> None:
        self._unfile(slots)
        self.used -= slots.in_flight
        self.serve()

    def _unfile(self, slots: Slots) -> None:
        held = self._filed.pop(slots, None)
        if held is not None:
            del self.hungry[held][slots]
            if not self.hungry[held]:
                del self.hungry[held]
