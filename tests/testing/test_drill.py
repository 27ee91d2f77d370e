import asyncio
import contextlib
import logging
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme

from httpx_resilience import (
    AttemptFinished,
    Breaker,
    CircuitOpen,
    DeadlineExceeded,
    Retry,
    Static,
    degraded,
)
from httpx_resilience.testing import (
    Cut,
    Down,
    Drill,
    Dripping,
    Fails,
    Hung,
    Outage,
    Slow,
    Unreachable,
)
from tests.support.clients import (
    eventually,
    now,
    protected,
    record,
    result_of,
    transport_of,
)
from tests.support.mocks import Pieces, streamed
from tests.support.servers import free_port, serve

virtual = pytest.mark.virtual_time


def drill(client, fault, share=1, **options):
    return Drill(transport_of(client), fault, share=share, **options)


async def test_a_drill_opens_the_circuit_and_spares_the_server():
    settings = {"breaker": Breaker(failures=2), "fallback": Static(text="spare")}
    async with serve() as server, protected(server.url, **settings) as client:
        idle = drill(client, Down())
        assert (await client.get("/")).text == "ok"
        with idle:
            causes = [degraded(await client.get("/")).cause for _ in range(3)]
        assert list(map(type, causes)) == [httpx.ConnectError] * 2 + [CircuitOpen]
        transport_of(client).reset()
        assert (await client.get("/")).text == "ok"
    assert (idle.struck, len(server.requests)) == (2, 2)


