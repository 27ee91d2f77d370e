"""Uploads, downloads and upgrades over HTTP/1.1."""

import asyncio
import hashlib
import random
import socket

import httpcore
import httpx
import pytest

from httpx_resilience import Breaker
from httpx_resilience._engines.native.inbox import HIGH_WATER
from tests.engines.peers import (
    both_loops,
    deaf,
    endless,
    not_listening,
    pieces,
    replying,
    reset,
    silent,
    talking,
)
from tests.engines.samples import CHUNKED, OK
from tests.support.clients import eventually, record
from tests.support.servers import answer

MIB = 2**20
BLOCK = random.Random(1).randbytes(MIB)
SWITCHING = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: echo\r\n\r\n"
UPGRADE = {"Connection": "Upgrade", "Upgrade": "echo"}


@pytest.fixture(params=["plain", "tls"])
def tls(request, certificates):
    return certificates if request.param == "tls" else None


def shrink_send_buffer(stream):
    """So that the kernel takes little at a time, as it does on a slow network."""
    sock = stream.get_extra_info("socket")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 40_000)


async def stalls(count):
    """What `count` has reached once it stops growing."""
    last = None
    while last != (last := count()) or not last:
        await asyncio.sleep(0.04)
    return last


@both_loops
async def test_a_refusal_that_comes_before_the_upload_ends_reaches_the_caller(tls):
    async def script(peer):
        await peer.head()
        await peer.send(answer(b"too large", 413))
        peer.writer.transport.abort()

    body = bytes(64 * MIB)
    async with talking(script, tls=tls, breaker=Breaker(failures=1)) as (client, _):
        for _ in range(3):
            response = await client.post("/", content=body)
            assert (response.status_code, response.text) == (413, "too large")
        assert record(client).state == "closed"


@both_loops
async def test_a_refusal_is_read_even_if_a_write_fails_first(tls):
    async def script(peer):
        await peer.head()
        await peer.send(answer(b"too large", 413))
        await asyncio.sleep(0.01)
        await reset(peer)

    async with talking(script, tls=tls) as (client, _):
        call = client.post("/", content=endless(), extensions=not_listening())
        assert (await call).text == "too large"


async def test_a_refusal_stops_an_upload_even_if_the_server_stays():
    async def script(peer):
        await peer.head()
        await peer.send(answer(status=401))
        await deaf(peer)

    async with talking(script) as (client, _):
        assert (await client.post("/", content=endless())).status_code == 401
        assert record(client).connections == 0  # It holds half a request.


async def test_an_early_success_loses_no_byte_of_the_upload(tls):
    async def script(peer):
        await peer.head()
        await peer.send(answer(headers=["Connection: close"]))
        while data := await peer.reader.read(65536):
            sizes.append(len(data))
            await asyncio.sleep(0)

    async def body():
        for _ in range(160):
            yield bytes(50_000)

    sizes, headers = [], {"Content-Length": "8000000"}
    async with talking(script, tls=tls) as (client, server):
        assert (await client.post("/", content=body(), headers=headers)).text == "ok"
        await eventually(lambda: server.open == 0)
    assert sum(sizes) == 8_000_000


async def test_a_server_that_closes_on_an_upload_is_a_write_error(engine):
    async def script(peer):
        await peer.head()

    async with talking(script) as (client, _):
        with pytest.raises(httpx.WriteError):
            await client.post("/", content=endless())
        assert record(client).failures == 1


async def test_an_error_in_the_callers_generator_is_the_callers(engine):
    async def broken():
        yield b"a"
        raise KeyError

    async with talking() as (client, _):
        with pytest.raises(KeyError):
            await client.post("/", content=broken())
        with pytest.raises(TypeError):
            await client.post("/", content=pieces(5))
        assert record(client).failures == record(client).connections == 0


async def test_a_buffer_may_be_filled_again_once_it_was_yielded(tls):
    async def body():
        buffer = bytearray()
        for letter in b"abc":
            buffer.clear()
            buffer += bytes([letter]) * 300_000
            yield buffer

    async with talking(tls=tls) as (client, server):
        await client.post("/", content=body())
    assert server.requests[0].body == b"a" * 300_000 + b"b" * 300_000 + b"c" * 300_000


