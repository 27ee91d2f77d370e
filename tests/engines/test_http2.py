"""HTTP/2: many calls on one connection, each with its own fate."""

import asyncio

import httpx
import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import PingFrame

from httpx_resilience import Breaker, Bulkhead, DeadlineExceeded, Retry
from tests.engines.peers import (
    Link,
    both_loops,
    endless,
    http2,
    not_listening,
    pieces,
    reset,
    silent,
    stock,
    talking,
    talking_http2,
)
from tests.support.clients import eventually, own, protected, record, result_of
from tests.support.servers import answer, serve

MIB = 2**20
PRIOR_KNOWLEDGE = {"http1": False, "http2": True}


async def echo(stream):
    if stream.path != "/hang":
        await stream.answer(await stream.body() or stream.path.encode())


def many(client, count):
    return asyncio.gather(*(client.get(f"/{number}") for number in range(count)))


@both_loops
async def test_calls_share_one_connection(certificates):
    async with talking(http2(echo), tls=certificates, http2=True) as (client, server):
        responses = await many(client, 30)
    assert [r.text for r in responses] == [f"/{number}" for number in range(30)]
    assert (responses[0].http_version, server.accepted) == ("HTTP/2", 1)


async def test_a_server_that_offers_no_http2_still_works(certificates):
    async with serve(tls=certificates.server("http/1.1")) as server:
        async with protected(server.url, http2=True, verify=False) as client:
            assert {r.http_version for r in await many(client, 5)} == {"HTTP/1.1"}


async def test_http2_is_offered_only_when_asked_for(certificates):
    context = certificates.client()
    context.set_alpn_protocols(["h2"])  # As another transport may have left it.
    async with serve(tls=certificates.server("h2", "http/1.1")) as server:
        async with protected(server.url, verify=context) as client:
            assert (await client.get("/")).http_version == "HTTP/1.1"


async def test_plain_http_stays_on_http1():
    async with talking(http2=True) as (client, _):
        assert (await client.get("/")).http_version == "HTTP/1.1"


async def test_a_server_sees_what_stock_httpx_sends():
    results = []
    async with serve(http2(echo)) as server:
        for make in stock, protected:
            async with make(server.url, **PRIOR_KNOWLEDGE) as client:
                for body in None, b"abc", pieces(b"a", b"b"):
                    r = await client.put("/?q", content=body, headers={"X-A": "1"})
                    results.append((r.status_code, r.headers.raw, r.content))
    heads = [list(stream.headers.items()) for stream in server.requests]
    assert (heads[:3], results[:3]) == (heads[3:], results[3:])


async def test_the_bulkhead_bounds_streams():
    async def handle(stream):
        await go.wait()
        await stream.answer()

    go = asyncio.Event()
    async with talking_http2(handle, bulkhead=Bulkhead(limit=3)) as (client, server):
        calls = many(client, 10)
        await eventually(lambda: len(server.requests) >= 3)
        await asyncio.sleep(0.02)
        assert (len(server.requests), record(client).queued) == (3, 7)
        go.set()
        await calls
    assert server.accepted == 1


async def test_streams_beyond_the_servers_limit_get_another_connection():
    async def handle(stream):
        await eventually(lambda: len(server.requests) == 6)
        await stream.answer()

    two = {SettingCodes.MAX_CONCURRENT_STREAMS: 2}
    async with talking_http2(handle, two) as (client, server):
        await many(client, 6)
    assert server.accepted == 3


async def test_a_server_that_takes_no_streams_is_the_one_at_fault():
    none = {SettingCodes.MAX_CONCURRENT_STREAMS: 0}
    async with talking_http2(echo, none) as (client, _):
        with pytest.raises(httpx.RemoteProtocolError, match="takes no streams"):
            await client.get("/")


@pytest.mark.parametrize("how", ["deadline", "timeout", "cancel", "close"])
async def test_a_stream_that_is_cut_is_reset_and_harms_no_other(how):
    async def handle(stream):
        stream.head()
        if stream.path == "/other":
            await eventually(lambda: any(s.reset for s in server.requests))
            await stream.send(b"whole", end=True)

    async with talking_http2(handle) as (client, server):
        async with client.stream("GET", "/other") as other:
            if how == "deadline":
                call = client.get("/", extensions=own(deadline=0.03))
                assert await result_of(call) is DeadlineExceeded
            elif how == "timeout":
                assert (
                    await result_of(client.get("/", timeout=0.03)) is httpx.ReadTimeout
                )
            elif how == "cancel":
                call = asyncio.create_task(client.get("/"))
                await eventually(lambda: len(server.requests) == 2)
                call.cancel()
                await asyncio.wait([call])
            else:
                async with client.stream("GET", "/"):
                    pass
            assert await other.aread() == b"whole"
    assert server.accepted == 1


