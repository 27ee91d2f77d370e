import asyncio
import gzip

import httpx
import pytest

from httpx_resilience import (
    Breaker,
    Bulkhead,
    CircuitOpen,
    Computed,
    DeadlineExceeded,
    Retry,
    Static,
    deadline,
    degraded,
    time_left,
)
from httpx_resilience.testing import Hung
from tests.support.clients import now, own, protected, record, result_of
from tests.support.mocks import Pieces, in_turn, streamed

pytestmark = pytest.mark.virtual_time

POPULAR = Static(json={"items": ["popular"]})
MIB = 2**20


def declines(request, cause):
    return None


def thinking(seconds):
    async def compute(request, cause):
        await asyncio.sleep(seconds)
        return httpx.Response(200, text="computed")

    return compute


@pytest.mark.parametrize(
    "step, cause",
    [
        (httpx.ConnectError, httpx.ConnectError),
        (httpx.ReadTimeout, httpx.ReadTimeout),
        (Hung(), DeadlineExceeded),
        (503, httpx.HTTPStatusError),
        (429, httpx.HTTPStatusError),
        (streamed(b"{", httpx.ReadError), httpx.ReadError),
        (streamed(b"{", 100), DeadlineExceeded),
    ],
)
async def test_trouble_gets_the_fallback_and_its_cause(upstream, step, cause):
    upstream.get("/").mock(side_effect=in_turn(step))
    async with protected(deadline=1, fallback=POPULAR) as client:
        response = await client.get("/")
        assert (record(client).fallbacks, record(client).in_flight) == (1, 0)
    assert response.json() == {"items": ["popular"]}
    mark = degraded(response)
    assert (mark.provider, mark.age) == (POPULAR, None)
    assert isinstance(mark.cause, cause) and mark.cause.request is response.request


async def test_a_refusal_gets_a_fresh_static_answer_each_time(upstream):
    upstream.route().respond(503)
    fallback = Static(
        content=gzip.compress(b"hi"), headers={"Content-Encoding": "gzip"}
    )
    async with protected(breaker=Breaker(failures=1), fallback=fallback) as client:
        for _ in range(3):
            response = await client.get("/")
            assert response.text == "hi" and response.elapsed is not None
            assert "x-scribble" not in response.headers
            response.headers["x-scribble"] = "1"
        assert isinstance(degraded(response).cause, CircuitOpen)
        assert (await client.head("/")).content == b""


@pytest.mark.parametrize("status", [200, 404, 501])
async def test_a_real_answer_is_left_alone(upstream, status):
    upstream.get("/").respond(status, text="real")
    async with protected(fallback=POPULAR) as client:
        response = await client.get("/")
    assert (response.text, degraded(response)) == ("real", None)


async def test_what_is_failure_rejects_gets_the_fallback(upstream):
    upstream.get("/").respond(200, json={"error": "busy"})
    breaker = Breaker(is_failure=lambda response: "error" in response.json())
    async with protected(breaker=breaker, fallback=POPULAR) as client:
        cause = degraded(await client.get("/")).cause
    assert cause.response.json() == {"error": "busy"}


async def test_a_bad_request_is_not_covered_up(upstream):
    upstream.get("/").mock(side_effect=httpx.LocalProtocolError)
    async with protected(fallback=POPULAR) as client:
        assert await result_of(client.get("/")) is httpx.LocalProtocolError


async def test_a_route_that_is_not_mocked_reaches_the_test(upstream):
    async with protected(fallback=POPULAR, retry=Retry()) as client:
        with pytest.raises(AssertionError, match="not mocked"):
            await client.get("/")
        counts = record(client)
    assert (counts.failures, counts.retries, counts.in_flight) == (0, 0, 0)


async def test_a_write_looks_done_only_if_the_user_says_so(upstream):
    upstream.route().respond(503)
    async with protected(fallback=[POPULAR, thinking(0)], breaker=None) as client:
        for method in "POST", "PUT", "PATCH", "DELETE":
            assert await result_of(client.request(method, "/")) == 503
        assert degraded(await client.post("/", extensions=own(fallback=POPULAR)))
        named = own(fallback=Static(methods=["put"]))
        assert degraded(await client.put("/", extensions=named))
        assert not degraded(await client.post("/", extensions=named))


async def test_providers_are_asked_in_order(upstream):
    def fails(request, cause):
        raise httpx.ConnectError("so is the cache")

    def answers(request, cause):
        return httpx.Response(503, text=f"{request.url.path} {cause.response.text}")

    upstream.get("/items").respond(502, text="down")
    async with protected(fallback=[declines, fails, answers, POPULAR]) as client:
        response = await client.get("/items")
    assert (response.status_code, response.text) == (503, "/items down")
    assert degraded(response).provider.function is answers


async def test_with_no_answer_the_caller_gets_the_original(upstream):
    large = streamed(*[b"x" * MIB] * 3, status=503)
    small = httpx.Response(503, text="down")
    upstream.get("/").mock(side_effect=in_turn(httpx.ConnectError, small, large))
    async with protected(fallback=declines) as client:
        assert await result_of(client.get("/")) is httpx.ConnectError
        assert (await client.get("/")).text == "down"
        response = await client.get("/")
    assert (len(response.content), degraded(response)) == (3 * MIB, None)


