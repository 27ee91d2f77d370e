"""Redis is slow, down, restarted empty, or holds garbage."""

import asyncio
import logging

import pytest

from httpx_resilience import CircuitOpen
from httpx_resilience.redis import Fleet, _circuits, _seat, _subscription
from tests.redis.workers import CHANNEL, CIRCUITS, NAME, Worker, become, in_step, said
from tests.support.clients import eventually, own


async def lose(redis_server, *workers):
    redis_server.kill()
    await eventually(lambda: not any(worker.peers._link.up for worker in workers))


async def test_a_worker_starts_without_redis_and_joins_when_it_comes(
    hire, redis_server, caplog
):
    redis_server.kill()
    early = Worker(redis_server.url)
    async with early.client:
        assert await early.call() == 200
        await eventually(lambda: said(caplog, "is unavailable"))
        await asyncio.sleep(0.15)
        redis_server.start()
        await (await hire()).trip()
        await become("open", early)
    assert said(caplog, "is unavailable") == 1
    assert said(caplog, "is back", logging.INFO) == 1


async def test_without_redis_a_circuit_opens_and_closes_by_itself(hire, redis_server):
    worker = await hire(cooldown=0.1)
    await lose(redis_server, worker)
    await worker.trip()
    assert worker.record.state == "open"
    worker.status = 200
    assert await worker.probe() == 200
    assert worker.record.state == "closed"


async def test_without_redis_a_follower_probes_for_itself(hire, redis_server):
    first, second = await hire(cooldown=0), await hire()
    await first.trip()
    await become("open", second)
    await lose(redis_server, second)
    assert await second.call() == 200


async def test_a_frozen_redis_costs_the_probe_little_of_its_deadline(
    hire, redis_server, caplog
):
    first = await hire(cooldown=0)
    second = await hire(Fleet(redis_server.url, timeout=0.5))
    await first.trip()
    await become("open", second)
    redis_server.freeze()
    assert await second.call(extensions=own(deadline=0.4)) is CircuitOpen
    assert await second.probe() == 200
    assert said(caplog, "no answer in 0.5 s") == 1
    redis_server.thaw()
    await become("closed", first)


async def test_a_silent_connection_is_noticed_with_no_traffic(
    hire, redis_server, caplog, monkeypatch
):
    monkeypatch.setattr(_subscription, "_ROUND", 0.02)
    monkeypatch.setattr(_subscription, "_QUIET_ROUNDS", 1)
    await hire(Fleet(redis_server.url, timeout=0.3))
    await eventually(lambda: redis_server.statistics("ping")["calls"] > 2)
    redis_server.freeze()
    await eventually(lambda: said(caplog, "no answer to a ping"))
    redis_server.thaw()
    await eventually(lambda: said(caplog, "is back", logging.INFO))


async def test_a_forced_circuit_outlives_a_restart_of_redis(hire, redis_server):
    first, second = await hire(), await hire()
    first.circuit.force_open()
    await become("open", second)
    await first.client.aclose()
    await lose(redis_server, second)
    redis_server.start()
    await eventually(lambda: redis_server.client.hexists(CIRCUITS, NAME))
    await hire(first_call=CircuitOpen)
    assert second.record.forced


async def test_a_reset_that_was_missed_long_ago_is_not_undone(hire, redis_server):
    worker = await hire()
    worker.circuit.force_open()
    await in_step(worker)
    redis_server.client.hdel(CIRCUITS, NAME)
    await in_step(worker)
    assert await worker.call() == 200


async def test_an_order_given_during_an_outage_arrives_after_it(hire, redis_server):
    first, second = await hire(), await hire()
    await lose(redis_server, first, second)
    first.circuit.force_open()
    assert [await first.call(), await second.call()] == [CircuitOpen, 200]
    redis_server.start()
    await become("open", second)


async def test_after_an_empty_restart_a_failed_probe_opens_the_fleet_again(
    hire, redis_server, caplog
):
    first, second = await hire(cooldown=0), await hire()
    await first.trip()
    await become("open", second)
    await lose(redis_server, first, second)
    redis_server.start()
    await in_step(first, second)
    second.status = 503
    assert await second.call() == 503
    await in_step(second)
    await hire(first_call=CircuitOpen)
    assert said(caplog, "is unavailable") == 2


