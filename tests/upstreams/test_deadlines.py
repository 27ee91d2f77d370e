import asyncio

import anyio
import httpx
import pytest

from httpx_resilience import (
    Bulkhead,
    DeadlineExceeded,
    Policy,
    Static,
    deadline,
    degraded,
    time_left,
)
from tests.support.clients import now, own, protected, record, result_of
from tests.support.mocks import Pieces, after, in_turn, streamed

pytestmark = pytest.mark.virtual_time

HUNG = after(10_000)
DRIP = [b"x", 1] * 100
EVENTS = {"content-type": "text/event-stream; charset=utf-8"}


def redirect(to, seconds=0):
    return after(seconds, 302, headers={"location": to})


async def ends_at(call, when):
    with pytest.raises(DeadlineExceeded) as caught:
        await call
    assert now() == pytest.approx(when)
    return caught.value


@pytest.mark.parametrize("seconds", [0.001, 0.3, 180])
async def test_a_hung_upstream_is_left_at_the_deadline(upstream, seconds):
    upstream.get("/").mock(side_effect=HUNG)
    async with protected(deadline=seconds) as client:
        error = await ends_at(client.get("/"), seconds)
        assert record(client).in_flight == 0
    assert isinstance(error, httpx.TimeoutException)
    assert (error.upstream, error.budget) == ("http://upstream.test:80", seconds)
    assert str(error) == (
        f"The deadline of {seconds} s for http://upstream.test:80 ran out"
        " while waiting for the response"
    )
    assert asyncio.current_task().cancelling() == 0


async def test_the_deadline_covers_a_dripping_body(upstream):
    upstream.get("/").mock(side_effect=streamed(*DRIP))
    async with protected(deadline=2.5) as client:
        error = await ends_at(client.get("/"), 2.5)
    assert error.phase == "reading the body"


async def test_the_deadline_covers_the_wait_in_the_queue(upstream):
    upstream.get("/").mock(side_effect=after(3))
    async with protected(bulkhead=Bulkhead(limit=1)) as client:
        first = asyncio.create_task(client.get("/"))
        await asyncio.sleep(0)
        error = await ends_at(client.get("/", extensions=own(deadline=1)), 1)
        assert (error.phase, record(client).queued) == ("waiting in the queue", 0)
        await first


async def test_expiry_frees_the_slot_of_a_body_that_nobody_reads(upstream):
    body = Pieces(*DRIP)
    upstream.get("/").respond(stream=body, headers={"content-length": "100"})
    async with protected(deadline=1) as client, client.stream("GET", "/") as response:
        await asyncio.sleep(2)
        assert (record(client).in_flight, record(client).neutrals) == (0, 1)
        assert body.closed
        await ends_at(response.aread(), 2)


async def test_a_body_received_whole_stays_readable_after_expiry(upstream):
    upstream.get("/").respond(text="all here")
    async with protected(deadline=1) as client, client.stream("GET", "/") as response:
        await asyncio.sleep(2)
        assert record(client).in_flight == 0
        assert await response.aread() == b"all here"


async def test_time_that_a_slow_reader_lost_is_not_held_against_the_upstream(upstream):
    headers = {"content-length": "2"}
    upstream.get("/").mock(side_effect=streamed(b"a", 5, b"b", headers=headers))
    async with protected(deadline=2) as client, client.stream("GET", "/") as response:
        await asyncio.sleep(1.9)
        await ends_at(response.aread(), 2)
        assert (record(client).failures, record(client).neutrals) == (0, 1)


@pytest.mark.parametrize(
    "effect, timeout, expiry",
    [
        (HUNG, 5, 30),
        (HUNG, 45, 45),
        (streamed(*DRIP, headers={"content-length": "65536"}), 5, 30),
    ],
)
async def test_the_built_in_deadline_catches_a_small_answer_that_drags(
    upstream, effect, timeout, expiry
):
    upstream.get("/").mock(side_effect=effect)
    async with protected(timeout=timeout) as client:
        assert (await ends_at(client.get("/"), expiry)).budget == expiry


