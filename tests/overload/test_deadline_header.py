import asyncio

import anyio
import httpx
import pytest

from benchmarks.overload import chain
from benchmarks.overload.models import Wire
from httpx_resilience import Breaker, Bulkhead, Hedge, Retry, deadline
from httpx_resilience.asgi import LoadShedder
from tests.support.clients import own, protected, record, result_of
from tests.support.mocks import after, in_turn
from tests.support.servers import serve

HEADER = "X-Request-Timeout-Ms"


def told(respond):
    return [request.headers.get(HEADER) for request in respond.requests]


@pytest.mark.virtual_time
async def test_each_attempt_tells_the_whole_milliseconds_left(upstream):
    upstream.get("/").side_effect = respond = in_turn(after(0.2505, 503), 200)
    async with protected(
        deadline=2, deadline_header=HEADER, retry=Retry(backoff=0.1)
    ) as client:
        response = await client.get("/")
    assert told(respond) == ["2000", "1649"]
    assert HEADER not in response.request.headers


@pytest.mark.virtual_time
async def test_time_in_the_queue_is_taken_off(upstream):
    upstream.get("/").side_effect = respond = in_turn(after(0.5))
    async with protected(
        deadline=2, deadline_header=HEADER, bulkhead=Bulkhead(limit=1)
    ) as client:
        await asyncio.gather(client.get("/"), client.get("/"))
    assert told(respond) == ["2000", "1500"]


@pytest.mark.virtual_time
async def test_the_nearest_limit_is_told(upstream):
    upstream.get("/").side_effect = respond = in_turn(200)
    async with protected(deadline=2, deadline_header=HEADER) as client:
        with deadline(0.3):
            await client.get("/")
        with anyio.move_on_after(0.4):
            await client.get("/")
        await client.get("/", extensions=own(attempt_timeout=0.5))
        await client.get("/", headers={HEADER: "9000"})
    assert told(respond) == ["300", "400", "500", "2000"]


@pytest.mark.virtual_time
async def test_a_hedge_tells_of_the_callers_anyio_scope(upstream):
    upstream.get("/").side_effect = respond = in_turn(after(0.5), 200)
    async with protected(deadline_header=HEADER, hedge=Hedge(after=0.1)) as client:
        with anyio.move_on_after(1):
            await client.get("/")
    assert told(respond) == ["1000", "900"]


@pytest.mark.virtual_time
async def test_nothing_is_told_without_a_named_deadline(upstream):
    upstream.get("/").side_effect = respond = in_turn(200)
    async with protected(deadline_header=HEADER) as client:
        await client.get("/")
    assert told(respond) == [None]


async def test_the_header_reaches_the_wire_beside_the_body():
    async with serve() as server:
        async with protected(server.url, deadline=60, deadline_header=HEADER) as client:
            await client.post("/", content=b"body")
    (seen,) = server.requests
    assert 0 < int(seen.headers[HEADER.lower()]) <= 60_000
    assert seen.body == b"body"


@pytest.mark.virtual_time
@pytest.mark.parametrize("header", [HEADER, None])
@pytest.mark.usefixtures("without_debug")
async def test_no_service_in_a_chain_starts_a_call_past_the_first_deadline(header):
    latest = max(await chain.lateness(header, rate=20, seconds=2))
    assert (latest <= chain.SERVICES * chain.TRANSIT) == (header is not None)


@pytest.mark.virtual_time
async def test_an_impatient_caller_does_not_open_the_circuit_through_a_504():
    async def app(scope, receive, send):
        await onward.get("/")

    slow = httpx.MockTransport(after(0.05))
    wire = Wire(LoadShedder(app, deadline_header=HEADER), transit=0.0001)
    breaker = Breaker(failures=1)
    async with protected(transport=slow) as onward:
        async with protected(
            transport=wire, deadline_header=HEADER, breaker=breaker
        ) as client:
            # Rounding down lets the upstream give up just before its caller would.
            assert (
                await result_of(client.get("/", extensions=own(deadline=0.0109))) == 504
            )
            assert record(client).state == "closed"