async def test_a_worker_back_from_its_own_outage_does_not_open_the_others(
    hire, redis_server, monkeypatch
):
    monkeypatch.setattr(_seat, "_FRESH", 0.01)
    cut_off, other = await hire(), await hire()
    await lose(redis_server, cut_off, other)
    await cut_off.trip()
    await asyncio.sleep(0.02)
    redis_server.start()
    await in_step(cut_off, other)
    assert await other.call() == 200


async def test_a_full_redis_leaves_the_probe_to_each_worker(hire, redis_server, caplog):
    first, second = await hire(cooldown=0), await hire()
    await first.trip()
    await become("open", second)
    redis_server.client.config_set("maxmemory", 1)
    assert await second.call() == 200
    assert said(caplog, "refused a command") == 1
    redis_server.client.config_set("maxmemory", 0)
    await become("closed", first)


GARBAGE = [
    b"\xff\xfe",
    b"1 0 [1]",
    b"9" * 400 + b' 0 {"kind": "ajar", "by": ""}',
    b'1 0 {"kind": "open", "by": "x", "wait": NaN}',
    b'1 0 {"kind": "open", "by": "x", "failure": "a\\nb"}',
    b"1 0 " + b"[" * 10_000,
]


@pytest.mark.parametrize("garbage", GARBAGE, ids=range(len(GARBAGE)))
async def test_garbage_in_a_record_is_logged_and_ignored(
    hire, redis_server, caplog, garbage
):
    redis_server.client.hset(CIRCUITS, NAME, garbage)
    first, second = await hire(), await hire()
    redis_server.client.publish(CHANNEL, NAME.encode() + b" " + garbage)
    await first.trip()
    await become("open", second)
    assert said(caplog, f"Ignored garbage for {NAME}") == 2


async def test_a_key_of_the_wrong_type_is_replaced(hire, redis_server, caplog):
    redis_server.client.set(CIRCUITS, "text")
    first, second = await hire(), await hire()
    await first.trip()
    await become("open", second)
    assert said(caplog, "Replaced garbage") == 1


async def test_old_news_is_ignored(hire, redis_server):
    first, second = await hire(), await hire()
    await first.trip()
    await become("open", second)
    old = redis_server.client.hget(CIRCUITS, NAME)
    first.circuit.reset()
    await become("closed", second)
    second.peers.hear(NAME.encode() + b" " + old)
    assert await second.call() == 200


async def test_a_clock_that_steps_back_in_redis_loses_no_news(hire, redis_server):
    tomorrow = (redis_server.client.time()[0] + 3600) * 10**6
    record = f'{tomorrow} 0 {{"kind": "forced_open", "by": "earlier"}}'
    redis_server.client.hset(CIRCUITS, NAME, record)
    first, second = [await hire(first_call=CircuitOpen) for _ in range(2)]
    first.circuit.reset()
    await become("closed", second)


async def test_a_bug_in_the_background_is_logged_and_sharing_goes_on(
    hire, caplog, monkeypatch
):
    first, second = await hire(), await hire()
    with monkeypatch.context() as patch:
        patch.setattr(_circuits.Seat, "propose", None)
        await first.trip()
        await eventually(lambda: said(caplog, "starts again", logging.ERROR))
    caplog.clear()
    first.circuit.force_open()
    await become("open", second)


@pytest.mark.parametrize(
    "saved, last, expected",
    [
        ("force_open", "reset", 200),
        ("reset", "force_open", CircuitOpen),
        (None, "force_open", CircuitOpen),
    ],
)
async def test_an_older_snapshot_does_not_undo_an_order(
    hire, redis_server, saved, last, expected
):
    worker = await hire()
    if saved:
        getattr(worker.circuit, saved)()
    await in_step(worker)
    redis_server.client.save()
    getattr(worker.circuit, last)()
    await in_step(worker)
    await lose(redis_server, worker)
    redis_server.start()
    kind = b'"reset"' if last == "reset" else b'"forced_open"'
    await eventually(lambda: kind in (redis_server.client.hget(CIRCUITS, NAME) or b""))
    assert await worker.call() == expected
    await hire(first_call=expected)


async def test_a_job_of_one_call_obeys_the_fleet(hire, redis_server, monkeypatch):
    monkeypatch.setattr("httpx_resilience.redis._member._LONGEST_START", 5)
    worker = await hire()
    worker.circuit.force_open()
    await in_step(worker)
    job = Worker(Fleet(redis_server.url, timeout=5))
    async with job.client:
        assert await job.call() is CircuitOpen
