"""The limit's whole course in simulation, and its wiring through the client."""

import asyncio

import pytest

from benchmarks.overload.models import Workers
from httpx_resilience import Adaptive, Bulkhead, LimitChanged, Policy, Priority
from tests.overload.simulation import UNLOADED, Simulation
from tests.overload.support import block, gated
from tests.support.clients import now, own, protected, record, result_of, transport_of
from tests.support.mocks import steady

SERVICE_TIMES = {
    "even": lambda random: UNLOADED * random.uniform(0.9, 1.1),
    "exponential": lambda random: random.expovariate(1 / UNLOADED),
    "lognormal": lambda random: UNLOADED * random.lognormvariate(-0.5, 1),
    "pareto": lambda random: UNLOADED / 3 * min(1000, random.paretovariate(1.5)),
    "cached": lambda random: UNLOADED * (0.02 if random.random() < 0.8 else 4.92),
}


def assert_follows(run, unloaded=UNLOADED):
    assert run.throughput >= 0.9 * min(100, run.workers) / unloaded
    assert run.latency <= 2 * unloaded


def slowed(times):
    return lambda random: times * SERVICE_TIMES["even"](random)


@pytest.mark.parametrize("kind", ["even", "exponential"])
def test_it_follows_a_capacity_that_drops_and_comes_back(kind):
    upstream = Simulation(service=SERVICE_TIMES[kind]).run(5)
    for upstream.workers in 20, 100:
        upstream.run(5)
        assert_follows(upstream.run(10))


@pytest.mark.parametrize("kind", ["even", "exponential", "lognormal", "pareto"])
def test_it_finds_the_capacity_when_it_starts_out_overloaded(kind):
    upstream = Simulation(workers=20, service=SERVICE_TIMES[kind]).run(10)
    assert_follows(upstream.run(30))


@pytest.mark.parametrize("kind", SERVICE_TIMES)
def test_it_does_not_collapse_on_noise(kind):
    run = Simulation(service=SERVICE_TIMES[kind]).run(20)
    assert_follows(run)
    assert min(run.limits) >= 50


def test_it_follows_a_capacity_that_ebbs_slowly():
    upstream = Simulation().run(2)
    for upstream.workers in range(100, 19, -1):
        assert upstream.run(0.5).latency <= 2 * UNLOADED
    assert_follows(upstream.run(10))


def test_a_mild_overload_is_trimmed_without_halving():
    upstream = Simulation().run(3)
    upstream.workers = 55
    assert 55 < min(upstream.run(3).limits) < 80


@pytest.mark.parametrize("times", [2, 5])
def test_an_upstream_that_gets_slower_for_good_keeps_its_limit(times):
    upstream = Simulation().run(3)
    upstream.service = slowed(times)
    upstream.run(40 * times * UNLOADED)
    assert_follows(upstream.run(10), times * UNLOADED)
    assert upstream.limit == 100


def test_an_overloaded_upstream_that_gets_faster_is_not_left_crowded():
    upstream = Simulation(workers=20, service=slowed(4)).run(20)
    upstream.service = slowed(1)
    upstream.run(3)
    assert_follows(upstream.run(5))


def test_a_speed_up_too_gradual_to_notice_does_not_let_the_limit_creep():
    upstream = Simulation(workers=20, service=slowed(3)).run(20)
    for step in range(100):
        upstream.service = slowed(3 - step / 50)
        assert upstream.run(1).limit <= 40


def test_a_drop_in_the_middle_of_a_trial_is_not_taken_for_the_baseline():
    upstream = Simulation()
    while upstream.run(0.02).limit == 100:
        pass
    upstream.workers = 15
    upstream.run(8)
    assert_follows(upstream.run(5))


def test_it_does_not_grow_while_unused():
    upstream = Simulation(workers=20).run(10)
    upstream.workers, upstream.callers, before = 100, 10, upstream.limit
    assert set(upstream.run(60).limits) == {before}


def test_a_cut_is_not_undone_when_the_load_leaves_with_it():
    upstream = Simulation().run(3)
    upstream.workers = 20
    while upstream.run(0.05).limit == 100:
        pass
    upstream.callers = 2
    assert upstream.run(20).limit == 50


def test_a_healthy_upstream_that_is_not_full_is_left_alone():
    assert set(Simulation(callers=60).run(20).limits) == {100}


