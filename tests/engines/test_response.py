"""Our responses read a body their own way, and must behave as httpx's do."""

import asyncio
import gc
import gzip
import itertools
import pickle
import weakref
import zlib

import httpx
import pytest

from httpx_resilience import Computed, LastGood, Policy, ResilientTransport, Static
from tests.engines.peers import always, replying, talking
from tests.support.clients import protected
from tests.support.servers import answer, serve

TEXT = b"some text " * 9
ANSWERS = {
    "plain": answer(TEXT),
    "empty": answer(b""),
    "gzip": answer(gzip.compress(TEXT), headers=["content-ENCODING: GZip"]),
    "bare deflate": answer(
        zlib.compress(TEXT)[2:-4], 200, ["Content-Encoding:deflate"]
    ),
    "twice": answer(
        gzip.compress(zlib.compress(TEXT)),
        headers=["Content-Encoding: deflate", "Content-Encoding: gzip"],
    ),
    "unknown coding": answer(TEXT, headers=["Content-Encoding: rot13"]),
    "empty gzip": answer(b"", headers=["Content-Encoding: gzip"]),
    "broken gzip": answer(TEXT, headers=["Content-Encoding: gzip"]),
}


class Shouting(httpx.AsyncByteStream):
    def __init__(self, stream):
        self.stream, self.aclose = stream, stream.aclose

    async def __aiter__(self):
        async for chunk in self.stream:
            yield chunk.replace(b"text", b"TEXT")


async def read(response):
    return await response.aread()


async def iterate(response):
    return b"".join([chunk async for chunk in response.aiter_bytes()])


async def iterate_raw(response):
    return b"".join([chunk async for chunk in response.aiter_raw()])


async def close(response):
    await response.aclose()


async def wrap(response):
    response.stream = Shouting(response.stream)


async def replace(response):
    response._content = b"from a hook"


async def story(client, steps):
    """What each step gives, and the state that it leaves."""
    told = []
    async with client.stream("GET", "/") as response:
        for step in steps:
            try:
                told.append(await step(response))
            except httpx.DecodingError as error:
                # httpx leaves generators here, which close the response when collected.
                return [*told, type(error), error.request is response.request]
            except httpx.StreamError as error:
                told.append(type(error))
            told += response.is_closed, response.is_stream_consumed
            told += response.num_bytes_downloaded, hasattr(response, "_elapsed")
    return told


@pytest.mark.parametrize("name", ANSWERS)
async def test_every_order_of_steps_ends_as_on_httpx(name):
    steps = read, iterate, iterate_raw, close, wrap, replace
    async with talking(always(ANSWERS[name])) as (ours, server):
        async with httpx.AsyncClient(base_url=server.url, verify=False) as stock:
            for order in itertools.product(steps, repeat=2):
                order = (*order, read)
                assert await story(ours, order) == await story(stock, order), order


@pytest.mark.parametrize("value", [b"plain", "café".encode(), "café".encode("latin-1")])
async def test_headers_and_cookies_are_decoded_as_on_httpx(value):
    async def view(client):
        headers = (await client.get("/")).headers
        seen = [headers.encoding, headers.multi_items(), repr(headers), headers.copy()]
        seen += dict(client.cookies), pickle.loads(pickle.dumps(headers))
        seen += type(headers)(), type(headers)({"a": "b"})
        headers.encoding = "cp1251"
        return *seen, headers.multi_items()

    fields = b"Set-Cookie: a=%b\r\nSet-Cookie: b=2\r\nContent-Length: 0\r\n" % value
    async with talking(always(b"HTTP/1.1 200 X\r\n%b\r\n" % fields)) as (ours, server):
        async with httpx.AsyncClient(base_url=server.url, verify=False) as stock:
            assert await view(ours) == await view(stock)


async def test_a_pickle_opens_without_this_library():
    async with talking(replying(ANSWERS["gzip"])) as (client, _):
        stored = pickle.dumps(await client.get("/"))
    copy = pickle.loads(stored)
    assert b"httpx_resilience" not in stored
    assert (type(copy), copy.status_code, copy.content) == (httpx.Response, 200, TEXT)


@pytest.mark.parametrize("name", ["plain", "gzip", "large"])
async def test_a_response_that_was_read_is_freed_without_the_collector(name):
    reply = ANSWERS.get(name) or answer(b"x" * 2**21)
    async with talking(always(reply)) as (client, _):
        gc.disable()
        try:
            response = weakref.ref(await client.get("/"))
            await asyncio.sleep(0)
            assert response() is None
        finally:
            gc.enable()


class Reading(httpx.AsyncBaseTransport):
    """Reads each body before it passes the response on, as a logger would."""

    def __init__(self, inner):
        self.inner, self.aclose = inner, inner.aclose

    async def handle_async_request(self, request):
        response = await self.inner.handle_async_request(request)
        await response.aread()
        return response


@pytest.mark.parametrize("name", ["plain", "gzip"])
@pytest.mark.parametrize("fallback", [None, LastGood(), Static(content=TEXT)])
async def test_a_body_that_a_transport_has_read_is_not_lost(name, fallback):
    async def well_once(peer):
        await peer.request()
        await peer.send(ANSWERS[name])
        await always(answer(b"down", 503) if fallback else ANSWERS[name])(peer)

    inner = ResilientTransport(default=Policy(fallback=fallback), verify=False)
    async with serve(well_once) as server:
        async with protected(server.url, transport=Reading(inner)) as client:
            assert [(await client.get("/")).content for _ in range(2)] == [TEXT] * 2


@pytest.mark.parametrize("name", ["plain", "gzip"])
async def test_a_response_that_a_client_has_read_can_be_a_fallback(name):
    async def ask_another(request, cause):
        return await other.get("/")

    async with talking(always(ANSWERS[name])) as (other, _):
        down = always(answer(b"down", 503))
        async with talking(down, fallback=Computed(ask_another)) as (client, _):
            assert (await client.get("/")).content == TEXT
