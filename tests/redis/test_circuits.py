import asyncio

import pytest

from httpx_resilience import Breaker, CircuitOpen, Policy
from httpx_resilience.redis import Fleet, _board, _circuits, _seat
from tests.redis.workers import CIRCUITS, NAME, Worker, become, in_step
from tests.support.clients import URL, eventually, own


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(_seat, "RENEWAL", 0.03)
    monkeypatch.setattr(_circuits, "RENEWAL", 0.03)


async def test_when_one_worker_opens_the_others_refuse_and_say_why(hire):
    first, second = await hire(), await hire()
    await first.trip()
    await become("open", second)
    with pytest.raises(CircuitOpen, match="last failure: status 503") as refusal:
        await second.client.get("/")
    assert 50 < refusal.value.retry_after <= 60
    assert second.sent == 0


async def test_a_late_worker_learns_the_state_and_the_cooldown_that_is_left(hire):
    first = await hire()
    await first.trip()
    await in_step(first)
    await asyncio.sleep(0.2)
    late = await hire(first_call=CircuitOpen)
    with pytest.raises(CircuitOpen) as refusal:
        await late.client.get("/")
    assert 50 < refusal.value.retry_after <= 59.8


async def test_one_of_many_calls_is_the_probe_and_it_closes_every_circuit(hire):
    first, *others = [await hire(cooldown=0.05) for _ in range(4)]
    await first.trip()
    await become("open", *others)
    await asyncio.sleep(0.05)
    for worker in others:
        worker.gate.clear()
    calls = [asyncio.create_task(worker.call()) for worker in others * 3]
    await eventually(lambda: sum(call.done() for call in calls) == 8)
    for worker in others:
        worker.gate.set()
    assert (await asyncio.gather(*calls)).count(200) == 1
    await become("closed", first, *others)


async def test_a_lone_call_after_the_cooldown_is_the_probe_and_not_refused(hire):
    first, second = await hire(cooldown=0.05), await hire()
    await first.trip()
    await become("open", second)
    await asyncio.sleep(0.06)
    assert await second.call() == 200


async def test_a_failed_probe_starts_a_new_cooldown_for_everyone(hire):
    first, prober, third = await hire(cooldown=0.05), await hire(), await hire()
    await first.trip()
    await become("open", prober)
    prober.status = 503
    assert await prober.probe() == 503
    await in_step(prober, third)
    with pytest.raises(CircuitOpen) as refusal:
        await third.client.get("/")
    assert refusal.value.retry_after > 50


async def test_a_slow_probe_keeps_its_lease(hire):
    first, prober, third = await hire(cooldown=0.01), await hire(), await hire()
    await first.trip()
    await become("open", prober, third)
    probe, seen = await prober.hang_a_probe(), set()
    await eventually(lambda: seen.add(third.peers._known[NAME]) or len(seen) > 3)
    assert await third.call() is CircuitOpen
    prober.gate.set()
    assert await probe == 200
    await become("closed", third)


async def test_a_prober_that_goes_away_leaves_the_probe_to_another(hire, monkeypatch):
    monkeypatch.setattr(_seat, "LEASE", 0.1)
    first, prober, third = await hire(cooldown=0.01), await hire(), await hire()
    await first.trip()
    await become("open", prober, third)
    probe = await prober.hang_a_probe()
    await prober.client.aclose()
    assert await third.probe() == 200
    probe.cancel()


async def test_a_probe_with_no_verdict_is_handed_on(hire, monkeypatch):
    monkeypatch.setattr(_seat, "LEASE", 60)
    first, prober, third = await hire(cooldown=0.01), await hire(), await hire()
    await first.trip()
    await become("open", prober, third)
    prober.status = 429
    assert await prober.probe() == 429
    assert await third.probe() == 200
    await become("closed", first, prober)


async def test_probes_that_passed_count_on_the_next_worker(hire):
    breaker = Breaker(failures=2, cooldown=0.01, probes=2)
    first, second, third = [await hire(breaker=breaker) for _ in range(3)]
    await first.trip()
    await become("open", second, third)
    assert [await second.probe(), await third.probe()] == [200, 200]
    await become("closed", first, second, third)


async def test_a_broken_worker_opens_the_fleets_circuit_only_once(hire):
    broken, healthy = await hire(cooldown=0.02), await hire()
    await broken.trip()
    await become("open", healthy)
    assert await healthy.probe() == 200
    await become("closed", broken)
    await broken.trip()
    for _ in range(3):
        assert await broken.probe() == 503
        await in_step(broken, healthy)
        assert healthy.record.state == "closed"


