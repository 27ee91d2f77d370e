"""Each request here has a secret in its query, its userinfo and its headers."""

import asyncio
import base64
import contextlib
import logging
import pickle
import ssl
import traceback
import warnings

import httpx
import pytest
import trustme
from prometheus_client import CollectorRegistry, generate_latest

from httpx_resilience import (
    Backoff,
    Breaker,
    Bulkhead,
    BulkheadFull,
    CircuitOpen,
    DeadlineExceeded,
    Failover,
    FailureStatus,
    Hedge,
    LastGood,
    LetterSettled,
    Outbox,
    Policy,
    RateLimit,
    RateLimited,
    Rejected,
    ResilientTransport,
    Retry,
    Static,
    degraded,
)
from httpx_resilience.redis import Fleet
from httpx_resilience.testing import Drill
from tests.support.clients import URL, eventually, own, protected, transport_of
from tests.support.servers import answer, free_port, serve
from tests.watching.support import Telemetry, by_path, metered

SECRET = "hunter2"
USERINFO = f"{SECRET}:{SECRET}"
# Also in the form that `Authorization: Basic` gives it.
SPELLINGS = SECRET, base64.b64encode(USERINFO.encode()).decode()
HEADERS = dict.fromkeys(["Cookie", "X-Api-Key", "X-Plain"], SECRET)
QUERY = f"?token={SECRET}&plain={SECRET}"


def secretive(url):
    return url.replace("://", f"://{USERINFO}@") + QUERY


def told_by(error):
    """An error as a log, a debugger or a task queue would show it, chain and all."""
    text = "".join(traceback.format_exception(error)) + repr(error)
    if type(error).__module__.startswith("httpx_resilience"):
        text += str(pickle.dumps(error))
    return text


class Witness:
    """Gathers all that the library says."""

    def __init__(self):
        self.said, self.events = [], []

    @contextlib.asynccontextmanager
    async def client(self, url=URL, **settings):
        def broken(event):
            raise ZeroDivisionError

        self.url, self.sdk, registry = url, Telemetry(), CollectorRegistry()
        listeners = [self.events.append, broken]
        async with protected(url, listeners=listeners, **settings) as self._client:
            self.transport = transport_of(self._client)
            metered(self._client, registry)
            self.sdk.watch(self._client)
            yield self._client
            self.said += [self.transport, self.transport.snapshot()]
        assert self.events
        self.said += [self.events, generate_latest(registry), self.sdk.points()]
        self.said += [span.to_json() for span in self.sdk.spans()]

    async def call(self, path="/", method="GET", headers=(), **options):
        """The status, or the class of the error."""
        url, headers = secretive(self.url + path), HEADERS | dict(headers)
        try:
            with self.sdk.span("call"):
                send = self._client.request(method, url, headers=headers, **options)
                response = await send
        except httpx.HTTPError as error:
            self.said.append(told_by(error))
            return type(error)
        if mark := degraded(response):
            self.said += [mark, told_by(mark.cause)]
        return response.status_code


@pytest.fixture
def witness(caplog):
    caplog.set_level(logging.DEBUG, "httpx_resilience")
    witness = Witness()
    yield witness
    said = [
        *map(str, witness.said),
        *map(caplog.handler.format, caplog.get_records("call")),
    ]
    assert [
        text for text in said if any(s in text.lower() or s in text for s in SPELLINGS)
    ] == []


def mocked(**settings):
    return {"transport": httpx.MockTransport(by_path)} | settings


def replying(data):
    async def script(peer):
        await peer.head()
        await peer.send(data)

    return serve(script)


@pytest.mark.looptime
async def test_refusals(witness):
    async with witness.client(**mocked(bulkhead=Bulkhead(limit=1, queue=0))):
        both = await asyncio.gather(witness.call("/200/1"), witness.call())
        assert both == [200, BulkheadFull]
        breaker, rate = Breaker(failures=1), RateLimit(rate=0.001, burst=1)
        witness.transport.configure(default=Policy(breaker=breaker, rate_limit=rate))
        assert await witness.call("/down") is httpx.ConnectError
        assert await witness.call() is CircuitOpen
        witness.transport.circuit(secretive(URL)).force_closed()
        assert await witness.call() is RateLimited


@pytest.mark.looptime
async def test_retries_hedges_and_fallbacks(witness):
    policy = {"retry": Retry(), "hedge": Hedge(after=0.1), "deadline": 2}
    async with witness.client(**mocked(fallback=[LastGood(), Static()], **policy)):
        for path in "/200", "/200/9", "/429", "/down", "/503":
            assert await witness.call(path) == 200


async def test_timeouts(witness):
    async def hang(peer):
        await peer.hang()

    async with serve(hang) as server, witness.client(server.url):
        for policy in own(deadline=0.02), own(attempt_timeout=0.02):
            assert await witness.call(extensions=policy) is DeadlineExceeded
        assert issubclass(await witness.call(timeout=0.02), httpx.TimeoutException)


