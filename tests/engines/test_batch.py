"""Under load, a turn of the loop passes between taking a connection and writing."""

import asyncio
import contextlib
import os
import socket
import time

import pytest

from httpx_resilience import Rejected
from tests.engines.peers import both_loops, pieces, talking
from tests.support.clients import eventually, record
from tests.support.servers import answer

BUSY = 10

pytestmark = both_loops


@contextlib.asynccontextmanager
async def crowded(idle=1, **settings):
    """A client with many busy connections, and the far ends of its idle ones."""

    async def echo(peer):
        while seen := await peer.request():
            if seen.path == "/hold":
                return await peer.hang()
            if seen.path == "/warm":
                peers.append(peer)
                await everyone.wait()
            await peer.send(answer(seen.body))

    peers, everyone = [], asyncio.Barrier(idle)
    async with talking(echo, timeout=60, **settings) as (client, server):
        held = [asyncio.create_task(client.get("/hold")) for _ in range(BUSY)]
        try:
            await eventually(lambda: len(server.requests) == BUSY)
            await asyncio.gather(*(client.get("/warm") for _ in range(idle)))
            server.requests.clear()
            yield client, server, peers
        finally:
            for call in held:
                call.cancel()
            await asyncio.gather(*held, return_exceptions=True)


async def begun(call):
    """The call's task, once it has a connection and before it has written."""
    task = asyncio.create_task(call)
    await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("secure", [False, True])
async def test_each_call_of_a_turn_gets_its_own_answer(secure, certificates):
    bodies = [b"%d" % number for number in range(20)]
    async with crowded(20, tls=certificates if secure else None) as (client, server, _):
        calls = (client.post("/", content=body) for body in bodies)
        assert [response.content for response in await asyncio.gather(*calls)] == bodies
    assert (server.accepted, len(server.requests)) == (BUSY + 20, 20)


def socket_of(peer):
    """For acting at once: uvloop's own writes wait for the end of the turn."""
    return socket.socket(fileno=os.dup(peer.writer.get_extra_info("socket").fileno()))


def speaks(peer):
    with socket_of(peer) as sock:
        sock.send(answer(b"not yours"))


def hangs_up(peer):
    with socket_of(peer) as sock:
        sock.shutdown(socket.SHUT_WR)


@pytest.mark.parametrize("spoil", [speaks, hangs_up])
@pytest.mark.parametrize("early", [False, True])
async def test_a_write_avoids_a_connection_that_spoils_meanwhile(spoil, early):
    async with crowded() as (client, server, (peer,)):
        if early:  # The loop notices it within the turn.
            spoil(peer)
        call = await begun(client.post("/", content=b"pay"))
        if not early:
            spoil(peer)
        assert (await call).content == b"pay"
        assert record(client).failures == 0
    assert [seen.body for seen in server.requests] == [b"pay"]


@pytest.mark.parametrize("spoil", [speaks, hangs_up])
async def test_a_body_that_is_read_once_avoids_a_spoiled_connection(spoil):
    async def trace(name, _):
        steps.append(name)

    steps = []
    async with crowded(2) as (client, server, peers):
        for peer in peers:
            spoil(peer)
        body = pieces(b"pa", b"y")
        response = await client.post("/", content=body, extensions={"trace": trace})
    assert [response.content, *(seen.body for seen in server.requests)] == [b"pay"] * 2
    assert steps[0] == "connection.connect_tcp.started"


async def test_the_read_timeout_runs_from_the_write():
    async with crowded() as (client, _, _):
        call = await begun(client.post("/", content=b"pay", timeout=0.5))
        time.sleep(0.55)  # Another task blocks the loop.
        assert (await call).content == b"pay"


async def test_a_cancelled_call_is_not_sent_and_the_others_of_its_turn_are():
    async with crowded(3) as (client, server, _):
        calls = [asyncio.create_task(client.post("/", content=b)) for b in "abc"]
        await asyncio.sleep(0)
        calls[1].cancel()
        assert [(await call).text for call in calls[::2]] == ["a", "c"]
        assert calls[1].cancelled()
        assert (record(client).in_flight, record(client).failures) == (BUSY, 0)
        await eventually(lambda: server.open == record(client).connections == BUSY + 2)
    assert sorted(seen.body for seen in server.requests) == [b"a", b"c"]


async def test_nothing_is_written_once_the_client_is_closed():
    async with crowded() as (client, server, _):
        call = await begun(client.post("/", content=b"pay"))
        await client.aclose()
        with pytest.raises(Rejected):
            await call
        await eventually(lambda: server.open == 0)
    assert server.requests == []
