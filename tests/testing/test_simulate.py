import asyncio
import math
import sys

import httpx
import pytest

from httpx_resilience import (
    Breaker,
    Bulkhead,
    Failover,
    LastGood,
    Outbox,
    Policy,
    Priority,
    ResilientTransport,
    Retry,
    Static,
    priority,
)
from httpx_resilience._timers import jitter
from httpx_resilience.testing import (
    Capacity,
    Cut,
    Down,
    Fails,
    Flaky,
    Hung,
    Outage,
    Slow,
    Throttled,
    simulate,
)
from tests.support.clients import protected

STEADY = Policy(breaker=Breaker(failures=3, cooldown=2))


def test_a_healthy_upstream_answers_every_call():
    report = simulate(Policy(), Slow(0.25), rate=20, duration=20)
    assert 350 < report.calls == report.good == report.attempts < 450
    assert (report.p50, report.p99) == (0.25, 0.25)
    assert 5 < report.peak_in_flight < 20
    assert (report.openings, report.time_to_open, report.time_to_recover) == (
        0,
        None,
        None,
    )
    assert sum(step.good for step in report.timeline) == report.good
    assert all(step.attempts == step.calls for step in report.timeline)


def test_an_outage_opens_the_circuit_and_its_end_closes_it(caplog):
    report = simulate(STEADY, Outage(5, 10), rate=50, duration=15)
    assert 0 < report.time_to_open < 0.3
    # Probes come about 2, 4 and 6 s after the opening.
    assert 1 < report.time_to_recover < 1.5
    assert (report.openings, report.errors) == (1, 3 + 2)
    assert report.refusals == report.calls - report.attempts > 250
    assert [step.good for step in report.timeline if 6 < step.start < 9] == [0] * 3
    assert not caplog.records
    ResilientTransport(verify=False).circuit("http://real.test").force_open()
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    "upstream, to_open, to_recover",
    [
        (Fails(3), (0, 0.5), (2, 2.3)),
        (Down(), (0, 0.5), None),
        (Outage(1, 100), (0, 0.5), None),
        (Outage(1, 1.5, then=Down()), (0, 0), None),
        (Outage(6, 7, 200, then=Fails(3)), None, None),
        (Outage(1, 6, Fails(3)), (0, 0.5), (0, 0)),
        (Outage(1, 1.5, Slow(1, then=503), then=Slow(1)), (1, 1.5), (3.5, 4.2)),
    ],
    ids=repr,
)
def test_the_times_count_from_the_outage(upstream, to_open, to_recover):
    report = simulate(STEADY, upstream, rate=20, duration=8)
    times = report.time_to_open, report.time_to_recover
    for time, bounds in zip(times, (to_open, to_recover), strict=True):
        assert bounds[0] <= time <= bounds[1] if bounds else time is None


def test_a_seed_gives_one_report_and_leaves_no_trace():
    policy = Policy(deadline=1, retry=Retry(), fallback=LastGood())
    upstream = Fails(5, then=Flaky(0.3, then=Slow(0.05, p99=0.5)))
    reports = []
    for seed in 1, 1, 2:
        jitter.random()
        before = jitter.getstate()
        reports.append(simulate(policy, upstream, 20, 10, seed=seed))
        assert jitter.getstate() == before
    assert reports[0] == reports[1] != reports[2]
    assert reports[0].attempts > reports[0].calls - reports[0].refusals
    assert reports[0].fallbacks > 0 == upstream.calls


def test_the_seed_reaches_the_faults():
    medians = {simulate(Policy(), Slow(1, p99=2), 1, 1.5, seed=n).p50 for n in range(9)}
    assert len(medians - {None}) > 5


def test_last_good_starts_empty_each_time():
    policy = Policy(fallback=LastGood())
    simulate(policy, 200, 5, 0.9)
    assert simulate(policy, Outage(0, 9), 5, 3).fallbacks == 0


async def test_a_real_last_good_keeps_what_it_holds(upstream):
    # There is room for one answer, so a made-up one would push the real one out.
    fallback = LastGood(max_bytes=10_000)
    upstream.get("/").respond(text="r" * 6000)
    async with protected(fallback=fallback) as client:
        await client.get("/")
        simulate(Policy(fallback=fallback), httpx.Response(200, text="m" * 6000), 5, 2)
        upstream.get("/").mock(side_effect=Down())
        assert (await client.get("/")).text == "r" * 6000


def test_attempts_after_the_end_make_no_spike_in_the_timeline():
    report = simulate(Policy(bulkhead=Bulkhead(limit=1)), Slow(1), 10, 2)
    assert report.attempts > sum(step.attempts for step in report.timeline) == 2


