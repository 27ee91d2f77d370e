"""A call is cancelled at each of its awaits in turn, and nothing may be lost."""

import asyncio
import contextlib
import itertools
import types

import anyio
import httpx
import pytest

from httpx_resilience import Breaker, Bulkhead
from tests.engines.peers import http2, http_proxy, pieces, socks_proxy
from tests.support.clients import eventually, protected, record
from tests.support.servers import answer, serve

COOLDOWN = 0.001


@pytest.fixture(autouse=True)
def without_debug_mode(event_loop):
    event_loop.set_debug(False)  # It records a stack for each of many thousand steps.


async def breathe():
    for _ in range(3):
        await asyncio.sleep(0)


async def http1_upstream(peer):
    while seen := await peer.request():
        reply = answer(seen.path.encode(), 500 if seen.path == "/500" else 200)
        await peer.send(reply[:-1])
        await breathe()
        await peer.send(reply[-1:])


async def http2_upstream(stream):
    await stream.body()
    stream.head(500 if stream.path == "/500" else 200)
    await breathe()
    await stream.send(stream.path.encode(), end=True)


@types.coroutine
def interrupted(call, point, cancel, late):
    """Run `call`, and cancel at one of its awaits: at once, or as that wait ends."""
    resume, value = call.send, None
    for count in itertools.count():
        try:
            awaited = resume(value)
        except StopIteration as stop:
            return stop.value
        if count == point and late and awaited is not None:
            awaited.add_done_callback(lambda _: cancel())
        elif count == point:
            asyncio.get_running_loop().call_soon(cancel)
        try:
            resume, value = call.send, (yield awaited)
        except BaseException as error:
            resume, value = call.throw, error


async def cancel_at(point, how, call):
    """False if the call ended before that point."""
    asked = []

    async def run():
        with anyio.CancelScope() as scope:
            cancel = scope.cancel if how == "scope" else asyncio.current_task().cancel
            await interrupted(
                call, point, lambda: asked.append(cancel()), how == "task, late"
            )

    task = asyncio.create_task(run())
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    assert task.cancelled() == (bool(asked) and how != "scope")
    return bool(asked)


@contextlib.asynccontextmanager
async def route(name, certificates, instrument):
    """A client with one slot, and the server that its sockets lead to."""
    settings = {"verify": certificates.client(), "http2": "h2" in name}
    script = http2(http2_upstream) if "h2" in name else http1_upstream
    tls = None
    if "tls" in name:
        tls = certificates.server("h2" if "h2" in name else "http/1.1")
    elif "h2" in name:
        settings["http1"] = False
    if "httpcore" in name:
        instrument()
    async with contextlib.AsyncExitStack() as stack:
        server = nearest = await stack.enter_async_context(serve(script, tls=tls))
        if "proxy" in name:
            relay = serve(socks_proxy if "socks" in name else http_proxy)
            nearest = await stack.enter_async_context(relay)
            scheme = "socks5" if "socks" in name else "http"
            settings["proxy"] = f"{scheme}://127.0.0.1:{nearest.port}"
        client = protected(
            server.url,
            bulkhead=Bulkhead(limit=1, queue=0),
            breaker=Breaker(failures=1, cooldown=COOLDOWN),
            **settings,
        )
        yield await stack.enter_async_context(client), nearest


@pytest.mark.parametrize("how", ["task", "task, late", "scope"])
@pytest.mark.parametrize(
    "name, event_loop",
    [
        ("native", "asyncio"),
        ("native tls", "asyncio"),
        ("native tls", "uvloop"),
        ("native tls h2", "asyncio"),
        ("native tls proxy", "asyncio"),
        ("native socks proxy", "asyncio"),
        ("native traced", "asyncio"),
        ("native traced h2", "asyncio"),
        ("httpcore", "asyncio"),
        ("httpcore tls proxy", "asyncio"),
    ],
    indirect=["event_loop"],
)
async def test_no_slot_connection_or_probe_is_lost(name, how, certificates, instrument):
    async def survives(point):
        call = client.post("/cut", content=pieces(b"a", b"b"), extensions=extensions)
        cancelled = await cancel_at(point, how, call)
        assert (record(client).in_flight, record(client).queued) == (0, 0)
        if record(client).state == "open":  # On a slow machine a cut can be a failure.
            await asyncio.sleep(3 * COOLDOWN)
        assert (await client.get(f"/{point}")).text == f"/{point}"
        assert record(client).state == "closed"
        await eventually(lambda: server.open == record(client).connections == 1)
        return cancelled

    extensions = {"trace": lambda *_: asyncio.sleep(0)} if "traced" in name else {}
    async with route(name, certificates, instrument) as (client, server):
        # First as the probe, which dials. Then on a connection that is already open.
        for point in itertools.count():
            await client.get("/500")
            await asyncio.sleep(3 * COOLDOWN)
            if not await survives(point):
                break
        assert point >= 4
        for point in itertools.count():
            if not await survives(point):
                break
        assert point >= 1


@pytest.mark.parametrize("how", ["task", "task, late", "scope"])
async def test_httpxs_own_transport_keeps_its_whole_pool(how, tmp_path_factory):
    # A Unix socket, because anyio's TCP dial can swallow a cancellation.
    path = str(tmp_path_factory.mktemp("uds") / "s")
    limits = httpx.Limits(max_connections=1, keepalive_expiry=0)
    inner = httpx.AsyncHTTPTransport(verify=False, uds=path, limits=limits)
    async with serve(http1_upstream, uds=path):
        async with protected(transport=inner, breaker=None) as client:
            for point in itertools.count():
                cancelled = await cancel_at(point, how, client.get("/cut"))
                assert (await client.get("/next")).text == "/next"
                if not cancelled:
                    break
    assert point >= 10


async def test_a_cancelled_dial_is_taken_over_by_a_call_that_waited_for_it():
    async with serve(http2(http2_upstream)) as server:
        for point in itertools.count():
            async with protected(server.url, http1=False, http2=True) as client:
                cancelled, other = await asyncio.gather(
                    cancel_at(point, "task", client.get("/cut")),
                    asyncio.create_task(after_a_breath(client.get("/other"))),
                )
            assert other.text == "/other"
            if not cancelled:
                break


async def after_a_breath(call):
    await breathe()
    return await call
