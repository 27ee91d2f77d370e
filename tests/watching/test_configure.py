import asyncio
import collections
import contextlib
import random
import threading

import httpx
import pytest

from httpx_resilience import (
    Adaptive,
    Breaker,
    Bulkhead,
    CircuitOpen,
    DeadlineExceeded,
    Policy,
    RateLimit,
    Static,
)
from tests.support.clients import (
    URL,
    eventually,
    now,
    protected,
    record,
    result_of,
    transport_of,
)
from tests.support.servers import answer, serve
from tests.watching.support import NAME, in_background, scripted


def limit(number, **fields):
    return Policy(bulkhead=Bulkhead(limit=number, **fields))


@pytest.mark.looptime
async def test_a_higher_limit_admits_waiters_at_once():
    async with scripted(bulkhead=Bulkhead(limit=1)) as client:
        async with in_background(client, *["/200/1"] * 4):
            transport_of(client).configure(default=limit(4))
    assert now() == 1


@pytest.mark.looptime
async def test_a_lower_limit_and_queue_cut_no_call():
    async with scripted(bulkhead=Bulkhead(limit=3)) as client:
        async with in_background(client, *["/200/1"] * 6) as calls:
            transport_of(client).configure(default=limit(1, queue=0))
    assert ([call.result() for call in calls], now()) == ([200] * 6, 4)


@pytest.mark.looptime
async def test_lifting_a_rate_limit_frees_its_waiters():
    async with scripted(rate_limit=RateLimit(rate=1, burst=1)) as client:
        async with in_background(client, *["/200"] * 4) as calls:
            transport_of(client).configure(default=None)
    assert ([call.result() for call in calls], now()) == ([200] * 4, 0)


async def test_an_open_circuit_and_its_counts_stay():
    async with scripted(breaker=Breaker(failures=1, cooldown=60)) as client:
        await client.get("/503")
        transport_of(client).configure(default=Policy(breaker=Breaker(failures=9)))
        assert await result_of(client.get("/200")) is CircuitOpen
        assert record(client).failures == 1
        transport_of(client).configure(default=Policy(breaker=None))
        assert await result_of(client.get("/200")) == 200


async def test_connections_stay():
    async with serve() as server, protected(server.url) as client:
        for hosts in None, {server.url: limit(5)}, None:
            transport_of(client).configure(hosts=hosts)
            await client.get("/")
    assert server.accepted == 1


@pytest.mark.looptime
async def test_a_call_keeps_the_deadline_that_it_began_with():
    async with scripted(deadline=3) as client:
        async with in_background(client, "/200/2") as (earlier,):
            transport_of(client).configure(default=Policy(deadline=1))
            assert await result_of(client.get("/200/2")) is DeadlineExceeded
    assert earlier.result() == 200


async def test_an_argument_left_out_stays_as_it_was():
    hosts = {"upstream.test": limit(7)}
    async with scripted(hosts=hosts, fallback=Static(status_code=201)) as client:
        transport = transport_of(client)
        transport.configure(default=Policy(fallback=Static(status_code=202)))
        assert (await result_of(client.get("/503")), record(client).limit) == (202, 7)
        transport.configure(hosts=None)
        assert (await result_of(client.get("/503")), record(client).limit) == (202, 100)


@pytest.mark.parametrize("hosts", [{"a b": Policy()}, {"upstream.test": 3}, ["x"]])
async def test_a_bad_configuration_changes_nothing(hosts):
    async with scripted(bulkhead=Bulkhead(limit=7)) as client:
        with pytest.raises((TypeError, ValueError)):
            transport_of(client).configure(default=limit(1), hosts=hosts)
        transport_of(client).configure()
        await client.get("/200")
        assert record(client).limit == 7


async def test_a_prefix_that_is_configured_away_leaves_no_open_circuit_behind():
    hosts = {"upstream.test/503": Policy(breaker=Breaker(failures=1))}
    async with scripted(hosts=hosts) as client:
        await client.get("/503")
        transport_of(client).configure(hosts=None)
        await client.get("/503")
        assert list(transport_of(client).snapshot()) == [NAME]


