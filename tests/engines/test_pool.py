"""When a connection is used again, and when it is not."""

import asyncio
import socket

import httpx
import pytest

from httpx_resilience import Breaker, Bulkhead, Policy, Rejected
from tests.engines.peers import always, pieces, replying, reset, silent, talking
from tests.engines.samples import CHUNKED, CHUNKS, OK, TWO
from tests.support.clients import (
    eventually,
    protected,
    record,
    result_of,
    transport_of,
)
from tests.support.servers import always_ok, answer, serve


@pytest.mark.parametrize(
    "method, reply, connections",
    [
        ("GET", answer(), 1),
        ("GET", CHUNKED + CHUNKS, 1),
        ("GET", CHUNKED + b"2\r\nok\r\n0\r\n\r\n", 1),
        ("GET", CHUNKED + b"0\r\nContent-Length: 7\r\n\r\n", 1),
        ("GET", b"HTTP/1.1 100 Continue\r\n\r\n" + answer(), 1),
        ("GET", b"HTTP/1.1 304 X\r\nContent-Length: 9\r\n\r\n", 1),
        ("HEAD", answer()[:-2], 1),
        ("HEAD", CHUNKED, 1),
        ("HEAD", answer(), 2),
        ("GET", answer(headers=["Connection: close"]), 2),
        ("GET", b"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\n" + TWO, 2),
        ("GET", answer() + answer(b"not yours"), 2),
        ("GET", CHUNKED + CHUNKS + b"x", 2),
        ("GET", OK + b"Content-Length: 2, 2\r\n\r\nok", 2),
        ("POST", answer(status=408), 2),
    ],
)
async def test_only_a_clean_connection_is_used_again(method, reply, connections):
    async with talking(always(reply)) as (client, server):
        first, second = [await client.request(method, "/") for _ in range(2)]
    assert (first.headers, first.content) == (second.headers, second.content)
    assert server.accepted == connections


async def test_a_request_that_says_close_is_taken_at_its_word(engine):
    async with talking() as (client, _):
        await client.get("/", headers={"Connection": "close"})
        assert record(client).connections == 0


@pytest.mark.parametrize("noticed", [False, True])
async def test_bytes_that_come_to_an_idle_connection_reach_no_call(engine, noticed):
    async def script(peer):
        peers.append(peer)
        await always_ok(peer)

    peers = []
    async with talking(script) as (client, server):
        await client.get("/")
        peers[0].writer.write(answer(b"not yours"))
        if noticed:
            await asyncio.sleep(0.01)
        assert (await client.post("/")).text == "ok"
    assert server.accepted == 2


async def closes(peer):
    pass


async def times_out(peer):
    await peer.send(answer(b"", 408, ["Connection: close"]))


def once_then(farewell):
    """Answers one request on each connection, and meets the next with `farewell`."""

    async def then(peer):
        await peer.request()
        await farewell(peer)

    return replying(answer(), then=then)


@pytest.mark.parametrize("farewell", [closes, reset, times_out])
@pytest.mark.parametrize(
    "call",
    [
        {"method": "GET"},
        {"method": "PUT", "content": bytes(100_000)},
        {"method": "POST", "headers": {"Idempotency-Key": "1"}},
    ],
    ids=["get", "put", "keyed post"],
)
async def test_a_request_that_meets_a_closing_connection_goes_again(
    engine, farewell, call
):
    async with talking(once_then(farewell)) as (client, server):
        await asyncio.gather(client.get("/"), client.get("/"))
        assert (await client.request(url="/", **call)).text == "ok"
        assert (record(client).successes, record(client).failures) == (3, 0)
    assert server.accepted == 3  # Not on the other idle one, which is as stale.


@pytest.mark.parametrize(
    "farewell, result", [(closes, httpx.RemoteProtocolError), (times_out, 408)]
)
@pytest.mark.parametrize("method", ["POST", "PUT"])
async def test_a_request_that_may_not_be_resent_is_sent_once(
    engine, farewell, result, method
):
    body = b"pay" if method == "POST" else pieces(b"once")
    async with talking(once_then(farewell)) as (client, server):
        await client.get("/")
        assert await result_of(client.request(method, "/", content=body)) == result
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "script, result",
    [(replying(), httpx.RemoteProtocolError), (replying(answer(status=408)), 408)],
)
async def test_a_request_on_a_new_connection_is_sent_once(engine, script, result):
    async with talking(script) as (client, server):
        assert await result_of(client.get("/")) == result
    assert server.accepted == 1


async def test_a_request_whose_answer_had_begun_is_sent_once(engine):
    async with talking(once_then(lambda peer: peer.send(b"HTTP/1."))) as (
        client,
        server,
    ):
        await client.get("/")
        assert await result_of(client.get("/")) is httpx.RemoteProtocolError
    assert server.accepted == 1


async def test_idle_connections_expire_unasked(engine):
    async with talking(keepalive_expiry=0.03) as (client, server):
        await asyncio.gather(client.get("/"), client.get("/"))
        await asyncio.sleep(0.01)
        await client.get("/")
        await eventually(lambda: server.open == record(client).connections == 0)


