import asyncio
import io
import random
import time
from email.utils import formatdate

import httpx
import pytest

from httpx_resilience import (
    Backoff,
    Breaker,
    Bulkhead,
    DeadlineExceeded,
    RateLimit,
    Retry,
)
from httpx_resilience.testing import Hung
from tests.support.clients import now, protected, record, result_of
from tests.support.mocks import Pieces, after, in_turn, steady, streamed

pytestmark = pytest.mark.virtual_time


def asks_for(pause):
    return httpx.Response(429, headers={"Retry-After": pause})


async def test_nothing_is_retried_unless_asked(upstream):
    route = upstream.get("/").respond(503)
    async with protected() as client:
        await client.get("/")
    assert route.call_count == 1


@pytest.mark.parametrize(
    "first",
    [429, 502, 503, 504, 529, httpx.ConnectError, httpx.ReadTimeout]
    + [streamed(b"half", httpx.RemoteProtocolError)],
)
async def test_passing_trouble_is_retried(upstream, first):
    upstream.get("/").mock(side_effect=in_turn(first, httpx.Response(200, text="ok")))
    async with protected(retry=Retry()) as client:
        assert (await client.get("/")).text == "ok"
        assert (record(client).retries, record(client).in_flight) == (1, 0)


@pytest.mark.parametrize("first", [404, 500, httpx.LocalProtocolError])
async def test_other_trouble_is_not(upstream, first):
    upstream.get("/").mock(side_effect=in_turn(first, 200))
    async with protected(retry=Retry()) as client:
        assert await result_of(client.get("/")) == first


async def test_pauses_grow_and_the_last_outcome_is_returned(upstream):
    effect = in_turn(httpx.ConnectError, 502, 502, httpx.Response(503, text="last"))
    upstream.get("/").mock(side_effect=effect)
    retry = Retry(attempts=4, backoff=Backoff(initial=1, maximum=3))
    async with protected(retry=retry) as client:
        assert (await client.get("/")).text == "last"
    a, b, c, d = effect.times
    assert 0.5 <= b - a <= 1 <= c - b <= 2 and 1.5 <= d - c <= 3 and now() == d


async def test_an_attempt_timeout_leaves_time_for_another_attempt(upstream):
    upstream.get("/").mock(side_effect=in_turn(Hung(), streamed(b"a", 9), 200, Hung()))
    retry = Retry(backoff=0)
    async with protected(deadline=2.5, attempt_timeout=1, retry=retry) as client:
        assert (await result_of(client.get("/")), now()) == (200, 2)
        with pytest.raises(DeadlineExceeded, match="The deadline of 2.5 s"):
            await client.get("/")
        assert now() == 4.5


async def test_a_pause_that_would_pass_the_deadline_is_not_begun(upstream):
    upstream.get("/").mock(side_effect=after(0.5, 503))
    async with protected(deadline=1, retry=Retry(backoff=0.5)) as client:
        assert (await result_of(client.get("/")), now()) == (503, 0.5)


@pytest.mark.parametrize(
    "value, expected, when",
    [("7", 200, 7), ("60", 200, 60), ("61", 429, 0), ("9" * 5000, 429, 0)]
    + [(bad, 200, 1) for bad in ("soon", "-5", "nan", "", "0", "1 Jan 99999999 0:0")]
    + [("Wed, 21 Oct 2015 07:28:00 GMT", 200, 1)],
    ids=lambda value: str(value)[:9],
)
async def test_retry_after_in_seconds(upstream, value, expected, when):
    upstream.get("/").mock(side_effect=in_turn(asks_for(value), 200))
    async with protected(retry=Retry(backoff=1)) as client:
        assert (await result_of(client.get("/")), now()) == (expected, when)


async def test_retry_after_as_a_date(upstream):
    date = formatdate(time.time() + 40, usegmt=True)
    upstream.get("/").mock(side_effect=in_turn(asks_for(date), 200))
    async with protected(retry=Retry()) as client:
        assert await result_of(client.get("/")) == 200
    assert 30 < now() <= 40


class OneWay(io.BytesIO):
    def seekable(self):
        return False


