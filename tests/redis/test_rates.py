import asyncio
import contextlib

import pytest

from httpx_resilience import Bulkhead, Policy, RateLimit, RateLimited
from httpx_resilience.redis import Fleet, _rates
from httpx_resilience.redis._shares import Bid, Grant, divide
from tests.redis.workers import NAME, Worker, said
from tests.support.clients import eventually

KEY = f"httpx-resilience:rate:v1:{NAME}"
LIMIT = RateLimit(rate=100)


@pytest.fixture(autouse=True)
def short_periods(monkeypatch):
    monkeypatch.setattr(_rates, "_PERIOD", 0.04)


@pytest.fixture
async def bid(redis_server):
    async def bid(worker, want, ceiling=1, unused=0, period=60):
        offer = Bid(KEY, want, ceiling, unused)
        return (await divide(link, worker, "nobody", period, [offer]))[1][0]

    async with contextlib.aclosing(
        Fleet(redis_server.url, timeout=5)._connect()
    ) as link:
        yield bid


@contextlib.asynccontextmanager
async def busy(*workers):
    async def call_on(worker):
        while True:
            await worker.call()
            await asyncio.sleep(0)

    tasks = [asyncio.create_task(call_on(worker)) for worker in workers * 3]
    yield
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def bucket(worker):
    return worker.transport._keeper.runtime.registry.partitions[NAME].bucket


async def share_becomes(share, *workers):
    near = pytest.approx(share, abs=0.05)
    await eventually(lambda: all(bucket(worker).share == near for worker in workers))


@pytest.mark.parametrize(
    ("wants", "shares"),
    [
        ([0.1], [1]),
        ([1, 1, 1, 1], [0.25] * 4),
        ([1, 0.1, 0.2], [0.7, 0.1, 0.2]),
        ([0.9, 0.5, 0.1], [0.45, 0.45, 0.1]),
        ([0.2, 0.4], [0.4, 0.6]),
    ],
)
async def test_shares_are_fair_and_never_more_than_the_whole(bid, wants, shares):
    held = [0] * len(wants)
    for _ in range(4):
        for worker, want in enumerate(wants):
            held[worker] = (await bid(str(worker), want)).share
            assert sum(held) <= 1
    assert held == pytest.approx(shares, abs=1e-5)


async def test_unused_tokens_go_to_the_hungry_once_and_within_a_cap(bid):
    for _ in range(2):
        await bid("modest", 0.4)
        await bid("hungry", 1)
    await bid("modest", 0.4, unused=0.3)
    assert (await bid("hungry", 1)).bonus == pytest.approx(0.3, abs=0.02)
    assert (await bid("hungry", 1)).bonus == pytest.approx(0, abs=0.02)
    for _ in range(5):
        await bid("modest", 0.4, unused=0.4)
    assert sum([(await bid("hungry", 1)).bonus for _ in range(5)]) < 0.52


async def test_a_dead_workers_share_lapses(bid, redis_server):
    await bid("dead", 1, period=0.001)
    assert (await bid("alive", 1, period=0.001)).share == 0
    assert 0 < redis_server.client.pttl(KEY) <= 1003
    redis_server.client.persist(KEY)
    async with asyncio.timeout(5):
        while (await bid("alive", 1, period=0.001)).share < 1:
            await asyncio.sleep(0.05)


@pytest.mark.parametrize(
    "damage",
    [
        ("SET", KEY, "text"),
        ("HSET", KEY, "sums", "1 2 x"),
        ("HSET", KEY, "me", "1 99999999 0 99999999999999"),
        ("HSET", KEY, "other", "\xff"),
    ],
)
async def test_garbage_is_logged_and_replaced(bid, redis_server, caplog, damage):
    redis_server.client.execute_command(*damage)
    assert [(await bid("me", 1)).share for _ in range(2)] == [1, 1]
    assert said(caplog, "Replaced garbage") == 1


async def test_busy_workers_split_the_rate_and_a_leaver_hands_its_share_on(
    hire, redis_server
):
    first, second = await hire(rate_limit=LIMIT), await hire(rate_limit=LIMIT)
    async with busy(first):
        async with busy(second):
            await share_becomes(0.5, first, second)
        await second.client.aclose()
        assert set(redis_server.client.hkeys(KEY)) == {
            b"sums",
            first.peers._worker.encode(),
        }
        await share_becomes(1, first)


async def test_an_idle_worker_goes_quiet_and_wakes_with_its_next_call(
    hire, redis_server, monkeypatch
):
    worker = await hire(rate_limit=LIMIT)
    await eventually(lambda: redis_server.client.hlen(KEY) == 2)
    with monkeypatch.context() as patch:
        patch.setattr(_rates, "_IDLE", 0.1)
        await eventually(lambda: not worker.peers._rates._active)
    assert redis_server.client.hkeys(KEY) == [b"sums"]
    assert await worker.call() == 200
    await eventually(lambda: redis_server.client.hlen(KEY) == 2)


