import asyncio
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import prometheus_client
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.openmetrics import exposition, parser

from httpx_resilience import (
    Adaptive,
    Breaker,
    Bulkhead,
    LimitChanged,
    Policy,
    ResilientTransport,
)
from httpx_resilience.prometheus import instrument
from tests.support.clients import URL, own, result_of, transport_of
from tests.support.programs import program
from tests.watching.support import (
    NAME,
    a_bad_day,
    in_background,
    metered,
    overload,
    scripted,
)


def partitions(registry):
    return {s.labels["partition"] for m in registry.collect() for s in m.samples}


@pytest.mark.looptime
async def test_counters_follow_the_events():
    async with scripted() as client:
        read = metered(client)
        await a_bad_day(client)
    outcomes = "success", "failure", "neutral"
    assert [read("attempts_total", outcome=name) for name in outcomes] == [4, 3, 1]
    for reason in "circuit_open", "bulkhead_full", "rate_limited", "deadline":
        assert read("refusals_total", reason=reason) == 1
    for state in "open", "half_open", "closed":
        assert read("circuit_changes_total", state=state) == 1
    assert (read("retries_total"), read("hedges_total")) == (2, 1)
    assert read("fallbacks_total", provider="Static") == 1


async def test_counters_start_at_zero_so_that_the_first_refusal_has_a_rate():
    async with scripted() as client:
        read = metered(client)
        await client.get("/200")
    assert read("refusals_total", reason="circuit_open") == 0
    assert read("outbox_letters_total", outcome="dead") == 0


@pytest.mark.looptime
async def test_a_bucket_includes_its_bound():
    async with scripted(deadline=None, timeout=None) as client:
        read = metered(client)
        for seconds in 0.5, 0.75, 1, 200:
            await client.get(f"/200/{seconds}")
    bounds = "0.25", "0.5", "1.0", "120.0", "+Inf"
    counts = [read("attempt_latency_seconds_bucket", le=le) for le in bounds]
    assert counts == [0, 1, 3, 3, 4]
    assert read("attempt_latency_seconds_count") == 4
    assert read("attempt_latency_seconds_sum") == 202.25


@pytest.mark.looptime
async def test_gauges_show_calls_that_have_given_no_event_yet():
    async with scripted(bulkhead=Bulkhead(limit=2)) as client:
        read = metered(client)
        async with in_background(client, *["/200/1"] * 5):
            assert (read("slots_used"), read("slots_limit")) == (2, 2)
            assert read("queued_calls") == 3
        assert (read("slots_used"), read("queued_calls")) == (0, 0)


async def test_gauges_show_a_circuit_that_was_forced_before_they_were_switched_on():
    async with scripted(bulkhead=None) as client:
        transport_of(client).circuit(URL).force_open()
        read = metered(client)
        states = [read("circuits", state=s) for s in ("closed", "open", "half_open")]
        assert states == [0, 1, 0]
        assert (read("forced_circuits"), read("slots_limit")) == (1, 0)


async def test_a_reset_zeroes_gauges_and_leaves_counters():
    async with scripted(breaker=Breaker(failures=1)) as client:
        read = metered(client)
        await client.get("/503")
        transport_of(client).reset()
        assert read("circuits", state="open") == 0
        assert read("attempts_total", outcome="failure") == 1


async def test_a_crawl_ends_up_in_one_label_and_loses_no_count():
    registry = CollectorRegistry()
    async with scripted(max_hosts=8, breaker=Breaker(failures=1)) as client:
        read = metered(client, registry, max_partitions=2)
        for number in range(40):
            await client.get(f"http://h{number}.test/{200 if number < 37 else 503}")
        assert read("attempts_total", partition="other", outcome="success") == 35
        assert read("circuits", partition="other", state="open") == 3
    assert partitions(registry) == {"http://h0.test:80", "http://h1.test:80", "other"}


async def test_a_host_given_by_name_has_its_label_when_the_rest_are_used_up():
    registry = CollectorRegistry()
    hosts = dict.fromkeys(["Pay.Test.", "[::1]:81", "*.crawl.test"], Policy())
    async with scripted(hosts=hosts) as client:
        metered(client, registry, max_partitions=0)
        await client.get("http://pay.test", extensions=own(partition="tenant"))
        for url in "http://a.crawl.test", "https://pay.test", "http://[::1]:81", URL:
            await client.get(url)
        assert partitions(registry) == {
            "other",
            "https://pay.test:443",
            "http://[::1]:81",
        }
        transport_of(client).configure(hosts=hosts | {"upstream.test": Policy()})
        assert NAME in partitions(registry)


async def test_the_ports_of_a_named_host_are_bounded_too():
    registry = CollectorRegistry()
    hosts = {"upstream.test": Policy(), "*.crawl.test": Policy()}
    async with scripted(hosts=hosts) as client:
        metered(client, registry, max_partitions=1)
        for port in range(1, 20):
            await client.get(f"{URL}:{port}")
    assert partitions(registry) == {f"{URL}:1", f"{URL}:2", f"{URL}:3", "other"}


