"""Prometheus metrics. Needs the extra `prometheus`."""

import threading
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

from . import _checks, _metrics
from ._extras import needs
from ._transport import ResilientTransport

with needs("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Metric
    from prometheus_client.registry import Collector

__all__ = ["instrument"]

_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)
_LE = (*map(str, _BOUNDS), "+Inf")


def instrument(
    transport: ResilientTransport,
    *,
    registry: CollectorRegistry = REGISTRY,
    name: str = _metrics.DEFAULT_NAME,
    max_partitions: int = _metrics.MAX_PARTITIONS,
) -> ResilientTransport:
    """Add a transport's metrics to a registry. Doing so again changes nothing.

    Args:
        transport: The transport to watch. The registry does not keep it alive.
        registry: Where the metrics go.
        name: The `transport` label. Transports with one name are added together.
        max_partitions: How many partitions get a `partition` label of their own,
            besides those of hosts that `hosts=` names. The rest share `"other"`.

    Returns:
        The same transport.
    """
    _checks.instance("registry", registry, CollectorRegistry)
    with _lock:
        collector = _collectors.setdefault(registry, _Collector())
        # Every time, since test suites often empty the default registry.
        if collector not in registry._collector_to_names:
            registry.register(collector)
        collector.metrics.watch(transport, name, max_partitions)
    return transport


class _Histogram:
    __slots__ = ("counts", "sum")

    def __init__(self) -> None:
        self.counts = [0] * len(_LE)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.sum += seconds


class _Collector(Collector):
    def __init__(self) -> None:
        self.metrics = _metrics.Metrics(lambda labels: _Histogram())

    def describe(self) -> Iterable[Metric]:
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        metrics = self.metrics
        records = metrics.records()
        for metric in _metrics.GAUGES:
            yield _family(metric, "gauge", "", metrics.gauge(metric, records))
        for metric in _metrics.COUNTERS.values():
            yield _family(metric, "counter", "_total", metrics.counter(metric))
        yield self._latency()

    def _latency(self) -> Metric:
        name = "httpx_resilience_attempt_latency_seconds"
        family = Metric(name, _metrics.LATENCY_HELP, "histogram", "seconds")
        for series in self.metrics.series():
            labels, counts = series.labels, list(accumulate(series.latency.counts))
            for bound, count in zip(_LE, counts, strict=True):
                family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
            family.add_sample(f"{name}_count", dict(labels), counts[-1])
            family.add_sample(f"{name}_sum", dict(labels), series.latency.sum)
        return family


def _family(
    metric: _metrics.Metric, kind: str, suffix: str, samples: Iterable[_metrics.Sample]
) -> Metric:
    name = "httpx_resilience_" + metric.name.replace(".", "_")
    family = Metric(name, metric.help, kind)
    for labels, value in samples:
        family.add_sample(name + suffix, dict(labels), value)
    return family


_lock = threading.Lock()
_collectors = weakref.WeakKeyDictionary[CollectorRegistry, _Collector]()
