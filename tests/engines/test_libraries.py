"""Facts and private names of other libraries that the engines rely on.

When an upgrade breaks one of these, the test's name says what to look at.
"""

import asyncio
import inspect
import socket
import ssl

import h2.config
import h2.connection
import h2.exceptions
import h11
import httpcore
import httptools
import httpx
import pytest
import respx
from httpcore._async.socks_proxy import _init_socks5_connection
from httpcore._utils import is_socket_readable
from httpcore.backends.base import AsyncNetworkBackend
from httpcore.backends.mock import AsyncMockBackend
from httpx._transports.default import map_httpcore_exceptions
from httpx._utils import URLPattern, get_environment_proxies
from hyperframe.frame import GoAwayFrame

from tests.engines.peers import stock
from tests.engines.samples import CHUNKED, CHUNKS, OK, RESPONSES
from tests.support.clients import result_of
from tests.support.servers import answer, black_hole, serve


def test_headers_keep_each_name_as_given_and_in_lower_case():
    headers = httpx.Headers({"X-A": "1"})
    assert headers._list == [(b"X-A", b"x-a", b"1")]
    response = httpx.Response(200, stream=httpx.AsyncByteStream())
    response.headers._list = headers._list
    assert response.headers["x-a"] == "1"


def test_a_body_in_memory_is_a_byte_stream():
    for arguments, body in ({}, b""), ({"content": "a"}, b"a"), ({"json": 1}, b"1"):
        stream = httpx.Request("POST", "http://a.test", **arguments).stream
        assert (type(stream), stream._stream) == (httpx.ByteStream, body)


def test_httpx_checks_no_method_or_header_but_does_check_the_target():
    request = httpx.Request("A\r\n", "http://a.test/a b", headers={"B\r\n": "\r\n\0"})
    assert (request.method, request.headers["b\r\n"]) == ("A\r\n", "\r\n\0")
    assert request.url.raw_path == b"/a%20b"
    with pytest.raises(httpx.InvalidURL):
        httpx.URL("http://a.test/\r\n")


def test_proxy_variables_become_patterns_that_sort_most_specific_first(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "proxy.test")
    monkeypatch.setenv("NO_PROXY", "a.test")
    found = get_environment_proxies()
    assert found == {"all://": "http://proxy.test", "all://*a.test": None}
    first = min(map(URLPattern, found))
    assert first.matches(httpx.URL("http://a.test"))
    assert not first.matches(httpx.URL("http://b.test"))


def test_httpcores_errors_map_to_httpxs():
    with pytest.raises(httpx.ProxyError), map_httpcore_exceptions():
        raise httpcore.ProxyError


def test_httpcore_tells_a_readable_socket():
    near, far = socket.socketpair()
    with near, far:
        assert not is_socket_readable(near)
        far.close()
        assert is_socket_readable(near)


def test_httpcores_socks_handshake_takes_any_stream():
    parameters = inspect.signature(_init_socks5_connection).parameters
    assert list(parameters) == ["stream", "host", "port", "auth"]


async def test_httpxs_transport_dials_through_its_pools_backend():
    async with stock("http://127.0.0.1:1") as client:
        pool = client._transport._pool
        assert isinstance(pool._network_backend, AsyncNetworkBackend)
        pool._network_backend = AsyncMockBackend([answer(b"swapped")])
        assert (await client.get("/")).text == "swapped"


async def test_httpcore_keeps_the_place_of_a_cancelled_dial():
    with black_hole() as port:
        async with stock(f"http://127.0.0.1:{port}") as client:
            pool = client._transport._pool
            call = asyncio.create_task(client.get("/", extensions={"mark": 1}))
            await asyncio.sleep(0.02)
            (status,) = pool._requests
            assert status.request.extensions["mark"] == 1
            call.cancel()
            await asyncio.wait([call])
            assert (pool._requests, pool._pool) == ([], [status.connection])
            assert not status.connection.is_idle()


async def test_httpcore_lets_a_certificate_error_escape(certificates):
    verify = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    async with serve(tls=certificates.server()) as server:
        async with stock(server.url, verify=verify) as client:
            with pytest.raises(ssl.SSLCertVerificationError):
                await result_of(client.get("/"))


