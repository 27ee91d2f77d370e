"""HTTP, HTTPS and SOCKS proxies."""

import contextlib

import httpx
import pytest

from tests.engines.peers import (
    both_loops,
    http2,
    http_proxy,
    replying,
    socks_proxy,
)
from tests.support.clients import protected, record, result_of, transport_of
from tests.support.servers import answer, free_port, serve


def socks(server, userinfo=""):
    return f"socks5://{userinfo}127.0.0.1:{server.port}"


@both_loops
@pytest.mark.parametrize("kind", ["http", "https", "socks5"])
@pytest.mark.parametrize("origin", ["http", "https", "h2"])
async def test_each_proxy_carries_each_protocol(certificates, kind, origin):
    async def echo(stream):
        await stream.answer(await stream.body())

    async def echo_http1(peer):
        while seen := await peer.request():
            await peer.send(answer(seen.body))

    script, tls = {
        "http": (echo_http1, None),
        "https": (echo_http1, certificates.server()),
        "h2": (http2(echo), certificates.server("h2")),
    }[origin]
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(serve(script, tls=tls))
        relay = await stack.enter_async_context(
            serve(
                socks_proxy if kind == "socks5" else http_proxy,
                tls=certificates.server() if kind == "https" else None,
            )
        )
        settings = {
            "proxy": f"{kind}://127.0.0.1:{relay.port}",
            "verify": certificates.authority,
            "http2": True,
        }
        async with protected(server.url, **settings) as client:
            for body in b"small", bytes(range(256)) * 2500:
                assert (await client.post("/", content=body)).content == body
            assert list(transport_of(client).snapshot()) == [server.url]
    assert relay.accepted == 1


async def test_an_https_proxy_is_verified_even_if_upstreams_are_not(certificates):
    async with serve(http_proxy, tls=certificates.server()) as relay, serve() as server:
        async with protected(server.url, proxy=relay.url, verify=False) as client:
            with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
                await client.get("/")


async def test_a_proxys_password_does_not_enter_the_tunnel(engine, certificates):
    async with serve(http_proxy) as relay, serve(tls=certificates.server()) as server:
        proxy = relay.url.replace("//", "//me:secret@")
        async with protected(server.url, proxy=proxy, verify=False) as client:
            await client.get("/")
    assert relay.requests[0].headers["proxy-authorization"] == "Basic bWU6c2VjcmV0"
    assert "proxy-authorization" not in server.requests[0].headers


async def test_a_socks_proxy_gets_the_password_and_resolves_the_name(engine):
    async with serve(socks_proxy) as relay, serve() as server:
        async with protected(proxy=socks(relay, "me:secret@")) as client:
            assert (await client.get(f"http://far.test:{server.port}")).text == "ok"
    assert b"\x02me\x06secret" in relay.requests[1]
    assert b"far.test" in relay.requests[2]


@pytest.mark.parametrize(
    "variables, settings, proxied",
    [
        ({"HTTP_PROXY": "http://{}"}, {}, True),
        ({"http_proxy": "{}"}, {}, True),
        ({"ALL_PROXY": "http://{}"}, {}, True),
        ({"HTTPS_PROXY": "http://{}"}, {}, False),
        ({"HTTP_PROXY": "http://{}", "NO_PROXY": "a.test, 127.0.0.1"}, {}, False),
        ({"HTTP_PROXY": "http://{}", "NO_PROXY": "a.test"}, {}, True),
        ({"HTTP_PROXY": "http://{}", "NO_PROXY": "*"}, {}, False),
        ({"HTTP_PROXY": "http://{}"}, {"trust_env": False}, False),
    ],
)
async def test_proxy_variables(engine, monkeypatch, variables, settings, proxied):
    async with serve(http_proxy) as relay, serve() as server:
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(f"127.0.0.1:{relay.port}"))
        async with protected(server.url, **settings) as client:
            assert (await client.get("/")).text == "ok"
    assert relay.accepted == proxied


async def test_a_unix_socket_ignores_proxy_variables(monkeypatch, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("uds") / "s")
    monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{free_port()}")
    async with serve(uds=path) as server, protected(uds=path) as client:
        await client.get("/plain")
    assert server.requests[0].path == "/plain"


@pytest.mark.parametrize(
    "reply, error, cause",
    [
        (answer(status=407), httpx.ProxyError, "407"),
        (b"", httpx.RemoteProtocolError, "disconnected"),
        (b"nonsense\r\n\r\n", httpx.RemoteProtocolError, "status line$"),
    ],
)
async def test_a_proxy_that_gives_no_tunnel(engine, reply, error, cause):
    async with serve(replying(reply)) as relay, protected(proxy=relay.url) as client:
        with pytest.raises(error, match=cause):
            await client.get("https://far.test")
        assert record(client).connections == 0


@pytest.mark.parametrize("reply", [b"\x05\xff", b"nonsense", b""])
async def test_a_socks_proxy_that_gives_no_tunnel(reply):
    async def script(peer):
        await peer.reader.read(99)
        await peer.send(reply)

    async with serve(script) as relay, protected(proxy=socks(relay)) as client:
        assert await result_of(client.get("/")) is httpx.ProxyError


async def test_a_name_too_long_for_socks_is_a_proxy_error():
    async with serve(socks_proxy) as relay, protected(proxy=socks(relay)) as client:
        with pytest.raises(httpx.ProxyError, match="255"):
            await client.get(f"http://{'a' * 300}.test")


async def test_a_proxy_that_is_down_is_a_connect_error(engine):
    async with protected(proxy=f"http://127.0.0.1:{free_port()}") as client:
        assert await result_of(client.get("/")) is httpx.ConnectError