async def test_without_expiry_or_age_a_connection_stays(event_loop):
    settings = {"keepalive_expiry": None, "max_connection_age": None}
    async with talking(**settings) as (client, server):
        await client.get("/")
        clock = event_loop.time
        event_loop.time = lambda: clock() + 9999
        await client.get("/")
    assert server.accepted == 1


@pytest.mark.parametrize("limit", ["keepalive_expiry", "max_connection_age"])
async def test_a_connection_past_its_time_is_not_taken(event_loop, limit):
    settings = {"keepalive_expiry": None, "max_connection_age": None, limit: 60}
    async with talking(**settings) as (client, server):
        await client.get("/")
        clock = event_loop.time
        event_loop.time = lambda: clock() + 61  # And no timer has had its turn.
        await client.get("/")
    assert server.accepted == 2


@pytest.fixture
async def moving(monkeypatch):
    """Two servers, and a list whose last one `moving.test` resolves to."""
    async with serve(always(answer(b"old", 200))) as old:
        async with serve(always(answer(b"new"))) as new:
            current = [old]
            monkeypatch.setattr(
                socket,
                "getaddrinfo",
                lambda *_, **__: [
                    (socket.AF_INET, 0, 0, "", ("127.0.0.1", current[-1].port))
                ],
            )
            yield lambda: current.append(new)


async def test_a_busy_connection_retires_so_traffic_follows_a_name(engine, moving):
    async with protected("http://moving.test", max_connection_age=0.1) as client:
        assert (await client.get("/")).text == "old"
        moving()
        async with asyncio.timeout(4):
            while (await client.get("/")).text == "old":
                await asyncio.sleep(0.01)
        assert record(client).failures == 0


async def test_the_probe_resolves_afresh(engine, moving):
    breaker = Breaker(failures=1, cooldown=0.01, is_failure=lambda r: r.text == "old")
    async with protected("http://moving.test", breaker=breaker) as client:
        await asyncio.gather(client.get("/"), client.get("/"))
        moving()
        await asyncio.sleep(0.02)
        assert (await client.get("/")).text == "new"


async def test_a_lower_limit_closes_the_connections_beyond_it():
    async with talking(always(answer(bytes(2**21)))) as (client, _):
        async with client.stream("GET", "/") as a, client.stream("GET", "/") as b:
            await client.get("/")
            transport_of(client).configure(default=Policy(bulkhead=Bulkhead(limit=1)))
            assert record(client).connections == 2
            await a.aread()
            await b.aread()
        assert record(client).connections == 1


async def test_connections_outlast_a_move_in_and_out_of_the_shared_cap():
    async with talking(keepalive_expiry=0.4) as (client, server):
        await client.get("/")
        for hosts in {"127.0.0.1": Policy(bulkhead=Bulkhead())}, {}:
            transport_of(client).configure(hosts=hosts)
            assert record(client).connections == 1
        await client.get("/")
        await eventually(lambda: server.open == 0)
    assert server.accepted == 1


async def test_closing_the_client_ends_calls_at_every_stage():
    async def close(name, details):
        if name == stage:
            await transport_of(client).aclose()

    async with serve(silent) as server:
        for stage, error in [  # noqa: B007
            ("connection.connect_tcp.complete", httpx.ConnectError),
            ("http11.send_request_headers.started", httpx.WriteError),
            ("http11.send_request_body.complete", httpx.WriteError),
            ("http11.receive_response_headers.started", httpx.ReadError),
        ]:
            async with protected(server.url) as client:
                call = client.get("/", extensions={"trace": close})
                assert await result_of(call) is error
                assert record(client).failures == 0


async def test_calls_that_wait_for_a_dial_do_not_dial_once_the_client_is_closed():
    async with talking(silent, http1=False, http2=True) as (client, server):
        calls = asyncio.gather(*(result_of(client.get("/")) for _ in range(2)))
        await eventually(lambda: server.accepted)
        await client.aclose()
        assert (await calls)[1] is Rejected
    assert server.accepted == 1


async def test_bytes_behind_the_end_of_a_slow_body_close_its_connection():
    script = replying(answer()[:-1], b"k" + answer(b"not yours"), then=silent)
    async with talking(script) as (client, _):
        assert (await client.get("/")).text == "ok"
        assert record(client).connections == 0


async def test_an_idle_connection_for_another_name_gives_up_its_place():
    script = always(answer(bytes(2**21)))
    async with talking(script, bulkhead=Bulkhead(limit=1)) as (client, server):
        await client.get("/")
        async with client.stream(
            "GET", "/", extensions={"sni_hostname": "b.test"}
        ) as r:
            assert record(client).connections == 1
            await r.aread()
        await client.get("/", extensions={"sni_hostname": "b.test"})
    assert server.accepted == 2


async def test_connections_that_move_under_a_smaller_cap_shrink_to_it():
    settings = {
        "max_connections": 1,
        "hosts": {"127.0.0.1": Policy(bulkhead=Bulkhead())},
    }
    async with talking(always(answer(bytes(2**21))), **settings) as (client, _):
        async with client.stream("GET", "/") as a, client.stream("GET", "/") as b:
            transport_of(client).configure(hosts={})
            await a.aread()
            await b.aread()
        assert record(client).connections == 1
