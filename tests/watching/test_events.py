import asyncio
import dataclasses
import logging
import pickle

import httpx
import pytest

from httpx_resilience import (
    Adaptive,
    AttemptFinished,
    Breaker,
    Bulkhead,
    Event,
    FallbackUsed,
    Hedged,
    LimitChanged,
    Refused,
    ResilientTransport,
    Retried,
    StateChanged,
)
from tests.support.clients import URL, protected, record, result_of, transport_of
from tests.support.servers import answer, serve
from tests.watching.support import NAME, a_bad_day, in_background, overload, scripted


@pytest.mark.looptime
async def test_events_tell_the_story_in_order():
    events = []
    async with scripted(listeners=[events.append]) as client:
        await a_bad_day(client)

    def finished(outcome, latency, status, error=None):
        return AttemptFinished(NAME, outcome, pytest.approx(latency), status, error)

    pause = pytest.approx(0.005, abs=0.005)
    assert events == [
        Hedged(NAME, after=0.1),
        finished("success", 0.2, 200),
        finished("neutral", 0.1, None, "CancelledError"),
        finished("failure", 0.001, 503),
        Retried(NAME, attempt=2, pause=pause),
        finished("failure", 0.001, 503),
        Retried(NAME, attempt=3, pause=pause),
        finished("failure", 0.001, 503),
        StateChanged(NAME, "closed", "open", forced=False),
        Refused(NAME, "circuit_open"),
        FallbackUsed(NAME, provider="Static", cause="CircuitOpen"),
        StateChanged(NAME, "open", "half_open", forced=False),
        finished("success", 0.001, 200),
        StateChanged(NAME, "half_open", "closed", forced=False),
        Refused(NAME, "bulkhead_full"),
        finished("success", 1, 200),
        finished("success", 0.001, 200),
        Refused(NAME, "rate_limited"),
        Refused(NAME, "deadline"),
    ]


@pytest.mark.looptime
async def test_an_attempt_without_a_response_names_its_error():
    events = []
    async with scripted(deadline=2, listeners=[events.append]) as client:
        await result_of(client.get("/down/0.5"))
        await result_of(client.get("/200/9"))
    assert events == [
        AttemptFinished(NAME, "failure", 0.5, None, "ConnectError"),
        AttemptFinished(NAME, "failure", 2, None, "DeadlineExceeded"),
    ]


async def test_a_body_that_breaks_is_one_event_with_status_and_error():
    async def half_a_body(peer):
        await peer.request()
        await peer.send(answer(b"0123456789")[:-5])

    events = []
    async with serve(half_a_body) as server:
        async with protected(server.url, listeners=[events.append]) as client:
            await result_of(client.get("/"))
    (event,) = events
    assert (event.outcome, event.status) == ("failure", 200)
    assert (event.partition, event.error) == (server.url, "RemoteProtocolError")


@pytest.mark.looptime
async def test_limit_changes_lead_to_the_limit_in_the_snapshot():
    events = []
    bulkhead = Bulkhead(limit=40, adaptive=Adaptive(minimum=4))
    async with scripted(
        bulkhead=bulkhead, breaker=None, listeners=[events.append]
    ) as client:
        await client.get("/200/0.01")
        limit = record(client).limit
        await overload(client)
        moves = [event for event in events if isinstance(event, LimitChanged)]
        assert moves
        assert [move.old for move in moves] == [limit] + [m.new for m in moves[:-1]]
        assert moves[-1].new == record(client).limit


@pytest.mark.parametrize("bug", [ZeroDivisionError, asyncio.CancelledError])
@pytest.mark.looptime
async def test_a_listener_that_raises_is_logged_and_harms_nothing(bug, caplog):
    def broken(event):
        raise bug

    events = []
    async with scripted(listeners=[broken, events.append]) as client:
        await a_bad_day(client)
        assert (record(client).successes, record(client).in_flight) == (4, 0)
    logged = [entry for entry in caplog.records if entry.levelno == logging.ERROR]
    assert [entry.exc_info[0] for entry in logged] == [bug] * len(events)
    assert repr(events[0]) in logged[0].getMessage()


async def test_the_log_keeps_a_listeners_own_chain_of_errors(caplog):
    def broken(event):
        try:
            {}["first"]
        except KeyError:
            int("second")

    async with scripted(listeners=[broken]) as client:
        await result_of(client.get("/down"))
    assert "KeyError" in caplog.text and "ValueError" in caplog.text
    assert "httpx.ConnectError" not in caplog.text


async def test_a_listener_added_later_hears_of_partitions_that_exist():
    events = []
    async with scripted() as client:
        await client.get("/200")
        transport_of(client).add_listener(events.append)
        await client.get("/404")
    assert [event.status for event in events] == [404]


@pytest.mark.looptime
async def test_a_listener_may_steer():
    def give_up_on_teapots(event):
        if isinstance(event, AttemptFinished) and event.status == 418:
            transport_of(client).circuit(URL).force_open()

    one = Bulkhead(limit=1)
    async with scripted(bulkhead=one, listeners=[give_up_on_teapots]) as client:
        async with in_background(client, "/418/1", "/200") as calls:
            pass
        assert (record(client).state, record(client).in_flight) == ("open", 0)
    assert calls[0].result() == 418
    assert calls[1].result().__name__ == "CircuitOpen"


@pytest.mark.looptime
async def test_without_a_listener_no_event_is_built(monkeypatch):
    built = []
    for kind in (AttemptFinished, Refused, Retried, Hedged, FallbackUsed):
        monkeypatch.setattr(kind, "__init__", lambda self, *_: built.append(type(self)))
    async with scripted() as client:
        await a_bad_day(client)
    assert built == []
    async with scripted(listeners=[id]) as client:
        await a_bad_day(client)
    assert len(set(built)) == 5


@pytest.mark.looptime
async def test_events_are_frozen_and_can_go_to_another_process():
    events = []
    async with scripted(listeners=[events.append]) as client:
        await a_bad_day(client)
    assert pickle.loads(pickle.dumps(events)) == events
    assert all(isinstance(event, Event) for event in events)
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].partition = "elsewhere"


@pytest.mark.parametrize("listeners", [print, [3], [asyncio.sleep], "print"])
def test_listeners_must_be_a_list_of_plain_functions(listeners):
    with pytest.raises(TypeError, match="listener"):
        ResilientTransport(listeners=listeners)


@pytest.mark.looptime
async def test_state_changes_are_logged_and_refusals_are_not(caplog):
    caplog.set_level(logging.DEBUG, "httpx_resilience")
    async with scripted(breaker=Breaker(failures=1, cooldown=1)) as client:
        for path in "/down", "/200", "/200":
            await result_of(client.get(path))
        await asyncio.sleep(1)
        await client.get("/200")
        transport_of(client).circuit(URL).force_open()
    start = f"The circuit of {NAME} is "
    assert [
        (entry.levelname, entry.getMessage().removeprefix(start))
        for entry in caplog.records
        if entry.name == "httpx_resilience"
    ] == [
        ("WARNING", f"open (last failure: {httpx.ConnectError.__name__})"),
        ("INFO", "half_open"),
        ("INFO", "closed"),
        ("WARNING", "open (forced)"),
    ]