async def test_what_gets_through_keeps_its_tls_settings_and_its_connection():
    authority = trustme.CA()
    ours, theirs = ssl.create_default_context(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(ours)
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    async with serve(tls=theirs) as server:
        async with protected(server.url, verify=ours) as client:
            await client.get("/")
            with drill(client, Slow(0.001, then=Dripping(every=0.001))):
                assert (await client.post("/", content=b"sent")).text == "ok"
            await client.get("/")
    assert [seen.body for seen in server.requests] == [b"", b"sent", b""]
    assert server.accepted == 1


async def test_what_gets_through_keeps_its_proxy():
    async with serve() as proxy, protected(proxy=proxy.url) as client:
        with drill(client, Slow(0.001)):
            assert (await client.get("/a")).text == "ok"
    assert proxy.requests[0].path == "http://upstream.test/a"


@pytest.mark.parametrize("fault", [Cut(), Dripping(every=0.001)], ids=repr)
async def test_a_spoilt_endless_body_gives_back_its_connection(fault):
    async def endless(peer):
        await peer.request()
        await peer.send(b"HTTP/1.1 200 OK\r\n\r\nabcdef")
        await peer.hang()

    async with serve(endless) as server, protected(server.url) as client:
        with drill(client, fault):
            async with client.stream("GET", "/") as response:
                async with contextlib.aclosing(response.aiter_raw()) as chunks:
                    assert (await anext(chunks)).startswith(b"a")
        await eventually(lambda: server.open == 0)
        assert record(client).in_flight == 0


@virtual
@pytest.mark.parametrize(
    "fault, settings, result, seconds",
    [
        (503, {}, 503, 0),
        (Hung(), {}, httpx.ReadTimeout, 5),
        (Hung(), {"deadline": 2}, DeadlineExceeded, 2),
        (
            Unreachable(),
            {"timeout": httpx.Timeout(2, connect=9)},
            httpx.ConnectTimeout,
            9,
        ),
        (Cut(), {}, httpx.RemoteProtocolError, 0),
        (Dripping(), {}, DeadlineExceeded, 30),
        (Dripping(), {"deadline": 20, "timeout": 3}, DeadlineExceeded, 20),
        (Dripping(then=httpx.Response(200, text="x" * 50)), {}, DeadlineExceeded, 30),
    ],
)
async def test_an_injected_fault_counts_as_a_real_one(
    upstream, fault, settings, result, seconds
):
    upstream.route().respond(text="x" * 100)
    async with protected(**settings) as client:
        with drill(client, fault):
            assert (await result_of(client.get("/")), now()) == (result, seconds)
        assert (record(client).failures, record(client).in_flight) == (1, 0)


@virtual
@pytest.mark.parametrize("inner", [False, True])
async def test_the_built_in_deadline_runs_from_the_real_request(upstream, inner):
    fault = Slow(4, then=Dripping())
    upstream.get("/").mock(side_effect=fault)
    settings = {"transport": httpx.MockTransport(fault)} if inner else {}
    async with protected(**settings) as client:
        with drill(client, Slow(1)):
            assert (await result_of(client.get("/")), now()) == (DeadlineExceeded, 31)


@virtual
async def test_a_function_may_answer_with_a_stream_of_its_own():
    async with protected() as client:
        with drill(client, streamed(b"a", 1, b"b")):
            assert ((await client.get("/")).text, now()) == ("ab", 1)


@virtual
async def test_each_drop_renews_the_read_timeout_while_reading_ahead():
    async with protected(fallback=Static()) as client:
        with drill(client, Dripping(then=httpx.Response(200, text="x" * 20))):
            assert (await client.get("/")).text == "x" * 20


@virtual
@pytest.mark.parametrize(
    "fault, resent",
    [
        (Down(), True),
        (Unreachable(), True),
        (Slow(1, then=Down()), True),
        (Hung(), False),
        (httpx.ReadError, False),
        (503, False),
        (Cut(), False),
    ],
    ids=repr,
)
async def test_a_write_is_resent_only_as_it_would_be_for_real(upstream, fault, resent):
    upstream.post("/").respond(201, text="done")
    async with protected(retry=Retry(), attempt_timeout=3) as client:
        with drill(client, Fails(1, fault)) as running:
            assert (await result_of(client.post("/")) == 201) is resent
    assert running.struck == 1 + resent


@virtual
async def test_a_delayed_write_that_never_connected_is_resent(upstream):
    upstream.post("/").mock(side_effect=Fails(1))
    async with protected(retry=Retry()) as client:
        with drill(client, Slow(1)):
            assert await result_of(client.post("/")) == 200


@virtual
async def test_it_strikes_its_share_and_a_seed_repeats_it():
    inner = httpx.MockTransport(lambda request: httpx.Response(200))
    runs = []
    async with protected(transport=inner) as client:
        tenth = drill(client, 418, share=0.1, seed=1)
        for _ in range(2):
            with tenth:
                runs.append([await result_of(client.get("/")) for _ in range(300)])
    assert runs[0] == runs[1]
    assert 15 < runs[0].count(418) == tenth.struck < 45


@virtual
async def test_drills_strike_only_their_hosts_and_end_apart(respx_mock):
    respx_mock.route()
    urls = ["http://a.test/", "http://b.test/", "http://b.test/pay/1", "http://c.test/"]

    async def results():
        return [await result_of(client.get(url)) for url in urls]

    async with protected() as client:
        first = drill(client, 500, hosts="A.test/")
        first.start()
        with drill(client, 502, hosts=["b.test/pay"]):
            assert await results() == [500, 200, 502, 200]
            first.stop()
            assert await results() == [200, 200, 502, 200]
        assert await results() == [200] * 4
        assert transport_of(client)._keeper.drills == ()


@virtual
async def test_an_outage_counts_from_each_start(upstream):
    upstream.route()
    async with protected() as client:
        outage = drill(client, Outage(1, 2, 503))
        for _ in range(2):
            await asyncio.sleep(10)
            with outage:
                await asyncio.sleep(1.5)
                outage.start()
                assert await result_of(client.get("/")) == 503
                await asyncio.sleep(1)
                assert await result_of(client.get("/")) == 200


async def test_each_start_has_the_fault_as_new():
    async with protected() as client:
        once = drill(client, Fails(1, 503, then=200))
        for _ in range(2):
            with once:
                assert [await result_of(client.get("/")) for _ in "12"] == [503, 200]


@virtual
async def test_closing_during_a_drill_waits_for_an_abandoned_body():
    class Lingering(Pieces):
        async def aclose(self):
            await asyncio.sleep(0.01)
            self.closed = True

    body = Lingering(60)
    inner = httpx.MockTransport(lambda request: httpx.Response(200, stream=body))
    async with protected(transport=inner, deadline=0.001, retry=Retry()) as client:
        drill(client, Slow(0)).start()
        assert await result_of(client.get("/")) is DeadlineExceeded
    assert body.closed


@virtual
async def test_a_retry_after_the_end_is_not_struck(upstream, resilience_events):
    upstream.route()
    async with protected(retry=Retry(), attempt_timeout=2) as client:
        with drill(client, Hung()):
            call = asyncio.create_task(client.get("/"))
            await asyncio.sleep(1)
        await call
    assert [e.status for e in resilience_events.of(AttemptFinished)] == [None, 200]


def test_its_start_and_end_are_logged_once_and_without_its_answer(caplog):
    answer = httpx.Response(503, headers={"Set-Cookie": "secret"})
    with drill(protected(), Slow(1, then=answer), 0.5, hosts="a.test") as running:
        running.stop()
    assert [(r.levelno, r.message) for r in caplog.records] == [
        (
            logging.WARNING,
            f"A drill has {verb}: <Drill Slow share=0.5 on ['a.test'] struck=0>",
        )
        for verb in ("begun", "ended")
    ]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"transport": httpx.AsyncBaseTransport()}, "must be of type Resilient"),
        ({"fault": "slow"}, "fault must be a fault"),
        ({"share": 10}, "share is a share"),
        ({"hosts": ["a.*"]}, "Bad host pattern"),
        ({"seed": 0.5}, "seed must be a whole number"),
    ],
)
def test_a_bad_value_is_named(changes, message):
    good = {"transport": transport_of(protected()), "fault": 503, "share": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        Drill(**good | changes)


def test_drills_need_no_extra():
    program = """
import asyncio, sys
sys.modules.update(dict.fromkeys("pytest respx looptime matplotlib".split()))
import httpx
from httpx_resilience import ResilientTransport
from httpx_resilience.testing import Drill, Outage

transport = ResilientTransport(verify=False)
Drill(transport, Outage(0, 600, 503), share=1).start()
for _ in range(2):
    call = httpx.AsyncClient(transport=transport).get("http://127.0.0.1:%d")
    print(asyncio.run(call).status_code)
"""
    command = [sys.executable, "-c", program % free_port()]
    assert subprocess.check_output(command, text=True).split() == ["503", "503"]
