import asyncio
import dataclasses
import warnings

import httpx
import pytest
from opentelemetry import metrics
from opentelemetry.metrics import _internal as global_state
from opentelemetry.util._once import Once
from prometheus_client import CollectorRegistry

from httpx_resilience import (
    Backoff,
    Breaker,
    CircuitOpen,
    Policy,
    ResilientTransport,
    Retry,
    Static,
    degraded,
    opentelemetry,
)
from tests.support.clients import eventually, own, result_of, transport_of
from tests.support.servers import answer, serve
from tests.watching.support import NAME, Telemetry, a_bad_day, metered, scripted

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # It imports pkg_resources.
    from opentelemetry.instrumentation.httpx import (
        AsyncOpenTelemetryTransport,
        HTTPXClientInstrumentor,
    )


@pytest.fixture
def sdk():
    return Telemetry()


def short(attributes):
    return {k.removeprefix("httpx_resilience."): v for k, v in attributes.items()}


def names(span):
    return [event.name.removeprefix("httpx_resilience.") for event in span.events]


def successes(sdk):
    return {
        short(point.attributes)["partition"]: point.value
        for metric, point in sdk.points()
        if metric.name == "httpx_resilience.attempts"
        and short(point.attributes)["outcome"] == "success"
    }


@pytest.mark.looptime
async def test_a_span_holds_the_events_that_a_listener_gets(sdk):
    events = []
    async with scripted(listeners=[events.append]) as client:
        sdk.watch(client)
        with sdk.span("day"):
            await a_bad_day(client)
    (span,) = sdk.spans()
    assert [short(event.attributes) for event in span.events] == [
        {k: v for k, v in dataclasses.asdict(event).items() if v is not None}
        for event in events
    ]
    assert names(span)[7:11] == [
        "attempt_finished",
        "state_changed",
        "refused",
        "fallback_used",
    ]


@pytest.mark.looptime
async def test_the_metrics_are_those_of_prometheus(sdk):
    registry = CollectorRegistry()
    async with scripted() as client:
        sdk.watch(client)
        read = metered(client, registry)
        await a_bad_day(client)
    points = sdk.points()
    for metric, point in points:
        name = metric.name.removeprefix("httpx_resilience.").replace(".", "_")
        if metric.unit == "ms":
            assert point.count == read(f"{name}_seconds_count") == 8
            assert point.sum == pytest.approx(1000 * read(f"{name}_seconds_sum"))
        else:
            suffix = "_total" if metric.data.is_monotonic else ""
            assert point.value == read(name + suffix, **short(point.attributes))
    assert len({metric.name for metric, _ in points}) == len(list(registry.collect()))


@pytest.mark.looptime
async def test_a_timeout_lands_on_the_span_of_its_own_call(sdk):
    async def call(seconds):
        with sdk.span(str(seconds)):
            await result_of(client.get("/200/9", extensions=own(deadline=seconds)))

    async with scripted() as client:
        sdk.watch(client)
        await asyncio.gather(call(3), call(1), call(2))
    assert [
        (span.name, [short(event.attributes)["latency"] for event in span.events])
        for span in sdk.spans()
    ] == [("1", [1]), ("2", [2]), ("3", [3])]


async def test_transports_share_a_provider_and_each_counts_once(sdk, caplog):
    async with scripted() as first, scripted() as second:
        for client in first, first, second:
            sdk.watch(client)
        with sdk.span("both"):
            await first.get("/200")
            await second.get("/200")
    assert successes(sdk) == {NAME: 2}
    assert names(sdk.spans()[0]) == ["attempt_finished"] * 2
    assert not [entry for entry in caplog.records if "opentelemetry" in entry.name]