@pytest.mark.looptime
async def test_transports_are_added_together_by_name():
    registry = CollectorRegistry()
    async with scripted() as first, scripted() as second, scripted() as third:
        for client, name in (first, "default"), (second, "default"), (third, "crawler"):
            read = metered(client, registry, name=name)
            await client.get("/200")
        async with in_background(first, "/201/1"), in_background(second, "/201/1"):
            assert read("slots_used") == 2
    assert read("attempts_total", outcome="success") == 4
    assert read("attempts_total", outcome="success", transport="crawler") == 1


async def test_instrumenting_twice_counts_once():
    registry = CollectorRegistry()
    async with scripted() as client:
        metered(client, registry)
        read, elsewhere = metered(client, registry), metered(client)
        with pytest.raises(ValueError, match="already as 'default'"):
            metered(client, registry, name="second")
        await client.get("/200")
    assert read("attempts_total", outcome="success") == 1
    assert elsewhere("attempts_total", outcome="success") == 1


async def test_a_dropped_transport_is_freed_and_its_counts_stay():
    def policy_that_holds(transport):
        return Policy(fallback=lambda request, cause: transport and None)

    registry = CollectorRegistry()
    async with scripted() as client:
        transport_of(client).configure(default=policy_that_holds(transport_of(client)))
        read = metered(client, registry)
        await client.get("/200")
    gone = weakref.ref(transport_of(client))
    (listener,) = (
        weakref.ref(f.__self__) for f in transport_of(client)._keeper.listeners
    )
    del client
    await asyncio.sleep(0.06)  # The last timer of the transport has run.
    gc.collect()
    assert (gone(), listener()) == (None, None)
    assert (read("attempts_total", outcome="success"), read("slots_limit")) == (1, 0)


async def test_the_default_registry_gets_them_again_after_it_was_emptied():
    registry, name = prometheus_client.REGISTRY, "httpx_resilience_attempts_total"
    labels = {"transport": "emptied", "partition": NAME, "outcome": "success"}
    for total in 1, 2:
        async with scripted() as client:
            transport = transport_of(client)
            assert instrument(transport, name="emptied") is transport
            await client.get("/200")
        assert registry.get_sample_value(name, labels) == total
        registry.unregister(registry._names_to_collectors[name])


async def test_transports_and_partitions_may_appear_in_the_midst_of_a_scrape():
    class Busy(ResilientTransport):
        def snapshot(self):
            others.append(
                instrument(ResilientTransport(verify=False), registry=registry)
            )
            return super().snapshot()

    registry, others = CollectorRegistry(), []
    busy = instrument(Busy(verify=False), registry=registry)
    busy.circuit(URL).force_open()
    metrics = registry._names_to_collectors["httpx_resilience_circuits"].metrics
    assert partitions(registry) == {NAME}
    for _ in metrics.series():
        busy.circuit("http://new.test").force_open()
    assert partitions(registry) == {NAME, "http://new.test:80"}


@pytest.mark.looptime
async def test_an_adaptive_limit_shows_in_its_gauge(caplog):
    events, bulkhead = [], Bulkhead(limit=40, adaptive=Adaptive(minimum=4))
    async with scripted(
        bulkhead=bulkhead, breaker=None, listeners=[events.append]
    ) as client:
        read = metered(client)
        await overload(client)
        moves = [event for event in events if isinstance(event, LimitChanged)]
        assert read("slots_limit") == moves[-1].new
    assert "A listener raised" not in caplog.text


def test_threads_that_count_and_scrape_at_once_lose_nothing():
    async def crawl():
        async with scripted(max_hosts=4) as client:
            metered(client, registry, max_partitions=20)
            for number in range(100):
                await client.get(f"http://h{number % 50}.test")

    def on_its_own_loop():
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(crawl())

    def total():
        samples = (sample for family in registry.collect() for sample in family.samples)
        return sum(s.value for s in samples if s.name.endswith("attempts_total"))

    registry, interval, totals = CollectorRegistry(), sys.getswitchinterval(), []
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            crawls = [pool.submit(on_its_own_loop) for _ in range(3)]
            while not all(crawl.done() for crawl in crawls):
                totals.append(total())
    finally:
        sys.setswitchinterval(interval)
    assert [crawl.exception() for crawl in crawls] == [None] * 3
    assert (total(), totals) == (300, sorted(totals))


@pytest.mark.looptime
async def test_both_formats_are_valid_and_labels_stay_text():
    registry, odd = CollectorRegistry(), 'a "b" \\ {é}'
    async with scripted() as client:
        metered(client, registry, name=odd)
        await result_of(client.get("/200", extensions=own(partition='"}\n\ud800')))
        await a_bad_day(client)
    check = [program("promtool"), "check", "metrics"]
    subprocess.run(check, input=generate_latest(registry), check=True)
    text = exposition.generate_latest(registry).decode()
    families = parser.text_string_to_metric_families(text)
    assert {s.labels["transport"] for m in families for s in m.samples} == {odd}


@pytest.mark.parametrize(
    "field, value",
    [
        ("transport", httpx.MockTransport(print)),
        ("registry", None),
        ("name", ""),
        ("name", "\ud800"),
        ("name", 3),
        ("max_partitions", -1),
        ("max_partitions", None),
    ],
)
def test_a_bad_argument_is_named(field, value):
    good = {
        "transport": ResilientTransport(verify=False),
        "registry": CollectorRegistry(),
    }
    with pytest.raises((TypeError, ValueError), match=f"^{field} must"):
        instrument(**good | {field: value})
