"""The faults as respx side effects, under a plain httpx client."""

import asyncio
import gzip
import math

import httpx
import pytest

from httpx_resilience import Policy
from httpx_resilience.testing import (
    Capacity,
    Cut,
    Down,
    Dripping,
    Fails,
    Flaky,
    Hung,
    Outage,
    Slow,
    Throttled,
    Unreachable,
    simulate,
)
from tests.support.clients import URL, now, protected, result_of

pytestmark = pytest.mark.virtual_time


@pytest.fixture
async def client():
    timeout = httpx.Timeout(5, connect=2)
    async with httpx.AsyncClient(base_url=URL, timeout=timeout, verify=False) as client:
        yield client


async def timed(call):
    began = now()
    return await result_of(call), round(now() - began, 6)


@pytest.mark.parametrize(
    "fault, result, seconds",
    [
        (Down(), httpx.ConnectError, 0),
        (Unreachable(), httpx.ConnectTimeout, 2),
        (Hung(), httpx.ReadTimeout, 5),
        (Slow(3), 200, 3),
        (Slow(5), 200, 5),
        (Slow(6), httpx.ReadTimeout, 5),
        (Slow(3, then=Slow(3)), httpx.ReadTimeout, 5),
        (Slow(3, then=Hung()), httpx.ReadTimeout, 5),
        (Slow(1, then=503), 503, 1),
        (Slow(1, then=httpx.ReadError), httpx.ReadError, 1),
        (Slow(1, then=httpx.WriteError("no")), httpx.WriteError, 1),
        (Dripping(every=4, size=100), 200, 40),
        (Slow(4, then=Dripping(every=4, size=500)), 200, 12),
        (Dripping(every=6), httpx.ReadTimeout, 5),
        (Cut(), httpx.RemoteProtocolError, 0),
        (Cut(then=204), httpx.RemoteProtocolError, 0),
        (Throttled(), 429, 0),
        (Capacity(1, 6), httpx.ReadTimeout, 5),
    ],
    ids=repr,
)
async def test_a_fault_ends_as_a_real_one(upstream, client, fault, result, seconds):
    upstream.get("/").mock(side_effect=fault)
    assert await timed(client.get("/")) == (result, seconds)


async def test_without_a_timeout_a_hung_upstream_hangs(upstream, client):
    hung = Hung()
    upstream.get("/").mock(side_effect=hung)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(10_000):
            await client.get("/", timeout=None)
    assert hung.calls == 1


async def test_a_deadline_that_raises_the_read_timeout_reaches_the_fault(upstream):
    upstream.get("/").mock(side_effect=Slow(120))
    async with protected(deadline=180) as client:
        assert await timed(client.get("/")) == (200, 120)


async def test_a_response_is_given_anew_each_time(upstream, client):
    headers = {"Content-Encoding": "gzip"}
    zipped = httpx.Response(201, content=gzip.compress(b"hello"), headers=headers)
    route = upstream.get("/").mock(side_effect=Slow(1, then=zipped))
    for _ in range(2):
        response = await client.get("/")
        assert (response.status_code, response.text) == (201, "hello")
    assert route.calls.last.response.text == "hello"
    assert route.calls.last.response.request.url == f"{URL}/"


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_function_gets_the_request_and_the_groups(upstream, client, is_async):
    def echo(request, item):
        return httpx.Response(200, text=f"{request.method} {item}")

    async def async_echo(request, item):
        return echo(request, item)

    fault = Slow(1, then=async_echo if is_async else echo)
    upstream.get(path__regex=r"/(?P<item>\d+)").mock(side_effect=fault)
    assert (await client.get("/42")).text == "GET 42"


async def test_a_function_that_returns_no_response_is_named(upstream, client):
    upstream.get("/").mock(side_effect=Slow(1, then=lambda request: {}))
    with pytest.raises(TypeError, match="lambda.*must return a response, not {}"):
        await client.get("/")


def test_a_varying_delay_has_its_median_and_its_tail():
    report = simulate(Policy(), Slow(0.1, p99=1), rate=100, duration=20)
    assert report.p50 == pytest.approx(0.1, rel=0.1)
    assert report.p99 == pytest.approx(1, rel=0.25)


async def test_a_body_drips_whole_and_in_order(upstream, client):
    answer = httpx.Response(200, text="hello")
    upstream.get("/").mock(side_effect=Dripping(size=2, then=answer))
    async with client.stream("GET", "/") as response:
        assert now() == 0
        drops = [(now(), drop) async for drop in response.aiter_bytes()]
    assert drops == [(1, b"he"), (2, b"ll"), (3, b"o")]


