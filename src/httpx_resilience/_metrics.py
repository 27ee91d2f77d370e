"""What the Prometheus and OpenTelemetry metrics share: their list, counts and labels.

A count is a plain integer that the exporter reads when it collects. Adding to one, like
copying a dict, runs no Python call, so no other thread gets in between and no call
pays for a lock.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar, get_args

from . import _checks
from ._events import (
    AttemptFinished,
    Delivery,
    Event,
    FallbackUsed,
    Hedged,
    LetterSettled,
    Outcome,
    Reason,
    Refused,
    Retried,
    Snapshot,
    State,
    StateChanged,
)
from ._settings.patterns import DEFAULT_PORTS, parse_pattern
from ._transport import ResilientTransport
from ._upstreams.routing import Router

DEFAULT_NAME = "default"
MAX_PARTITIONS = 100
LATENCY_HELP = "Time from the start of an attempt to its headers or its error."
OTHER = "other"

Labels = dict[str, str]
Sample = tuple[Labels, int]


class Metric(NamedTuple):
    name: str  # With dots, as OpenTelemetry writes it.
    unit: str
    help: str
    field: str  # Of the event or the snapshot.
    label: str = ""  # It holds the field's value.
    # These start at zero, or `rate()` would miss the first of each.
    values: tuple[str, ...] = ("",)


COUNTERS: dict[type[Event], Metric] = {
    AttemptFinished: Metric(
        "attempts",
        "{attempt}",
        "Attempts that got their outcome.",
        "outcome",
        "outcome",
        get_args(Outcome),
    ),
    Refused: Metric(
        "refusals",
        "{attempt}",
        "Attempts that were not sent.",
        "reason",
        "reason",
        get_args(Reason),
    ),
    Retried: Metric("retries", "{attempt}", "Retries made.", ""),
    Hedged: Metric("hedges", "{attempt}", "Hedges made.", ""),
    FallbackUsed: Metric(
        "fallbacks",
        "{call}",
        "Calls that a provider answered.",
        "provider",
        "provider",
        (),
    ),
    LetterSettled: Metric(
        "outbox.letters",
        "{letter}",
        "Times that an outbox delivered, postponed or gave up on a request.",
        "outcome",
        "outcome",
        get_args(Delivery),
    ),
    StateChanged: Metric(
        "circuit.changes",
        "{change}",
        "Changes of a circuit, by the state that it entered.",
        "new",
        "state",
        get_args(State),
    ),
}

GAUGES = (
    Metric(
        "circuits",
        "{circuit}",
        "Circuits in each state.",
        "state",
        "state",
        get_args(State),
    ),
    Metric("forced_circuits", "{circuit}", "Circuits held by hand.", "forced"),
    Metric("slots.used", "{slot}", "Attempts that hold a slot.", "in_flight"),
    Metric("slots.limit", "{slot}", "The bulkhead's present limit.", "limit"),
    Metric("queued_calls", "{call}", "Calls that wait for a slot or token.", "queued"),
    Metric("connections", "{connection}", "Connections, busy and idle.", "connections"),
)


class Histogram(Protocol):
    def observe(self, seconds: float) -> None:
        ...


H = TypeVar("H", bound=Histogram)


class Series(Generic[H]):
    """The counts under one pair of `transport` and `partition` labels."""

    __slots__ = ("labels", "counts", "latency")

    def __init__(self, labels: Labels, latency: H) -> None:
        self.labels = labels
        self.latency = latency
        self.counts = {
            metric.name: defaultdict(int, dict.fromkeys(metric.values, 0))
            for metric in COUNTERS.values()
        }

    def samples(self, metric: Metric, values: dict[str, int]) -> Iterator[Sample]:
        for key, value in values.items():
            yield self.labels | {metric.label: key} if key else self.labels, value


class Group(Generic[H]):
    """The series of all transports with one name. They outlive the transports."""

    def __init__(self, name: str, histogram: Callable[[Labels], H]) -> None:
        self.series: dict[str, Series[H]] = {}
        self.named = self.unnamed = 0
        self.name = name
        self._histogram = histogram

    def open(self, partition: str) -> Series[H]:
        labels = {"transport": self.name, "partition": partition}
        series = Series(labels, self._histogram(labels))
        return self.series.setdefault(partition, series)


class Feed(Generic[H]):
    """One transport's listener."""

    def __init__(
        self, transport: ResilientTransport, group: Group[H], max_partitions: int
    ) -> None:
        self.group = group
        self._transport = weakref.ref(transport)
        self._max_partitions = max_partitions
        # Weak too: a policy's function may lead back to the transport.
        self._router: Callable[[], Router | None] = lambda: None
        self._named: frozenset[str] = frozenset()
        self._kept = 0

    def count(self, event: Event) -> None:
        metric = COUNTERS.get(type(event))
        if metric is not None:
            series = self._series(event.partition)
            key = getattr(event, metric.field) if metric.label else ""
            series.counts[metric.name][key] += 1
            if type(event) is AttemptFinished:
                series.latency.observe(event.latency)

    def records(self) -> Iterator[tuple[Series[H], Snapshot]]:
        if (transport := self._transport()) is not None:
            for partition, record in transport.snapshot().items():
                yield self._series(partition), record

    def _series(self, partition: str) -> Series[H]:
        group = self.group
        series = group.series.get(partition)
        if series is not None:
            return series
        # A label is never taken back: its counter would seem to reset, and an
        # OpenTelemetry SDK keeps every set of attributes that it has seen.
        if self._is_named(partition) and group.named < self._kept:
            group.named += 1
        elif group.unnamed < self._max_partitions:
            group.unnamed += 1
        else:
            return group.series.get(OTHER) or group.open(OTHER)
        return group.open(partition)

    def _is_named(self, partition: str) -> bool:
        transport = self._transport()
        if transport is not None and transport._keeper.router is not self._router():
            router = transport._keeper.router
            patterns = [p for p in map(parse_pattern, router.hosts) if not p.wildcard]
            self._named = frozenset(
                f"{scheme}://[{host}]" if ":" in host else f"{scheme}://{host}"
                for _, host, _, _ in patterns
                for scheme in DEFAULT_PORTS
            )
            # For http and https. A host has too many ports to keep a label for each.
            self._kept = 2 * len(patterns)
            self._router = weakref.ref(router)
        return partition.rpartition(":")[0] in self._named and "#" not in partition


