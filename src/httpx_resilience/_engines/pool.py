"""Which connections are open, and which of them are idle. Nothing here awaits."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from .._errors import transport_closed
from .._timers import call_at, jitter
from .native.channel import Channel


class Connection:
    """A place in a pool, taken before the dial so that the dial counts too."""

    __slots__ = (
        "pool",
        "dock",
        "key",
        "loop",
        "channel",
        "session",
        "retires",
        "idle_until",
        "checks_itself",
        "closed",
    )

    def __init__(self, pool: "Pool", key: Hashable) -> None:
        self.pool = pool
        self.dock = dock = pool.dock
        self.key = key
        self.loop = asyncio.get_running_loop()
        self.channel: Channel | None = None
        self.session: Any = None  # Whatever speaks HTTP on the channel.
        # With jitter, so that connections opened together do not retire together.
        self.retires = self.loop.time() + dock.max_age * jitter.uniform(0.9, 1)
        self.idle_until = 0.0
        self.checks_itself = False  # Its session looks at the socket as it writes.
        self.closed = False

    def attach(self, channel: Channel) -> None:
        self.channel = channel
        if self.closed:
            channel.abort()

    def release(self) -> None:
        """Offer the connection to the next request."""
        pool, dock, now = self.pool, self.dock, self.loop.time()
        surplus = len(pool.members) > pool.limit or len(dock.members) > dock.capacity
        if self.closed or surplus or now >= self.retires:
            self.close()
            return
        self.idle_until = now + dock.keepalive
        pool.idle.append(self)
        dock.idle[self] = None
        if dock.timer is None:
            dock.expire()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.session = None
        del self.pool.members[self], self.dock.members[self]
        self.pool.shared.pop(self, None)
        if self in self.dock.idle:
            del self.dock.idle[self]
            self.pool.idle.remove(self)
        if self.channel is not None:
            self.channel.abort()


class Dock:
    """The connections of many pools: closes idle ones when they expire or crowd it."""

    def __init__(self, keepalive: float, max_age: float) -> None:
        self.keepalive = keepalive
        self.max_age = max_age
        self.capacity: float = math.inf
        self.closed = False
        self.members: dict[Connection, None] = {}
        self.idle: OrderedDict[Connection, None] = OrderedDict()  # Oldest first.
        self.timer: asyncio.TimerHandle | None = None

    def make_room(self, places: int) -> None:
        while self.idle and len(self.members) + places > self.capacity:
            next(iter(self.idle)).close()

    def expire(self) -> None:
        self.timer = None
        while self.idle and self.keepalive < math.inf:
            oldest = next(iter(self.idle))
            if oldest.idle_until > oldest.loop.time() + 0.001:
                self.timer = call_at(oldest.loop, oldest.idle_until, self.expire)
                return
            oldest.close()

    def close(self) -> None:
        self.closed = True
        for connection in list(self.members):
            connection.close()
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None


class Pool:
    """One partition's connections. Its bulkhead does the waiting."""

    __slots__ = ("dock", "limit", "members", "idle", "shared", "dials", "http1_only")

    def __init__(self, dock: Dock, limit: int) -> None:
        self.dock = dock
        self.limit = limit
        self.members: dict[Connection, None] = {}
        self.idle: list[Connection] = []  # Newest last.
        self.shared: dict[Connection, None] = {}  # HTTP/2 connections in use.
        self.dials: dict[Hashable, asyncio.Event] = {}  # Those that may bring HTTP/2.
        self.http1_only = False

    def take(self, key: Hashable, now: float) -> Connection | None:
        """The newest idle connection that was opened for `key` and is still good."""
        idle = self.idle
        index = len(idle)
        while index:
            index -= 1
            connection = idle[index]
            if connection.key != key:
                continue
            del idle[index], connection.dock.idle[connection]
            if now < connection.idle_until and now < connection.retires:
                channel = connection.channel
                if connection.checks_itself or channel is None or channel.quiet():
                    return connection
            connection.close()
        return None

    def open(self, key: Hashable) -> Connection:
        if self.dock.closed:
            raise transport_closed()
        self._trim(self.limit - 1)
        self.dock.make_room(1)
        connection = Connection(self, key)
        self.members[connection] = self.dock.members[connection] = None
        return connection

    def configure(self, dock: Dock, limit: int) -> None:
        self.limit = limit
        self._trim(limit)
        old, self.dock = self.dock, dock
        if old is dock:
            return
        for connection in self.members:
            connection.dock = dock
            dock.members[connection] = old.members.pop(connection)
        for connection in self.idle:
            dock.idle[connection] = old.idle.pop(connection)
        dock.make_room(0)
        if dock.timer is None:
            dock.expire()

    def retire(self) -> None:
        """Close the idle connections, and the busy ones when they are done."""
        self._trim(0)
        for connection in self.members:
            connection.retires = -math.inf

    def _trim(self, size: int) -> None:
        while self.idle and len(self.members) > size:
            self.idle[0].close()