async def test_the_default_drip_outlasts_the_built_in_deadline(upstream):
    upstream.get("/").mock(side_effect=Dripping())
    async with protected() as client:
        with pytest.raises(httpx.TimeoutException, match="built-in deadline"):
            await client.get("/")
    assert now() == 30


async def test_a_cut_body_gives_its_first_half(upstream, client):
    upstream.get("/").mock(side_effect=Cut(then=httpx.Response(200, text="abcdef")))
    async with client.stream("GET", "/") as response:
        chunks = response.aiter_raw()
        assert await anext(chunks) == b"abc"
        with pytest.raises(httpx.RemoteProtocolError, match="injected"):
            await anext(chunks)


async def test_it_fails_so_many_times_and_recovers(upstream, client):
    upstream.get("/").mock(side_effect=Fails(2, Throttled(7)))
    responses = [await client.get("/") for _ in range(3)]
    assert [r.headers.get("Retry-After") for r in responses] == ["7", "7", None]
    assert responses[-1].json() == {}


async def statuses(fault, count):
    request = httpx.Request("GET", URL)
    return [(await fault(request)).status_code for _ in range(count)]


async def test_a_seed_decides_which_attempts_are_flaky():
    first, again, other = [
        await statuses(Flaky(0.2, 503, seed=seed), 500) for seed in (1, 1, 2)
    ]
    assert first == again != other
    assert 70 < first.count(503) < 130


async def test_two_flaky_faults_do_not_fail_in_step():
    rare = await statuses(Flaky(0.2, 503), 100)
    common = await statuses(Flaky(0.5, 503), 100)
    assert (503, 200) in zip(rare, common, strict=True)


async def test_an_outage_counts_from_when_it_was_made():
    await asyncio.sleep(100)
    fault, seen = Outage(2, 4, 503, then=Outage(5, 6, 500)), []
    for _ in range(6):
        await asyncio.sleep(1)
        seen += await statuses(fault, 1)
    assert seen == [200, 503, 503, 200, 500, 200]


@pytest.fixture
def made_outside_the_loop():
    return Outage(0, 1, 503)


async def test_or_from_its_first_call(made_outside_the_loop):
    await asyncio.sleep(100)
    assert await statuses(made_outside_the_loop, 1) == [503]
    await asyncio.sleep(1)
    assert await statuses(made_outside_the_loop, 1) == [200]


async def test_an_upstream_serves_only_so_many_at_once(upstream, client):
    upstream.get("/").mock(side_effect=Capacity(2, 1, queue=3))
    for _ in range(2):
        results = await asyncio.gather(*[timed(client.get("/")) for _ in range(6)])
        assert results == [(200, 1), (200, 1), (200, 2), (200, 2), (200, 3), (503, 0)]


async def test_it_goes_on_working_for_a_caller_that_gave_up(upstream, client):
    upstream.get("/").mock(side_effect=Capacity(1, 2))
    assert await timed(client.get("/", timeout=0.5)) == (httpx.ReadTimeout, 0.5)
    assert await timed(client.get("/")) == (200, 3.5)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Slow(-1), "Slow.seconds .* not -1"),
        (lambda: Slow("2"), "Slow.seconds must be a number"),
        (lambda: Slow(0, p99=1), "Slow.seconds .* above 0"),
        (lambda: Slow(2, p99=1), "Slow.p99 must be at least 2"),
        (lambda: Slow(2, p99=math.nan), "Slow.p99"),
        (lambda: Slow(1, then={"a": 1}), "Slow.then must be a fault"),
        (lambda: Slow(1, then=42), "Slow.then must be at least 200"),
        (lambda: Cut(then=httpx.Response(200, content=iter([b""]))), "only once"),
        (lambda: Dripping(every=0), "Dripping.every"),
        (lambda: Dripping(size=0), "Dripping.size"),
        (lambda: Throttled(0.5), "Throttled.retry_after must be a whole number"),
        (lambda: Fails(-1), "Fails.times"),
        (lambda: Fails(1, Hung), r"must be Hung\(...\), not the class"),
        (lambda: Fails(1, None), "Fails.fault must be a fault"),
        (lambda: Flaky(20), "Flaky.share is a share"),
        (lambda: Outage(5, 5), "Outage.end must be after 5"),
        (lambda: Capacity(0, 1), "Capacity.workers"),
        (lambda: Capacity(1, 1, queue=-1), "Capacity.queue"),
    ],
)
def test_a_bad_value_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