@pytest.mark.parametrize(
    "effect, settings",
    [
        (after(100), {"timeout": None}),
        (after(100), {"deadline": None}),
        (streamed(*DRIP), {}),
        (streamed(*DRIP, headers={"content-length": "65537"}), {}),
        (streamed(*DRIP, headers={"content-length": "100"}), {"streaming": True}),
    ],
)
async def test_the_built_in_deadline_spares_a_long_transfer(upstream, effect, settings):
    upstream.get("/").mock(side_effect=effect)
    async with protected(**settings) as client:
        assert (await result_of(client.get("/")), now()) == (200, 100)


async def test_the_built_in_deadline_starts_when_the_request_has_been_sent(upstream):
    upstream.post("/").mock(side_effect=HUNG)
    async with protected() as client:
        await ends_at(client.post("/", content=aiter(Pieces(*DRIP))), 130)


async def test_a_named_deadline_covers_the_upload_and_blames_nobody(upstream):
    upstream.post("/").respond(200)
    async with protected(deadline=10) as client:
        await ends_at(client.post("/", content=aiter(Pieces(*DRIP))), 10)
        assert (record(client).failures, record(client).neutrals) == (0, 1)


@pytest.mark.parametrize("limit", ["deadline", "attempt_timeout"])
async def test_streaming_exempts_the_upload_and_the_body_but_not_the_head(
    upstream, limit
):
    upstream.post("/").mock(side_effect=in_turn(streamed(*DRIP), HUNG))
    async with protected(streaming=True, **{limit: 2}) as client:
        response = await client.post("/", content=aiter(Pieces(*DRIP)))
        assert (len(response.content), now()) == (100, 200)
        await ends_at(client.post("/", content=aiter(Pieces(*DRIP))), 302)


async def test_only_the_caller_can_lift_the_deadline_for_an_event_stream(upstream):
    upstream.get("/").mock(side_effect=streamed(*DRIP, headers=EVENTS))
    async with protected(deadline=10) as client:
        await ends_at(client.get("/"), 10)
        response = await client.get("/", headers={"Accept": "Text/Event-Stream"})
    assert len(response.content) == 100


@pytest.mark.parametrize(
    "settings, read",
    [
        ({"deadline": 180}, 180),
        ({"attempt_timeout": 20}, 20),
        ({"deadline": 3}, 5),
        ({"deadline": 180, "timeout": httpx.Timeout(5, connect=1)}, 5),
    ],
)
async def test_a_long_deadline_raises_only_httpxs_default_read_timeout(
    upstream, settings, read
):
    route = upstream.get("/").respond(200)
    async with protected(**settings) as client:
        response = await client.get("/")
    assert route.calls.last.request.extensions["timeout"]["read"] == read
    assert response.request.extensions["timeout"]["read"] == 5


async def test_an_answer_that_takes_two_minutes_meets_a_deadline_of_three(upstream):
    upstream.get("/").mock(side_effect=after(120))
    async with protected(deadline=180) as client:
        assert await result_of(client.get("/")) == 200


async def test_redirects_share_one_deadline(upstream):
    upstream.get("/a").mock(side_effect=redirect("/b", 1))
    upstream.get("/b").mock(side_effect=redirect("/c", 1))
    upstream.get("/c").mock(side_effect=HUNG)
    extensions = {"timeout": {"read": 1}, **own(deadline=2.5)}
    before = dict(extensions)
    async with protected(follow_redirects=True) as client:
        await ends_at(client.get("/a", extensions=extensions), 2.5)
    assert extensions == before


async def test_a_redirect_keeps_its_deadline_at_a_more_patient_host(upstream):
    upstream.get("/a").mock(side_effect=redirect("/b", 1))
    upstream.get("/b").mock(side_effect=HUNG)
    hosts = {"upstream.test/a": Policy(deadline=2)}
    async with protected(deadline=60, hosts=hosts, follow_redirects=True) as client:
        assert (await ends_at(client.get("/a"), 2)).budget == 2


async def test_sending_a_request_again_starts_its_deadline_afresh(upstream):
    upstream.get("/a").mock(side_effect=redirect("/b", 1))
    upstream.get("/b").mock(side_effect=after(1))
    async with protected(deadline=2.5) as client:
        request = client.build_request("GET", "/a")
        for _ in range(3):
            response = await client.send(request)
        for _ in range(3):
            assert await result_of(client.send(response.next_request)) == 200


