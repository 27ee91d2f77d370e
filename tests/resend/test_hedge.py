import asyncio
import random

import httpx
import pytest

from httpx_resilience import Breaker, Bulkhead, Hedge, RateLimit, Retry
from httpx_resilience.testing import Hung
from tests.support.clients import eventually, now, protected, record, result_of
from tests.support.mocks import Pieces, after, in_turn, steady, streamed
from tests.support.servers import answer, serve

virtual_time = pytest.mark.virtual_time
SOON = Hedge(after=1)


def failing(seconds, error):
    async def respond(request):
        await asyncio.sleep(seconds)
        raise error("mocked")

    return respond


@virtual_time
@pytest.mark.parametrize(
    "first, second, expected, when",
    [
        (after(0.5, 200), after(0, 201), 200, 0.5),
        (after(0.5, 503), after(0, 201), 503, 0.5),
        (after(9, 200), after(1, 201), 201, 2),
        (after(3, 200), after(9, 201), 200, 3),
        (after(3, 200), after(0, 503), 200, 3),
        (failing(2, httpx.ReadError), after(3, 201), 201, 4),
        (failing(2, httpx.ReadError), after(0, 503), 503, 2),
        (failing(2, httpx.ReadError), failing(2, httpx.WriteError), httpx.ReadError, 3),
    ],
)
async def test_the_first_good_answer_wins(upstream, first, second, expected, when):
    upstream.get("/").mock(side_effect=in_turn(first, second))
    async with protected(hedge=SOON) as client:
        assert (await result_of(client.get("/")), now()) == (expected, when)
        assert record(client).in_flight == 0


@virtual_time
async def test_a_loser_is_neutral(upstream):
    upstream.get("/").mock(side_effect=in_turn(Hung(), after(2)))
    async with protected(hedge=SOON, breaker=Breaker(failures=1)) as client:
        await client.get("/")
        counts = record(client)
    assert (counts.state, counts.neutrals, counts.hedges) == ("closed", 1, 1)


@virtual_time
async def test_a_loser_that_is_reading_its_body_is_neutral_too(upstream):
    upstream.get("/").mock(side_effect=in_turn(streamed(b"a", 100), after(0.01)))
    async with protected(hedge=SOON) as client:
        await client.get("/")
        assert (record(client).failures, record(client).neutrals) == (0, 1)


@virtual_time
async def test_a_loser_that_has_its_headers_is_closed(upstream):
    upstream.get("/").mock(side_effect=in_turn(after(2), streamed(100, status=503)))
    async with protected(hedge=SOON, streaming=True) as client:
        assert await result_of(client.get("/")) == 200
        assert record(client).in_flight == 0


@virtual_time
async def test_a_bug_in_one_attempt_is_not_hidden_by_the_other(upstream):
    upstream.get("/").mock(side_effect=in_turn(after(2), failing(0, KeyError)))
    async with protected(hedge=SOON) as client:
        with pytest.raises(KeyError):
            await client.get("/")


@virtual_time
@pytest.mark.parametrize(
    "method, options, settings",
    [
        ("POST", {"headers": {"Idempotency-Key": "k"}}, {}),
        ("PUT", {}, {}),
        ("GET", {"content": Pieces(b"once")}, {}),
        ("GET", {}, {"bulkhead": Bulkhead(limit=1)}),
        ("GET", {}, {"rate_limit": RateLimit(rate=0.1, burst=1)}),
    ],
)
async def test_some_calls_are_not_hedged(upstream, method, options, settings):
    effect = in_turn(after(3))
    upstream.route().mock(side_effect=effect)
    async with protected(hedge=SOON, **settings) as client:
        await client.request(method, "/", **options)
        assert (len(effect.requests), record(client).hedges) == (1, 0)


@virtual_time
async def test_a_probe_is_not_hedged(upstream):
    upstream.get("/").mock(side_effect=in_turn(503, after(3)))
    async with protected(hedge=SOON, breaker=Breaker(failures=1, probes=2)) as client:
        await client.get("/")
        await asyncio.sleep(1)
        await client.get("/")
        assert record(client).hedges == 0


@virtual_time
async def test_cancelling_a_hedged_call_ends_both_attempts(upstream):
    upstream.get("/").mock(side_effect=Hung())
    async with protected(hedge=SOON) as client:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(2):
                await client.get("/")
        await asyncio.sleep(0.001)
        assert (record(client).in_flight, len(asyncio.all_tasks())) == (0, 1)


@virtual_time
async def test_hedges_and_retries_draw_on_one_budget():
    effect = in_turn(after(0.02, 503))
    settings = {"hedge": Hedge(after=0.01), "retry": Retry(), "breaker": None}
    async with protected(transport=httpx.MockTransport(effect), **settings) as client:
        calls = await steady(lambda: client.get("/"), rate=50, seconds=6)
        assert record(client).hedges and record(client).retries
    assert len(effect.requests) <= 1.2 * len(calls)


@virtual_time
async def test_hedging_cuts_the_tail_for_few_extra_requests():
    chance, requests, took = random.Random(3), [], []

    async def respond(request):
        requests.append(request.url)
        await asyncio.sleep(1 if chance.random() < 0.02 else 0.01)
        return httpx.Response(200)

    asyncio.get_running_loop().set_debug(False)
    async with protected(
        transport=httpx.MockTransport(respond), hedge=Hedge()
    ) as client:
        for _ in range(2000):
            began = now()
            await client.get("/")
            took.append(now() - began)
            assert record(client).in_flight == 0
    assert sorted(took)[1980] == pytest.approx(0.021)
    assert 1.01 < len(requests) / len(took) < 1.03


async def test_a_losers_socket_is_closed():
    async def script(peer):
        await peer.request()
        if len(peer.server.requests) > 1:
            await peer.send(answer())
        await peer.hang()

    async with serve(script) as server:
        async with protected(server.url, hedge=Hedge(after=0.05)) as client:
            await client.get("/")
            assert (record(client).in_flight, record(client).connections) == (0, 1)
            await eventually(lambda: server.open == 1)


@virtual_time
async def test_a_hung_retry_after_a_hedge_is_not_taken_for_a_loser(upstream):
    upstream.get("/").mock(side_effect=in_turn(503, Hung()))
    async with protected(hedge=Hedge(after=3), retry=Retry()) as client:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(2):
                await client.get("/")
        await asyncio.sleep(0.001)
        assert record(client).failures == 2
