"""TLS in each form that httpx takes."""

import asyncio
import gc
import ssl
import weakref
from pathlib import Path

import httpx
import pytest

from httpx_resilience import Breaker, CircuitOpen, Retry
from tests.engines.peers import both_loops, replying, talking
from tests.engines.samples import OK
from tests.support.clients import eventually, protected, record, result_of
from tests.support.servers import always_ok, answer, serve


@pytest.mark.parametrize("form", ["false", "str", "path", "context", "variable"])
async def test_each_way_to_trust_a_server(certificates, monkeypatch, form):
    if form == "variable":
        monkeypatch.setenv("SSL_CERT_FILE", certificates.authority)
    verify = {
        "false": False,
        "str": certificates.authority,
        "path": Path(certificates.authority),
        "context": certificates.client(),
        "variable": True,
    }[form]
    async with talking(tls=certificates, verify=verify) as (client, server):
        assert [(await client.get("/")).text for _ in range(2)] == ["ok", "ok"]
    assert server.accepted == 1


async def test_without_trust_env_the_variable_is_ignored(certificates, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", certificates.authority)
    async with talking(tls=certificates, verify=True, trust_env=False) as (client, _):
        assert await result_of(client.get("/")) is httpx.ConnectError


@pytest.mark.parametrize("form", ["one file", "two files", "none"])
async def test_a_client_certificate_is_shown(engine, certificates, form):
    identity = certificates.identity
    cert = {"one file": identity, "two files": (identity, identity), "none": None}[form]
    async with serve(tls=certificates.server(mutual=True)) as server:
        async with protected(server.url, verify=False, cert=cert) as client:
            result = await result_of(client.get("/"))
    assert result == 200 if cert else issubclass(result, httpx.TransportError)


async def test_a_connection_serves_only_its_own_sni_hostname(engine, certificates):
    async with talking(tls=certificates) as (client, server):
        good, evil = ({"sni_hostname": name} for name in ("good.test", "evil.test"))
        assert (await client.get("/", extensions=good)).text == "ok"
        with pytest.raises(httpx.ConnectError, match="evil.test"):
            await client.get("/", extensions=evil)
        await client.get("/", extensions=good)
    assert (server.accepted, len(server.requests)) == (1, 2)


async def test_an_untrusted_certificate_is_tried_once_for_each_call(
    engine, certificates
):
    handshakes, tls = [], certificates.server()
    tls.sni_callback = lambda *_: handshakes.append(1)
    settings = {
        "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        "retry": Retry(),
        "breaker": Breaker(failures=2, cooldown=60),
    }
    async with serve(tls=tls) as server, protected(server.url, **settings) as client:
        for count in 1, 2:
            with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
                await client.get("/")
            assert len(handshakes) == count
        with pytest.raises(CircuitOpen, match="ConnectError"):
            await client.get("/")


@both_loops
@pytest.mark.parametrize("greeting", [b"", answer(status=400)])
async def test_a_server_without_tls_is_a_connect_error(engine, greeting):
    async def script(peer):
        await peer.reader.read(1)
        await peer.send(greeting)

    async with serve(script) as server, protected() as client:
        url = f"https://127.0.0.1:{server.port}"
        assert await result_of(client.get(url)) is httpx.ConnectError
        assert record(client).connections == 0


@pytest.mark.parametrize("early", [answer(b"forged"), None], ids=["answer", "close"])
async def test_nothing_from_before_the_handshake_passes_as_secure(certificates, early):
    async def script(peer):
        if early:
            await peer.send(early)
            await peer.writer.start_tls(certificates.server())
            await always_ok(peer)

    async def dawdle(name, details):
        if name == "connection.start_tls.started":
            await asyncio.sleep(0.05)

    async with serve(script) as server, protected() as client:
        url = f"https://127.0.0.1:{server.port}"
        call = client.get(url, extensions={"trace": dawdle})
        assert await result_of(call) is httpx.ConnectError


@both_loops
async def test_a_body_may_end_without_a_tls_goodbye(certificates):
    async def vanish(peer):
        peer.writer.transport.abort()

    script = replying(OK + b"\r\nall", then=vanish)
    async with talking(script, tls=certificates) as (client, _):
        assert (await client.get("/")).text == "all"


@both_loops
@pytest.mark.parametrize("body", [b"", bytes(100_000)], ids=["small", "upload"])
async def test_a_closed_connection_lets_go_of_its_tls_buffers(body, certificates):
    async with talking(tls=certificates) as (client, _):
        response = await client.post("/", content=body)
        stream = response.extensions["network_stream"]
        tls = weakref.ref(stream.get_extra_info("ssl_object"))
        gc.disable()
        try:
            await client.aclose()
            await eventually(lambda: tls() is None, within=2)
        finally:
            gc.enable()