async def test_a_crawl_is_bounded_in_metrics_and_spelt_out_in_spans(sdk):
    async with scripted() as client:
        sdk.watch(client, max_partitions=1)
        with sdk.span("crawl"):
            for number in range(10):
                await client.get(f"http://h{number}.test")
    assert successes(sdk) == {"http://h0.test:80": 1, "other": 9}
    assert len({short(p.attributes)["partition"] for _, p in sdk.points()}) == 2
    last = sdk.spans()[0].events[-1]
    assert short(last.attributes)["partition"] == "http://h9.test:80"


@pytest.fixture
def no_global_provider(monkeypatch):
    """OpenTelemetry lets a process set it only once."""
    proxy = global_state._ProxyMeterProvider()
    monkeypatch.setattr(global_state, "_PROXY_METER_PROVIDER", proxy)
    monkeypatch.setattr(global_state, "_METER_PROVIDER", None)
    monkeypatch.setattr(global_state, "_METER_PROVIDER_SET_ONCE", Once())
    monkeypatch.setattr(opentelemetry, "_by_provider", {})


async def test_a_provider_may_become_the_global_one_later(sdk, no_global_provider):
    async with scripted() as explicit, scripted() as late:
        sdk.watch(explicit)
        metrics.set_meter_provider(sdk.meters)
        opentelemetry.instrument(transport_of(late))
        for client in explicit, late:
            await client.get("/200")
    assert successes(sdk) == {NAME: 2}


async def test_the_global_provider_may_be_set_between_two_transports(
    sdk, no_global_provider
):
    async with scripted() as early, scripted() as late, scripted() as explicit:
        opentelemetry.instrument(transport_of(early))
        metrics.set_meter_provider(sdk.meters)
        opentelemetry.instrument(transport_of(late))
        sdk.watch(explicit)
        for client in early, late, explicit:
            await client.get("/200")
    assert [p.count for metric, p in sdk.points() if metric.unit == "ms"] == [3]
    assert successes(sdk) == {NAME: 3}


def test_a_bad_provider_is_named(sdk):
    with pytest.raises(TypeError, match="^meter_provider must"):
        transport = ResilientTransport(verify=False)
        opentelemetry.instrument(transport, meter_provider=sdk.tracers)


async def unavailable(peer):
    while True:
        await peer.request()
        await peer.send(answer(status=503))


async def test_httpx_instrumentation_gives_each_call_a_span_with_our_events(sdk):
    retry = Retry(attempts=2, backoff=Backoff(initial=0.001, maximum=0.001))
    policy = Policy(retry=retry, breaker=Breaker(failures=2, cooldown=60))
    transport = ResilientTransport(default=policy, verify=False)
    opentelemetry.instrument(transport, meter_provider=sdk.meters)
    HTTPXClientInstrumentor().instrument(tracer_provider=sdk.tracers)
    try:
        async with serve(unavailable) as server:
            async with httpx.AsyncClient(transport=transport) as client:
                spare = await client.get(server.url, extensions=own(fallback=Static()))
                assert await result_of(client.get(server.url)) is CircuitOpen
            await eventually(lambda: not server.open)
    finally:
        HTTPXClientInstrumentor().uninstrument()

    first, second = sdk.spans()
    assert degraded(spare) and first.attributes["http.status_code"] == 200
    assert names(first) == [
        "attempt_finished",
        "retried",
        "attempt_finished",
        "state_changed",
        "fallback_used",
    ]
    assert names(second) == ["refused", "exception"]
    parents = [seen.headers["traceparent"].split("-")[2] for seen in server.requests]
    assert parents == [f"{first.context.span_id:016x}"] * 2


async def test_instrumenting_the_inner_transport_gives_each_attempt_a_span(sdk):
    inner = httpx.AsyncHTTPTransport(verify=False)
    transport = ResilientTransport(
        default=Policy(retry=Retry(attempts=2)),
        transport=AsyncOpenTelemetryTransport(inner, tracer_provider=sdk.tracers),
    )
    async with serve(unavailable) as server:
        async with httpx.AsyncClient(transport=transport) as client:
            await client.get(server.url)
    assert [span.attributes["http.status_code"] for span in sdk.spans()] == [503, 503]
