import asyncio

import httpx
import pytest

from benchmarks.overload.models import Workers
from httpx_resilience import (
    Breaker,
    Bulkhead,
    BulkheadFull,
    CircuitOpen,
    DeadlineExceeded,
    Policy,
    Rejected,
    deadline,
)
from tests.overload.support import block, gated, settle
from tests.support.clients import URL, now, own, protected, record, transport_of
from tests.support.mocks import Pieces, steady

pytestmark = pytest.mark.virtual_time

ONE = Bulkhead(limit=1)


async def test_calls_beyond_the_limit_wait_and_go_in_order():
    async with gated(bulkhead=Bulkhead(limit=2)) as gate:
        await gate.start("a", "b", "c", "d", "e")
        assert gate.seen == ["a", "b"]
        assert (record(gate.client).in_flight, record(gate.client).queued) == (2, 3)
        assert await gate.drain() == ["a", "b", "c", "d", "e"]
        assert (record(gate.client).in_flight, record(gate.client).queued) == (0, 0)


@pytest.mark.parametrize("queue", [0, 2])
async def test_a_full_queue_refuses_at_once(queue):
    async with gated(bulkhead=Bulkhead(limit=1, queue=queue)) as gate:
        await gate.start("running", *map(str, range(queue)))
        with pytest.raises(BulkheadFull, match=f"full queue of {queue}") as refusal:
            await gate.client.get("/extra")
        assert now() == 0
        assert isinstance(refusal.value, httpx.PoolTimeout)
        assert (record(gate.client).queued, record(gate.client).refusals) == (queue, 1)


@pytest.mark.parametrize(
    "max_wait, pool, waited", [(0, 5, 0), (0.5, 5, 0.5), (3, 1, 3), (None, 2, 2)]
)
async def test_a_wait_ends_at_max_wait_or_else_the_pool_timeout(max_wait, pool, waited):
    async with gated(bulkhead=Bulkhead(limit=1, max_wait=max_wait)) as gate:
        await gate.start("running")
        with pytest.raises(BulkheadFull, match=f"within {waited} s"):
            await gate.client.get("/late", timeout=httpx.Timeout(5, pool=pool))
        assert now() == waited
        assert await gate.drain() == ["running"]


async def test_a_wait_ends_at_the_deadline_and_is_no_failure():
    async with gated(bulkhead=ONE, breaker=Breaker(failures=1)) as gate:
        await gate.start("running")
        with pytest.raises(DeadlineExceeded, match="waiting in the queue"):
            await gate.client.get("/late", extensions=own(deadline=2))
        assert now() == 2
        assert (record(gate.client).state, record(gate.client).queued) == ("closed", 0)


async def test_a_call_whose_time_runs_out_as_it_gets_its_slot_is_not_sent():
    async with gated(bulkhead=ONE) as gate:
        await gate.start("running")
        with deadline(1):
            late = await gate.start("late")
            gate.release("running")
            await asyncio.sleep(0)  # The slot has passed on. Its taker has yet to run.
            block(asyncio.get_running_loop(), 1)
            await settle()
        with pytest.raises(DeadlineExceeded, match="waiting in the queue"):
            await late
        assert (gate.seen, record(gate.client).in_flight) == (["running"], 0)


async def test_a_waiter_outlives_the_deadline_of_a_block_that_has_exited():
    async with gated(bulkhead=ONE) as gate:
        await gate.start("running")
        with deadline(1):
            await gate.start("background")
        await asyncio.sleep(2)
        assert await gate.drain() == ["running", "background"]


async def test_a_slot_freed_just_as_a_void_deadline_rings_is_not_missed():
    async with gated(bulkhead=ONE) as gate:
        await gate.start("running")
        with deadline(1):
            await gate.start("background")
        asyncio.get_running_loop().call_soon(gate.release, "running")
        block(asyncio.get_running_loop(), 1)
        await settle()
        assert gate.seen == ["running", "background"]


@pytest.mark.parametrize(
    "answer", [200, 503, httpx.ConnectError("mocked"), RuntimeError("a bug")]
)
async def test_an_attempt_that_ends_wakes_one_waiter(answer):
    async with gated(bulkhead=ONE) as gate:
        await gate.start("a", "b", "c")
        await gate.answer("a", answer)
        assert (gate.seen, record(gate.client).in_flight) == (["a", "b"], 1)


async def test_a_cancelled_attempt_wakes_one_waiter():
    async with gated(bulkhead=ONE) as gate:
        await gate.start("a", "b", "c")
        gate.calls["a"].cancel()
        await settle()
        assert gate.seen == ["a", "b"]


async def test_an_expired_attempt_wakes_one_waiter():
    async with gated(bulkhead=ONE) as gate:
        await gate.start("a", extensions=own(deadline=1))
        await gate.start("b", "c")
        await asyncio.sleep(1.5)
        assert gate.seen == ["a", "b"]


async def read(response):
    await response.aread()


async def close_twice(response):
    await response.stream.aclose()
    await response.aclose()


async def meet_an_error(response):
    with pytest.raises(httpx.ReadError):
        await response.aread()


async def ignore(response):
    await asyncio.sleep(2)


@pytest.mark.parametrize("end", [read, close_twice, meet_an_error, ignore])
async def test_a_body_holds_its_slot_until_it_ends(end):
    body = Pieces(b"x", httpx.ReadError if end is meet_an_error else b"y")
    async with gated(bulkhead=ONE) as gate:
        request = gate.client.build_request("GET", "/a", extensions=own(deadline=1))
        opening = asyncio.create_task(gate.client.send(request, stream=True))
        await gate.start("b", "c")
        await gate.answer("a", httpx.Response(200, stream=body))
        response = await opening
        assert gate.seen == ["a"]
        await end(response)
        await settle()
        assert gate.seen == ["a", "b"]
        await response.aclose()
        await settle()
        assert gate.seen == ["a", "b"]