def test_a_fault_that_is_used_twice_stays_one():
    once = Fails(1, 503)
    assert simulate(Policy(), Flaky(0.5, once, then=once), 10, 5).errors == 1


@pytest.mark.parametrize("upstream", [503, Throttled(), Cut(), Hung()], ids=repr)
def test_a_bad_answer_is_an_error_unless_a_provider_answers(upstream):
    bare = simulate(Policy(breaker=None), upstream, 5, 2)
    spared = simulate(Policy(breaker=None, fallback=Static()), upstream, 5, 2)
    assert bare.errors == bare.calls == spared.fallbacks > 0


def test_a_failover_is_no_load_on_the_upstream():
    policy = Policy(breaker=None, fallback=Failover("http://spare.invalid"))
    report = simulate(policy, Down(), 10, 2)
    assert report.fallbacks == report.attempts == report.calls


def test_a_failovers_own_circuit_is_not_reported():
    breaker = Breaker(failures=3, is_failure=lambda r: r.url.host == "spare.invalid")
    policy = Policy(breaker=breaker, fallback=Failover("http://spare.invalid"))
    report = simulate(policy, Flaky(0.05, Down()), 10, 20)
    assert report.calls - report.good > 3 and report.openings == 0


def test_a_bulkhead_holds_an_upstream_at_its_capacity():
    policy = Policy(bulkhead=Bulkhead(limit=2, queue=4), partition="tenant")
    report = simulate(policy, Capacity(2, 0.1), rate=100, duration=5)
    assert 100 <= report.good <= 106
    assert (report.peak_in_flight, report.peak_queued) == (2, 4)
    assert report.p50 == 0 and 0.2 < report.p95 < report.p99 <= 0.3


def test_it_ends_even_if_calls_never_do():
    report = simulate(Policy(), Hung(), 5, 2, timeout=None)
    assert report.errors == report.calls > 0
    assert report.p50 > 3600


@pytest.mark.parametrize("bug", [KeyError, TimeoutError])
def test_a_bug_in_a_provider_is_raised_as_it_is(bug):
    def provider(request, cause):
        raise bug

    with pytest.raises(bug):
        simulate(Policy(fallback=provider), Down(), 5, 2)


async def test_it_runs_inside_a_running_loop():
    loop = asyncio.get_running_loop()
    assert simulate(Policy(), Slow(1), 5, 2).p50 == 1
    assert asyncio.get_running_loop() is loop


def test_a_block_round_it_has_no_say():
    policy = Policy(bulkhead=Bulkhead(limit=2, reserved=1))
    with priority(Priority.CRITICAL):
        assert simulate(policy, Slow(1), 5, 2).peak_in_flight == 1


def test_a_real_outbox_is_never_drained_into_it(tmp_path):
    with pytest.raises(ValueError, match="cannot use Outbox"):
        simulate(Policy(fallback=Outbox(tmp_path / "outbox.db")), 200, 5, 2)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"policy": Breaker()}, "policy must be of type Policy"),
        ({"upstream": "down"}, "upstream must be a fault"),
        ({"rate": 0}, "rate must be finite"),
        ({"duration": math.inf}, "duration must be finite"),
        ({"rate": 1e6}, "at most a week and 1,000,000 calls"),
        ({"rate": 1e-9, "duration": 1e9}, "at most a week"),
        ({"timeout": "5"}, "timeout must be a number"),
    ],
)
def test_a_bad_value_is_named(changes, message):
    good = {"policy": Policy(), "upstream": 200, "rate": 1, "duration": 2}
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(**good | changes)


def test_a_report_prints_even_without_calls():
    lines = str(simulate(Policy(), 200, rate=1e-6, duration=1)).splitlines()
    assert "good             0 (0.0%)" in lines
    assert "p50 / p95 / p99  - / - / -" in lines
    assert "0.250 s / 0.250 s" in str(simulate(Policy(), Slow(0.25), 5, 2))


def test_the_plot_shows_the_timeline(tmp_path):
    report = simulate(STEADY, Outage(2, 100), rate=50, duration=4)
    figure = report.plot(tmp_path / "plot.png", title="$5 ^^ $6")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    drawn = {p.get_label(): p.get_data() for p in figure.axes[1].patches}
    for name in "good", "refusals":
        values, edges, baseline = drawn[name]
        assert sum(values - baseline) * edges[1] == pytest.approx(getattr(report, name))
    assert report.plot().axes[0].get_title() == ""


@pytest.mark.parametrize(
    "module, extra", [("looptime", "testing"), ("matplotlib.figure", "plot")]
)
def test_a_missing_extra_is_named(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"httpx-resilience\[{extra}\]"):
        simulate(Policy(), 200, 1, 1).plot()
