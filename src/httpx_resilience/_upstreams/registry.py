"""All the partitions of a transport: finding, making and dropping them."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

import httpx

from .. import _checks
from .._engines.interface import Origin
from .._engines.pool import Dock
from .._events import Listener
from .._guards.bulkhead import SharedCap
from .._settings.patterns import (
    DEFAULT_PORTS,
    Segments,
    canonical_host,
    longest_prefix,
    segments,
)
from .partition import Address, Partition
from .peers import Peers
from .routing import Route, Router

_SHARED_CONNECTIONS = 768
# How many busy partitions one search for an idle one steps over.
_EVICTION_EFFORT = 16


@dataclass(frozen=True)
class Limits:
    max_connections: int | None
    max_hosts: int
    keepalive_expiry: float | None
    max_connection_age: float | None

    def __post_init__(self) -> None:
        if self.max_connections is not None:
            _checks.count("max_connections", self.max_connections)
        _checks.count("max_hosts", self.max_hosts)
        if self.keepalive_expiry is not None:
            _checks.number("keepalive_expiry", self.keepalive_expiry, zero=True)
        if self.max_connection_age is not None:
            _checks.number("max_connection_age", self.max_connection_age)


class Place:
    """What is known of one origin as a URL spells it."""

    __slots__ = ("origin", "canonical", "name", "routes", "root", "depth")

    def __init__(self, url: httpx.URL, router: Router) -> None:
        scheme, host = url.scheme, url.raw_host.decode()
        port = DEFAULT_PORTS.get(scheme, 0) if url.port is None else url.port
        self.origin = Origin(scheme, host, port)
        self.canonical = Origin(scheme, canonical_host(host), port)
        self.name = f"{scheme}://{self.canonical.authority}"
        self.routes = router.routes(self.canonical)
        self.root = self.routes[()]
        self.depth = max(map(len, self.routes))

    def route(self, url: httpx.URL) -> Route:
        return longest_prefix(self.routes, segments(url.path, self.depth))

    def name_of(self, prefix: Segments, label: str | None) -> str:
        name = self.name
        # Quoted, so that whatever a label holds stays plain text in a log or a metric.
        if prefix:
            name += quote("/" + "/".join(prefix))
        if label is not None:
            name += "#" + quote(label, safe="", errors="backslashreplace")
        return name


class Registry:
    def __init__(
        self,
        router: Router,
        limits: Limits,
        listeners: Sequence[Listener],
        peers: Peers | None = None,
    ) -> None:
        self.partitions: OrderedDict[str, Partition] = OrderedDict()  # Stalest first.
        self.listeners = listeners
        self.peers = peers
        self._limits = limits
        self._places: dict[tuple[str, str, int | None], Place] = {}
        self._cap = SharedCap(_SHARED_CONNECTIONS)
        times = limits.keepalive_expiry, limits.max_connection_age
        keepalive, age = (math.inf if time is None else time for time in times)
        self._own_dock = Dock(keepalive, age)
        self._shared_dock = Dock(keepalive, age)
        self.configure(router, 0)

    def configure(self, router: Router, now: float) -> None:
        self.router = router
        self._places.clear()
        size = self._limits.max_connections or max(
            _SHARED_CONNECTIONS, 3 * router.largest_borrowed_limit()
        )
        self._shared_dock.capacity = size
        for partition in list(self.partitions.values()):
            origin, prefix, _ = partition.address
            route = longest_prefix(router.routes(origin), prefix)
            self._equip(partition, route, now)
            if route.prefix != prefix:  # No new call will come to it.
                self._clear(partition, now)
        self._cap.resize(size)

    def place(self, url: httpx.URL) -> Place:
        parts = url._uri_reference
        key = (parts.scheme, parts.host, parts.port)
        place = self._places.get(key)
        if place is None:
            if len(self._places) > 2 * self._limits.max_hosts:
                self._places.clear()
            place = self._places[key] = Place(url, self.router)
        return place

    def partition(
        self, place: Place, prefix: Segments, label: str | None, now: float
    ) -> Partition:
        name = place.name
        if prefix or label is not None:
            name = place.name_of(prefix, label)
        partition = self.partitions.get(name)
        if partition is not None:
            self.partitions.move_to_end(name)
            return partition
        self._evict(now)
        route = place.routes[prefix]
        address = Address(place.canonical, prefix, label)
        partition = Partition(
            name, address, route.plan, self._own_dock, self.listeners, self.peers
        )
        self.partitions[name] = partition
        self._equip(partition, route, now)
        return partition

    def reset(self, now: float) -> None:
        if self.peers is not None:
            self.peers.reset()
        for partition in list(self.partitions.values()):
            self._clear(partition, now)

    def open(self) -> None:
        self._own_dock.closed = self._shared_dock.closed = False

    def close(self) -> None:
        """Close all connections and dismiss all waiters. Circuits keep their state."""
        self._own_dock.close()
        self._shared_dock.close()
        for partition in self.partitions.values():
            partition.dismiss()

    def _equip(self, partition: Partition, route: Route, now: float) -> None:
        # Labels are without number, so they cannot each be promised a whole limit.
        if route.named and partition.address.label is None:
            partition.configure(route.plan, None, self._own_dock, now)
        else:
            partition.configure(route.plan, self._cap, self._shared_dock, now)

    def _evict(self, now: float) -> None:
        partitions, effort = self.partitions, _EVICTION_EFFORT
        while effort and len(partitions) >= self._limits.max_hosts:
            stalest = next(iter(partitions.values()))
            if stalest.is_idle(now):
                self._drop(stalest)
            else:
                partitions.move_to_end(stalest.name)
                effort -= 1

    def _clear(self, partition: Partition, now: float) -> None:
        partition.reset()
        # A listener that heard of the reset may have cleared it already.
        if partition.is_idle(now) and self.partitions.get(partition.name) is partition:
            self._drop(partition)

    def _drop(self, partition: Partition) -> None:
        del self.partitions[partition.name]
        partition.close()
