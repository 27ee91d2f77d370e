import asyncio
import time

import httpx
import pytest

from httpx_resilience import Breaker
from tests.support.clients import own, protected, record
from tests.support.mocks import after
from tests.support.servers import answer, serve


async def test_a_blocked_loop_that_trips_the_callers_own_timeout_blames_nobody():
    inner = httpx.MockTransport(after(5))
    settings = {"deadline": 0.6, "breaker": Breaker(failures=1)}
    async with protected(transport=inner, **settings) as client:
        asyncio.get_running_loop().call_soon(time.sleep, 0.4)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await client.get("/", extensions=own(deadline=10))
    assert record(client).state == "closed"


async def test_a_cancellation_that_meets_the_answer_blames_nobody():
    async def answer_and_cancel(peer):
        await peer.request()
        await asyncio.sleep(0.3)
        await peer.send(answer())
        time.sleep(0.02)
        # Timers run just after what the sockets brought.
        asyncio.get_running_loop().call_later(0, call.cancel)
        await peer.hang()

    async with serve(answer_and_cancel) as server:
        settings = {"attempt_timeout": 0.2, "breaker": Breaker(failures=1)}
        async with protected(server.url, **settings) as client:
            patient = own(attempt_timeout=None)
            call = asyncio.create_task(client.get("/", extensions=patient))
            await asyncio.wait([call])
    assert call.cancelled()
    assert record(client).state == "closed"