@pytest.mark.parametrize("after", [3, 3.05, 3.1, 3.15])
def test_one_hiccup_does_not_move_the_limit(after):
    upstream = Simulation(callers=60).run(after)
    upstream.block(1)
    assert set(upstream.run(3).limits) == {100}
    assert upstream.latency > 1.2 * UNLOADED


def test_a_quiet_upstream_that_gets_slower_is_left_alone():
    upstream = Simulation(callers=3).run(5)
    upstream.service = slowed(5)
    assert set(upstream.run(60).limits) == {100}


def test_it_stops_at_the_minimum_and_finds_its_way_back():
    upstream = Simulation(workers=1).run(120)
    assert min(upstream.limits) == 4 and upstream.limit <= 8
    upstream.workers = 100
    assert upstream.run(15).limit == 100


def test_it_follows_an_upstream_that_fails_its_excess_at_once():
    upstream = Simulation(sheds=True).run(3)
    upstream.workers = 20
    upstream.run(10)
    assert_follows(upstream.run(20))
    assert upstream.failing < 0.3
    upstream.workers = 100
    assert upstream.run(8).limit == 100


def test_failures_that_load_does_not_cause_leave_the_limit_up():
    upstream = Simulation().run(3)
    upstream.failure_rate = 0.3
    upstream.run(5)
    assert upstream.run(10).throughput >= 0.9 * 700


def test_an_upstream_that_fails_everything_is_held_to_the_minimum():
    upstream = Simulation().run(3)
    upstream.failure_rate = 1
    assert upstream.run(10).limit == 4


def adaptive(**settings):
    return Bulkhead(limit=40, adaptive=Adaptive(minimum=2), **settings)


@pytest.mark.virtual_time
@pytest.mark.usefixtures("without_debug")
async def test_a_client_reports_its_limit_and_forgets_it_on_reset():
    events = []
    settings = {"bulkhead": adaptive(queue=0), "listeners": [events.append]}
    async with protected(transport=Workers(8, lambda _: 0.2), **settings) as client:
        await steady(lambda: client.get("/"), rate=80, seconds=18)
        limit = record(client).limit
        assert 8 <= limit <= 16
        changes = [event for event in events if isinstance(event, LimitChanged)]
        assert (changes[0].old, changes[-1].new) == (40, limit)

        transport = transport_of(client)
        transport.configure(default=Policy(bulkhead=adaptive(queue=5)))
        assert record(client).limit == limit
        running = asyncio.create_task(client.get("/"))
        await asyncio.sleep(0.1)
        transport.reset()
        assert record(client).limit == 40
        await running


@pytest.mark.virtual_time
async def test_the_reserve_shrinks_with_the_limit():
    async with gated(bulkhead=adaptive(reserved=20, queue=0), breaker=None) as gate:
        await gate.start(*map(str, range(20)))
        for number in range(20, 200):
            await asyncio.sleep(0.01)
            await gate.answer(str(number - 20), 503)
            if record(gate.client).limit < 40:
                break
            await gate.start(str(number))
        sent = len(await gate.drain())
        assert record(gate.client).limit == 10
        await gate.start(*(f"normal{n}" for n in range(10)))
        assert len(gate.seen) - sent == 5
        critical = own(priority=Priority.CRITICAL)
        await gate.start(*(f"critical{n}" for n in range(10)), extensions=critical)
        assert len(gate.seen) - sent == 10


@pytest.mark.virtual_time
@pytest.mark.parametrize("deadline", [0.3, 5])
@pytest.mark.usefixtures("without_debug")
async def test_a_blocked_loop_does_not_move_the_limit(deadline):
    loop, events = asyncio.get_running_loop(), []
    settings = {"bulkhead": adaptive(), "listeners": [events.append]}
    upstream = Workers(100, lambda _: 0.1)
    async with protected(transport=upstream, deadline=deadline, **settings) as client:

        async def caller():
            for _ in range(22):
                await result_of(client.get("/"))

        loop.call_later(0.95, block, loop, 1)
        await asyncio.gather(*(caller() for _ in range(25)))
        assert now() > 3  # The calls alone take 2.2 s.
        assert not any(isinstance(event, LimitChanged) for event in events)
        assert record(client).state == "closed"