def test_httpcore_takes_a_head_of_at_most_164_kib():
    connection = httpcore.AsyncHTTP11Connection
    assert (
        connection.MAX_INCOMPLETE_EVENT_SIZE + connection.READ_NUM_BYTES == 164 * 1024
    )


async def test_respx_replaces_the_pools_method_and_answers_from_memory():
    original = httpcore.AsyncConnectionPool.handle_async_request
    with respx.mock:
        patch = httpcore.AsyncConnectionPool.handle_async_request
        assert patch.__globals__ is not original.__globals__
        respx.get("http://a.test").respond(text="mocked")
        transport = httpx.AsyncHTTPTransport(verify=False)
        request = httpx.Request("GET", "http://a.test")
        response = await transport.handle_async_request(request)
    assert isinstance(response.stream._httpcore_stream, httpx.ByteStream)


class Parsed:
    """What httptools makes of some bytes."""

    def __init__(self, data):
        self.headers, self.body, self.complete = [], b"", 0
        self.parser = httptools.HttpResponseParser(self)
        self.parser.feed_data(data)

    def on_header(self, name, value):
        self.headers.append((name, value))

    def on_headers_complete(self):
        self.keep_alive = self.parser.should_keep_alive()

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.complete += 1


@pytest.mark.parametrize(
    "name",
    [
        "bare LF",
        "equal lengths",
        "a list of lengths",
        "chunked with a length",
        "a control byte in a value",
    ],
)
def test_httptools_refuses_what_h11_accepts(name):
    with pytest.raises(httptools.HttpParserError):
        Parsed(RESPONSES[name])
    parser = h11.Connection(h11.CLIENT)
    parser.receive_data(RESPONSES[name])
    assert [type(parser.next_event()) for _ in range(2)] == [h11.Response, h11.Data]


def test_httptools_takes_odd_transfer_codings_for_a_plain_body():
    assert Parsed(RESPONSES["chunked and a tab"]).body == CHUNKS
    assert Parsed(RESPONSES["gzip as a transfer coding"]).body == b"ok"


def test_httptools_caps_nothing_and_keeps_blanks_after_a_value():
    value = b"a" * 2**20 + b" "
    assert Parsed(OK + b"X: " + value + b"\r\n\r\n").headers == [(b"X", value)]


def test_httptools_takes_a_trailer_for_a_header_of_the_next_response():
    trailer = CHUNKED + b"0\r\nContent-Length: 7\r\n\r\n"
    assert Parsed(trailer).headers[-1] == (b"Content-Length", b"7")
    assert Parsed(trailer + answer()).complete == 1


def test_httptools_knows_nothing_of_the_request_or_of_closing():
    assert Parsed(answer()[:-2]).complete == 0  # As an answer to HEAD would be.
    assert Parsed(RESPONSES["ended by closing"]).complete == 0
    assert Parsed(RESPONSES["two answers"]).complete == 2


def test_httptools_forgets_keep_alive_once_the_response_is_complete():
    parsed = Parsed(RESPONSES["plain"])
    assert parsed.keep_alive and not parsed.parser.should_keep_alive()


def h2_client():
    machine = h2.connection.H2Connection()
    machine.initiate_connection()
    head = [
        (":method", "GET"),
        (":scheme", "http"),
        (":path", "/"),
        (":authority", "a"),
    ]
    machine.send_headers(1, [*head, ("x", "a\r\nb")])  # It lets a line end through.
    return machine


def test_h2_gives_up_on_taken_streams_at_a_goaway():
    machine = h2_client()
    assert machine._frame_dispatch_table[GoAwayFrame] == machine._receive_goaway_frame
    machine.receive_data(GoAwayFrame(0, last_stream_id=1).serialize())
    with pytest.raises(h2.exceptions.ProtocolError):
        machine.send_data(1, b"more")


@pytest.mark.parametrize("event_loop", ["uvloop"], indirect=True)
async def test_uvloop_closes_a_descriptor_behind_its_sockets_back(event_loop):
    near, far = socket.socketpair()
    with far:
        adopting = event_loop.create_connection(asyncio.Protocol, sock=near)
        task = asyncio.create_task(adopting)
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        try:
            with pytest.raises(OSError, match="Bad file descriptor"):
                near.getsockname()
        finally:
            assert near.detach() >= 0
