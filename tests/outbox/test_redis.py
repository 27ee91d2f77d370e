"""An outbox whose Redis is away, full, restarted or holds garbage."""

import asyncio

import pytest

from httpx_resilience import Outbox, Unconfirmed
from httpx_resilience.redis import Fleet, OutboxStore
from httpx_resilience.redis.outbox import _Session
from tests.outbox.support import NEVER, eager, leave, letters, session, settled
from tests.support.clients import eventually
from tests.support.redis import RedisServer


@pytest.fixture
def server(tmp_path):
    options = "--appendonly", "yes", "--appendfsync", "always"
    with RedisServer(tmp_path, *options) as server:
        yield server


async def accepted(client):
    async with asyncio.timeout(10):
        while (await client.post("/", content=b"later")).status_code != 202:
            await asyncio.sleep(0.02)


async def test_a_frozen_redis_gives_the_original_answer_and_stores_nothing(
    server, receiver, caplog
):
    place = OutboxStore(Fleet(server.url, timeout=0.2))
    async with receiver.client(eager(place)) as client:
        await accepted(client)
        caplog.clear()
        server.freeze()
        for _ in range(3):
            assert (await client.post("/", content=b"lost")).status_code == 503
        assert len(caplog.records) == 1
        server.thaw()
        await accepted(client)
    assert len(await letters(OutboxStore(Fleet(server.url)))) == 2


async def test_a_reply_that_is_lost_leaves_the_request_in_doubt(
    server, receiver, monkeypatch
):
    add = _Session.add

    async def freeze_amid(self, take):
        return await add(self, lambda: server.freeze() or take())

    place = OutboxStore(Fleet(server.url, timeout=0.3))
    async with receiver.client(Outbox(place, backoff=NEVER)) as client:
        await accepted(client)
        monkeypatch.setattr(_Session, "add", freeze_amid)
        monkeypatch.setattr("httpx_resilience.redis.outbox._PATIENCE", 0)
        with pytest.raises(Unconfirmed):
            await client.post("/")
        server.thaw()


async def test_what_was_accepted_survives_the_death_of_redis(server, receiver):
    place = OutboxStore(Fleet(server.url, timeout=5))
    async with receiver.client(eager(place)) as client:
        assert (await client.post("/", content=b"kept")).status_code == 202
        server.kill()
        assert (await client.post("/", content=b"lost")).status_code == 503
        server.start()
        receiver.status = 200
        await eventually(lambda: receiver.taken, within=15)
    assert set(receiver.bodies) == {b"kept"}


async def test_a_redis_out_of_memory_declines_and_still_delivers(server, receiver):
    place = OutboxStore(Fleet(server.url, timeout=5))
    await leave(place, receiver, b"1", b"2")
    server.client.config_set("maxmemory", 1)
    async with receiver.client(eager(place)) as client:
        assert (await client.post("/")).status_code == 503
        receiver.status = 200
        await settled(place)
    assert receiver.bodies == [b"1", b"2"]


async def test_a_redis_that_keeps_nothing_is_warned_of(server, receiver, caplog):
    server.client.config_set("appendonly", "no")
    async with receiver.client(eager(OutboxStore(Fleet(server.url, timeout=5)))):
        await eventually(lambda: "appendonly no" in caplog.text)


@pytest.mark.parametrize("key", ["ids", "upstreams", "bytes", "waiting:", "stream:"])
async def test_garbage_is_logged_and_ignored(
    in_redis, shared_redis, receiver, caplog, key
):
    key = f"{in_redis._key}:{key}{receiver.url * key.endswith(':')}"
    shared_redis.client.rpush(key, "garbage")
    async with receiver.client(eager(in_redis)) as client:
        await client.post("/", content=b"1")
        receiver.status = 200
        await settled(in_redis)
    assert receiver.bodies == [b"1"] and "Ignoring garbage" in caplog.text


async def test_a_stray_entry_holds_up_no_letter(in_redis, shared_redis, receiver):
    spoilt, _ = await leave(in_redis, receiver, b"1", b"2")
    shared_redis.client.set(f"{in_redis._key}:letter:{spoilt}", "garbage")
    shared_redis.client.xadd(f"{in_redis._key}:stream:{receiver.url}", {"a": "b"})
    receiver.status = 200
    async with receiver.client(eager(in_redis)):
        await settled(in_redis)
    assert receiver.bodies == [b"2"]


async def test_a_newer_format_is_left_alone(in_redis, shared_redis, receiver, caplog):
    shared_redis.client.set(f"{in_redis._key}:format", "2")
    async with receiver.client(eager(in_redis)) as client:
        assert (await client.post("/")).status_code == 503
    assert "not an outbox of format 1" in caplog.text
    assert len(shared_redis.client.keys(f"{in_redis._key}:*")) == 1


async def test_an_empty_outbox_leaves_only_two_keys(in_redis, shared_redis, receiver):
    await leave(in_redis, receiver, b"1", b"2")
    receiver.status = 200
    async with receiver.client(eager(in_redis)):
        await eventually(
            lambda: len(shared_redis.client.keys(f"{in_redis._key}*")) == 2
        )
    assert shared_redis.client.get(f"{in_redis._key}:bytes") == b"0"


async def test_a_long_backlog_is_made_due_page_by_page(in_redis, shared_redis):
    waiting = f"{in_redis._key}:waiting:u"
    shared_redis.client.sadd(f"{in_redis._key}:upstreams", "u")
    shared_redis.client.zadd(waiting, {n: 1e15 for n in range(2500)})
    async with session(in_redis) as store:
        await store.hasten()
    assert shared_redis.client.zcount(waiting, 1e15, 1e15) == 0


def test_stores_are_equal_if_they_name_the_same_keys():
    def store(name="default", **settings):
        return OutboxStore(Fleet("redis://:hush@127.0.0.1", **settings), name)

    assert len({store(), store(), store("mail"), store(prefix="shop")}) == 3
    assert "hush" not in repr(Outbox(store()))
    with pytest.raises(TypeError, match="takes a Fleet, not a str"):
        OutboxStore("redis://127.0.0.1")
    with pytest.raises(ValueError, match="OutboxStore.name"):
        store("a:b")