async def test_a_requests_own_fallback_does_not_follow_a_redirect(upstream):
    upstream.get("/a").mock(side_effect=in_turn(redirect("/b"), 503))
    upstream.get("/b").respond(503)
    async with protected(follow_redirects=True) as client:
        request = client.build_request("GET", "/a", extensions=own(fallback=Static()))
        assert await result_of(client.send(request)) == 503
        assert degraded(await client.send(request))


async def test_the_shortest_of_the_blocks_and_the_policy_wins(upstream):
    upstream.get("/").mock(side_effect=HUNG)
    async with protected(deadline=2, breaker=None) as client:
        with deadline(3), deadline(60), deadline(None):
            assert (await ends_at(client.get("/"), 2)).budget == 2
            assert time_left() == 1
            child = asyncio.create_task(client.get("/"))
            assert (await ends_at(child, 3)).budget == 3
    assert time_left() is None


async def test_a_spent_block_sends_nothing_and_cancels_no_code(upstream):
    route = upstream.get("/").respond(200)
    async with protected() as client:
        with deadline(1):
            await asyncio.sleep(2)
            assert time_left() == 0
            await ends_at(client.get("/"), 2)
    assert not route.called


async def test_calls_that_outlive_a_block_are_free_of_it(upstream):
    upstream.get("/").mock(side_effect=after(2))
    async with protected(bulkhead=Bulkhead(limit=1), timeout=60) as client:
        with deadline(1):
            calls = [asyncio.create_task(client.get("/")) for _ in range(2)]
            await asyncio.sleep(0.5)
            calls.append(asyncio.create_task(client.get("/")))
        assert [await result_of(call) for call in calls] == [200] * 3


@pytest.mark.parametrize("effect", [HUNG, streamed(10_000)])
@pytest.mark.parametrize("first", [True, False])
async def test_a_cancellation_in_the_tick_of_the_expiry_stays_one(
    upstream, effect, first
):
    upstream.get("/").mock(side_effect=effect)
    loop = asyncio.get_running_loop()
    async with protected(deadline=1, fallback=Static()) as client:
        call = asyncio.create_task(client.get("/"))
        await asyncio.sleep(0 if first else 0.5)
        loop.call_at(1, call.cancel)
        await asyncio.wait([call])
        assert call.cancelled()

        with anyio.CancelScope() as scope:
            if first:
                loop.call_at(2, scope.cancel)
            else:
                loop.call_later(0.5, loop.call_at, 2, scope.cancel)
            await client.get("/")
            pytest.fail("The cancellation was swallowed")
        assert record(client).in_flight == 0


async def test_a_transport_that_swallows_our_cancellation_is_still_cut():
    async def stubborn(request):
        try:
            await asyncio.sleep(10)
        except asyncio.CancelledError:
            return httpx.Response(200)

    async with protected(deadline=1, transport=httpx.MockTransport(stubborn)) as client:
        await ends_at(client.get("/"), 1)
        assert record(client).in_flight == 0
    assert asyncio.current_task().cancelling() == 0


async def test_a_call_that_has_ended_leaves_no_timer(upstream):
    upstream.get("/").mock(side_effect=after(1))
    loop = asyncio.get_running_loop()
    async with protected(deadline=100) as client:
        await client.get("/")
        assert all(timer.cancelled() or timer.when() < 100 for timer in loop._scheduled)


async def test_an_error_that_took_no_io_still_lets_other_tasks_run():
    def refuse(request):
        raise httpx.ConnectError("mocked")

    other = asyncio.get_running_loop().create_future()
    async with protected(transport=httpx.MockTransport(refuse)) as client:
        other.get_loop().call_soon(other.set_result, None)
        await result_of(client.get("/"))
        assert other.done()


async def test_the_built_in_deadline_waits_for_a_slow_reader_of_an_inner_transport():
    inner = httpx.MockTransport(streamed(b"ok", headers={"content-length": "2"}))
    async with protected(transport=inner) as client, client.stream("GET", "/") as r:
        await asyncio.sleep(100)
        assert await r.aread() == b"ok"


async def test_a_block_is_neither_a_decorator_nor_for_reuse():
    block = deadline(1)
    with pytest.raises(TypeError, match="not for decorating"):
        block(ends_at)
    with block, pytest.raises(RuntimeError, match="anew"), block:
        pass