@both_loops
async def test_an_upload_goes_no_faster_than_the_server_reads(tls):
    async def script(peer):
        await peer.head()
        await reading.wait()
        for _ in range(32):
            digest.update(await peer.reader.readexactly(MIB))
        await peer.send(answer())

    async def body():
        for _ in range(32):
            taken.append(BLOCK)
            yield BLOCK

    taken, reading, digest = [], asyncio.Event(), hashlib.sha1()
    async with talking(script, tls=tls) as (client, _):
        headers = {"Content-Length": str(32 * MIB)}
        call = asyncio.create_task(client.put("/", content=body(), headers=headers))
        assert await stalls(lambda: len(taken)) < 20  # The kernel holds some.
        reading.set()
        assert (await call).text == "ok"
    assert digest.digest() == hashlib.sha1(BLOCK * 32).digest()


@pytest.mark.parametrize(
    "event_loop, engine",
    [("asyncio", "native"), ("uvloop", "native"), ("asyncio", "httpcore")],
    indirect=True,
)
async def test_a_download_goes_no_faster_than_the_caller_reads(tls, engine):
    async def flood(peer):
        for _ in range(32):
            await peer.send(BLOCK)
            sent.append(BLOCK)

    sent, digest = [], hashlib.sha1()
    async with talking(replying(OK + b"\r\n", then=flood), tls=tls) as (client, _):
        async with client.stream("GET", "/") as response:
            assert await stalls(lambda: len(sent)) < 20
            async for chunk in response.aiter_raw():
                digest.update(chunk)
    assert digest.digest() == hashlib.sha1(BLOCK * 32).digest()


@both_loops
async def test_a_slow_reader_gets_all_that_came_before_the_server_closed(tls):
    async def script(peer):
        await replying(OK + b"\r\n")(peer)
        for _ in range(14):
            await peer.send(bytes(50_000))
            await asyncio.sleep(0.002)
        with peer.writer.get_extra_info("socket").dup() as sock:
            await asyncio.sleep(0.02)
            sock.shutdown(socket.SHUT_WR)
        closed.set()
        await peer.hang()

    closed = asyncio.Event()
    async with talking(script, tls=tls) as (client, _):
        async with client.stream("GET", "/") as response:
            await closed.wait()
            await asyncio.sleep(0.02)
            assert len(await response.aread()) == 700_000


async def test_a_connection_is_good_again_after_a_body_that_made_it_pause():
    async def script(peer):
        while await peer.request():
            await peer.send(answer(bytes(600_000)))

    async with talking(script) as (client, server):
        for _ in range(2):
            async with client.stream("GET", "/") as response:
                await asyncio.sleep(0.02)
                assert len(await response.aread()) == 600_000
    assert server.accepted == 1


async def test_a_connection_is_good_again_after_a_body_that_ended_while_paused(
    certificates, monkeypatch
):
    # With a small buffer, TLS goes on handing over what it holds after the pause.
    monkeypatch.setattr("httpx_resilience._engines.native.dial._BUFFER_SIZE", 1000)
    size = HIGH_WATER + 2000

    async def script(peer):
        while await peer.request():
            await peer.send(answer(bytes(size)))

    async with talking(script, tls=certificates) as (client, server):
        for _ in range(2):
            async with client.stream("GET", "/") as response:
                await asyncio.sleep(0.2)
                assert len(await response.aread()) == size
    assert server.accepted == 1


async def test_healthy_transfers_outlast_the_built_in_deadline(engine, event_loop):
    """The clock is put forward by 4 s for each piece, so each way takes a minute."""
    clock, skipped = event_loop.time, 0
    event_loop.time = lambda: clock() + skipped

    async def pause():
        nonlocal skipped
        await asyncio.sleep(0.002)
        skipped += 4
        await asyncio.sleep(0.002)

    async def body():
        for _ in range(15):
            await pause()
            yield bytes(10_000)

    async def download(peer):
        for _ in range(15):
            await pause()
            await peer.send(bytes(10_000))
            await arrived.acquire()

    arrived, size = asyncio.Semaphore(0), 0
    script = replying(OK + b"Content-Length: 150000\r\n\r\n", then=download)
    async with talking(script, timeout=20) as (client, _):
        async with client.stream("POST", "/", content=body()) as response:
            async for chunk in response.aiter_raw():
                size += len(chunk)
                arrived.release()
    assert (size, skipped) == (150_000, 120)