async def test_closing_the_transport_under_calls(witness):
    async def hang(peer):
        await peer.hang()

    async with serve(hang) as server:
        async with witness.client(server.url, bulkhead=Bulkhead(limit=1)):
            calls = asyncio.gather(witness.call(), witness.call())
            await eventually(lambda: server.accepted)
            await witness.transport.aclose()
            assert (await calls)[1] is Rejected


async def test_no_connection(witness):
    async with witness.client(f"http://127.0.0.1:{free_port()}"):
        assert await witness.call() is httpx.ConnectError


async def test_an_untrusted_certificate(witness):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    trusting_none = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    async with serve(tls=tls) as server:
        async with witness.client(server.url, verify=trusting_none):
            assert await witness.call() is httpx.ConnectError


async def test_an_unknown_scheme(witness):
    async with witness.client(f"ftp://127.0.0.1:{free_port()}", verify=False):
        assert await witness.call() is httpx.UnsupportedProtocol


@pytest.fixture(params=["native", "httpcore"])
def engine(request, monkeypatch):
    """A tracing library's patch sends attempts through httpcore."""
    if request.param == "httpcore":
        original = httpx.AsyncHTTPTransport.handle_async_request
        monkeypatch.setattr(
            httpx.AsyncHTTPTransport, "handle_async_request", lambda *a: original(*a)
        )


BAD_HEADERS = [
    {"X-Token": f"{SECRET}\n"},
    {"X-Token": f"{SECRET}\0"},
    {"X-Token": f" {SECRET}"},
    {f"X-Token: {SECRET}": "x"},
    {"Content-Length": SECRET},
    {"Transfer-Encoding": SECRET},
]


async def test_bad_request_headers(witness, engine):
    async with serve() as server, witness.client(server.url):
        for headers in BAD_HEADERS:
            assert await witness.call(headers=headers) is httpx.LocalProtocolError


async def test_bad_request_headers_on_http2(witness):
    async def settings_only(peer):
        await peer.send(b"\0\0\0\4\0\0\0\0\0")
        await peer.hang()

    async with serve(settings_only) as server:
        async with witness.client(server.url, http1=False, http2=True):
            for headers in BAD_HEADERS[0], {"TE": SECRET}:
                assert await witness.call(headers=headers) is httpx.LocalProtocolError


OK = "HTTP/1.1 200 OK\r\n"
MALFORMED = [
    f"GET /{QUERY} HTTP/1.1\r\nCookie: {SECRET}\r\n\r\n",  # An echo.
    f"{OK}Set-Cookie {SECRET}\r\n\r\n",
    f"{OK}Set-Cookie: {SECRET}\0\r\n\r\n",
    f"{OK}Content-Length: {SECRET}\r\n\r\n",
    f"{OK}Transfer-Encoding: {SECRET}\r\n\r\n",
    f"{OK}Transfer-Encoding: chunked\r\n\r\n{SECRET}\r\n",
    f"{OK}Transfer-Encoding: chunked\r\n\r\n0\r\nSet-Cookie {SECRET}\r\n\r\n",
    f"{OK}Set-Cookie: {SECRET}\r\nContent-Length: 99\r\n\r\n{SECRET}",
    f"{OK}Set-Cookie: {SECRET}",
    f"{OK}Set-Cookie: {SECRET * 30000}",
]


async def test_malformed_responses(witness, engine):
    async def script(peer):
        seen = await peer.head()
        await peer.send(MALFORMED[int(seen.headers["x-number"])].encode())

    async with serve(script) as server, witness.client(server.url, breaker=None):
        for number in range(len(MALFORMED)):
            result = await witness.call(headers={"X-Number": str(number)})
            assert result is httpx.RemoteProtocolError


async def test_a_failure_status_with_secrets_in_the_response(witness):
    headers = [f"{name}: {SECRET}" for name in ("Set-Cookie", "Retry-After")]
    retry = Retry(attempts=2, backoff=Backoff(initial=0.001, maximum=0.001))
    data = answer(SECRET.encode(), 503, [*headers, "Connection: close"])
    async with replying(data) as server:
        async with witness.client(server.url, retry=retry, fallback=Static()):
            assert await witness.call() == 200
    assert witness.events[-1].cause == FailureStatus.__name__