class Metrics(Generic[H]):
    """All the transports that report to one registry or meter provider."""

    def __init__(self, histogram: Callable[[Labels], H]) -> None:
        self._histogram = histogram
        self._groups: dict[str, Group[H]] = {}
        self._feeds: dict[weakref.ref[ResilientTransport], Feed[H]] = {}

    def watch(
        self, transport: ResilientTransport, name: str, max_partitions: int
    ) -> bool:
        """Start to count a transport's events. False if they are counted already."""
        _checks.instance("transport", transport, ResilientTransport)
        _checks.instance("name", name, str)
        if not name or not name.isprintable():
            raise ValueError(f"name must be printable and not empty, not {name!r}")
        _checks.count("max_partitions", max_partitions, minimum=0)
        key = weakref.ref(transport, lambda dead: self._feeds.pop(dead, None))
        if key in self._feeds:
            if (known := self._feeds[key].group.name) != name:
                raise ValueError(f"This transport is instrumented already as {known!r}")
            return False
        group = self._groups.setdefault(name, Group(name, self._histogram))
        feed = self._feeds[key] = Feed(transport, group, max_partitions)
        transport.add_listener(feed.count)
        return True

    def series(self) -> Iterator[Series[H]]:
        for group in self._groups.copy().values():
            yield from group.series.copy().values()

    def counter(self, metric: Metric) -> Iterator[Sample]:
        for series in self.series():
            yield from series.samples(metric, series.counts[metric.name].copy())

    def records(self) -> list[tuple[Series[H], Snapshot]]:
        return [pair for feed in self._feeds.copy().values() for pair in feed.records()]

    def gauge(
        self, metric: Metric, records: list[tuple[Series[H], Snapshot]]
    ) -> Iterator[Sample]:
        """Sums over the partitions of each series, and zero where none is left."""
        sums = {series: dict.fromkeys(metric.values, 0) for series in self.series()}
        for series, record in records:
            value = getattr(record, metric.field)
            if metric.label:
                sums[series][value] += 1
            else:
                sums[series][""] += value or 0
        for series, values in sums.items():
            yield from series.samples(metric, values)