async def test_each_event_arrives_before_the_next_is_sent(engine):
    async def events(peer):
        for number in range(3):
            await peer.send(b"9\r\ndata: %d\n\n\r\n" % number)
            await arrived.acquire()
        await peer.hang()

    arrived = asyncio.Semaphore(0)
    head = CHUNKED[:-2] + b"Content-Type: text/event-stream\r\n\r\n"
    async with talking(replying(head, then=events)) as (client, server):
        async with client.stream("GET", "/") as response:
            chunks = response.aiter_raw()
            for number in range(3):
                assert await anext(chunks) == b"data: %d\n\n" % number
                arrived.release()
            await chunks.aclose()
        await eventually(lambda: server.open == 0)


async def test_closing_the_client_fails_a_body_that_is_being_read(engine):
    async with talking(replying(OK + b"\r\npart", then=silent)) as (client, _):
        async with client.stream("GET", "/") as response:
            reading = asyncio.create_task(response.aread())
            await asyncio.sleep(0.01)
            await client.aclose()
            with pytest.raises(httpx.ReadError):
                await reading


async def echo(peer):
    while data := await peer.reader.read(65536):
        await peer.send(data)


async def test_a_101_hands_the_socket_over(tls):
    script = replying(SWITCHING + b"hello", then=echo)
    async with talking(script, tls=tls) as (client, server):
        async with client.stream("GET", "/", headers=UPGRADE) as response:
            stream = response.extensions["network_stream"]
            assert await stream.read(2) + await stream.read(99) == b"hello"
            await stream.write(b"ping")
            assert await stream.read(99) == b"ping"
            with pytest.raises(httpcore.ReadTimeout):
                await stream.read(99, timeout=0.01)
            assert stream.get_extra_info("server_addr") == ("127.0.0.1", server.port)
            assert (stream.get_extra_info("ssl_object") is None) == (tls is None)
            assert record(client).in_flight == 1
        assert record(client).in_flight == record(client).connections == 0


async def test_a_101_that_is_read_as_a_response_is_empty():
    async with talking(replying(SWITCHING, then=silent)) as (client, server):
        response = await client.get("/", headers=UPGRADE)
        assert (response.status_code, response.content) == (101, b"")
        await eventually(lambda: server.open == 0)


async def test_a_connect_hands_the_socket_over():
    async with talking(replying(OK + b"\r\n", then=echo)) as (client, _):
        async with client.stream("CONNECT", "/") as response:
            stream = response.extensions["network_stream"]
            await stream.write(b"ping")
            assert await stream.read(99) == b"ping"


async def test_an_upgraded_socket_raises_what_httpcores_would():
    async def reset_on_request(peer):
        await peer.reader.read(1)
        await reset(peer)

    async with talking(replying(SWITCHING, then=reset_on_request)) as (client, _):
        async with client.stream("GET", "/", headers=UPGRADE) as response:
            stream = response.extensions["network_stream"]
            await stream.write(b"x")
            with pytest.raises(httpcore.ReadError):
                await stream.read(99)
            with pytest.raises(httpcore.WriteError):
                await stream.write(b"x")


async def test_all_that_was_written_to_an_upgraded_socket_outlives_it(tls):
    async def sink(peer):
        while data := await peer.reader.read(65536):
            sizes.append(len(data))
            await asyncio.sleep(0)

    sizes = []
    async with talking(replying(SWITCHING, then=sink), tls=tls) as (client, server):
        async with client.stream("GET", "/", headers=UPGRADE) as response:
            stream = response.extensions["network_stream"]
            shrink_send_buffer(stream)
            await stream.write(bytes(300_000), timeout=9)
        await eventually(lambda: server.open == 0)
    assert sum(sizes) == 300_000


async def test_an_upload_that_never_waits_lets_other_tasks_run(event_loop):
    async def crumbs():
        event_loop.call_soon(turns.append, 1)
        for _ in range(200):
            yield b"x"
        yield b"%d" % len(turns)

    turns = []
    async with talking() as (client, server):
        await client.post("/", content=crumbs())
    assert server.requests[0].body.endswith(b"x1")
