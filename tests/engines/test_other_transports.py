"""Sending through `transport=`, and through httpcore while something patches it."""

import asyncio
import gzip
import ssl
import subprocess
import sys

import httpx
import pytest
import respx

from httpx_resilience import DeadlineExceeded, ResilientTransport, Retry
from tests.engines.peers import http_proxy, pieces, replying, silent, talking
from tests.engines.samples import CHUNKED
from tests.support.clients import eventually, own, protected, record, result_of
from tests.support.servers import black_hole, serve


async def test_respx_takes_over_and_hands_back():
    async with talking() as (client, server):
        assert (await client.get("/")).text == "ok"
        with respx.mock:
            respx.post(server.url, content=b"ab").respond(text="mocked")
            response = await client.post("/", content=pieces(b"a", b"b"))
            assert response.text == "mocked"
        assert (await client.get("/")).text == "ok"
    assert (server.accepted, len(server.requests)) == (1, 2)


async def test_respx_can_pass_a_call_through():
    async with talking() as (client, server):
        with respx.mock:
            respx.route(host="127.0.0.1").pass_through()
            assert [(await client.get("/")).text for _ in range(2)] == ["ok", "ok"]
    assert server.accepted == 1


async def test_a_patch_from_before_our_import_is_noticed():
    program = """if True:
        import asyncio, sys, httpx, respx
        with respx.mock:
            from httpx_resilience import ResilientTransport
            respx.get(sys.argv[1]).respond(text="mocked")
            client = httpx.AsyncClient(transport=ResilientTransport(verify=False))
            print(asyncio.run(client.get(sys.argv[1])).text)
    """
    async with serve() as server:
        command = [sys.executable, "-c", program, server.url]
        assert await asyncio.to_thread(subprocess.check_output, command) == b"mocked\n"


async def test_a_tracer_that_wraps_httpxs_transport_sees_each_attempt(instrument):
    seen = instrument()
    async with talking() as (client, server):
        for path in "/a", "/b":
            assert (await client.get(path)).text == "ok"
    assert (seen, server.accepted) == (["/a", "/b"], 1)


async def test_a_patch_may_answer_with_a_response_of_its_own(monkeypatch):
    async def canned(self, request):
        return httpx.Response(200, text="canned")

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", canned)
    async with protected() as client:
        assert [(await client.get("/")).text for _ in range(2)] == ["canned"] * 2
        assert record(client).connections == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From pkg_resources.
async def test_opentelemetrys_transport_can_wrap_ours():
    from opentelemetry.instrumentation.httpx import AsyncOpenTelemetryTransport
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider(shutdown_on_exit=False)
    ours = ResilientTransport(verify=False)
    traced = AsyncOpenTelemetryTransport(ours, tracer_provider=provider)
    async with serve() as server, ours, httpx.AsyncClient(transport=traced) as client:
        assert (await client.get(server.url)).text == "ok"
    assert "traceparent" in server.requests[0].headers


async def test_a_mounted_transport_serves_its_own_hosts_only():
    mounted = ResilientTransport(verify=False)
    async with serve() as a, serve() as b:
        async with httpx.AsyncClient(mounts={a.url: mounted}, verify=False) as client:
            await client.get(a.url)
            await client.get(b.url)
    assert list(mounted.snapshot()) == [a.url]


async def test_the_clients_own_settings_do_not_reach_a_transport(certificates):
    transport = ResilientTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    async with serve(tls=certificates.server()) as server:
        async with httpx.AsyncClient(transport=transport, verify=False) as client:
            assert await result_of(client.get(server.url)) is httpx.ConnectError


async def test_the_clients_proxies_bypass_a_transport():
    transport = ResilientTransport(verify=False)
    async with serve() as server, serve(http_proxy) as relay:
        settings = {"transport": transport, "proxies": relay.url, "verify": False}
        async with httpx.AsyncClient(**settings) as client:
            await client.get(server.url)
    assert (relay.accepted, transport.snapshot()) == (1, {})


def mocked(handler, **settings):
    return protected(transport=httpx.MockTransport(handler), **settings)


@pytest.mark.parametrize("form", ["content", "stream", "generator"])
async def test_an_inner_answer_is_decoded_once(form):
    def handler(request):
        body = gzip.compress(request.content)
        source = {
            "content": {"content": body},
            "stream": {"stream": httpx.ByteStream(body)},
            "generator": {"content": pieces(body[:5], b"", body[5:])},
        }[form]
        return httpx.Response(200, headers={"Content-Encoding": "gzip"}, **source)

    async with mocked(handler) as client:
        response = await client.post("/", content=pieces(b"a", b"b"))
    assert (response.text, response.elapsed.total_seconds() > 0) == ("ab", True)


async def test_a_long_deadline_reaches_the_inner_read_timeout():
    def handler(request):
        return httpx.Response(200, json=request.extensions["timeout"]["read"])

    async with mocked(handler, deadline=180) as client:
        assert (await client.get("/")).json() == 180


