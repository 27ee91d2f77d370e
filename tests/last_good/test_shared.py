"""Workers that share their last good answers through Redis."""

import asyncio

import httpx
import pytest

from httpx_resilience import LastGood, deadline, degraded
from httpx_resilience.redis import Fleet, LastGoodStore
from tests.last_good.test_last_good import Service
from tests.support.clients import eventually
from tests.support.redis import RedisServer

ANSWERS = "httpx-resilience:last-good:default:v1:answers"


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.setattr("httpx_resilience.redis.last_good._WRITE_EVERY", 0.01)
    running_server.client.flushall()
    yield running_server
    running_server.thaw()


@pytest.fixture
def service():
    return Service()


@pytest.fixture
def worker(server, service, monkeypatch):
    # The test machine may be too busy to answer in the moment that a caller waits.
    monkeypatch.setattr("httpx_resilience.redis.last_good._LONGEST_READ", 5)

    def worker(timeout=5, **settings):
        store = LastGoodStore(Fleet(server.url, timeout=timeout))
        return service.client(LastGood(store=store, **settings))

    return worker


@pytest.fixture
def visit(worker, service):
    """One call by a worker that is new, and ends after it."""

    async def visit(status, url="/", headers=None, **settings):
        service.status = status
        async with worker(**settings) as client:
            return await client.get(url, headers=headers)

    return visit


async def test_a_new_worker_has_the_answers_of_the_same_user(visit, service):
    service.headers, service.body = [(b"X-Name", b"Zo\xeb")], b"a\n\xff"
    await visit(203, headers={"Authorization": "ann"})
    await asyncio.sleep(0.05)
    response = await visit(503, headers={"Authorization": "ann"})
    assert (response.status_code, response.content) == (203, b"a\n\xff")
    assert service.headers[0] in response.headers.raw
    assert 0.05 <= degraded(response).age < 30
    assert (await visit(503, headers={"Authorization": "bob"})).status_code == 503
    too_old = await visit(503, headers={"Authorization": "ann"}, max_age=0.05)
    assert too_old.status_code == 503


async def test_redis_holds_no_credentials_and_nothing_for_ever(visit, service, server):
    service.headers = {"Set-Cookie": "hush", "X-Auth-Token": "hush"}
    await visit(200, "/?key=hush", {"Authorization": "hush"})
    stored = server.client.hgetall(ANSWERS)
    assert len(stored) == 2 and "hush" not in repr(stored)
    assert [round(server.client.ttl(k), -2) for k in server.client.keys()] == [3600] * 2


@pytest.mark.parametrize("status, text", [(200, "2"), (403, "3")])
async def test_newer_news_from_another_worker_counts(
    worker, visit, service, server, status, text
):
    async with worker() as client:
        await client.get("/")
        await eventually(lambda: server.client.exists(ANSWERS))
        await asyncio.sleep(0.1)
        await visit(status)
        service.status = 503
        assert (await client.get("/")).text == text


@pytest.mark.parametrize("status, mine, final", [(200, "2", "4"), (403, "3", "5")])
async def test_a_late_write_replaces_a_newer_answer_only_to_withdraw_it(
    worker, visit, service, monkeypatch, status, mine, final
):
    monkeypatch.setattr("httpx_resilience.redis.last_good._WRITE_EVERY", 100)
    await visit(200)
    async with worker() as slow:
        service.status = status
        await slow.get("/")
        service.status = 503
        assert (await slow.get("/")).text == mine
        await asyncio.sleep(0.1)
        await visit(200)
    assert (await visit(503)).text == final


async def test_redis_stays_inside_max_bytes(worker, visit, service, server):
    service.body = bytes(100_000)
    async with worker(max_bytes=450_000) as client:
        for number in range(20):
            await client.get(f"/{number}")
        service.status = 404
        for number in range(20):
            await client.get(f"/missing/{number}")
    service.status, service.body = 200, bytes(500_000)
    await visit(200, "/huge", max_bytes=450_000)
    assert server.client.hlen(ANSWERS) == 4 + 1
    statuses = [(await visit(503, url)).status_code for url in ("/0", "/19")]
    assert statuses == [503, 200]


async def test_a_busy_request_is_written_once(worker, server, monkeypatch):
    monkeypatch.setattr("httpx_resilience.redis.last_good._WRITE_EVERY", 100)
    server.client.config_resetstat()
    async with worker() as client:
        for _ in range(50):
            await client.get("/")
    assert server.client.info("commandstats")["cmdstat_zadd"]["calls"] == 1


async def test_without_redis_memory_answers_and_the_rest_is_written_later(
    worker, service, server, caplog
):
    server.freeze()
    async with worker(timeout=0.1) as client:
        await client.get("/")
        await eventually(lambda: "unavailable" in caplog.text)
        service.status = 503
        assert (await client.get("/")).text == "1"
        assert (await client.get("/other")).status_code == 503
        server.thaw()
        await eventually(lambda: server.client.exists(ANSWERS))


async def test_a_frozen_redis_does_not_outlast_the_deadline(worker, service, server):
    async with worker(timeout=100) as client:
        await client.get("/")
        await eventually(lambda: server.client.exists(ANSWERS))
        await asyncio.sleep(0.02)
        server.freeze()
        service.status = 503
        async with asyncio.timeout(4):
            with deadline(0.05):
                assert (await client.get("/")).text == "1"
        server.thaw()


@pytest.mark.parametrize(
    "garbage", [b"x", b"{}\n", b"[500, []]\n", b"[200, [[1, 2]]]\n"]
)
async def test_garbage_is_logged_and_ignored(visit, server, caplog, garbage):
    await visit(200)
    for field in server.client.hkeys(ANSWERS):
        server.client.hset(ANSWERS, field, garbage)
    assert (await visit(503)).status_code == 503
    assert "Ignoring garbage" in caplog.text
    await visit(200)
    assert (await visit(503)).text == "3"


async def test_an_answer_that_arrives_after_closing_is_still_the_callers(server):
    async def respond(request):
        await client.aclose()
        return httpx.Response(200)

    provider = LastGood(store=LastGoodStore(Fleet(server.url)))
    client = Service().client(provider, transport=httpx.MockTransport(respond))
    assert (await client.get("/")).status_code == 200


async def test_a_withdrawal_counts_even_if_redis_never_had_the_answer(
    worker, visit, service, monkeypatch
):
    monkeypatch.setattr("httpx_resilience.redis.last_good._WRITE_EVERY", 100)
    async with worker() as slow:
        await slow.get("/")
        await asyncio.sleep(0.1)
        await visit(403)
    assert (await visit(503)).status_code == 503


async def test_a_withdrawal_reaches_a_workers_memory_after_redis_lost_its_data(
    worker, visit, service, server
):
    async with worker() as client:
        await client.get("/")
        await eventually(lambda: server.client.exists(ANSWERS))
        await asyncio.sleep(0.1)
        server.client.flushall()
        await visit(403)
        service.status = 503
        assert (await client.get("/")).status_code == 503
