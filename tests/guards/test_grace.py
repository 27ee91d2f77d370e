"""When a rule counts as having lasted. An open stream makes every attempt overlap."""

import asyncio
import contextlib

import httpx
import pytest

from httpx_resilience import Breaker
from tests.support.clients import protected, record
from tests.support.mocks import Pieces

pytestmark = pytest.mark.virtual_time


@contextlib.asynccontextmanager
async def busy(**rules):
    """Yields `call(status, seconds)`, which returns the state after it."""

    async def respond(request):
        if request.url.path == "/stream":
            return httpx.Response(429, stream=Pieces(10_000))
        await asyncio.sleep(float(request.url.params["seconds"]))
        return httpx.Response(int(request.url.params["status"]))

    async def call(status, seconds=0):
        await client.get("/", params={"status": status, "seconds": seconds})
        return record(client).state

    inner, breaker = httpx.MockTransport(respond), Breaker(grace=1, **rules)
    async with protected(transport=inner, breaker=breaker, deadline=None) as client:
        async with client.stream("GET", "/stream") as call.stream:
            yield call


async def test_a_run_is_timed_from_the_start_of_its_first_attempt():
    async with busy(failures=1) as call:
        assert await call(503, seconds=1) == "open"


async def test_a_run_is_timed_from_the_last_success_if_that_is_later():
    async with busy(failures=1) as call:
        states = await asyncio.gather(call(503, seconds=1.2), call(200, seconds=0.5))
        assert states == ["closed", "closed"]
        assert await call(503, seconds=0.3) == "open"


async def test_the_grace_is_gone_a_second_after_the_last_overlap():
    async with busy(failures=1) as call:
        await call(200)
        await call.stream.aclose()
        assert await call(503) == "closed"
        await call(200, seconds=1.1)
        assert await call(503) == "open"


async def test_a_rate_that_lapses_starts_its_grace_again():
    async with busy(failures=None, min_calls=1) as call:
        for status in 503, 200, 200, 200, 503:
            await call(status)
        assert await call(503, seconds=2) == "closed"
        assert await call(503, seconds=1) == "open"


async def test_a_rate_from_an_earlier_window_gives_no_head_start():
    async with busy(failures=None, min_calls=1) as call:
        await call(503)
        assert await call(503, seconds=20) == "closed"


async def test_old_failures_leave_the_window():
    async with busy(failures=None, min_calls=4) as call:
        for _ in range(3):
            await call(503)
        await asyncio.sleep(20)
        for status in 200, 200, 200, 503, 200:
            await call(status)
        assert await call(503, seconds=2) == "closed"
