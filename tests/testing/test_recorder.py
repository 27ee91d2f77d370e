import asyncio

import pytest

from httpx_resilience import (
    AttemptFinished,
    Breaker,
    Event,
    Refused,
    Retried,
    StateChanged,
)
from httpx_resilience.testing import Fails, Recorder
from tests.support.clients import own, protected, result_of

pytestmark = pytest.mark.virtual_time


@pytest.fixture
async def events(upstream):
    """Of a circuit that opens, refuses two calls and closes."""
    upstream.get("/").mock(side_effect=Fails(2, 503))
    recorder = Recorder()
    breaker = Breaker(failures=2, cooldown=3)
    async with protected(breaker=breaker, listeners=[recorder]) as client:
        for _ in range(5):
            await result_of(client.get("/"))
            await asyncio.sleep(1)
    return recorder


async def test_events_are_picked_by_class_and_field(events):
    assert events.states() == ["open", "half_open", "closed"]
    assert [e.status for e in events.of(AttemptFinished)] == [503, 503, 200]
    assert len(events.of(AttemptFinished, outcome="failure", status=503)) == 2
    assert events.of(Event) == events.events
    events.assert_seen(Refused)
    events.assert_seen(Refused, times=2, reason="circuit_open")
    events.assert_none(Retried)
    events.assert_none(Refused, reason="deadline")


@pytest.mark.parametrize(
    "partition, found",
    [
        ("http://upstream.test:80", True),
        ("Upstream.test/", True),
        ("*.test", True),
        ("https://upstream.test", False),
        ("stream.test", False),
        ("http://upstream.test:80#label", False),
    ],
)
async def test_a_partition_is_named_by_a_host_pattern(events, partition, found):
    assert bool(events.states(partition)) is found


async def test_a_label_is_picked_by_its_whole_name(upstream, resilience_events):
    upstream.get("/")
    async with protected() as client:
        for label in "ab":
            await client.get("/", extensions=own(partition=label))
    resilience_events.assert_seen(Event, times=2, partition="upstream.test")
    resilience_events.assert_seen(Event, times=1, partition="http://upstream.test:80#a")


async def test_a_failure_tells_what_did_happen(events):
    with pytest.raises(AssertionError) as failure:
        events.assert_seen(StateChanged, times=2, new="open")
    assert str(failure.value).replace("http://upstream.test:80", "U").splitlines() == [
        "Expected 2 of StateChanged(new='open'), but saw 1.",
        "    0.000 s  U AttemptFinished outcome=failure latency=0.001 status=503"
        "  (and 1 like it)",
        "    1.000 s  U StateChanged old=closed new=open forced=False",
        "    2.000 s  U Refused reason=circuit_open  (and 1 like it)",
        "    4.000 s  U StateChanged old=open new=half_open forced=False",
        "    4.000 s  U AttemptFinished outcome=success latency=0.001 status=200",
        "    4.000 s  U StateChanged old=half_open new=closed forced=False",
    ]
    with pytest.raises(AssertionError, match=r"Expected 0 of Refused\(\), but saw 2"):
        events.assert_none(Refused)
    events.clear()
    assert repr(events) == "<Recorder of 0 events>"
    with pytest.raises(AssertionError, match="at least 1 .*\nNo event was recorded"):
        events.assert_seen(Refused)


def test_a_long_timeline_keeps_its_start_and_its_end():
    events = Recorder()
    for attempt in range(100):
        events(Retried("http://a:80", attempt, 0))
    lines = str(events).splitlines()
    assert (len(lines), lines[20]) == (41, "... 60 more lines")
    assert "attempt=0 " in lines[0] and "attempt=99 " in lines[-1]


@pytest.mark.parametrize(
    "kind, fields, message",
    [
        (StateChanged, {"state": "open"}, "no field 'state', only partition, old"),
        (StateChanged, {"new": "opened"}, "new is one of .*'open'.*, not 'opened'"),
        ("Refused", {}, "a class of events"),
    ],
)
def test_a_misspelling_cannot_pass_as_an_absence(kind, fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Recorder().assert_none(kind, **fields)