@pytest.mark.parametrize(
    "method, first, options, attempts",
    [
        ("PUT", httpx.ReadError, {}, 2),
        ("DELETE", 503, {}, 2),
        ("POST", httpx.ReadError, {}, 1),
        ("POST", 503, {}, 1),
        ("PATCH", 503, {}, 2),
        ("POST", 503, {"headers": {"Idempotency-Key": "k"}}, 2),
        ("POST", 503, {"headers": {"Idempotency-Key": ""}}, 1),
        ("POST", 429, {}, 2),
        ("POST", 529, {}, 2),
        ("POST", httpx.ConnectError, {}, 2),
        ("PUT", 503, {"files": {"a": io.BytesIO(b"file"), "b": b"bytes"}}, 2),
        ("PUT", 503, {"files": {"a": OneWay(b"file")}}, 1),
        ("PUT", 429, {"content": Pieces(b"once")}, 1),
    ],
)
async def test_the_resend_rule(upstream, method, first, options, attempts):
    effect = in_turn(first, 200)
    upstream.route().mock(side_effect=effect)
    async with protected(retry=Retry(methods="patch")) as client:
        await result_of(client.request(method, "/", **options))
    assert len(effect.requests) == attempts
    assert len({request.content for request in effect.requests}) == 1


async def test_our_own_refusals_are_not_retried(upstream):
    upstream.get("/").mock(side_effect=after(0.001))
    bulkhead = Bulkhead(limit=1, queue=0)
    async with protected(retry=Retry(), bulkhead=bulkhead) as client:
        await asyncio.gather(*(result_of(client.get("/")) for _ in range(2)))
        assert (record(client).refusals, record(client).retries) == (1, 0)


async def test_a_write_that_timed_out_is_not_reported_as_refused(upstream):
    route = upstream.post("/").mock(side_effect=httpx.ReadTimeout)

    async def post(delay):
        await asyncio.sleep(delay)
        return await result_of(client.post("/", headers={"Idempotency-Key": "k"}))

    # The first call is in its pause when the second one opens the circuit.
    async with protected(retry=Retry(), breaker=Breaker(failures=2)) as client:
        assert await asyncio.gather(post(0), post(0.01)) == [httpx.ReadTimeout] * 2
        assert (record(client).refusals, record(client).retries) == (1, 1)
    assert route.call_count == 2


async def test_a_refused_retry_returns_the_last_response_whole(upstream):
    upstream.get("/").respond(503, text="down")
    limit = RateLimit(rate=0.01, burst=1)
    async with protected(retry=Retry(), rate_limit=limit) as client:
        assert (await client.get("/")).text == "down"


@pytest.mark.parametrize("limit, expected", [(1, b"down"), (2, b"up")])
async def test_an_unread_failure_is_kept_until_a_retry_is_made(
    upstream, limit, expected
):
    live = {"content-type": "application/x-ndjson"}
    steps = streamed(b"down", status=503, headers=live), streamed(b"up")
    upstream.get("/").mock(side_effect=in_turn(*steps))
    bulkhead = Bulkhead(limit=limit)
    async with protected(retry=Retry(), streaming=True, bulkhead=bulkhead) as client:
        assert (await client.get("/")).content == expected
        assert record(client).in_flight == 0 and now() < 1


async def test_cancelling_a_pause_frees_the_kept_response(upstream):
    large = {"content-length": "2000000"}
    upstream.get("/").mock(side_effect=streamed(b"down", status=503, headers=large))
    async with protected(retry=Retry(backoff=5)) as client:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1):
                await client.get("/")
        assert record(client).in_flight == 0


async def test_a_partition_is_not_dropped_during_a_pause(upstream):
    upstream.get("/").mock(side_effect=in_turn(503, 200))
    upstream.get("http://other.test/").respond(200)
    async with protected(retry=Retry(backoff=2), max_hosts=1) as client:
        call = asyncio.create_task(client.get("/"))
        await asyncio.sleep(1)
        await client.get("http://other.test/")
        await call
        assert client._transport.snapshot()["http://upstream.test:80"].successes == 1


@pytest.mark.parametrize("budget, load", [(0.2, 1.2), (None, 3)])
async def test_the_budget_bounds_the_load_on_a_dead_upstream(budget, load):
    effect = in_turn(503)
    inner = httpx.MockTransport(effect)
    retry = Retry(attempts=3, budget=budget)
    async with protected(transport=inner, retry=retry, breaker=None) as client:
        calls = await steady(lambda: client.get("/"), rate=20, seconds=30)
    assert len(effect.requests) / len(calls) == pytest.approx(load, abs=0.015)


async def test_retries_hide_a_few_random_failures():
    chance = random.Random(7)
    inner = httpx.MockTransport(
        lambda request: httpx.Response(503 if chance.random() < 0.05 else 200)
    )
    asyncio.get_running_loop().set_debug(False)
    async with protected(transport=inner, retry=Retry()) as client:
        got = await steady(lambda: client.get("/"), rate=100, seconds=40)
    assert got.count(200) / len(got) >= 0.999
