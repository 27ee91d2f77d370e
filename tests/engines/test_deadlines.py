"""Whatever a real socket does, the call ends at its deadline or timeout."""

import asyncio

import httpx
import pytest

from httpx_resilience import Breaker, DeadlineExceeded
from tests.engines.peers import deaf, endless, replying, silent, talking
from tests.engines.samples import CHUNKED, CHUNKS, OK
from tests.support.clients import eventually, now, own, protected, record, result_of
from tests.support.servers import answer, black_hole, serve

DEADLINE = 0.1


async def expires(client, call, deadline=DEADLINE):
    """The phase in which the call ran out. No timeout could have ended it."""
    start = now()
    with pytest.raises(DeadlineExceeded) as caught:
        await client.request(**call, timeout=None, extensions=own(deadline=deadline))
    assert now() - start >= deadline - 0.002
    assert (record(client).in_flight, record(client).connections) == (0, 0)
    return caught.value.phase


GET = {"method": "GET", "url": "/"}


@pytest.mark.parametrize("start", [OK + b"X-A: ", OK + b"Content-Length: 9999\r\n\r\n"])
async def test_an_answer_that_drips_ends_at_the_deadline(engine, start):
    async def drip(peer):
        while True:
            await peer.send(b"x")
            await asyncio.sleep(0.01)

    async with talking(replying(start, then=drip)) as (client, server):
        await expires(client, GET)
        await eventually(lambda: server.open == 0)


async def test_a_hung_connect_ends_at_the_deadline(engine):
    with black_hole() as port:
        async with protected(f"http://127.0.0.1:{port}") as client:
            phase = await expires(client, GET)
            assert engine == "httpcore" or phase == "connecting"
            with pytest.raises(httpx.ConnectTimeout):
                await client.get("/", timeout=0.02)


async def test_a_hung_handshake_ends_at_the_deadline(engine):
    async with serve(silent) as server:
        url = f"https://127.0.0.1:{server.port}"
        async with protected(url, verify=False) as client:
            await expires(client, GET)
            with pytest.raises(httpx.ConnectTimeout):
                await client.get("/", timeout=0.02)
            await eventually(lambda: server.open == 0)


@pytest.mark.parametrize("secure", [False, True])
async def test_an_unread_upload_ends_at_the_deadline(engine, certificates, secure):
    async with talking(deaf, tls=certificates if secure else None) as (client, _):
        await expires(client, {"method": "POST", "url": "/", "content": endless()})
        with pytest.raises(httpx.WriteTimeout):
            await client.post(
                "/", content=endless(), timeout=httpx.Timeout(9, write=0.03)
            )


async def test_a_hung_proxy_ends_at_the_deadline():
    async with serve(silent) as proxy:
        url = "https://127.0.0.1:1"
        async with protected(url, proxy=proxy.url, verify=False) as client:
            await expires(client, GET)
            with pytest.raises(httpx.ReadTimeout, match="waiting for the proxy"):
                await client.get("/", timeout=httpx.Timeout(9, read=0.02))


async def test_a_deadline_frees_a_connection_that_nobody_reads(engine):
    async with talking(replying(CHUNKED, then=silent)) as (client, server):
        async with client.stream("GET", "/", extensions=own(deadline=0.4)) as response:
            await eventually(lambda: server.open == 0)
            assert record(client).in_flight == 0
            with pytest.raises(DeadlineExceeded):
                await response.aread()


@pytest.mark.parametrize("extensions", [{}, {"trace": lambda *_: asyncio.sleep(0)}])
async def test_a_body_that_came_whole_outlives_the_deadline(extensions):
    async with talking(replying(CHUNKED, CHUNKS), deadline=0.3) as (client, _):
        async with client.stream("GET", "/", extensions=extensions) as response:
            await eventually(lambda: record(client).in_flight == 0)
            assert await response.aread() == b"hello"


async def test_the_read_timeout_does_not_run_while_the_caller_is_slow(engine):
    async def hesitant():
        yield b"a"
        await asyncio.sleep(0.35)
        yield b"b"

    async def script(peer):
        await replying(answer(b"ab")[:-1])(peer)
        await rested.wait()
        await peer.send(b"b")

    rested, timeout = asyncio.Event(), httpx.Timeout(0.3, connect=9)
    async with talking(script, timeout=timeout) as (client, _):
        async with client.stream("POST", "/", content=hesitant()) as response:
            chunks = response.aiter_raw()
            assert await anext(chunks) == b"a"
            await asyncio.sleep(0.35)
            rested.set()
            assert [chunk async for chunk in chunks] == [b"b"]


async def test_a_deadline_that_a_slow_caller_used_up_is_neutral(engine):
    async def stuck():
        yield b"a"
        await asyncio.Event().wait()

    script = replying(answer()[:-1], then=silent)
    settings = {"deadline": 0.3, "breaker": Breaker(failures=1)}
    async with talking(script, **settings) as (client, _):
        assert await result_of(client.post("/", content=stuck())) is DeadlineExceeded
        async with client.stream("GET", "/"):
            await eventually(lambda: record(client).in_flight == 0)
        assert (record(client).state, record(client).neutrals) == ("closed", 2)