@pytest.mark.parametrize(
    "function, bug",
    [
        (lambda request, cause: 1 / 0, ZeroDivisionError),
        (lambda request, cause: {"items": []}, TypeError),
    ],
)
async def test_a_bug_in_a_provider_propagates_with_the_cause(upstream, function, bug):
    upstream.get("/").mock(side_effect=streamed(b"down", status=503))
    async with protected(fallback=[function, POPULAR], streaming=True) as client:
        with pytest.raises(bug) as caught:
            await client.get("/")
        assert record(client).in_flight == 0
    assert isinstance(caught.value.__cause__, httpx.HTTPStatusError)


async def test_a_providers_own_timeout_error_is_a_bug_too(upstream):
    async def times_out(request, cause):
        raise TimeoutError

    upstream.get("/").respond(503)
    async with protected(deadline=1, fallback=times_out) as client:
        with pytest.raises(TimeoutError):
            await client.get("/")


async def test_a_response_that_was_already_read_is_decoded_once(upstream):
    packed = gzip.compress(b"from the cache")
    upstream.get("/").respond(503)
    headers = {"content-encoding": "gzip", "content-length": str(len(packed))}
    upstream.get("/cache").respond(stream=Pieces(packed), headers=headers)

    async def from_cache(request, cause):
        return await client.get("/cache")

    async with protected(fallback=Computed(from_cache)) as client:
        response = await client.get("/")
    assert response.text == "from the cache" and response.elapsed is not None
    assert response.headers["content-length"] == "14"


async def test_the_chain_shares_one_grace_past_the_deadline(upstream):
    upstream.get("/").mock(side_effect=Hung())
    async with protected(deadline=1, breaker=None) as client:
        response = await client.get("/", extensions=own(fallback=thinking(0.2)))
        assert (response.text, now()) == ("computed", 1.2)

        chain = [thinking(0.3), thinking(0), POPULAR]
        response = await client.get("/", extensions=own(fallback=chain))
        assert (degraded(response).provider, now()) == (POPULAR, 2.45)


async def test_a_block_gets_no_grace_but_static_always_answers(upstream):
    upstream.get("/").mock(side_effect=Hung())
    async with protected(fallback=[thinking(0), POPULAR]) as client:
        with deadline(1):
            assert degraded(await client.get("/")).provider is POPULAR
    assert now() == 1


async def test_a_provider_can_read_the_time_that_it_has(upstream):
    upstream.get("/").respond(503)
    fallback = Computed(lambda request, cause: httpx.Response(200, json=time_left()))
    async with protected(deadline=1, fallback=fallback) as client:
        assert (await client.get("/")).json() == 1.25


async def test_a_replaced_response_gives_up_its_slot(upstream):
    upstream.get("/").mock(side_effect=streamed(100, status=503))
    settings = {"streaming": True, "bulkhead": Bulkhead(limit=1, queue=0)}
    async with protected(fallback=POPULAR, **settings) as client:
        for _ in range(2):
            assert degraded(await client.get("/")).cause.response.status_code == 503


@pytest.mark.parametrize(
    "settings, headers",
    [
        ({}, {}),
        ({"fallback": POPULAR, "streaming": True}, {}),
        ({"fallback": POPULAR}, {"content-type": "text/event-stream"}),
        ({"fallback": POPULAR}, {"content-type": "application/x-ndjson"}),
        ({"fallback": POPULAR}, {"content-length": str(MIB + 1)}),
    ],
)
async def test_some_bodies_are_not_read_ahead(upstream, settings, headers):
    upstream.get("/").mock(side_effect=streamed(b"a", 10, headers=headers))
    async with protected(**settings) as client, client.stream("GET", "/"):
        assert now() == 0


async def test_a_body_past_the_read_ahead_is_handed_over_from_its_start(upstream):
    pieces = b"a" * MIB, b"b", 1, b"c"
    upstream.get("/").mock(side_effect=streamed(*pieces, httpx.ReadError))
    got = []
    async with protected(fallback=POPULAR) as client:
        async with client.stream("GET", "/") as response:
            assert now() == 0
            with pytest.raises(httpx.ReadError):
                async for piece in response.aiter_raw():
                    got.append(piece)
    assert got == [b"a" * MIB, b"b", b"c"]


async def test_a_failure_with_a_broken_encoding_still_gets_the_fallback(upstream):
    broken = streamed(b"not gzip", status=503, headers={"content-encoding": "gzip"})
    upstream.get("/").mock(side_effect=broken)
    async with protected(fallback=POPULAR) as client:
        assert degraded(await client.get("/"))


async def test_a_body_of_exactly_the_read_ahead_can_still_be_replaced(upstream):
    upstream.get("/").mock(side_effect=streamed(b"a" * MIB, httpx.ReadError))
    async with protected(fallback=POPULAR) as client:
        assert degraded(await client.get("/"))


async def test_a_function_is_not_called_once_a_block_has_run_out(upstream):
    upstream.get("/").mock(side_effect=Hung())
    async with protected(fallback=lambda *_: httpx.Response(200)) as client:
        with deadline(1):
            assert await result_of(client.get("/")) is DeadlineExceeded
