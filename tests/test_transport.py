"""The transport's life: mocks, loops, threads, processes and what it lets go of."""

import asyncio
import gc
import os
import random
import socket
import threading
import tracemalloc

import httpx
import pytest
import respx
import trio

from httpx_resilience import (
    Breaker,
    Bulkhead,
    CircuitOpen,
    DeadlineExceeded,
    Hedge,
    Policy,
    Rejected,
    ResilientTransport,
    Retry,
    Static,
    degraded,
)
from tests.support.clients import (
    URL,
    eventually,
    protected,
    record,
    result_of,
    transport_of,
)
from tests.support.mocks import after, steady
from tests.support.servers import answer, serve

ENDLESS = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n"


async def by_path(peer):
    while True:
        path = (await peer.request()).path
        if path == "/hang":
            return await peer.hang()
        if path == "/cut":
            return await peer.send(answer(bytes(100_000))[:-1])
        replies = {"/endless": ENDLESS, "/large": answer(bytes(100_000))}
        await peer.send(replies.get(path) or answer(status=int(path[1:] or 200)))


@pytest.fixture
def lasting_server():
    """A server on a loop of its own, which outlives the loops of a test."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    context = serve(by_path)
    yield asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()
    asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.mark.virtual_time
@respx.mock
async def test_respx_works_with_no_set_up_and_opens_no_socket(monkeypatch):
    respx.get(f"{URL}/refused").mock(side_effect=httpx.ConnectError)
    respx.get(f"{URL}/timeout").mock(side_effect=httpx.ReadTimeout)
    respx.get(f"{URL}/broken").respond(500)
    respx.get(f"{URL}/slow").mock(side_effect=after(60))
    opened = []
    monkeypatch.setattr(socket, "socket", lambda *args: opened.append(args))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: opened.append(args))
    async with httpx.AsyncClient(transport=ResilientTransport()) as client:
        paths = "refused", "timeout", "broken", "slow"
        got = [await result_of(client.get(f"{URL}/{path}")) for path in paths]
    assert got == [httpx.ConnectError, httpx.ReadTimeout, 500, DeadlineExceeded]
    assert not opened


async def test_one_hung_upstream_does_not_hurt_another():
    async with serve(by_path) as slow, serve() as healthy:
        policy = Policy(deadline=0.3, bulkhead=Bulkhead(limit=5), fallback=Static())
        async with protected(hosts={slow.url: policy}) as client:
            got = await asyncio.gather(
                steady(lambda: client.get(f"{slow.url}/hang"), rate=200, seconds=0.6),
                steady(lambda: client.get(healthy.url), rate=200, seconds=0.6),
            )
            records = transport_of(client).snapshot()
    assert got == [[200] * 120] * 2
    assert (records[slow.url].fallbacks, records[healthy.url].successes) == (120, 120)


async def test_an_inner_transport_is_protected_entered_and_closed():
    log = []

    class Inner(httpx.AsyncBaseTransport):
        async def __aenter__(self):
            log.append("entered")

        async def handle_async_request(self, request):
            return httpx.Response(503, text="inner")

        async def aclose(self):
            log.append("closed")

    async with protected(transport=Inner(), breaker=Breaker(failures=1)) as client:
        response = await client.get("/")
        assert response.text == "inner" and response.elapsed is not None
        assert await result_of(client.get("/")) is CircuitOpen
    await transport_of(client).aclose()
    assert log == ["entered", "closed", "closed"]


async def test_closing_ends_calls_and_connections_but_keeps_the_circuit():
    async with serve(by_path) as server:
        client = protected(server.url, bulkhead=Bulkhead(limit=1))
        await client.get("/503")
        calls = asyncio.gather(*(result_of(client.get("/hang")) for _ in range(2)))
        await eventually(lambda: len(server.requests) == 2)
        await client.aclose()
        assert await calls == [httpx.ReadError, Rejected]
        await eventually(lambda: server.open == 0)

        async with httpx.AsyncClient(transport=transport_of(client)) as second:
            assert await result_of(second.get(server.url)) == 200
        assert (record(client).failures, record(client).successes) == (1, 1)


async def test_a_retry_does_not_reopen_a_closed_transport():
    async with serve(by_path) as server:
        client = protected(server.url, retry=Retry(backoff=0.2))
        call = asyncio.create_task(result_of(client.get("/503")))
        await eventually(
            lambda: transport_of(client).snapshot() and record(client).retries
        )
        await client.aclose()
        assert (await call, server.accepted) == (503, 1)


def test_each_event_loop_starts_clean(lasting_server):
    client = protected(lasting_server.url, breaker=Breaker(failures=1, cooldown=99))

    async def story():
        return [await result_of(client.get(path)) for path in ("/", "/503", "/")]

    for _ in range(2):
        assert asyncio.run(story()) == [200, 503, CircuitOpen]


def test_a_loop_that_ends_closes_the_connections_of_an_unclosed_client(lasting_server):
    client = protected(lasting_server.url)
    for _ in range(2):
        assert asyncio.run(result_of(client.get("/"))) == 200
        asyncio.run(eventually(lambda: lasting_server.open == 0))


def test_two_loops_can_take_turns(lasting_server):
    client = protected(lasting_server.url)
    with asyncio.Runner() as one, asyncio.Runner() as other:
        for runner in one, other, one:
            assert runner.run(result_of(client.get("/"))) == 200
    assert lasting_server.accepted == 3


def test_a_forked_child_leaves_its_parents_sockets_alone(lasting_server):
    client = protected(lasting_server.url)

    async def in_child():
        status = await result_of(client.get("/"))
        fresh = record(client).successes == 1
        await client.aclose()
        gc.collect()
        return status == 200 and fresh

    async def in_parent():
        await client.get("/")
        if not (pid := os.fork()):
            try:
                os._exit(0 if asyncio.run(in_child()) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        assert await result_of(client.get("/")) == 200

    asyncio.run(in_parent())
    assert lasting_server.accepted == 2


async def test_a_second_thread_gets_a_clear_error_and_does_no_harm():
    async def intrude():
        with pytest.raises(RuntimeError, match="another thread"):
            await client.get("/")
        await transport_of(client).aclose()

    async with serve() as server, protected(server.url) as client:
        await client.get("/")
        await asyncio.to_thread(asyncio.run, intrude())
        assert (await result_of(client.get("/")), server.accepted) == (200, 1)


def test_under_trio_the_first_request_says_so():
    async def main():
        async with protected() as client:
            with pytest.raises(RuntimeError, match="asyncio only"):
                await client.get("/")

    trio.run(main)


@pytest.mark.parametrize("fallback", [None, Static()])
async def test_a_tight_loop_on_an_open_circuit_lets_others_run(fallback):
    calls = 0

    async def hammer():
        nonlocal calls
        while calls < 100:
            calls += 1
            await result_of(client.get("/"))

    async with protected(fallback=fallback) as client:
        transport_of(client).circuit(URL).force_open()
        task = asyncio.create_task(hammer())
        for _ in range(3):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled() and calls == 3


@pytest.mark.parametrize("begun", [False, True])
async def test_a_dropped_response_frees_its_slot_once_collected(begun):
    async def drop():
        response = await client.send(
            client.build_request("GET", "/endless"), stream=True
        )
        if begun:
            await anext(aiter(response.stream._stream))

    async with serve(by_path) as server:
        async with protected(server.url, bulkhead=Bulkhead(limit=2)) as client:
            with pytest.warns(ResourceWarning, match="never closed") as caught:
                await asyncio.gather(drop(), drop())
                gc.collect()
            assert len(caught) == 2
            assert await result_of(client.get("/")) == 200
            await eventually(lambda: server.open == 1)


@pytest.mark.parametrize(
    "settings",
    [{}, {"retry": Retry(attempts=2, backoff=0), "hedge": Hedge(after=9)}]
    + [{"fallback": lambda request, cause: None}],
)
async def test_nothing_large_waits_for_the_collector(settings):
    async def round_of_calls():
        for _ in range(20):
            async with client.stream("GET", "/large") as response:
                async for _ in response.aiter_raw():
                    pass
            async with client.stream("GET", "/large"):
                pass
            try:
                async with client.stream("GET", "/cut") as response:
                    async for _ in response.aiter_raw():
                        pass
            except httpx.RemoteProtocolError:
                pass
            assert await result_of(client.get("http://shut.test")) is CircuitOpen

    def errors():
        return sum(isinstance(o, httpx.HTTPError) for o in gc.get_objects())

    asyncio.get_running_loop().set_debug(False)
    async with serve(by_path) as server:
        async with protected(server.url, breaker=None, **settings) as client:
            transport_of(client).circuit("http://shut.test").force_open()
            gc.collect()
            gc.disable()
            tracemalloc.start()
            try:
                before = errors()
                await round_of_calls()
                await asyncio.sleep(0.01)
                traces = tracemalloc.take_snapshot().traces
                assert errors() == before
            finally:
                tracemalloc.stop()
                gc.enable()
    ours = [t for t in traces if "httpx_resilience" in t.traceback[-1].filename]
    assert ours and max(trace.size for trace in ours) < 20_000


async def test_each_refusal_is_a_new_exception():
    async with protected(fallback=Static()) as client:
        transport_of(client).circuit(URL).force_open()
        first, second = [degraded(await client.get("/")).cause for _ in range(2)]
    assert first is not second and first.__traceback__ is None


@pytest.mark.virtual_time
async def test_jitter_leaves_the_programs_own_random_numbers_alone(upstream):
    upstream.get("/").respond(503)
    state = random.getstate()
    async with protected(retry=Retry()) as client:
        await client.get("/")
    assert random.getstate() == state


async def test_a_response_can_outlive_its_client():
    finish = asyncio.Event()

    async def script(peer):
        await peer.request()
        await peer.send(ENDLESS)
        await finish.wait()
        await peer.send(b"0\r\n\r\n")

    async def open_stream():
        client = protected(server.url)
        return await client.send(client.build_request("GET", "/"), stream=True)

    async with serve(script) as server:
        response = await open_stream()
        await asyncio.sleep(0.06)
        gc.collect()
        await asyncio.sleep(0.01)
        finish.set()
        assert await response.aread() == b"x"
        del response
        gc.collect()
        await eventually(lambda: server.open == 0)
