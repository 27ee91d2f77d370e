"""Real servers, a real proxy and real clients, all on loopback."""

import asyncio
import hashlib
import random
import subprocess
import sys

import anthropic
import httpx
import pytest
from authlib.integrations.httpx_client import AsyncOAuth2Client

from httpx_resilience import Breaker, Bulkhead, ResilientTransport
from tests.engines.nginx import nginx as start_nginx
from tests.engines.peers import both_loops, pieces, stock
from tests.support.clients import protected, record
from tests.support.programs import program, running
from tests.support.servers import free_port

BODY = random.Random(1).randbytes(300_000)

SITE = """
keepalive_requests 20; lingering_close off; gzip on; gzip_types *;
location /ok { return 200 ok; }
"""


@pytest.fixture(scope="module")
def uvicorn(pytestconfig):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "tests.engines.app:app", "--port", port]
    with running([*command, "--log-level", "error"], port, cwd=pytestconfig.rootpath):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def hypercorn(pytestconfig, certificates):
    port, identity = free_port(), certificates.identity
    command = [sys.executable, "-m", "hypercorn", "tests.engines.app:app"]
    command += [
        "-b",
        f"127.0.0.1:{port}",
        "--certfile",
        identity,
        "--keyfile",
        identity,
    ]
    with running(command, port, cwd=pytestconfig.rootpath, stderr=subprocess.DEVNULL):
        yield f"https://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def nginx(tmp_path_factory, certificates):
    folder = tmp_path_factory.mktemp("nginx")
    (folder / "file").write_bytes(BODY)
    with start_nginx(folder, certificates, SITE) as url:
        yield url


@pytest.fixture(scope="module")
def tinyproxy(tmp_path_factory):
    config, port = tmp_path_factory.mktemp("tinyproxy") / "conf", free_port()
    config.write_text(f"Port {port}\nListen 127.0.0.1\nBasicAuth me secret\n")
    with running([program("tinyproxy"), "-d", "-c", config], port):
        yield f"http://me:secret@127.0.0.1:{port}"


async def exercise(client, version):
    expected = {"sha1": hashlib.sha1(BODY).hexdigest(), "version": version}
    uploads = [BODY, pieces(BODY[:9], BODY[9:])]
    for response in await asyncio.gather(
        *(client.post("/digest", content=body) for body in uploads)
    ):
        assert response.json() == expected
    lines = (await client.get("/count")).text.split()
    assert lines == [str(number) for number in range(20)]


@both_loops
async def test_uvicorn(engine, uvicorn):
    async with protected(uvicorn) as client:
        await exercise(client, "1.1")


@both_loops
async def test_hypercorn(engine, hypercorn, certificates):
    settings = {"verify": certificates.client(), "http2": True, "timeout": 30}
    async with protected(hypercorn, **settings) as client:
        await exercise(client, "2")


async def test_tinyproxy_forwards_and_tunnels(engine, tinyproxy, uvicorn, hypercorn):
    settings = {"proxy": tinyproxy, "verify": False, "http2": True, "timeout": 30}
    for url, version in (uvicorn, "1.1"), (hypercorn, "2"):
        async with protected(url, **settings) as client:
            await exercise(client, version)
    async with protected(proxy=tinyproxy.replace("secret", "wrong")) as client:
        with pytest.raises(httpx.ProxyError):
            await client.get(hypercorn)


@pytest.mark.parametrize("http2", [False, True])
async def test_nginx_gives_both_transports_the_same(nginx, http2):
    async def results(make):
        async with make(nginx, verify=False, http2=http2) as client:
            responses = [
                await client.get("/file"),
                await client.get("/file", headers={"Accept-Encoding": "identity"}),
                await client.get("/file", headers={"Range": "bytes=5-9"}),
                await client.get("/file", headers={"If-None-Match": "*"}),
                await client.head("/file"),
                await client.get("/missing"),
            ]
        for response in responses:
            del response.headers["date"]
        return [
            (r.http_version, r.status_code, r.headers, r.content) for r in responses
        ]

    ours = await results(protected)
    assert ours == await results(stock)
    assert ours[0][3] == BODY


@pytest.mark.parametrize("http2", [False, True])
async def test_nginx_ends_connections_after_twenty_requests(nginx, http2):
    settings = {"bulkhead": Bulkhead(limit=30), "breaker": Breaker(failures=1)}
    async with protected(nginx, verify=False, http2=http2, **settings) as client:
        calls = (client.get("/ok", timeout=30) for _ in range(200))
        assert {r.text for r in await asyncio.gather(*calls)} == {"ok"}
        assert (record(client).state, record(client).failures) == ("closed", 0)


@both_loops
@pytest.mark.parametrize("http2", [False, True])
async def test_nginx_refuses_a_large_upload(nginx, http2):
    body = bytes(64 * 2**20)
    async with protected(nginx, verify=False, http2=http2) as client:
        for _ in range(3):
            assert (await client.post("/ok", content=body)).status_code == 413


async def test_anthropics_client(uvicorn):
    transport = ResilientTransport(verify=False)
    client = anthropic.AsyncAnthropic(
        base_url=uvicorn, api_key="none", transport=transport
    )
    asked = {"model": "m", "prompt": "Hi", "max_tokens_to_sample": 9}
    try:
        assert (await client.completions.create(**asked)).completion == "Hello there"
        stream = await client.completions.create(**asked, stream=True)
        assert [event.completion async for event in stream] == ["Hello", " there"]
        assert transport.snapshot()[uvicorn].successes == 2
    finally:
        await transport.aclose()


async def test_authlibs_client(uvicorn):
    transport = ResilientTransport(verify=False)
    async with AsyncOAuth2Client("id", "secret", transport=transport) as client:
        await client.fetch_token(f"{uvicorn}/token", grant_type="client_credentials")
        response = await client.get(f"{uvicorn}/me")
        assert response.json() == "Bearer for-client_credentials"
        assert transport.snapshot()[uvicorn].successes == 2