async def test_closing_a_response_early_keeps_the_connection():
    async def handle(stream):
        stream.head()

    async with talking_http2(handle) as (client, server):
        for _ in range(2):
            async with client.stream("GET", "/"):
                await asyncio.sleep(0.01)
    assert server.accepted == 1


async def test_a_stream_that_times_out_beside_a_busy_one_keeps_the_connection():
    async def handle(stream):
        if stream.path == "/busy":
            stream.head()
            while True:
                await stream.send(b"x")
                await asyncio.sleep(0)
        await echo(stream)

    async with talking_http2(handle) as (client, server):
        async with client.stream("GET", "/busy"):
            call = client.get("/hang", timeout=0.15)
            assert await result_of(call) is httpx.ReadTimeout
            await client.get("/")
    assert server.accepted == 1


async def test_streams_that_a_goaway_left_untaken_go_on_a_new_connection():
    async def handle(stream):
        if stream.id == 39:
            stream.link.go_away(39)
        if stream.id <= 39:
            taken.append(stream.path)
            await echo(stream)

    taken = []
    settings = {"bulkhead": Bulkhead(limit=30), "breaker": Breaker(failures=1)}
    async with talking_http2(handle, **settings) as (client, server):
        responses = await many(client, 200)
        assert (record(client).state, record(client).failures) == ("closed", 0)
    assert [r.text for r in responses] == [f"/{number}" for number in range(200)]
    assert len(taken) == 200 < len(server.requests)


async def test_a_refused_stream_goes_again_if_its_body_can():
    async def handle(stream):
        if len(server.requests) % 2:
            stream.link.do("reset_stream", stream.id, ErrorCodes.REFUSED_STREAM)
        else:
            await echo(stream)

    async with talking_http2(handle) as (client, server):
        assert (await client.post("/", content=b"pay")).text == "pay"
        with pytest.raises(httpx.RemoteProtocolError, match="did not take"):
            await client.post("/", content=pieces(b"pay"))
    assert len(server.requests) == 3


async def test_a_server_that_refuses_every_stream_is_not_asked_for_ever():
    async def handle(stream):
        stream.link.go_away(0)

    async with talking_http2(handle) as (client, server):
        assert await result_of(client.get("/")) is httpx.RemoteProtocolError
    assert len(server.requests) == 21


async def test_a_stream_that_the_server_took_and_reset_is_not_sent_again():
    async def handle(stream):
        stream.link.do("reset_stream", stream.id, ErrorCodes.INTERNAL_ERROR)

    async with talking_http2(handle) as (client, server):
        with pytest.raises(httpx.RemoteProtocolError, match="INTERNAL_ERROR"):
            await client.post("/")
    assert len(server.requests) == 1


async def test_a_goaway_closes_an_idle_connection():
    async with talking_http2(echo) as (client, server):
        await client.get("/")
        server.requests[0].link.go_away(1)
        await eventually(lambda: record(client).connections == 0)


@pytest.mark.parametrize("method, result", [("GET", 200), ("POST", httpx.ReadError)])
async def test_a_connection_that_drops_as_it_is_reused(method, result):
    async def handle(stream):
        await (reset(stream.link.peer) if stream.id == 3 else echo(stream))

    async with talking_http2(handle) as (client, _):
        await client.get("/")
        assert await result_of(client.request(method, "/")) == result


@pytest.mark.parametrize("midway", [False, True])
async def test_a_silent_connection_takes_no_new_stream_after_a_timeout(midway):
    async def handle(stream):
        if stream.link.number > 1:
            await echo(stream)
        elif midway or stream.path == "/held":
            stream.head()

    async with talking_http2(handle, breaker=None) as (client, server):
        async with client.stream("GET", "/held"):
            assert await result_of(client.get("/", timeout=0.2)) is httpx.ReadTimeout
            assert (await client.get("/")).status_code == 200
        await eventually(lambda: server.open == 1)


