import asyncio
import itertools

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.overload.models import on_virtual_time
from httpx_resilience import (
    Breaker,
    Bulkhead,
    CircuitOpen,
    Policy,
    Priority,
    RateLimit,
    RateLimited,
    Retry,
)
from tests.overload.support import gated, settle
from tests.support.clients import URL, now, own, protected, record, transport_of
from tests.support.mocks import in_turn

EACH_SECOND = RateLimit(rate=1, burst=1)


@pytest.mark.virtual_time
async def test_a_burst_goes_at_once_and_the_rest_at_the_rate(upstream):
    upstream.get("/").side_effect = respond = in_turn(200)
    async with protected(rate_limit=RateLimit(rate=2, burst=3)) as client:
        await asyncio.gather(*(client.get("/") for _ in range(6)))
    assert respond.times == [0, 0, 0, 0.5, 1, 1.5]


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    "bound",
    [
        {"deadline": 1.5},
        {"bulkhead": Bulkhead(max_wait=1.5)},
        {"timeout": httpx.Timeout(5, pool=1.5)},
    ],
)
async def test_a_call_that_cannot_get_a_token_in_time_is_refused_at_once(bound):
    async with gated(rate_limit=EACH_SECOND, **bound) as gate:
        await gate.start("a", "b")
        with pytest.raises(RateLimited, match="rate limit of 1 a second") as refusal:
            await gate.client.get("/c")
        assert (now(), refusal.value.retry_after) == (0, 2)


@pytest.mark.virtual_time
async def test_a_cancelled_waiter_gives_its_token_back():
    async with gated(rate_limit=EACH_SECOND) as gate:
        await gate.start("a", "b", "c")
        gate.calls["b"].cancel()
        await asyncio.sleep(1.01)
        assert gate.seen == ["a", "c"]


@pytest.mark.virtual_time
async def test_a_waiter_cancelled_as_its_token_comes_passes_it_on():
    async with gated(rate_limit=EACH_SECOND) as gate:
        await gate.start("a", "b", "c")
        transport_of(gate.client).reset()  # Fills the bucket, so that b gets a token.
        gate.calls["b"].cancel()
        await settle()
        assert (gate.seen, now()) == (["a", "c"], 0)


@pytest.mark.virtual_time
async def test_a_call_that_is_stopped_after_its_token_came_gives_it_back():
    async with gated(rate_limit=EACH_SECOND) as gate:
        stopped = await gate.start("a", "b")
        circuit = transport_of(gate.client).circuit(URL)
        transport_of(gate.client).reset()
        circuit.force_open()
        with pytest.raises(CircuitOpen):
            await stopped
        circuit.reset()
        await gate.start("c")
        assert (gate.seen, now()) == (["a", "c"], 0)


@pytest.mark.virtual_time
async def test_a_call_that_the_bulkhead_refuses_spends_no_token():
    limits = {"rate_limit": RateLimit(rate=0.01, burst=2)}
    async with gated(bulkhead=Bulkhead(limit=1, queue=0), **limits) as gate:
        await gate.start("a", "refused")
        await gate.answer("a")
        await gate.start("b")
        assert gate.seen == ["a", "b"]


@pytest.mark.virtual_time
async def test_a_queue_that_drains_keeps_to_the_rate():
    async with gated(
        rate_limit=EACH_SECOND, bulkhead=Bulkhead(limit=2), timeout=None
    ) as gate:
        await gate.start("a", "b", "c", "d")
        await asyncio.sleep(10)
        await gate.answer("a")
        await gate.answer("b")
        assert gate.seen == ["a", "b", "c"]
        await asyncio.sleep(1.01)
        assert gate.seen == ["a", "b", "c", "d"]


@pytest.mark.virtual_time
async def test_a_critical_call_gets_the_next_token():
    async with gated(rate_limit=EACH_SECOND) as gate:
        await gate.start("a")
        overtaken = await gate.start("b", extensions=own(deadline=1.5))
        await gate.start("critical", extensions=own(priority=Priority.CRITICAL))
        with pytest.raises(RateLimited):
            await overtaken
        assert gate.seen == ["a", "critical"]


@pytest.mark.virtual_time
async def test_a_retry_needs_a_token_too(upstream):
    upstream.get("/").side_effect = respond = in_turn(503, 200)
    async with protected(rate_limit=EACH_SECOND, retry=Retry()) as client:
        await client.get("/")
    assert respond.times == [0, 1]


@pytest.mark.virtual_time
async def test_a_circuit_that_opens_sends_away_those_who_wait_for_a_token():
    async with gated(rate_limit=EACH_SECOND, breaker=Breaker(failures=1)) as gate:
        waiter = await gate.start("a", "b")
        assert record(gate.client).queued == 1
        await gate.answer("a", 503)
        assert isinstance(waiter.exception(), CircuitOpen)


@pytest.mark.virtual_time
async def test_lifting_the_limit_lets_the_waiters_go():
    async with gated(rate_limit=EACH_SECOND) as gate:
        await gate.start("a", "b", "c")
        transport_of(gate.client).configure(default=Policy())
        await settle()
        assert gate.seen == ["a", "b", "c"]


milliseconds = st.sampled_from([0, 0, 1, 30, 100, 700, 3000]).map(lambda ms: ms / 1000)
a_call = st.tuples(
    milliseconds, milliseconds, st.none() | milliseconds, st.sampled_from(Priority)
)


@settings(max_examples=50)
@given(
    rate=st.sampled_from([0.7, 3, 10, 50]),
    burst=st.integers(1, 4),
    limit=st.integers(1, 5),
    calls=st.lists(a_call, min_size=8, max_size=25),
)
def test_no_interval_holds_more_than_its_rate_plus_the_burst(rate, burst, limit, calls):
    sent = []

    async def respond(request):
        sent.append(now())
        await asyncio.sleep(float(request.url.params["takes"]))
        return httpx.Response(200)

    async def play():
        async with protected(
            rate_limit=RateLimit(rate=rate, burst=burst),
            bulkhead=Bulkhead(limit=limit, queue=10),
            transport=httpx.MockTransport(respond),
        ) as client:
            tasks = []
            for gap, takes, cancel_after, level in calls:
                await asyncio.sleep(gap)
                call = client.get(f"/?takes={takes}", extensions=own(priority=level))
                tasks.append(task := asyncio.create_task(call))
                if cancel_after is not None:
                    task.get_loop().call_later(cancel_after, task.cancel)
            await asyncio.gather(*tasks, return_exceptions=True)
            return record(client)

    end = on_virtual_time(play())
    assert sent and (end.in_flight, end.queued) == (0, 0)
    for (i, first), (j, last) in itertools.combinations(enumerate(sent), 2):
        assert j - i + 1 <= burst + rate * (last - first) + 1e-6
