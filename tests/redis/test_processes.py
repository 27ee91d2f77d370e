"""Real worker processes. `benchmarks.fleet` times the same trials with more of them."""

import pytest

from tests.support.fleet import FLAT_OUT, rates_seen, redis_outage, upstream_outage


def test_a_dead_upstream_gets_one_probe_at_a_time_and_survives_the_prober(redis_server):
    outage = upstream_outage(redis_server, workers=4, cooldown=0.4, cooldowns=5)
    assert 2 <= outage.probes <= 6
    assert outage.recovery < 10


@pytest.mark.parametrize("loads", [[FLAT_OUT] * 4, [FLAT_OUT, 10, 5, 0]])
def test_the_fleet_holds_one_rate_limit(redis_server, loads):
    assert rates_seen(redis_server, loads, 2) == [pytest.approx(200, rel=0.1)]


def test_losing_redis_fails_no_call_and_every_worker_rejoins(redis_server):
    phases, rejoined = redis_outage(redis_server, workers=3, load=40, seconds=0.7)
    assert [phase.failed for phase in phases.values()] == [0, 0, 0, 0]
    assert rejoined == 3