@pytest.mark.parametrize(
    ("statuses", "believed"),
    [([200] * 20, "open"), ([200] * 19, "closed"), ([503, 200] * 20, "closed")],
)
async def test_a_worker_is_believed_again_once_its_calls_succeed(
    hire, statuses, believed
):
    breaker = Breaker(failures=2, failure_rate=None, cooldown=0.02)
    mended, other = await hire(breaker=breaker), await hire()
    await mended.trip()
    await become("open", other)
    await other.probe()
    await become("closed", mended)
    for mended.status in statuses:
        await mended.call()
    await asyncio.sleep(0.1)
    await mended.trip()
    await in_step(mended, other)
    assert other.record.state == believed


async def test_a_broken_workers_failed_probes_do_not_hold_up_a_quiet_one(hire):
    broken, quiet = await hire(cooldown=0.2), await hire()
    await broken.trip()
    assert await broken.probe() == 503
    await in_step(broken, quiet)
    assert await quiet.call() == 200


async def test_a_broken_workers_hung_probe_does_not_hold_up_a_quiet_one(hire):
    broken, quiet = await hire(cooldown=0.01), await hire()
    await broken.trip()
    await in_step(broken)
    probe = await broken.hang_a_probe()
    await in_step(quiet)
    assert await quiet.call() == 200
    await become("closed", broken)
    probe.cancel()


async def test_the_worker_that_failed_lets_the_others_go_first(hire):
    first, second = await hire(), await hire()
    await first.trip()
    await in_step(first, second)
    waits = [w.peers._seats[NAME].circuit.state.cooldown for w in (first, second)]
    assert waits[0] == pytest.approx(waits[1] + 0.25)


async def test_of_two_claims_on_one_revision_only_the_first_wins(hire):
    worker = await hire()
    await worker.trip()
    await in_step(worker)
    board, revision = worker.peers._board, worker.peers._known[NAME].revision
    for name, wins in ("first", True), ("second", False):
        claim = _board.Write(_board.Record("probing", name), revision)
        won, entry = (await board.write({NAME: claim}))[NAME]
        assert (won, entry.record.by) == (wins, "first")


async def test_an_overtaken_probe_still_counts(hire):
    first, second = await hire(cooldown=0.01), await hire()
    await first.trip()
    await in_step(first, second)
    slow = await first.hang_a_probe()
    second.status = 503
    assert await second.probe() == 503
    await in_step(second, first)
    first.status = 200
    first.gate.set()
    assert await slow == 200
    await become("closed", first, second)


async def test_forcing_and_resetting_reach_every_worker(hire):
    first, second = await hire(), await hire()
    first.circuit.force_open()
    await become("open", second)
    assert second.record.forced
    await hire(first_call=CircuitOpen)

    second.circuit.force_closed()
    await become("closed", first)
    await first.trip()
    assert await first.call() == 503

    second.circuit.reset()
    await eventually(lambda: not first.record.forced)
    await first.trip()
    await become("open", second)
    second.circuit.reset()
    await become("closed", first)


async def test_a_reset_clears_the_counts_and_the_doubts_of_every_worker(hire):
    first, second = await hire(cooldown=0.01), await hire()
    await first.trip()
    await become("open", second)
    await second.probe()
    await become("closed", first)
    assert await first.call() == 503
    second.circuit.reset()
    await in_step(second, first)
    await first.trip()
    await become("open", second)


async def test_resetting_a_transport_resets_circuits_that_it_never_used(hire):
    first, second = await hire(), await hire()
    first.transport.circuit("http://other.test").force_open()
    await first.trip()
    await in_step(first, second)
    second.transport.reset()
    assert await second.call() == 200
    states = first.transport.snapshot
    await eventually(lambda: {r.state for r in states().values()} == {"closed"})


async def test_a_script_can_force_a_circuit_and_exit(hire, redis_server):
    script, worker = Worker(redis_server.url), await hire()
    script.circuit.force_open()
    async with script.client:
        pass
    await become("open", worker)


async def test_an_order_beats_an_opening_that_was_on_its_way(hire):
    first, second = await hire(), await hire()
    async with first.peers._talking:
        await first.trip()
        second.circuit.force_closed()
        await become("closed", first)
    await in_step(first, second)
    assert (second.record.state, second.record.forced) == ("closed", True)


async def test_a_label_is_shared_apart_from_its_origin(hire):
    first, second = await hire(), await hire()
    first.transport.circuit(URL, partition="tenant 7\n").force_open()
    await in_step(first, second)
    assert await second.call(extensions=own(partition="tenant 7\n")) is CircuitOpen
    assert await second.call() == 200