@pytest.mark.parametrize(
    "error, raised, attempts",
    [
        (httpx.ConnectError("no"), httpx.ConnectError, 3),
        (httpx.ReadError("no"), httpx.ReadError, 1),
        (ssl.SSLError("bad record"), httpx.ReadError, 1),
    ],
)
async def test_a_write_goes_again_only_if_nothing_was_sent(error, raised, attempts):
    def handler(request):
        seen.append(request)
        raise error

    seen = []
    async with mocked(handler, retry=Retry()) as client:
        assert await result_of(client.post("/")) is raised
    assert len(seen) == attempts


async def test_an_inner_certificate_error_is_a_connect_error(certificates):
    inner = httpx.AsyncHTTPTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    async with serve(tls=certificates.server()) as server:
        async with protected(server.url, transport=inner) as client:
            assert await result_of(client.get("/")) is httpx.ConnectError


async def test_an_inner_bodys_error_quotes_none_of_it(instrument):
    instrument()
    async with talking(replying(CHUNKED + b"secret\r\n")) as (client, _):
        with pytest.raises(httpx.RemoteProtocolError, match="chunk header$"):
            await client.get("/")


class Body(httpx.AsyncByteStream):
    """It gives one piece, and ends when it is closed."""

    def __init__(self, error=None):
        self.closed, self.error = asyncio.Event(), error

    async def __aiter__(self):
        yield b"part"
        await self.closed.wait()

    async def aclose(self):
        self.closed.set()
        if self.error:
            raise self.error


@pytest.mark.parametrize("error", [None, OSError()])
async def test_an_inner_body_is_closed_at_the_deadline(error):
    body = Body(error)
    async with mocked(
        lambda _: httpx.Response(200, stream=body), deadline=0.03
    ) as client:
        assert await result_of(client.get("/")) is DeadlineExceeded
    assert body.closed.is_set()


async def test_a_body_that_another_task_closes_does_not_look_whole():
    async with mocked(lambda _: httpx.Response(200, stream=Body())) as client:
        async with client.stream("GET", "/") as response:
            reading = asyncio.create_task(response.aread())
            await asyncio.sleep(0.01)
        with pytest.raises(httpx.ReadError):
            await reading


def one_connection():
    return httpx.AsyncHTTPTransport(
        verify=False, limits=httpx.Limits(max_connections=1)
    )


class Wrapper(httpx.AsyncBaseTransport):
    def __init__(self, inner):
        self.inner = inner
        self.handle_async_request = inner.handle_async_request
        self.aclose = inner.aclose


@pytest.mark.parametrize("wrapped", [False, True])
async def test_a_deadline_in_the_dial_leaves_httpxs_pool_its_place(wrapped):
    inner = Wrapper(Wrapper(one_connection())) if wrapped else one_connection()
    with black_hole() as port:
        async with serve() as server, protected(transport=inner) as client:
            hung = client.get(f"http://127.0.0.1:{port}", extensions=own(deadline=0.05))
            waiting = client.get(server.url)
            results = await asyncio.gather(result_of(hung), result_of(waiting))
            assert results == [DeadlineExceeded, 200]


async def test_clearing_up_in_httpxs_pool_spares_other_calls():
    async def script(peer):
        await replying(CHUNKED)(peer)
        await finish.wait()
        await peer.send(b"0\r\n\r\n")

    finish, inner = asyncio.Event(), httpx.AsyncHTTPTransport(verify=False)
    async with serve(script) as slow, serve(silent) as hung, serve() as idle:
        async with protected(transport=inner) as client:
            await client.get(idle.url)
            async with client.stream("GET", slow.url) as response:
                call = client.get(hung.url, extensions=own(deadline=0.05))
                assert await result_of(call) is DeadlineExceeded
                await eventually(lambda: hung.open == 0)
                finish.set()
                assert await response.aread() == b""
            await client.get(idle.url)
    assert idle.accepted == 1


async def test_a_body_that_is_closed_just_as_it_ends_is_closed_cleanly():
    class Lingering(httpx.AsyncByteStream):
        async def __aiter__(self):
            yield b"all"

        async def aclose(self):
            closing.set()
            await asyncio.sleep(0.01)

    closing = asyncio.Event()
    async with mocked(lambda _: httpx.Response(200, stream=Lingering())) as client:
        async with client.stream("GET", "/") as response:
            reading = asyncio.create_task(response.aread())
            await closing.wait()
        assert await reading == b"all"


async def test_closing_the_client_waits_for_inner_bodies_to_close():
    class Slow(Body):
        async def aclose(self):
            await asyncio.sleep(0.05)
            await super().aclose()

    body = Slow()
    async with mocked(
        lambda _: httpx.Response(200, stream=body), deadline=0.03
    ) as client:
        response = await client.send(client.build_request("GET", "/"), stream=True)
        await eventually(lambda: record(client).in_flight == 0)
    assert body.closed.is_set()
    with pytest.raises(DeadlineExceeded):
        await response.aread()
