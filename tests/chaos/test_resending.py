import asyncio

import httpx
import pytest

from httpx_resilience import Bulkhead, RateLimit, Retry
from tests.support.clients import protected, result_of
from tests.support.mocks import in_turn, streamed
from tests.support.servers import answer, serve


@pytest.mark.looptime
@pytest.mark.parametrize(
    "bound",
    [{"bulkhead": Bulkhead(limit=1)}, {"rate_limit": RateLimit(rate=2, burst=1)}],
    ids=["slot", "token"],
)
async def test_the_retry_of_a_stream_waits_its_turn(upstream, bound):
    upstream.get("/").mock(side_effect=in_turn(streamed(b"busy", status=529), 200))
    async with protected(streaming=True, retry=Retry(), **bound) as client:
        assert (await client.get("/")).status_code == 200


@pytest.mark.looptime
async def test_a_closed_client_retries_no_more():
    respond = in_turn(503)
    inner = httpx.MockTransport(respond)
    async with protected(transport=inner, retry=Retry(backoff=1)) as client:
        call = asyncio.create_task(result_of(client.get("/")))
        await asyncio.sleep(0.5)
    assert await call == 503
    assert len(respond.requests) == 1


async def test_a_request_resent_on_a_new_connection_tells_the_time_left_anew():
    async def drop_the_second(peer):
        await peer.request()
        await peer.send(answer())
        await peer.request()
        await asyncio.sleep(0.1)

    async with serve(drop_the_second) as server:
        async with protected(server.url, deadline=9, deadline_header="Left") as client:
            await client.get("/")
            await client.get("/")
    _, lost, resent = (int(seen.headers["left"]) for seen in server.requests)
    assert resent <= lost - 99