async def test_idle_workers_find_their_part_free(hire):
    await hire()
    await share_becomes(0.5, await hire(rate_limit=RateLimit(rate=10_000)))


async def test_without_redis_workers_keep_their_shares_and_do_not_grab_after(
    hire, redis_server
):
    first, second = await hire(rate_limit=LIMIT), await hire(rate_limit=LIMIT)
    async with busy(first):
        async with busy(second):
            await eventually(
                lambda: bucket(first)._granted == bucket(second)._granted == 0.5
            )
            redis_server.kill()
            await eventually(lambda: bucket(first)._held and bucket(second)._held)
            await share_becomes(0.5, first, second)
        await second.client.aclose()  # As if it were not back yet.
        redis_server.start()
        await eventually(lambda: redis_server.client.exists(KEY))
        await asyncio.sleep(0.1)
        assert bucket(first).share == 0.5
        await share_becomes(1, first)


async def test_a_worker_that_never_reached_redis_keeps_to_the_whole_limit(redis_server):
    redis_server.kill()
    worker = Worker(redis_server.url, rate_limit=RateLimit(rate=0.01, burst=3))
    async with worker.client:
        assert await worker.call() == 200
        await eventually(lambda: bucket(worker)._held)
        assert [await worker.call() for _ in range(3)] == [200, 200, RateLimited]


async def test_a_newcomer_waits_for_its_share_rather_than_be_refused(hire):
    first = await hire(rate_limit=LIMIT)
    async with busy(first):
        await share_becomes(1, first)
        late = await hire(rate_limit=LIMIT)
        await eventually(lambda: bucket(late)._granted is not None)
        assert set(await asyncio.gather(*(late.call() for _ in range(10)))) == {200}


async def test_a_new_limit_keeps_the_share(hire):
    await hire()
    worker = await hire(rate_limit=RateLimit(rate=10_000))
    await share_becomes(0.5, worker)
    worker.transport.configure(default=Policy(rate_limit=RateLimit(rate=20_000)))
    assert bucket(worker).rate == pytest.approx(10_000, rel=0.1)


async def test_a_crowd_of_calls_makes_no_more_commands_than_periods(hire, redis_server):
    limits = {
        "rate_limit": RateLimit(rate=1e6, burst=1000),
        "bulkhead": Bulkhead(limit=2),
    }
    worker, clock = await hire(**limits), asyncio.get_running_loop().time
    before, began = redis_server.statistics("evalsha")["calls"], clock()
    async with busy(worker):
        await eventually(lambda: worker.sent > 300)
    commands = redis_server.statistics("evalsha")["calls"] - before
    assert commands <= (clock() - began) / _rates._PERIOD + 4


def lone_bucket(share=1, **limit):
    return _rates.SharedBucket(RateLimit(**limit), KEY, share, lambda bucket: None)


def test_a_first_burst_beyond_the_workers_part_is_paid_back():
    bucket = lone_bucket(rate=10, burst=11)
    assert all(bucket.take(0) for _ in range(11))
    bucket.accept(Grant(0.5, 0, 0.5), 0)
    assert not bucket.take(1.1) and bucket.take(1.2)


def test_a_share_of_nothing_still_expects_its_prospect():
    bucket = lone_bucket(rate=10, burst=1)
    assert bucket.take(0)
    bucket.accept(Grant(0, 0, 0.5), 0)
    assert bucket.delay(0, 0) == pytest.approx(0.2)


def test_only_tokens_spilled_while_awake_are_handed_on():
    bucket = lone_bucket(rate=10, burst=1)
    assert bucket.take(100)
    assert bucket.bid(1, 1, 100.6).unused == pytest.approx(0.5)


def test_a_nearly_idle_share_grows_to_an_even_one_in_an_outage():
    bucket = lone_bucket(rate=10)
    bucket.accept(Grant(0.01, 0.3, 0.5), 0)
    bucket.carry_on(1, 0.125, 0)
    assert bucket.share == 0.125


def test_going_to_rest_mints_no_tokens():
    bucket = lone_bucket(0.01, rate=1, burst=101)
    assert bucket.rest(0.5, 0)
    assert sum(bucket.take(1000) for _ in range(50)) == 2
    assert not bucket.rest(0.5, 1000)


def test_a_token_given_back_is_no_demand():
    bucket = lone_bucket(rate=10)
    assert bucket.take(0) and bucket.take(0)
    bucket.give_back()
    assert bucket.bid(1, 1, 1).want == pytest.approx(0.05)