async def test_the_probe_after_a_silent_connection_dials_anew():
    async def handle(stream):
        if stream.link.number > 1 or stream.id == 1:
            await echo(stream)

    breaker = Breaker(failures=1, cooldown=0.01)
    async with talking_http2(handle, breaker=breaker, deadline=0.3) as (client, server):
        await client.get("/")
        assert await result_of(client.get("/")) is DeadlineExceeded
        assert record(client).state == "open"
        await asyncio.sleep(0.02)
        assert (await client.get("/")).status_code == 200
    assert server.accepted == 2


@both_loops
async def test_bodies_larger_than_the_windows_pass_both_ways(certificates):
    body = bytes(range(256)) * 20_000
    async with talking(http2(echo), tls=certificates, http2=True) as (client, _):
        assert (await client.post("/", content=body)).content == body


async def test_a_slow_reader_holds_back_its_own_stream_only():
    async def handle(stream):
        await stream.answer(bytes(8 * MIB) if stream.path == "/large" else b"ok")

    async with talking_http2(handle) as (client, server):
        async with client.stream("GET", "/large") as large:
            await eventually(lambda: server.requests[0].sent >= 4 * MIB)
            assert (await client.get("/")).text == "ok"
            await asyncio.sleep(0.05)
            assert server.requests[0].sent < 5 * MIB
            assert len(await large.aread()) == 8 * MIB
    assert server.accepted == 1


async def test_an_upload_that_the_server_does_not_read_times_out():
    async with talking_http2(echo, timeout=httpx.Timeout(5, write=0.03)) as (client, _):
        call = client.post("/hang", content=endless())
        assert await result_of(call) is httpx.WriteTimeout


@pytest.mark.parametrize("resets", [False, True])
async def test_a_refusal_ends_an_upload(resets):
    async def handle(stream):
        await stream.answer(b"too large", 413)
        if resets:
            stream.link.do("reset_stream", stream.id, ErrorCodes.NO_ERROR)

    async with talking_http2(handle) as (client, server):
        for _ in range(2):
            assert (await client.post("/", content=endless())).text == "too large"
    assert server.accepted == 1


async def test_a_window_that_opens_as_the_stream_is_reset_is_no_error():
    async def handle(stream):
        machine = stream.link.machine
        machine.increment_flow_control_window(1000)
        machine.reset_stream(stream.id, ErrorCodes.CANCEL)
        stream.link.do("ping", bytes(8))

    async with talking_http2(handle) as (client, _):
        with pytest.raises(httpx.RemoteProtocolError, match="reset"):
            await client.post("/", content=endless())


@pytest.mark.parametrize("end", ["head", "data", "trailers", "close"])
async def test_a_cut_body_never_looks_whole(end):
    async def handle(stream):
        stream.head(headers=[("content-length", "9")], end=end == "head")
        if end != "head":
            await stream.send(b"part", end=end == "data")
        if end == "trailers":
            stream.link.do("send_headers", stream.id, [("x", "1")], end_stream=True)
        if end == "close":
            stream.link.peer.writer.close()

    async with talking_http2(handle) as (client, _):
        assert await result_of(client.get("/")) is httpx.RemoteProtocolError


@pytest.mark.parametrize("method, status", [("HEAD", 200), ("GET", 304)])
async def test_a_length_without_a_body_is_right_for_some_answers(method, status):
    async def handle(stream):
        stream.head(103)
        stream.head(status, [("content-length", "9")], end=True)

    async with talking_http2(handle) as (client, _):
        assert await result_of(client.request(method, "/")) == status


@pytest.mark.parametrize(
    "call",
    [
        {"headers": {"X-A": "1\r\nX-B: 2"}},
        {"headers": {"TE": "gzip"}},
        {"headers": {"Content-Length": "0"}, "content": b"dropped"},
    ],
)
async def test_a_bad_request_harms_no_later_one(call):
    async with talking_http2(echo) as (client, _):
        assert await result_of(client.post("/", **call)) is httpx.LocalProtocolError
        assert (await client.get("/next")).text == "/next"


async def test_a_server_that_does_not_speak_http2_says_so():
    async def script(peer):
        await peer.reader.read(65536)
        await peer.send(answer(status=400))

    async with talking(script, **PRIOR_KNOWLEDGE) as (client, _):
        with pytest.raises(httpx.RemoteProtocolError, match="did not speak HTTP/2"):
            await client.get("/")


async def test_a_server_that_sends_no_settings_is_a_connect_timeout():
    async with talking(silent, timeout=0.03, **PRIOR_KNOWLEDGE) as (client, _):
        assert await result_of(client.get("/")) is httpx.ConnectTimeout