def any_policy(rng):
    size = rng.randint(1, 12)
    adaptive = Adaptive(minimum=1) if rng.random() < 0.2 else None
    bulkhead = Bulkhead(limit=size, reserved=rng.randrange(size), adaptive=adaptive)
    return Policy(
        deadline=None,
        bulkhead=rng.choice([bulkhead] * 9 + [None]),
        breaker=rng.choice([Breaker(), None]),
        rate_limit=rng.choice([None, RateLimit(rate=rng.randint(50, 500), burst=5)]),
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.looptime
async def test_no_call_and_no_slot_is_lost_whatever_is_changed_under_load(seed):
    rng, urls = random.Random(seed), [f"http://{name}.test" for name in "abc"]
    async with scripted(max_connections=12, timeout=None) as client:
        transport, calls, cancelled = transport_of(client), [], set()
        for _ in range(40):
            for _ in range(5):
                url = f"{rng.choice(urls)}/200/{rng.randint(1, 200) / 1000}"
                calls.append(asyncio.create_task(result_of(client.get(url))))
            await asyncio.sleep(rng.randint(0, 20) / 1000)
            hosts = {url: any_policy(rng) for url in urls if rng.random() < 0.5}
            transport.configure(default=any_policy(rng), hosts=hosts)
            if rng.random() < 0.1:
                transport.reset()
            if (victim := rng.choice(calls)).cancel():
                cancelled.add(victim)
        await asyncio.wait(calls, timeout=600)
        assert {call.result() for call in calls if call not in cancelled} == {200}

        # Of the 12 shared slots, a lone host may borrow 4, and the rest get one each.
        transport.configure(default=limit(100), hosts=None)
        paths = [f"{urls[0]}/200/1"] * 9 + [f"http://{n}.test/200/1" for n in range(9)]
        async with in_background(client, *paths):
            held = [record.in_flight for record in transport.snapshot().values()]
            assert (max(held), sum(held)) == (4, 12)


@pytest.mark.looptime
async def test_under_load_no_attempt_starts_above_the_limit_of_its_moment():
    async def upstream(request):
        nonlocal running
        running += 1
        fits.append(running <= allowed)
        await asyncio.sleep(rng.randint(1, 20) / 1000)
        running -= 1
        return httpx.Response(200)

    rng, running, allowed, fits = random.Random(1), 0, 100, []
    async with protected(transport=httpx.MockTransport(upstream)) as client:
        async with in_background(client, *["/"] * 200):
            while record(client).queued:
                await asyncio.sleep(0.0105)
                assert running >= allowed or not record(client).queued
                await asyncio.sleep(0.000001)
                allowed = rng.randint(1, 30)
                transport_of(client).configure(default=limit(allowed))
    assert fits == [True] * 200


async def test_another_thread_moves_the_limit_while_real_calls_run():
    async def echo(peer):
        while True:
            seen = await peer.request()
            await asyncio.sleep(0.001)
            await peer.send(answer(seen.path.encode()))

    def turn_the_knob():
        rng = random.Random(1)
        while not done.wait(0.002):
            policy = limit(rng.choice([1, 2, 5, 20]))
            named = rng.random() < 0.5
            transport.configure(
                default=policy, hosts={server.url: policy} if named else {}
            )
            limits.update(record.limit for record in transport.snapshot().values())

    done, limits = threading.Event(), collections.Counter()
    async with serve(echo) as server, protected(server.url, timeout=None) as client:
        transport, paths = transport_of(client), [f"/{n}" for n in range(40)]
        knob = asyncio.create_task(asyncio.to_thread(turn_the_knob))
        with contextlib.ExitStack() as stack:
            stack.callback(done.set)
            while len(limits) < 4 or len(server.requests) < 120:
                responses = await asyncio.gather(*map(client.get, paths))
                assert [response.text for response in responses] == paths
        await knob
        transport.configure(default=limit(1), hosts=None)
        last = record(client)
        assert (last.in_flight, last.queued, last.failures) == (0, 0, 0)
        assert last.successes == len(server.requests)
        await eventually(lambda: server.open == record(client).connections <= 1)


async def test_two_threads_that_configure_at_once_both_have_their_way():
    class Slow(dict):
        def keys(self):
            reading.set()
            other_done.wait(0.2)
            return super().keys()

        __iter__ = None

    def set_default():
        reading.wait()
        transport.configure(default=Policy(fallback=Static(status_code=203)))
        other_done.set()

    reading, other_done = threading.Event(), threading.Event()
    async with scripted() as client:
        transport = transport_of(client)
        await asyncio.gather(
            asyncio.to_thread(set_default),
            asyncio.to_thread(transport.configure, hosts=Slow({URL: limit(7)})),
        )
        assert (await result_of(client.get("/503")), record(client).limit) == (203, 7)