@pytest.mark.parametrize(
    "scheme, reply",
    [
        ("http", answer(SECRET.encode(), 407, [f"Proxy-Authenticate: {SECRET}"])),
        ("http", f"Proxy-Authorization: {SECRET}\r\n\r\n".encode()),
        ("http", b""),
        ("socks5", b"\5\2"),
        ("socks5", SECRET.encode()),
    ],
    ids=["407", "garbage", "silence", "socks refusal", "socks garbage"],
)
async def test_a_proxy_with_a_password_that_fails(witness, scheme, reply):
    async def script(peer):
        await peer.reader.read(65536)
        await peer.send(reply)
        if reply == b"\5\2":
            await peer.reader.read(65536)
            await peer.send(b"\1\1")

    async with serve(script) as server:
        proxy = f"{scheme}://{USERINFO}@127.0.0.1:{server.port}"
        async with witness.client("https://upstream.test", proxy=proxy, verify=False):
            assert issubclass(await witness.call(), httpx.TransportError)


@pytest.mark.parametrize("status", [200, 503])
async def test_failover(witness, status):
    async with replying(answer(status=status)) as backup:
        failover = Failover(backup.url, forward_credentials=True)
        async with witness.client(f"http://127.0.0.1:{free_port()}", fallback=failover):
            assert await witness.call() == (
                200 if status == 200 else httpx.ConnectError
            )
    assert SECRET in backup.requests[0].path


async def test_an_outbox_that_declines_a_request_with_credentials(witness, tmp_path):
    outbox = Outbox(tmp_path / "outbox.db")
    async with witness.client(**mocked(fallback=outbox)):
        assert await witness.call("/down", "POST") is httpx.ConnectError


@pytest.mark.parametrize("fate", ["delivered", "postponed", "dead"])
async def test_an_outbox_that_delivers(witness, tmp_path, fate):
    async def script(peer):
        await peer.request()
        later = {"delivered": answer(), "dead": answer(SECRET.encode(), 400)}
        reply = later.get(fate) if len(peer.server.requests) > 1 else None
        await peer.send(reply or MALFORMED[1].encode())

    def restore(request):
        request.headers["X-Api-Key"] = SECRET
        return request

    def fates():
        return [e.outcome for e in witness.events if isinstance(e, LetterSettled)]

    outbox = Outbox(tmp_path / "outbox.db", auth=restore)
    async with serve(script) as server:
        async with witness.client(server.url, fallback=outbox):
            assert await witness.call(method="POST") == 202
        async with witness.client(server.url, fallback=outbox):
            await eventually(lambda: fate in fates())
    witness.said.append(outbox)


@pytest.mark.parametrize(
    "reply",
    [f"-ERR unknown command 'AUTH', with args beginning with: '{SECRET}'", SECRET, ""],
    ids=["refusal", "garbage", "silence"],
)
async def test_a_redis_that_turns_its_password_down(witness, caplog, reply):
    async def script(peer):
        await peer.reader.read(65536)
        await peer.send(f"{reply}\r\n".encode() if reply else b"")

    async with serve(script) as server:
        fleet = Fleet(f"redis://{USERINFO}@127.0.0.1:{server.port}")
        async with witness.client(**mocked(fleet=fleet)):
            assert await witness.call() == 200
            await eventually(lambda: "Redis at" in caplog.text)
    witness.said.append(fleet)


async def test_a_drill(witness):
    fault = httpx.Response(503, headers=HEADERS)
    async with witness.client(**mocked()):
        with Drill(witness.transport, fault, share=1):
            assert await witness.call() == 503


async def test_a_response_that_is_never_closed(witness):
    async def endless(peer):
        await peer.head()
        await peer.send(OK.encode() + b"\r\n")
        await peer.hang()

    async with serve(endless) as server, protected(server.url) as client:
        request = client.build_request("GET", secretive(server.url), headers=HEADERS)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            await transport_of(client).handle_async_request(request)
            await eventually(lambda: caught)
        witness.said += caught


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ResilientTransport(hosts={secretive(URL): Policy()}),
        lambda: ResilientTransport(hosts={secretive(URL): None}),
        lambda: ResilientTransport(hosts=[secretive(URL)]),
        lambda: ResilientTransport(proxy=secretive("ftp://proxy.test"), verify=False),
        lambda: ResilientTransport(verify=False).circuit(secretive("ftp://a.test")),
        lambda: ResilientTransport(verify=False).circuit(f"http://u:{SECRET}/@a.test"),
        lambda: ResilientTransport(proxy=f"http://u:{SECRET}/@a.test", verify=False),
        lambda: Fleet(f"redis://u:{SECRET}/@a.test"),
        lambda: Failover(secretive(URL)),
        lambda: Failover(f"{USERINFO}@a.test"),
        lambda: Failover(f"http://u:{SECRET}/@a.test"),
        lambda: Policy(fallback=secretive(URL)),
        lambda: Policy(fallback=httpx.URL(secretive(URL))),
    ],
)
def test_mistakes_in_settings(witness, mistake):
    with pytest.raises((ValueError, TypeError, httpx.InvalidURL)) as caught:
        mistake()
    witness.said.append(told_by(caught.value))


def test_settings_that_hold_a_header(witness):
    witness.said.append(Policy(fallback=Static(headers={"X-Api-Key": SECRET})))
