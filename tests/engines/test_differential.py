"""The same calls through httpx's own transport and through ours."""

import io
import itertools
import random

import httpx
import pytest

from tests.engines.peers import (
    http_proxy,
    pieces,
    replying,
    reset,
    silent,
    stock,
    talking,
)
from tests.engines.samples import CHUNKED, OK, RESPONSES
from tests.support.clients import protected, record
from tests.support.servers import answer, free_port, serve


async def outcome(call):
    try:
        response = await call
    except httpx.HTTPError as error:
        return type(error)
    return (
        response.http_version,
        response.status_code,
        response.extensions["reason_phrase"],
        response.headers.raw,
        response.content,
        response.num_bytes_downloaded,
    )


def splits(data):
    yield [data]
    if len(data) < 200:
        yield [data[at : at + 1] for at in range(len(data))]
    cuts = sorted(random.Random(data).choices(range(len(data) + 1), k=3))
    yield [data[a:b] for a, b in itertools.pairwise([0, *cuts, len(data)])]


@pytest.mark.parametrize("name", RESPONSES)
async def test_a_response_reads_the_same_however_it_is_split(name):
    async def script(peer):
        await replying(*chunks)(peer)

    async with serve(script) as server:
        for method in "GET", "HEAD":
            chunks = [RESPONSES[name]]
            async with stock(server.url) as client:
                expected = await outcome(client.request(method, "/"))
            ways = splits(RESPONSES[name]) if method == "GET" else [chunks]
            for chunks in ways:  # noqa: B007
                async with protected(server.url) as client:
                    assert await outcome(client.request(method, "/")) == expected
                    assert record(client).in_flight == 0


FORM = {"Content-Type": "multipart/form-data; boundary=fixed"}
REQUESTS = {
    "get": lambda: {"method": "GET"},
    "odd target": lambda: {"method": "GET", "url": "/a b/ż/%2F?q=1 2&r=é#fragment"},
    "odd method": lambda: {"method": "PROPFIND"},
    "empty post": lambda: {},
    "json": lambda: {"json": {"a": [1, "é"]}},
    "form": lambda: {"data": {"a": "1 2"}},
    "large": lambda: {"content": bytes(range(256)) * 3000},
    "generator": lambda: {"content": pieces(b"one", b"", bytearray(b"two"))},
    "empty generator": lambda: {"content": pieces()},
    "generator with a length": lambda: {
        "content": pieces(b"one", b"two"),
        "headers": {"Content-Length": "6"},
    },
    "multipart": lambda: {
        "data": {"a": "1"},
        "files": {"f": ("f.bin", io.BytesIO(bytes(100_000)))},
        "headers": FORM,
    },
    "repeated headers": lambda: {"headers": [("X-A", "1"), ("x-a", "2"), ("X-B", "")]},
    "bytes in a value": lambda: {"headers": {"X-A": b"\xff\x01\ta"}},
    "own host": lambda: {"headers": [("X-A", "1"), ("host", "other.test")]},
    "two hosts": lambda: {"headers": [("Host", "a"), ("Host", "b")]},
    "closing": lambda: {"headers": {"Connection": "Close"}},
    "expecting": lambda: {"headers": {"Expect": "100-continue"}, "content": b"x"},
    "chunked by name": lambda: {
        "headers": {"Transfer-Encoding": "Chunked"},
        "content": b"x",
    },
    "gzip by name": lambda: {"headers": {"Transfer-Encoding": "gzip"}},
    "equal lengths": lambda: {
        "headers": [("Content-Length", "1, 1"), ("Content-Length", "1")],
        "content": b"x",
    },
    "unequal lengths": lambda: {
        "headers": [("Content-Length", "1"), ("Content-Length", "2")]
    },
    "a word for a length": lambda: {"headers": {"Content-Length": "many"}},
    "CR LF in a value": lambda: {"headers": {"X-A": "1\r\nX-B: 2"}},
    "LF ends a value": lambda: {"headers": {"X-A": "1\n"}},
    "NUL in a value": lambda: {"headers": {"X-A": "1\0"}},
    "a blank starts a value": lambda: {"headers": {"X-A": " 1"}},
    "a blank ends a value": lambda: {"headers": {"X-A": "1 "}},
    "CR LF in a name": lambda: {"headers": {"X\r\nA": "1"}},
    "no name": lambda: {"headers": {"": "1"}},
    "CR LF in the method": lambda: {"method": "GET / HTTP/1.1\r\nX:"},
}


@pytest.mark.parametrize("name", REQUESTS)
async def test_a_request_is_the_same_bytes_on_the_wire(name):
    wire, results = bytearray(), []

    async def script(peer):
        feed = peer.reader.feed_data
        wire.extend(peer.reader._buffer)
        peer.reader.feed_data = lambda data: (wire.extend(data), feed(data))
        await replying(answer())(peer)

    async with serve(script) as server:
        for make in stock, protected:
            async with make(server.url) as client:
                call = {"method": "POST", "url": "/", **REQUESTS[name]()}
                results.append((await outcome(client.request(**call)), bytes(wire)))
            wire.clear()
    assert results[0] == results[1]


