import asyncio

import httpx
import pytest

from httpx_resilience import Bulkhead, Failover, Policy, Priority
from tests.support.clients import now, protected, result_of
from tests.support.mocks import after, in_turn, streamed

BACKUP = "http://backup.test"


@pytest.mark.looptime
async def test_a_stream_that_fails_over_is_still_a_stream():
    inner = httpx.MockTransport(in_turn(503, streamed(b"a", 2, b"b")))
    policy = Policy(deadline=1, streaming=True, fallback=Failover(BACKUP))
    async with protected(transport=inner, hosts={"upstream.test": policy}) as client:
        assert (await client.get("/")).text == "ab"


@pytest.mark.looptime
async def test_a_failover_to_a_host_that_streams_keeps_the_deadline():
    respond = in_turn(503, streamed(b"a", 4, b"b"))
    async with protected(
        transport=httpx.MockTransport(respond),
        deadline=1,
        fallback=Failover(BACKUP),
        hosts={"backup.test": Policy(streaming=True)},
    ) as client:
        await result_of(client.get("/"))
    assert len(respond.requests) == 2 and now() <= 1.25


@pytest.mark.looptime
async def test_a_failover_keeps_its_priority():
    inner = httpx.MockTransport(in_turn(after(1), 503, 200))
    hosts = {
        "upstream.test": Policy(priority=Priority.CRITICAL, fallback=Failover(BACKUP)),
        "backup.test": Policy(bulkhead=Bulkhead(limit=2, reserved=1, queue=0)),
    }
    async with protected(transport=inner, hosts=hosts) as client:
        calls = result_of(client.get(BACKUP)), result_of(client.get("/"))
        assert await asyncio.gather(*calls) == [200, 200]