async def test_a_cancelled_waiter_frees_its_place_and_wakes_nobody():
    async with gated(bulkhead=Bulkhead(limit=1, queue=2)) as gate:
        await gate.start("a", "b", "c")
        gate.calls["b"].cancel()
        await settle()
        await gate.start("d")
        assert gate.seen == ["a"]
        assert await gate.drain() == ["a", "c", "d"]


@pytest.mark.parametrize("turns", [0, 1])
async def test_a_waiter_cancelled_as_its_slot_comes_passes_it_on(turns):
    async with gated(bulkhead=ONE) as gate:
        await gate.start("a", "b", "c", "d")
        gate.release("a")
        for _ in range(turns):
            await asyncio.sleep(0)
        gate.calls["b"].cancel()
        await settle()
        assert (gate.seen, record(gate.client).in_flight) == (["a", "c"], 1)


async def test_a_waiter_cancelled_as_it_is_sent_away_frees_no_slot():
    async with gated(bulkhead=ONE) as gate:
        waiter = await gate.start("a", "b")
        transport_of(gate.client).circuit(URL).force_open()
        waiter.cancel()
        await settle()
        assert waiter.cancelled()
        assert record(gate.client).in_flight == 1


async def test_a_newcomer_cannot_take_a_slot_that_has_just_been_freed():
    async with gated(bulkhead=ONE) as gate:
        await gate.start("a", "b")
        gate.release("a")
        await gate.start("newcomer")
        assert await gate.drain() == ["a", "b", "newcomer"]


async def test_a_circuit_that_opens_sends_the_waiters_away():
    async with gated(bulkhead=ONE, breaker=Breaker(failures=1)) as gate:
        await gate.start("a", "b", "c")
        await gate.answer("a", 503)
        for name in "bc":
            assert isinstance(gate.calls[name].exception(), CircuitOpen)
        assert (gate.seen, record(gate.client).in_flight) == (["a"], 0)


async def test_a_circuit_that_opens_as_a_slot_passes_on_stops_its_taker():
    async with gated(bulkhead=ONE) as gate:
        waiter = await gate.start("a", "b")
        gate.release("a")
        await asyncio.sleep(0)
        transport_of(gate.client).circuit(URL).force_open()
        with pytest.raises(CircuitOpen):
            await waiter
        assert (gate.seen, record(gate.client).in_flight) == (["a"], 0)


async def test_a_probe_that_gives_up_in_the_queue_lets_another_call_probe():
    bulkhead = Bulkhead(limit=1, max_wait=0.1)
    async with gated(
        bulkhead=bulkhead, breaker=Breaker(failures=1, cooldown=1)
    ) as gate:
        request = gate.client.build_request("GET", "/a")
        opening = asyncio.create_task(gate.client.send(request, stream=True))
        await settle()
        await gate.answer("a", httpx.Response(503, stream=Pieces(b"unread")))
        await asyncio.sleep(1)
        with pytest.raises(BulkheadFull):
            await gate.client.get("/first-probe")
        await (await opening).aclose()
        await gate.start("second-probe")
        assert gate.seen == ["a", "second-probe"]


async def test_closing_the_transport_sends_the_waiters_away():
    async with gated(bulkhead=ONE) as gate:
        waiter = await gate.start("a", "b")
        await gate.client.aclose()
        with pytest.raises(Rejected, match="has been closed"):
            await waiter


async def test_a_higher_limit_lets_waiters_in_and_a_lower_one_cuts_nobody():
    async with gated(bulkhead=ONE) as gate:
        await gate.start("a", "b", "c", "d")
        transport_of(gate.client).configure(default=Policy(bulkhead=Bulkhead(limit=3)))
        await settle()
        transport_of(gate.client).configure(default=Policy(bulkhead=ONE))
        await gate.answer("a")
        await gate.answer("b")
        assert gate.seen == ["a", "b", "c"]
        await gate.answer("c")
        assert gate.seen == ["a", "b", "c", "d"]


@pytest.mark.parametrize("freed_at, chosen", [(0.9, "oldest"), (1.1, "newest")])
async def test_the_newest_goes_first_while_the_oldest_lacks_fair_time(freed_at, chosen):
    async with gated(bulkhead=ONE) as gate:
        await gate.start("running")
        await gate.start("oldest", extensions=own(deadline=2))
        await gate.start("middle", "newest")
        await asyncio.sleep(freed_at)
        await gate.answer("running", 429)  # No sample of latency, so fair time is 1 s.
        assert gate.seen == ["running", chosen]


@pytest.mark.parametrize("times", [2, 5])
@pytest.mark.usefixtures("without_debug")
async def test_under_overload_a_healthy_upstream_is_used_in_full(times):
    upstream = Workers(4, lambda random: random.uniform(0.1, 0.3))
    settings = {"deadline": 1, "bulkhead": Bulkhead(limit=4), "transport": upstream}
    async with protected(**settings) as client:
        results = await steady(lambda: client.get("/"), rate=20 * times, seconds=8)
        assert results.count(200) >= 0.9 * 20 * 8
        assert set(results) == {200, DeadlineExceeded}
        assert record(client).state == "closed"


@pytest.mark.usefixtures("without_debug")
async def test_twenty_thousand_gathered_calls_all_succeed_without_a_pool_timeout():
    upstream = Workers(100, lambda random: 1)
    async with protected(
        transport=upstream, timeout=httpx.Timeout(5, pool=None)
    ) as client:
        request = client.build_request("GET", "/")
        responses = await asyncio.gather(*(client.send(request) for _ in range(20_000)))
        assert {response.status_code for response in responses} == {200}
        assert now() == 200