async def test_a_request_without_a_host_header_is_refused():
    async with serve() as server:
        for make in stock, protected:
            async with make(server.url) as client:
                request = client.build_request("GET", "/")
                del request.headers["host"]
                with pytest.raises(httpx.LocalProtocolError):
                    await client.send(request)


@pytest.mark.parametrize(
    "script, error",
    [
        (replying(then=reset), httpx.ReadError),
        (replying(answer(b"hello")[:-1], then=reset), httpx.ReadError),
        (replying(OK + b"\r\nended by a reset", then=reset), httpx.ReadError),
        (silent, httpx.ReadTimeout),
        (replying(OK, then=silent), httpx.ReadTimeout),
        (replying(CHUNKED, then=silent), httpx.ReadTimeout),
    ],
)
async def test_a_broken_connection_raises_the_same_error(script, error):
    timeout = httpx.Timeout(5, read=0.03 if error is httpx.ReadTimeout else 5)
    async with serve(script) as server:
        for make in stock, protected:
            async with make(server.url, timeout=timeout) as client:
                assert await outcome(client.get("/")) is error


@pytest.mark.parametrize(
    "url, error",
    [
        ("http://127.0.0.1:{}", httpx.ConnectError),
        ("ftp://127.0.0.1:{}", httpx.UnsupportedProtocol),
        ("/relative", httpx.UnsupportedProtocol),
        ("http://", httpx.UnsupportedProtocol),
    ],
)
async def test_a_url_that_leads_nowhere_raises_the_same_error(url, error):
    for make in stock, protected:
        async with make("", verify=False) as client:
            assert await outcome(client.get(url.format(free_port()))) is error


@pytest.mark.parametrize("secure", [False, True])
async def test_a_proxy_gets_the_same_bytes(certificates, secure):
    tls = certificates.server() if secure else None
    async with serve(tls=tls) as server, serve(http_proxy) as relay:
        proxy = httpx.Proxy(relay.url, auth=("me", "p:w"), headers={"X-Via": "1"})
        for make in stock, protected:
            async with make(server.url, proxy=proxy, verify=False) as client:
                assert (await client.get("/a?b")).text == "ok"
    assert relay.requests[0] == relay.requests[1]
    assert server.requests[0] == server.requests[1]


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("reply", [answer(), b"", answer()[:-1]])
async def test_trace_gets_the_same_events(certificates, secure, reply):
    async def trace(name, details):
        events[-1].append((name, sorted(details)))

    events = []
    async with serve(
        replying(reply), tls=certificates.server() if secure else None
    ) as s:
        for make in stock, protected:
            events.append([])
            async with make(s.url, verify=False) as client:
                await outcome(client.get("/", extensions={"trace": trace}))
    assert events[0] == events[1]


async def test_redirects_auth_cookies_and_hooks_work_the_same():
    async def script(peer):
        while seen := await peer.request():
            if seen.path == "/start":
                moved = ["Location: /locked", "Set-Cookie: visit=1"]
                await peer.send(answer(status=307, headers=moved))
            elif "authorization" in seen.headers:
                await peer.send(answer(seen.body))
            else:
                await peer.send(answer(status=401))

    class Token(httpx.Auth):
        def auth_flow(self, request):
            refusal = yield request
            refusal.request.headers["Authorization"] = "Bearer 1"
            yield refusal.request

    async def hook(response):
        statuses.append(response.status_code)

    statuses = []
    async with serve(script) as server:
        for make in stock, protected:
            async with make(server.url) as client:
                client.event_hooks = {"response": [hook]}
                response = await client.post(
                    "/start", content=b"hi", auth=Token(), follow_redirects=True
                )
            assert (response.text, client.cookies["visit"]) == ("hi", "1")
            assert response.elapsed.total_seconds() > 0
    assert statuses == [307, 401, 200] * 2
    assert server.requests[:3] == server.requests[3:]
    assert server.accepted == 2


# The differences that are meant, as docs/differences.md lists them.


@pytest.mark.parametrize(
    "response",
    [
        CHUNKED + b"2\r\nokXX0\r\n\r\n",
        OK + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n",
        CHUNKED + b"0\r\nContent-Length: " + b"9" * 5000 + b"x\r\n\r\n",
    ],
    ids=["no line end after a chunk", "endless digits", "a bad trailer"],
)
async def test_bad_framing_is_a_protocol_error(response):
    async with talking(replying(response)) as (client, _):
        with pytest.raises(httpx.RemoteProtocolError):
            await client.get("/")


@pytest.mark.parametrize("length, word", [("2", "longer"), ("4", "shorter")])
async def test_a_body_that_belies_its_length_raises_an_httpx_error(length, word):
    async with talking() as (client, _):
        with pytest.raises(httpx.LocalProtocolError, match=word):
            await client.post("/", content=b"abc", headers={"Content-Length": length})
        assert record(client).failures == record(client).connections == 0


async def test_errors_quote_no_header_value():
    async with talking(replying(OK + b"Bad Name: secret\r\n\r\n")) as (client, _):
        for headers in {}, {"Authorization": "secret\n"}:
            with pytest.raises(httpx.ProtocolError) as caught:
                await client.get("/", headers=headers)
            assert "secret" not in str(caught.value)