async def test_a_partition_that_was_dropped_comes_back_in_the_fleets_state(hire):
    first, second = await hire(cooldown=0), await hire(max_hosts=1)
    await first.trip()
    await become("open", second)
    await second.client.get("http://other.test")
    assert NAME not in second.transport.snapshot()
    second.status = 503
    assert [await second.call(), await second.call()] == [503, CircuitOpen]


@pytest.mark.parametrize("other", [{"prefix": "other"}, {"database": "/1"}])
async def test_another_prefix_or_database_is_another_fleet(hire, redis_server, other):
    url = redis_server.url + other.get("database", "")
    apart = await hire(Fleet(url, prefix=other.get("prefix", "httpx-resilience")))
    first, second = await hire(), await hire()
    await first.trip()
    await become("open", second)
    await asyncio.sleep(0.02)
    assert await apart.call() == 200


@pytest.mark.parametrize("breaker", [None, Breaker(failures=2, enforce=False)])
async def test_a_breaker_that_refuses_nothing_shares_only_orders(hire, breaker):
    trial, other = await hire(breaker=breaker), await hire()
    await other.trip()
    await in_step(other, trial)
    assert trial.record.state == "closed"
    other.circuit.reset()
    await in_step(other, trial)
    await trial.trip()
    await in_step(trial, other)
    assert other.record.state == "closed"
    other.circuit.force_open()
    await eventually(lambda: trial.record.forced)


async def test_switching_a_breaker_on_joins_the_fleets_circuit(hire):
    first, second = await hire(), await hire(breaker=None)
    await first.trip()
    await in_step(first, second)
    second.transport.configure(default=Policy())
    assert await second.call() is CircuitOpen


async def test_a_breaker_that_stops_enforcing_probes_for_itself(hire):
    first, second = await hire(cooldown=0), await hire()
    await first.trip()
    await become("open", second)
    second.transport.configure(default=Policy(breaker=Breaker(enforce=False)))
    assert await second.call() == 200
    assert second.record.state == "closed"


async def test_an_outage_that_nobody_has_met_for_long_is_forgotten(
    hire, monkeypatch, redis_server
):
    monkeypatch.setattr(_board, "_LINGER", 0.01)
    first, idle = await hire(cooldown=0.01), await hire(breaker=None)
    await first.trip()
    await eventually(lambda: NAME in idle.peers._known)
    await asyncio.sleep(0.05)
    idle.transport.configure(default=Policy())
    assert idle.record.state == "closed"
    assert (await hire()).record.state == "closed"
    assert not redis_server.client.hexists(CIRCUITS, NAME)


async def test_healthy_calls_send_nothing_to_redis(hire, redis_server):
    worker = await hire()
    before = redis_server.statistics("evalsha")["calls"]
    assert {await worker.call() for _ in range(100)} == {200}
    await asyncio.sleep(0.1)
    assert redis_server.statistics("evalsha")["calls"] == before


async def test_news_does_not_undo_an_order_that_is_on_its_way(hire):
    first, second = await hire(), await hire()
    async with first.peers._talking:
        first.circuit.force_closed()
        await second.trip()
        await eventually(lambda: NAME in first.peers._known)
        assert await first.call() == 200
    await become("closed", second)


async def test_a_worker_is_not_closed_by_a_reset_from_before_it_began(
    hire, redis_server
):
    other = await hire()
    other.circuit.reset()
    await in_step(other)
    redis_server.freeze()
    late = Worker(Fleet(redis_server.url, timeout=5))
    async with late.client:
        await late.trip()
        redis_server.thaw()
        await become("open", other)
        await in_step(late)
        assert late.record.state == "open"


async def test_an_opening_that_lands_late_is_taken_back(hire):
    first, second = await hire(), await hire()
    opening = _board.Record("open", first.peers._worker, 60, 60)
    await first.peers._board.write({NAME: _board.Write(opening, None)})
    await eventually(lambda: NAME in second.peers._known)
    await become("closed", first, second)


async def test_a_worker_that_needs_fewer_probes_than_have_passed_still_probes(hire):
    first = await hire(cooldown=0.01)
    wary, bold = await hire(breaker=Breaker(probes=3)), await hire()
    await first.trip()
    await become("open", wary, bold)
    assert await wary.probe() == 200
    assert await bold.probe() == 200
    await become("closed", first, wary, bold)


async def test_no_breaker_overrules_a_forced_circuit(hire):
    first, second = await hire(), await hire()
    second.circuit.force_closed()
    await in_step(second, first)
    # As when `configure` takes away a prefix that still has calls in flight.
    first.transport._keeper.runtime.registry.partitions[NAME].reset()
    await first.trip()
    await in_step(first, second)
    assert second.record.forced
