"""OpenTelemetry metrics and span events. Needs the extra `opentelemetry`."""

import dataclasses
import functools
import re
import threading
import weakref
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from typing import cast

from . import _checks, _metrics
from ._events import Event
from ._extras import needs
from ._transport import ResilientTransport

with needs("opentelemetry"):
    from opentelemetry.metrics import (
        CallbackOptions,
        Histogram,
        MeterProvider,
        Observation,
        get_meter_provider,
    )
    from opentelemetry.trace import get_current_span

__all__ = ["instrument"]

_SCOPE = "httpx_resilience"


def instrument(
    transport: ResilientTransport,
    *,
    meter_provider: MeterProvider | None = None,
    name: str = _metrics.DEFAULT_NAME,
    max_partitions: int = _metrics.MAX_PARTITIONS,
) -> ResilientTransport:
    """Report a transport's metrics, and add its events to the current span.

    Doing so again changes nothing.

    Args:
        transport: The transport to watch. The provider does not keep it alive.
        meter_provider: Where the metrics go. `None` is the global provider, which may
            be set later.
        name: The `httpx_resilience.transport` attribute. Transports with one name are
            added together.
        max_partitions: How many partitions get a `httpx_resilience.partition` attribute
            of their own in metrics, besides those of hosts that `hosts=` names. The
            rest share `"other"`.

    Returns:
        The same transport.
    """
    provider = get_meter_provider() if meter_provider is None else meter_provider
    _checks.instance("meter_provider", provider, MeterProvider)
    with _lock:
        _metrics_of(provider).watch(transport, name, max_partitions)
        if transport not in _traced:
            _traced.add(transport)
            transport.add_listener(_add_to_span)
    return transport


def _add_to_span(event: Event) -> None:
    span = get_current_span()
    if span.is_recording():
        name, keys = _spelling(cast(type, type(event)))
        values = ((key, getattr(event, field)) for field, key in keys.items())
        span.add_event(name, {k: v for k, v in values if v is not None})


@functools.cache
def _spelling(kind: type) -> tuple[str, dict[str, str]]:
    """An event's name, and the attribute for each of its fields."""
    name = re.sub("(?<=.)(?=[A-Z])", "_", kind.__name__).lower()
    fields = (field.name for field in dataclasses.fields(kind))
    return f"{_SCOPE}.{name}", {field: f"{_SCOPE}.{field}" for field in fields}


def _attributes(labels: _metrics.Labels) -> _metrics.Labels:
    return {f"{_SCOPE}.{key}": value for key, value in labels.items()}


class _Histogram:
    __slots__ = ("_record", "_attributes")

    def __init__(self, histogram: Histogram, labels: _metrics.Labels) -> None:
        self._record = histogram.record
        self._attributes = _attributes(labels)

    def observe(self, seconds: float) -> None:
        # The SDK's default buckets suit milliseconds, as in `http.client.duration`.
        self._record(seconds * 1000, self._attributes)


_Metrics = _metrics.Metrics[_Histogram]


def _metrics_of(provider: MeterProvider) -> _Metrics:
    """Made once for each provider: an SDK ignores an instrument's second callback."""
    # Until the global provider is set, a proxy stands in, and then hands over to it.
    key = _Global if provider is get_meter_provider() else provider
    metrics = _by_provider.get(provider) or _by_provider.get(key)
    if metrics is None:
        metrics = _by_provider[key] = _create_instruments(provider)
    return metrics


def _create_instruments(provider: MeterProvider) -> _Metrics:
    meter = provider.get_meter(_SCOPE, version("httpx-resilience"))
    latency = meter.create_histogram(
        f"{_SCOPE}.attempt.latency", "ms", _metrics.LATENCY_HELP
    )
    metrics = _metrics.Metrics(functools.partial(_Histogram, latency))

    def count(metric: _metrics.Metric, _: CallbackOptions) -> Iterator[Observation]:
        return _observations(metrics.counter(metric))

    def gauge(metric: _metrics.Metric, _: CallbackOptions) -> Iterator[Observation]:
        return _observations(metrics.gauge(metric, metrics.records()))

    for create, read, listed in (
        (meter.create_observable_counter, count, _metrics.COUNTERS.values()),
        (meter.create_observable_up_down_counter, gauge, _metrics.GAUGES),
    ):
        for metric in listed:
            callback = functools.partial(read, metric)
            create(f"{_SCOPE}.{metric.name}", [callback], metric.unit, metric.help)
    return metrics


def _observations(samples: Iterable[_metrics.Sample]) -> Iterator[Observation]:
    return (Observation(value, _attributes(labels)) for labels, value in samples)


class _Global:
    """The key of the global provider, be it the proxy or the real one."""


_lock = threading.Lock()
_by_provider = weakref.WeakKeyDictionary[object, _Metrics]()
_traced = weakref.WeakSet[ResilientTransport]()
