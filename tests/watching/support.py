"""Traffic that the tests of events, metrics and spans have in common."""

import asyncio
import contextlib

import httpx
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

from httpx_resilience import (
    Backoff,
    Breaker,
    Bulkhead,
    Hedge,
    Policy,
    RateLimit,
    Retry,
    Static,
    deadline,
    opentelemetry,
    prometheus,
)
from tests.support.clients import own, protected, result_of, transport_of

NAME = "http://upstream.test:80"


async def by_path(request):
    """`/503` answers with that status, and `/200/1.5` does so after 1.5 s."""
    status, _, pause = request.url.path.strip("/").partition("/")
    if pause:
        await asyncio.sleep(float(pause))
    if status == "down":
        raise httpx.ConnectError("down")
    return httpx.Response(int(status or 200))


def scripted(**settings):
    return protected(transport=httpx.MockTransport(by_path), **settings)


def metered(client, registry=None, **settings):
    """A function that reads one of the client's Prometheus samples."""
    registry = registry or CollectorRegistry()
    prometheus.instrument(transport_of(client), registry=registry, **settings)

    def read(metric, **labels):
        labels = {"transport": "default", "partition": NAME} | labels
        return registry.get_sample_value(f"httpx_resilience_{metric}", labels)

    return read


@contextlib.asynccontextmanager
async def in_background(client, *paths):
    """Calls that have started when the block does, and are awaited as it ends."""
    calls = [asyncio.create_task(result_of(client.get(path))) for path in paths]
    await asyncio.sleep(0)
    yield calls
    await asyncio.gather(*calls)


async def overload(client):
    """Moves an adaptive limit."""
    for path in ["/200/0.01"] * 2 + ["/503/0.5"] * 2:
        await asyncio.gather(*(client.get(path, timeout=None) for _ in range(40)))


async def a_bad_day(client):
    """Brings about each event of a call, and each reason for a refusal."""
    transport = transport_of(client)
    breaker = Breaker(failures=3, cooldown=5)
    transport.configure(default=Policy(breaker=breaker))
    await client.get("/200/0.2", extensions=own(hedge=Hedge(after=0.1)))
    retry = Retry(attempts=3, backoff=Backoff(initial=0.01, maximum=0.01))
    await client.get("/503", extensions=own(retry=retry))
    await client.get("/200", extensions=own(fallback=Static()))
    await asyncio.sleep(5)
    await client.get("/200")

    transport.configure(default=Policy(bulkhead=Bulkhead(limit=1, queue=0)))
    await asyncio.gather(*(result_of(client.get("/200/1")) for _ in range(2)))
    transport.configure(default=Policy(rate_limit=RateLimit(rate=0.01, burst=1)))
    for _ in range(2):
        await result_of(client.get("/200"))
    with deadline(1):
        await asyncio.sleep(2)
        await result_of(client.get("/200"))


class Telemetry:
    """The OpenTelemetry SDK, exporting to memory."""

    def __init__(self):
        self._reader, self._exporter = InMemoryMetricReader(), InMemorySpanExporter()
        self.meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.tracers.get_tracer("test").start_as_current_span
        self.spans = self._exporter.get_finished_spans

    def watch(self, client, **settings):
        transport = transport_of(client)
        opentelemetry.instrument(transport, meter_provider=self.meters, **settings)

    def points(self):
        """Each data point, with its metric."""
        (resource,) = self._reader.get_metrics_data().resource_metrics
        (scope,) = resource.scope_metrics
        return [(m, point) for m in scope.metrics for point in m.data.data_points]