async def test_replies_to_a_server_that_does_not_read_do_not_pile_up(monkeypatch):
    async def script(peer):
        link = Link(peer, None)
        await peer.reader.readuntil(b"SM\r\n\r\n")
        peer.writer.transport.pause_reading()
        while True:
            await link.peer.send(PingFrame(0).serialize() * 200)
            await asyncio.sleep(0)

    async def shrink(name, details):
        if name == "connection.connect_tcp.complete":  # To be congested at once.
            details["return_value"]._channel.pause_writing()

    monkeypatch.setattr(
        "httpx_resilience._engines.native.http2._MOST_UNREAD_REPLIES", 9999
    )
    async with talking(script, **PRIOR_KNOWLEDGE) as (client, _):
        with pytest.raises(httpx.RemoteProtocolError, match="does not read"):
            await client.get("/", extensions={"trace": shrink})


async def test_trace_gets_the_events_of_a_stream():
    async def trace(name, details):
        if "connection_init" not in name and "remote_settings" not in name:
            events[-1].append((name, sorted(details)))

    events = []
    async with serve(http2(echo)) as server:
        for make in stock, protected:
            events.append([])
            async with make(server.url, **PRIOR_KNOWLEDGE) as client:
                await client.get("/", extensions={"trace": trace})
    assert events[0] == events[1]


async def test_an_idle_connection_serves_while_a_busy_one_is_full():
    async def handle(stream):
        stream.head(end=stream.path != "/held")

    one = {SettingCodes.MAX_CONCURRENT_STREAMS: 1}
    async with talking_http2(handle, one) as (client, server):
        async with client.stream("GET", "/held"):
            await client.get("/")
            await client.get("/")
    assert server.accepted == 2


async def test_a_connection_retires_before_it_runs_out_of_stream_ids(monkeypatch):
    monkeypatch.setattr("httpx_resilience._engines.native.http2._LAST_STREAM_ID", 3)
    async with talking_http2(echo) as (client, server):
        for _ in range(3):
            await client.get("/")
    assert [stream.id for stream in server.requests] == [1, 3, 1]


async def test_an_upload_within_a_vast_window_waits_for_the_socket():
    async def handle(stream):
        stream.link.do("increment_flow_control_window", 2**30)
        stream.link.peer.writer.transport.pause_reading()

    async def body():
        while len(taken) < 64:
            taken.append(1)
            yield bytes(MIB)

    taken, vast = [], {SettingCodes.INITIAL_WINDOW_SIZE: 2**30}
    async with talking_http2(handle, vast) as (client, _):
        call = client.post("/", content=body(), timeout=httpx.Timeout(5, write=0.1))
        assert await result_of(call) is httpx.WriteTimeout
    assert len(taken) < 20


async def test_a_refusal_is_read_even_if_a_write_fails_first():
    async def handle(stream):
        await stream.answer(b"too large", 413)
        await reset(stream.link.peer)

    async def body():
        await eventually(lambda: server.open == 0)
        yield b"late"

    async with talking_http2(handle, timeout=2) as (client, server):
        response = await client.post("/", content=body(), extensions=not_listening())
    assert response.text == "too large"


async def test_a_write_that_no_server_took_may_be_retried():
    async def handle(stream):
        if len(server.requests) <= 21:
            stream.link.do("reset_stream", stream.id, ErrorCodes.REFUSED_STREAM)
        else:
            await echo(stream)

    async with talking_http2(handle, retry=Retry(backoff=0.001)) as (client, server):
        assert (await client.post("/", content=b"pay")).text == "pay"
        assert record(client).retries == 1


async def test_a_connection_that_drops_after_a_sign_of_life_is_a_failure():
    async def handle(stream):
        if stream.id == 1:
            return await echo(stream)
        stream.head(103)
        stream.link.peer.writer.close()

    async with talking_http2(handle) as (client, server):
        await client.get("/")
        assert issubclass(await result_of(client.get("/")), httpx.TransportError)
    assert server.accepted == 1


async def test_dials_do_not_take_turns_for_a_server_that_offers_no_http2(certificates):
    async def meet(name, details):
        if name == "connection.connect_tcp.started":
            await both.wait()

    both = asyncio.Barrier(2)
    async with serve(tls=certificates.server("http/1.1")) as server:
        async with protected(server.url, http2=True, verify=False) as client:
            await client.get("/", headers={"Connection": "close"})
            calls = (client.get("/", extensions={"trace": meet}) for _ in range(2))
            assert [r.text for r in await asyncio.gather(*calls)] == ["ok", "ok"]
